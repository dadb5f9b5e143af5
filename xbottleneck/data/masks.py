"""Read a user's segmentation masks and boxes, and map them onto the model's input."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import joined, quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.data.finder import MASK_ENDING
from xbottleneck.data.images import opened, walk
from xbottleneck.data.inputs import ImageFiles, require_box
from xbottleneck.models import Backbone

_MOST_SURVEYED = 64
# A mask that covers this share of the image's edge, but not all of the image, may be inverted.
_MOST_OF_THE_EDGE = 0.9
_SAY = "Say which values mark the object with mask_values=[...] in xb.load_images."


class _Levels(NamedTuple):
    """One file's pixels, as H×W.

    Attributes:
        stored: The numbers in the file: a palette's indices, the alpha channel, or grey levels.
        shown: How bright or opaque each is, from 0 to 255.
    """

    path: Path
    stored: np.ndarray
    shown: np.ndarray

    @classmethod
    def of(cls, path: Path) -> Self:
        with opened(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode == "F" or image.mode.startswith("I"):
            stored = np.asarray(image)
            full = 1 if stored.max() <= 1 else 255 if stored.max() <= 255 else 65_535
            return cls(path, stored, stored * (255 / full))
        shown = np.asarray(image.convert("RGBA").convert("L"))
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        shown = alpha if alpha.min() < alpha.max() else shown
        if image.mode != "P":
            return cls(path, shown, shown)
        indices = np.asarray(image)
        return cls(path, indices, indices if shown.max() == 0 else shown)

    @property
    def is_binary(self) -> bool:
        """Whether it has a dark background and at most one other level."""
        low, *others = np.unique(self.shown).tolist()
        return not others or (len(others) == 1 and (low == 0 or low < 128 <= others[0]))

    def bright(self) -> np.ndarray:
        return self.shown > self.shown.max() / 2


def _are_soft(files: Sequence[_Levels]) -> bool:
    """Whether the levels fade from white, as with antialiasing, JPEG, or a mean of annotators."""
    levels = np.unique(np.concatenate([np.unique(one.shown) for one in files]))
    return len(levels) >= 5 and levels[-1] >= 250 and levels[-2] >= 0.74 * levels[-1]


@dataclass(frozen=True)
class MaskFiles:
    """The files that together mark the object in one image.

    Attributes:
        values: The pixel values that mark the object, if the user gave them.
        is_soft: Whether the grey levels are coverage fractions, rather than region ids.
    """

    paths: Sequence[Path]
    values: Collection[int] | None
    is_soft: bool

    def read(self, size: tuple[int, int]) -> np.ndarray:
        """The H×W boolean mask, resized to a (width, height)."""
        each = (Image.fromarray(self.marked(_Levels.of(path))) for path in self.paths)
        return np.any([np.asarray(one.resize(size, Image.Resampling.NEAREST)) for one in each], 0)

    def marked(self, file: _Levels) -> np.ndarray:
        if self.values is not None:
            return np.isin(file.stored, list(self.values))
        if not (self.is_soft or file.is_binary):
            raise DataError(
                f"The mask {file.path} has the values {_listed([file])}, and data sets differ in "
                f"what those mean. {_SAY} For instance, Oxford Pets' trimaps take [1, 3]: the "
                "animal and its rim. Pascal VOC's take the classes 1 to 20, without the rim of 255."
            )
        return file.bright()


def _listed(files: Iterable[_Levels]) -> str:
    values = np.unique(np.concatenate([np.unique(one.stored) for one in files])).tolist()
    return joined([f"{value:g}" for value in values[:12]] + ["more"] * (len(values) > 12))


def checked_values(values: int | Iterable[int] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    given = np.ravel(list(values) if isinstance(values, Iterable) else values)
    if not len(given) or given.dtype.kind not in "iu":
        raise UsageError(f"mask_values must be one or more whole numbers; got {values!r}.")
    return tuple(given.tolist())


def mask_files(data: Data, rows: list[int], folder: Path) -> dict[int, MaskFiles]:
    """Find each row's masks by its image's name. Rows with no mask are omitted."""
    if data.paths is None or not folder.is_dir():
        raise DataError(f"masks must be a folder, and the inputs files; got {folder}.")
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for path in walk(folder)[0]:
        for stem in {path.stem, MASK_ENDING.sub("", path.stem)}:
            by_stem[stem].append(path)
    namesakes = Counter(stem for _, stem in {(path.parent, path.stem) for path in data.paths})
    found: dict[int, list[Path]] = {}
    for row in rows:
        image = data.paths[row]
        named = [path for path in by_stem[image.stem] if not path.samefile(image)]
        if own := _own_masks(image, _nearest(image, named, namesakes[image.stem] > 1)):
            found[row] = own
    if not found:
        raise DataError(
            f"{folder} has no mask named after an image, such as {data.paths[rows[0]].stem}."
        )
    paths = [path for own in found.values() for path in own]
    some = list(map(_Levels.of, paths[:: len(paths) // _MOST_SURVEYED + 1]))
    is_soft = _are_soft(some)
    values = data.inputs.mask_values if isinstance(data.inputs, ImageFiles) else None
    _check_reading(MaskFiles((), values, is_soft), some, folder)
    return {row: MaskFiles(own, values, is_soft) for row, own in found.items()}


def _nearest(image: Path, named: Sequence[Path], has_namesake: bool) -> list[Path]:
    """Keep the masks whose folders are named most like the image's folders."""
    folders = {path.parent for path in named}
    if len(folders) == 1 and not has_namesake:
        return list(named)

    def likeness(folder: Path) -> tuple[int, int]:
        pairs = zip(reversed(folder.parts), reversed(image.parent.parts), strict=False)
        ending = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return ending, len(set(folder.parts) & set(image.parent.parts))

    best = max(map(likeness, folders), default=(0, 0))
    return [path for path in named if likeness(path.parent) == best and best[0]]


