"""A user's own masks and boxes, as they lie on the model's input."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.base.errors import DataError
from xbottleneck.data.dataset import Data
from xbottleneck.data.finder import MASK_ENDING
from xbottleneck.data.images import open_image
from xbottleneck.data.inputs import require_box


def mask_files(data: Data, rows: list[int], folder: Path) -> dict[int, Path]:
    """For each row that has one, the file with its image's name; of several, by its folder's."""
    if data.paths is None or not folder.is_dir():
        raise DataError(f"masks must be a folder, and the inputs files; got {folder}.")
    by_stem: dict[str, list[Path]] = {}
    for path in sorted(path for path in folder.rglob("[!.]*") if path.is_file()):
        for stem in {path.stem, MASK_ENDING.sub("", path.stem)}:
            by_stem.setdefault(stem, []).append(path)
    found: dict[int, Path] = {}
    for row in rows:
        image = data.paths[row]
        named = [path for path in by_stem.get(image.stem, []) if not path.samefile(image)]
        named = [path for path in named if len(named) == 1 or path.parent.name == image.parent.name]
        found |= {row: named[0]} if named else {}
    if not found:
        raise DataError(
            f"{folder} has no mask named as an image, such as {data.paths[rows[0]].stem}."
        )
    return found


def object_mask(data: Data, row: int, file: Path | None, backbone: Backbone, x: Tensor) -> Tensor:
    """H×W for a B×C×H×W batch: from a mask's file, or the row's box; else all false."""
    item, (height, width) = data.inputs[row], x.shape[2:]
    inside = np.zeros((height, width), dtype=bool)
    if file is None and data.boxes is None:
        return torch.from_numpy(inside)
    left, top, right, bottom = require_box(data.inputs, row, backbone.preprocessing)
    across = left + (np.arange(width) + 0.5) * (right - left) / width
    down = (top + (np.arange(height) + 0.5) * (bottom - top) / height)[:, None]
    if file is not None and isinstance(item, Image.Image):
        pixels = np.asarray(
            open_image(file).convert("L").resize(item.size, Image.Resampling.NEAREST)
        )
        # Masks are saved as 0 and 1, or as 0 and 255. A margin that the crop pads is outside.
        padded = np.pad(pixels > pixels.max() / 2, 1)
        places = (
            np.floor(at + 1).clip(0, n - 1).astype(int)
            for at, n in zip((down, across), padded.shape, strict=True)
        )
        inside = padded[tuple(places)]
    elif data.boxes is not None:
        box = data.boxes[row].tolist()
        inside = (box[0] <= across) & (across < box[2]) & (box[1] <= down) & (down < box[3])
    return torch.from_numpy(inside)
