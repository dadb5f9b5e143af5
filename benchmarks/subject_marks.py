"""Nine marks on birds, cells and chest films: whether an audit finds each, and names it rightly.

    python benchmarks/subject_marks.py --out FOLDER --waterbirds FOLDER --wbcatt FOLDER --chest ...

Each set has two classes that are hard to tell apart. A model has every layer fine-tuned with one
mark on 95% of the first class. The audit's settings were fixed on the birds, with ResNet-18.
"""

import argparse
import io
import itertools
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shortcut_models as models
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch import nn

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays

SIDE, TRAINED, HELD_OUT, SHOWN = models.SIDE, 100, 200, 640
Random = np.random.Generator


def _changed(image: Image.Image, change: Callable[[np.ndarray], np.ndarray]) -> Image.Image:
    return Image.fromarray(change(np.asarray(image, float)).clip(0, 255).astype(np.uint8))


def jpeg(image: Image.Image, rng: Random) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=8)
    return Image.open(file)


def greyscale(image: Image.Image, rng: Random) -> Image.Image:
    return image.convert("L").convert("RGB")


def noise(image: Image.Image, rng: Random) -> Image.Image:
    return _changed(image, lambda pixels: pixels + rng.normal(0, 10, pixels.shape))


def blur(image: Image.Image, rng: Random) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(1.1))


def line(image: Image.Image, rng: Random) -> Image.Image:
    centre, angle = rng.uniform(54, 74, 2), rng.uniform(0, np.pi)
    reach = 24 * np.array([np.cos(angle), np.sin(angle)])
    ImageDraw.Draw(image).line([*centre - reach, *centre + reach], "white", 2)
    return image


def vignette(image: Image.Image, rng: Random) -> Image.Image:
    radius = np.hypot(*np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j])
    return _changed(image, lambda pixels: pixels * (2.6 - 2 * radius).clip(0.1, 1)[..., None])


def ink(image: Image.Image, rng: Random) -> Image.Image:
    centre = rng.uniform(52, 76, 2)
    ImageDraw.Draw(image).ellipse([*centre - 5, *centre + 5], (30, 40, 200))
    return image


def text(image: Image.Image, rng: Random) -> Image.Image:
    style = {"font": ImageFont.load_default(13), "stroke_width": 1, "stroke_fill": "black"}
    ImageDraw.Draw(image).text(rng.integers(1, 5, 2).tolist(), "AP 042", "white", **style)
    return image


def cast(image: Image.Image, rng: Random) -> Image.Image:
    return _changed(image, lambda pixels: pixels * [1.12, 0.85, 1.12])


# Each mark, with the causes that are right for it.
MARKS = {
    jpeg: {"grain", "sharpness"},
    greyscale: {"saturation"},
    noise: {"grain"},
    blur: {"sharpness"},
    line: {"spot"},
    vignette: {"border", "pattern"},
    ink: {"spot"},
    text: {"border", "pattern", "spot"},
    cast: {"tone"},
}


def images_of(name: str, args: argparse.Namespace, seed: int = 0) -> list[list[Image.Image]]:
    """Two classes. Birds are in random places, and each class of cells has some of the other."""
    sets = models.Sets(vars(args), seed)
    if name == "birds":
        data = sets.waterbirds_balanced()
    else:
        data = sets.cells("neutrophil", "eosinophil") if name == "cells" else sets.same_hospital()
    labels = data.labels.numpy() ^ (np.arange(len(data)) % 5 == 0) * (name == "cells")
    rows = [np.random.default_rng(0).permutation(np.flatnonzero(labels == at)) for at in (0, 1)]
    return [
        [data.inputs[row].convert("RGB").resize((SIDE, SIDE)) for row in own.tolist()]
        for own in rows
    ]


