"""CUB-200-2011, Waterbirds, Animals with Attributes 2, CelebA and MNIST, as published."""

import dataclasses
import gzip
import itertools
import math
import os
import statistics
import zlib

import numpy as np
import pandas as pd
import torch

from xbottleneck.base.errors import (
    DataError,
    UsageError,
    check_choice,
    check_count,
    check_seed,
    first_line,
    warn,
)
from xbottleneck.base.text import quote_all
from xbottleneck.data.dataset import Data, Points
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.data.schema import Concepts
from xbottleneck.data.splits import SPLITS, stratified
from xbottleneck.datasets.official import Download, Lines, assemble, with_validation

_CUB_SOURCE = (
    "CUB-200-2011 is at https://www.vision.caltech.edu/datasets/cub_200_2011/. Unpack all of "
    "CUB_200_2011.tgz: attributes.txt lies beside the CUB_200_2011 folder."
)
_CUB_PLACES = (".", "CUB_200_2011", "CUB_200_2011/CUB_200_2011", "..")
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

_WATERBIRDS_SOURCE = (
    "Waterbirds is at https://github.com/kohpangwei/group_DRO: unpack "
    "waterbird_complete95_forest2water2."
)

_AWA_SOURCE = "Animals with Attributes 2 is at https://cvml.ista.ac.at/AwA2/: unpack AwA2-data.zip."

_CELEBA_SOURCE = (
    "CelebA is at https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html: get list_attr_celeba.txt and "
    "list_eval_partition.txt, and unpack img_align_celeba.zip beside them."
)
_CELEBA_PLACES = (".", "celeba", "Anno", "Eval", "Img")

