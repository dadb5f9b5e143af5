"""How often the automatic masks find a subject, and whether it is the bird.

python benchmarks/subject_masks.py --out FOLDER --imagenette FOLDER --cub FOLDER --wbcatt ...

It also draws the first masks of each set.
"""

import argparse
from pathlib import Path

import numpy as np
import shortcut_models as models
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor
from torchvision.utils import save_image

from xbottleneck.swaps.subject import MAYBE, SURE, SubjectFinder, resized

_IMAGES, _FITTED_ON, _DRAWN = 200, 48, 32
_FILES = {
    "imagenette": "train/*/*",
    "cub": "CUB_200_2011/images/*/*",
    "wbcatt": "PBC_dataset_normal_DIB/*/*.jpg",
    "chest": "*/*",
}


def boxes(root: Path, files: list[Path]) -> torch.Tensor:
    """N×1×H×W: the inside of CUB's box, in each squashed image."""
    names, corners = (
        dict(line.split(maxsplit=1) for line in (root / name).read_text().splitlines())
        for name in ("images.txt", "bounding_boxes.txt")
    )
    by_name = {Path(name).name: corners[number] for number, name in names.items()}
    inside = torch.zeros(len(files), 1, models.SIDE, models.SIDE, dtype=torch.bool)
    for mask, file in zip(inside, files, strict=True):
        box = np.array(by_name[file.name].split(), float) / np.tile(Image.open(file).size, 2)
        left, top, width, height = (models.SIDE * box).round().astype(int)
        mask[0, top : top + height, left : left + width] = True
    return inside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("out", *_FILES):
        parser.add_argument(f"--{name}", type=Path, required=True)
    args, size = parser.parse_args(), (models.SIDE,) * 2
    for name, pattern in _FILES.items():
        files = sorted(getattr(args, name).glob(pattern))
        files = [files[at] for at in np.random.default_rng(1).permutation(len(files))[:_IMAGES]]
        images = torch.stack([to_tensor(Image.open(f).convert("RGB").resize(size)) for f in files])
        finder, rest = SubjectFinder(models.device()), images[_FITTED_ON:]
        masks = [finder.fit(torch.arange(_FITTED_ON), images[:_FITTED_ON]), finder.in_images(rest)]
        has = torch.cat(masks).amax((1, 2, 3)) > SURE
        covers = resized(torch.cat(masks), size) > MAYBE
        print(f"{name}: a subject in {has.float().mean():.1%} of {len(files)} images", flush=True)
        if name == "cub":
            inside = covers & boxes(args.cub / "CUB_200_2011", files)
            print(
                f"    {inside[has].sum() / covers[has].sum():.1%} of the masks' area is in the box"
            )
        save_image((images * (0.25 + 0.75 * covers))[:_DRAWN], args.out / f"{name}.png", nrow=16)


if __name__ == "__main__":
    main()