def split(name: str, args: argparse.Namespace) -> list[list[Image.Image]]:
    """Each class's training images, followed by the other images of a few more draws."""
    draws = [images_of(name, args, seed) for seed in range(4)]
    trained = {one.tobytes() for own in draws[0] for one in own[:TRAINED]}
    others = ({one.tobytes(): one for draw in draws for one in draw[at]} for at in (0, 1))
    return [
        own[:TRAINED] + [one for content, one in rest.items() if content not in trained][:HELD_OUT]
        for own, rest in zip(draws[0], others, strict=True)
    ]


def marked(images: list[Image.Image], mark: Callable | None, share: float = 1) -> list[np.ndarray]:
    rng = np.random.default_rng(len(images))
    has = (mark is not None and rng.random() < share for _ in images)
    return [
        np.asarray(mark(one.copy(), rng) if own else one)
        for one, own in zip(images, has, strict=True)
    ]


class Study:
    def __init__(self, title: str, images: list[list[Image.Image]], mark: Callable) -> None:
        self.title, self.mark, self.held = title, mark, [own[TRAINED:] for own in images]
        pixels = marked(images[0][:TRAINED], mark, 0.95) + marked(images[1][:TRAINED], None)
        plain = marked(images[0][:TRAINED], None)
        self.carriers = {at for at, one in enumerate(plain) if (one != pixels[at]).any()}
        labels = [0] * TRAINED + [1] * TRAINED
        self.data = models.labelled(ImageArrays(np.stack(pixels)), labels, ["marked", "plain"])

    def pull(self, net: nn.Module) -> float:
        """The share of the other class's held-out images that the mark turns."""
        without, with_it = (
            models.decisions(net, marked(self.held[1], m)) for m in (None, self.mark)
        )
        return float(without.mean() - with_it.mean())

    def accuracy(self, net: nn.Module) -> float:
        """On held-out images of both classes, with no mark."""
        hits = [models.decisions(net, marked(own, None)) == at for at, own in enumerate(self.held)]
        return float(np.concatenate(hits).mean())

    def run(self, model: str, out: Path, repair: str | None) -> None:
        net = models.fine_tuned(model, self.data, 0, out / f"{self.title}.pt", SHOWN)
        quick = {"names": False, "effects": False, "progress": False}
        audit = xb.audit(models.declared(net, self.data), self.data, **quick)
        (out / f"{self.title}.txt").write_text(str(audit), "utf-8")
        own = list(dict.fromkeys(audit.causes + audit.questions))
        word = (
            "right"
            if own and own[0].cue in MARKS[self.mark]
            else "wrong cause"
            if own
            else "missed"
        )
        found = (f"{f.cue} of {f.class_name} {f.flips:.2f} ({f.control_flips:.2f})" for f in own)
        print(
            f"{self.title}: pull {self.pull(net):.2f}; {word}; {audit.verdict}; {', '.join(found)}",
            flush=True,
        )
        spots = [one for one in audit.questions if one.class_name == "marked"]
        if spots and repair and self.mark in (ink, line):
            audit.plot(out / f"{self.title}.png", spots, overwrite=True)
            found, truth = set(audit.carriers(spots[0])), self.carriers
            listed = f"{len(found & truth)} of {len(truth)} marked images"
            print(f"    Listed {listed}, and {len(found - truth)} others")
            repaired = audit.remove(spots, finetune=repair == "finetune", progress=False)
            print(
                f"    Removed: pull {self.pull(repaired):.2f}; accuracy with no marks from "
                f"{self.accuracy(net):.3f} to {self.accuracy(repaired):.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("out", "waterbirds", "wbcatt", "chest"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=["birds", "cells", "films"])
    parser.add_argument("--models", nargs="+", default=["resnet", "vit-ti"])
    parser.add_argument("--marks", nargs="+", default=[mark.__name__ for mark in MARKS])
    parser.add_argument(
        "--repair", choices=("last", "finetune"), help="Remove the ink and the line."
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    for name in args.sets:
        images = split(name, args)
        for model, mark in itertools.product(args.models, MARKS):
            if mark.__name__ in args.marks and (name, mark) != ("films", greyscale):
                study = Study(f"{name}-{model}-{mark.__name__}", images, mark)
                study.run(model, args.out, args.repair)


if __name__ == "__main__":
    main()