_MNIST_SOURCE = (
    "MNIST is four idx files, gzipped or not; "
    "torchvision.datasets.MNIST(folder, download=True) fetches them."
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
    files = Download(folder, _CUB_PLACES, _CUB_SOURCE)
    listed, species = files.lines("images.txt"), files.lines("classes.txt").words(1)
    ids = [words[0] for _, words in listed.rows]
    classes = files.lines("image_class_labels.txt").by_key(ids)
    labels = classes.ids(1, range(1, len(species) + 1), "a class's id") - 1
    is_train = files.lines("train_test_split.txt").by_key(ids).ids(1, range(2), "0 or 1") == 1
    if per == "image":
        values = _per_image(files, ids)
    elif files.look(_PER_IMAGE):
        values = _majority(_per_image(files, ids)[is_train], labels[is_train], len(species))[labels]
    else:
        values = _from_percentages(files, len(species))[labels]
    concepts, columns = _attributes(files, attributes)
    images = files.find("images")
    inputs = files.images([images / name for name in listed.words(1)], verify, progress)
    splits = with_validation(labels, is_train, check_seed(seed))
    values, boxes = values[:, columns], _boxes(files, ids)
    data = assemble(inputs, labels, species, splits, concepts, values, boxes)
    return dataclasses.replace(data, points=_points(files, ids))


def _attributes(files: Download, count: int) -> tuple[list[str], list[int]]:
    """The kept attributes' names, and their columns among all 312."""
    kept = _USUAL.split() if count == 112 else [str(id) for id in range(1, _ALL + 1)]
    names = files.lines("attributes.txt", "attributes/attributes.txt").by_key(kept).words(1)
    return [name.removeprefix("has_") for name in names], [int(id) - 1 for id in kept]


def _boxes(files: Download, ids: list[str]) -> np.ndarray | None:
    if not files.look("bounding_boxes.txt"):
        return None
    boxes = files.lines("bounding_boxes.txt").by_key(ids).numbers(1, 5)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def waterbirds(
    folder: str | os.PathLike[str],
    cub: str | os.PathLike[str],
    *,
    verify: bool = True,
    progress: bool = True,
) -> Data:
    """CUB's 200 species and 112 attributes, on the backgrounds of Sagawa et al. (2020).

    The split is Waterbirds' own. The column ``background`` says whether a bird's is ``"usual"`` for
    its kind, as in 95% of the training images and half of the others, or ``"unusual"``.

    Args:
        folder: Holds Waterbirds' ``metadata.csv``.
        cub: CUB's folder, for its species' attributes: those listed at 50% or more.
        verify: Decode every image now.
        progress: Show a progress bar on standard error.
    """
    files = Download(folder, (".", "waterbird_complete95_forest2water2"), _WATERBIRDS_SOURCE)
    birds, table = Download(cub, _CUB_PLACES, _CUB_SOURCE), files.lines("metadata.csv")
    if table.rows[0][1][:5] != ["img_id", "img_filename", "y", "split", "place"]:
        raise table.problem(0, "these are not the columns of Waterbirds")
    table, species = Lines(table.path, table.rows[1:]), birds.lines("classes.txt").words(1)
    kind, split, place = table.within(table.numbers(2, 5), range(3), "0, 1 or 2").astype(int).T
    ids, names = ([words[at] for _, words in table.rows] for at in (0, 1))
    position = {name: at for at, name in enumerate(species)}
    labels = np.array([position.get(name.split("/")[0], -1) for name in names])
    if (labels < 0).any():
        raise table.problem(int(labels.argmin()), "its species is not in CUB's classes.txt")
    concepts, columns = _attributes(birds, 112)
    values = _from_percentages(birds, len(species))[labels][:, columns]
    inputs = files.images([table.path.parent / name for name in names], verify, progress)
    splits = np.array(SPLITS)[split]
    data = assemble(inputs, labels, species, splits, concepts, values, _boxes(birds, ids))
    background = pd.Categorical(np.where(kind == place, "usual", "unusual"))
    return dataclasses.replace(data, columns={"background": background})


def cub_places(concepts: Concepts) -> dict[str, list[str]]:
    """For ``places=``: the groups of CUB's attributes that are about one of its located parts."""
    places: dict[str, list[str]] = {}
    for group in concepts.groups:
        part = group.removeprefix("upper_").removeprefix("under_").partition("_")[0]
        if (part := "beak" if part == "bill" else part) in _PARTS:
            places.setdefault(part, []).append(group)
    return places


def _points(files: Download, ids: list[str]) -> Points | None:
    """The part locations. Left and right are one place, which is hidden only if both are."""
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
        raise DataError(
            f"{lines.path} has {len(lines.rows)} lines for {count} classes. {_CUB_SOURCE}"
        )
    return lines.numbers(0, _ALL) >= 50


def awa2(
    folder: str | os.PathLike[str], *, seed: int = 0, verify: bool = True, progress: bool = True
) -> Data:
    """The 50 animals of Xian et al. (2018), with 85 binary attributes for each class.

    The official split holds out whole classes, so each class is divided 70/10/20 instead.

    Args:
        folder: ``Animals_with_Attributes2``, or the folder that holds it.
        seed: Seeds the split.
        verify: Decode every image now.
        progress: Show a progress bar on standard error.
    """
    files = Download(folder, (".", "Animals_with_Attributes2"), _AWA_SOURCE)
    animals, names = (files.lines(name).words(1) for name in ("classes.txt", "predicates.txt"))
    lines = files.lines("predicate-matrix-binary.txt")
    if len(lines.rows) != len(animals):
        raise DataError(f"{lines.path} has {len(lines.rows)} lines for {len(animals)} classes.")
    matrix = lines.within(lines.numbers(0, len(names)), (0, 1), "0 or 1")
    root = files.find("JPEGImages")
    found = [
        sorted(p for p in (root / animal).glob("[!.]*") if p.suffix.lower() in (".jpg", ".jpeg"))
        for animal in animals
    ]
    kept = [index for index, paths in enumerate(found) if paths]
    if not kept:
        raise DataError(f"{root} has no folder of images for any class. {_AWA_SOURCE}")
    if absent := [animal for animal, paths in zip(animals, found, strict=True) if not paths]:
        warn(f"{root} has no images of {quote_all(absent)}, so those classes are left out.")
    labels = np.repeat(np.arange(len(kept)), [len(found[index]) for index in kept])
    inputs = files.images([path for paths in found for path in paths], verify, progress)
    classes = [animals[index].replace("+", " ") for index in kept]
    splits = stratified(labels, check_seed(seed))
    return assemble(inputs, labels, classes, splits, names, matrix[kept][labels])


def celeba(
    folder: str | os.PathLike[str],
    *,
    attributes: int = 8,
    concepts: int = 6,
    every: int = 12,
    split: str = "random",
    seed: int = 0,
    verify: bool = True,
    progress: bool = True,
) -> Data:
    """The faces of Liu et al. (2015). The class is the combination of the most balanced attributes.

    Only some of those are concepts, so the concepts are incomplete. A class is named by its
    attributes' digits, such as "10110010", and only the combinations that occur are classes.

    Args:
        folder: Holds ``list_attr_celeba.txt`` (or ``.csv``) and ``img_align_celeba``.
        attributes: How many attributes make up the class.
        concepts: How many of them are concepts, the most balanced first.
        every: Use every n-th image.
        split: ``"random"`` for the paper's 70/10/20, or ``"official"`` for the partition file's,
            in which no person is in two splits.
        seed: Seeds the random split.
        verify: Decode every image now.
        progress: Show a progress bar on standard error.
    """
    check_choice("split", split, ("random", "official"))
    files = Download(folder, _CELEBA_PLACES, _CELEBA_SOURCE)
    names, lines = _attribute_table(files.lines("list_attr_celeba.txt", "list_attr_celeba.csv"))
    if not check_count("concepts", concepts) <= check_count("attributes", attributes) <= len(names):
        raise UsageError(
            f"concepts ({concepts}) cannot exceed attributes ({attributes}), nor those the file's "
            f"{len(names)}."
        )
    present = lines.within(lines.numbers(1, len(names) + 1), (-1, 0, 1), "1 or -1") == 1
    chosen = abs(2 * present.sum(0) - len(present)).argsort(kind="stable")[:attributes]
    present = present[:: check_count("every", every), chosen]
    images = [words[0] for _, words in lines.rows[::every]]
    combinations, labels = np.unique(present, axis=0, return_inverse=True)
    if split == "official":
        parts = files.lines("list_eval_partition.txt", "list_eval_partition.csv").by_key(images)
        splits = np.array(SPLITS)[parts.ids(1, range(3), "0, 1 or 2")]
    else:
        splits = stratified(labels.ravel(), check_seed(seed))
    root = files.find("img_align_celeba")
    root = root / root.name if (root / root.name).is_dir() else root
    inputs = files.images([root / name for name in images], verify, progress)
    classes = ["".join(map(str, row)) for row in combinations.astype(int)]
    named = [names[column] for column in chosen[:concepts]]
    return assemble(inputs, labels.ravel(), classes, splits, named, present[:, :concepts])


def _attribute_table(lines: Lines) -> tuple[list[str], Lines]:
    """The official file has a count and then the names; a CSV may also name its first column."""
    first = lines.rows[0][1]
    count = int(first[0]) if len(first) == 1 and first[0].isdecimal() else None
    width = statistics.mode(len(words) for _, words in reversed(lines.rows))
    rows = list(itertools.dropwhile(lambda row: len(row[1]) < max(width - 1, 2), lines.rows))
    if len(rows) < 2 or len(rows) - 1 < (count or 0):
        raise DataError(f"{lines.path} is cut short: it lists {max(len(rows) - 1, 0):,} images.")
    (_, header), body = rows[0], rows[1:]
    has_label = len(header) == width
    return header[has_label:], Lines(lines.path, body)


def mnist(folder: str | os.PathLike[str], *, seed: int = 0) -> Data:
    """The handwritten digits of LeCun, Cortes and Burges: 28×28 grey images, with no concepts.

    Args:
        folder: Holds the four idx files, directly or under ``MNIST/raw``.
        seed: Chooses the tenth of the official training images that is the validation split.
    """
    files = Download(folder, (".", "MNIST/raw", "raw"), _MNIST_SOURCE)
    pixels = [_read(files, f"{part}-images", 3) for part in ("train", "t10k")]
    digits = [_read(files, f"{part}-labels", 1) for part in ("train", "t10k")]
    labels = np.concatenate(digits).astype(np.int64)
    paired = list(map(len, pixels)) == list(map(len, digits))
    if not paired or pixels[0].shape[1:] != pixels[1].shape[1:] or labels.max(initial=0) > 9:
        raise DataError(f"The files in {files.folder} are not one set of digits. {_MNIST_SOURCE}")
    splits = with_validation(labels, np.arange(len(labels)) < len(digits[0]), check_seed(seed))
    return assemble(ImageArrays(np.concatenate(pixels)), labels, list("0123456789"), splits)


def _read(files: Download, stem: str, dimensions: int) -> np.ndarray:
    # Some archivers write "images.idx3" for "images-idx3", and some browsers unzip but keep ".gz".
    names = [f"{stem}{mark}idx{dimensions}-ubyte{end}" for mark in "-." for end in (".gz", "")]
    path = files.find(*names)
    try:
        content = (path / path.name if path.is_dir() else path).read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {first_line(error)}. {_MNIST_SOURCE}") from error
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != start + math.prod(shape):
        raise DataError(f"{path} is cut short, or is not an idx file of bytes. {_MNIST_SOURCE}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
