"""CUB-200-2011, in its official layout."""

import dataclasses
import os

import numpy as np
import torch

from xbottleneck.base.checks import check_choice, check_seed
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.data.dataset import Data
from xbottleneck.data.points import Points
from xbottleneck.data.schema import Concepts
from xbottleneck.datasets.assembly import assemble
from xbottleneck.datasets.official import Download, with_validation

_CUB_SOURCE = (
    "CUB-200-2011 is at https://www.vision.caltech.edu/datasets/cub_200_2011/. Unpack all of "
    "CUB_200_2011.tgz: attributes.txt lies beside the CUB_200_2011 folder."
)
_PER_IMAGE = "attributes/image_attribute_labels.txt"
_PER_CLASS = "attributes/class_attribute_labels_continuous.txt"
_ALL = 312
_NOT_VISIBLE = 1
_PARTS = "back beak belly breast crown forehead eye leg wing nape tail throat".split()  # noqa: SIM905
# The ids in attributes.txt that Koh et al. kept in "Concept Bottleneck Models" (2020).
_USUAL = (
    "2 5 7 8 11 15 16 21 22 24 26 30 31 36 37 39 41 45 46 51 52 54 55 57 58 60 64 65 70 71 73 76 "
    "81 85 91 92 94 100 102 107 111 112 117 118 120 126 127 132 133 135 146 150 152 153 154 158 "
    "159 164 165 169 173 179 180 182 184 188 189 194 195 197 199 203 204 209 210 212 213 214 219 "
    "221 222 226 236 237 239 240 241 243 244 245 250 254 255 260 261 263 269 275 278 284 290 293 "
    "294 295 299 300 305 306 309 310 311 312"
)


def cub(
    folder: str | os.PathLike[str],
    *,
    attributes: int = 112,
    per: str = "class",
    seed: int = 0,
    verify: bool = True,
    progress: bool = True,
) -> Data:
    """The birds of Wah et al. (2011), with boxes, parts' points and attributes in 28 groups.

    Args:
        folder: ``CUB_200_2011``, or the folder that holds it.
        attributes: 112, as is usual, or all 312.
        per: ``"class"`` gives every image its species' attributes: the majority among training
            images where the part is visible or, if the per-image file is absent, those listed at
            50% or more. ``"image"`` gives each its own, unknown where the part is not visible.
        seed: Chooses the tenth of the official training images that is the validation split.
        verify: Decode every image now.
        progress: Show a progress bar on standard error.
    """
    if attributes not in (112, _ALL):
        raise UsageError(f"attributes must be 112 or 312; got {attributes!r}.")
    check_choice("per", per, ("class", "image"))
    files = Download(folder, (".", "CUB_200_2011", "CUB_200_2011/CUB_200_2011", ".."), _CUB_SOURCE)
    listed, species = files.lines("images.txt"), files.lines("classes.txt").words(1)
    ids = [words[0] for _, words in listed.rows]

    def column(name: str, allowed: range, what: str) -> np.ndarray:
        lines = files.lines(name).by_key(ids)
        return lines.within(lines.numbers(1, 2), allowed, what)[:, 0].astype(np.int64)

    labels = column("image_class_labels.txt", range(1, len(species) + 1), "a class's id") - 1
    is_train = column("train_test_split.txt", range(2), "0 or 1") == 1
    if per == "image":
        values = _per_image(files, ids)
    elif files.look(_PER_IMAGE):
        values = _majority(_per_image(files, ids)[is_train], labels[is_train], len(species))[labels]
    else:
        values = _from_percentages(files, len(species))[labels]
    kept = _USUAL.split() if attributes == 112 else [str(id) for id in range(1, _ALL + 1)]
    names = files.lines("attributes.txt", "attributes/attributes.txt").by_key(kept).words(1)
    boxes = None
    if files.look("bounding_boxes.txt"):
        boxes = files.lines("bounding_boxes.txt").by_key(ids).numbers(1, 5)
        boxes[:, 2:] += boxes[:, :2]
    images = files.find("images")
    inputs = files.images([images / name for name in listed.words(1)], verify, progress)
    splits = with_validation(labels, is_train, check_seed(seed))
    concepts, columns = [name.removeprefix("has_") for name in names], [int(id) - 1 for id in kept]
    data = assemble(inputs, labels, species, splits, concepts, values[:, columns], boxes)
    return dataclasses.replace(data, points=_points(files, ids))


def cub_places(concepts: Concepts) -> dict[str, list[str]]:
    """For ``places=``: the groups of CUB's attributes that are about one of its located parts."""
    places: dict[str, list[str]] = {}
    for group in concepts.groups:
        part = group.removeprefix("upper_").removeprefix("under_").partition("_")[0]
        if (part := "beak" if part == "bill" else part) in _PARTS:
            places.setdefault(part, []).append(group)
    return places


def _points(files: Download, ids: list[str]) -> Points | None:
    """Left and right are one place, which is not seen only if neither is."""
    if not files.look("parts/part_locs.txt"):
        return None
    names = [name.split()[-1] for name in files.lines("parts/parts.txt").words(1)]
    places, position = list(dict.fromkeys(names)), {id: row for row, id in enumerate(ids)}
    found: dict[tuple[int, int], list[tuple[float, float]]] = {}
    for image, part, x, y, is_visible in files.lines("parts/part_locs.txt").numbers(0, 5).tolist():
        if (row := position.get(str(int(image)))) is not None:
            own = found.setdefault((row, places.index(names[int(part) - 1])), [])
            own += [(x, y)] * int(is_visible)
    table = torch.tensor([(*at, *xy) for at, own in found.items() for xy in own or [(np.nan,) * 2]])
    return Points(places, table[:, 0].long(), table[:, 1].long(), table[:, 2:].float())


def _per_image(files: Download, ids: list[str]) -> np.ndarray:
    lines = files.lines(_PER_IMAGE)
    # Some lines have a stray field before the time, so only the first four are read.
    image, attribute, present, certainty = lines.numbers(0, 4).astype(np.int64).T
    lines.within(attribute, range(1, _ALL + 1), "an attribute's id")
    lines.within(present, (0, 1), "0 or 1")
    position = {id: row for row, id in enumerate(ids)}
    rows = np.array([position.get(str(id), -1) for id in image.tolist()])
    used = (rows >= 0) & ((present == 1) | (certainty != _NOT_VISIBLE))
    values = np.full((len(ids), _ALL), np.nan)
    values[rows[used], attribute[used] - 1] = present[used]
    return values


def _majority(values: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """A tie counts as present, and a part that is never visible as absent."""
    members = np.eye(count)[labels].T
    present, absent = members @ (values == 1), members @ (values == 0)
    return (present >= absent) & (present > 0)


def _from_percentages(files: Download, count: int) -> np.ndarray:
    lines = files.lines(_PER_CLASS)
    if len(lines.rows) < count:
        raise DataError(f"{lines.path} has {len(lines.rows)} lines for {count} classes. {_SOURCE}")
    return lines.numbers(0, _ALL) >= 50