def _own_masks(image: Path, named: Sequence[Path]) -> list[Path]:
    """Numbered files, such as ``a_mask.png`` and ``a_mask_1.png``, each mark a part."""
    endings = {path: MASK_ENDING.search(path.stem[len(image.stem) :]) for path in named}
    if any(ending and not ending["number"] for ending in endings.values()):
        named = [path for path in named if endings[path]]  # a.png is then a copy of the image
    kinds = {ending["word"].lower() for ending in endings.values() if ending}
    is_one_set = len({path.parent for path in named}) <= 1 and len(kinds) <= 1
    if not is_one_set or len({path.stem for path in named}) < len(named):
        raise DataError(
            f"{image} has several masks, and any could be meant: {quote_all(named, 4)}. Give a "
            "folder that holds only the masks that you want."
        )
    return list(named)


def _check_reading(reading: MaskFiles, files: Sequence[_Levels], folder: Path) -> None:
    masks = list(map(reading.marked, files))
    if reading.values is not None:
        if not any(mask.any() for mask in masks):
            raise DataError(
                f"No mask that was read in {folder} has any of mask_values={list(reading.values)}. "
                f"Their values are {_listed(files)}."
            )
        return
    edges = [np.r_[m[0], m[-1], m[:, 0], m[:, -1]].mean() for m in masks if m.any() and not m.all()]
    if edges and np.median(edges) > _MOST_OF_THE_EDGE:
        raise DataError(
            f"The masks in {folder} are bright all round their edges, so they could mark the "
            f"background and not the object. Their values are {_listed(files)}. {_SAY}"
        )


def object_mask(
    data: Data, row: int, files: MaskFiles | None, backbone: Backbone, x: Tensor
) -> Tensor:
    """The H×W mask for a B×C×H×W batch, from mask files or the row's box. Empty if neither."""
    item, (height, width) = data.inputs[row], x.shape[2:]
    inside = np.zeros((height, width), dtype=bool)
    if files is None and data.boxes is None:
        return torch.from_numpy(inside)
    left, top, right, bottom = require_box(data.inputs, row, backbone.preprocessing)
    across = left + (np.arange(width) + 0.5) * (right - left) / width
    down = (top + (np.arange(height) + 0.5) * (bottom - top) / height)[:, None]
    if files is not None and isinstance(item, Image.Image):
        # A margin that the crop pads is outside.
        padded = np.pad(files.read(item.size), 1)
        places = (
            np.floor(at + 1).clip(0, n - 1).astype(int)
            for at, n in zip((down, across), padded.shape, strict=True)
        )
        inside = padded[tuple(places)]
    elif data.boxes is not None:
        box = data.boxes[row].tolist()
        inside = (box[0] <= across) & (across < box[2]) & (box[1] <= down) & (down < box[3])
    return torch.from_numpy(inside)
