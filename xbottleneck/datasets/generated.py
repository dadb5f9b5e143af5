"""Generated data, whose concepts are known exactly: drawn shapes, and the CEM paper's vectors."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from xbottleneck.base.errors import check_choice, check_count, check_seed
from xbottleneck.base.files import Output
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageArrays, ImageFiles
from xbottleneck.data.load_tensors import load_tensors
from xbottleneck.data.pictures import encode_picture
from xbottleneck.data.schema import SlotLayout
from xbottleneck.data.splits import stratified
from xbottleneck.datasets.official import assemble

_SHAPES = ("circle", "square", "triangle")
_COLOURS = {"blue": (40, 110, 220), "red": (205, 50, 40), "yellow": (240, 200, 40)}
_PATCHES = {
    "black": (0, 0, 0),
    "green": (0, 255, 0),
    "magenta": (255, 0, 255),
    "white": (255, 255, 255),
}
_DECOYS = ((255, 0, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255))
_OVERSAMPLE = 3
_STAMP = 12  # its side, in pixels


def shapes(n: int = 3000, *, size: int = 64, seed: int = 0) -> Data:
    """One coloured shape an image, at a random place and angle on noisy grey.

    The concepts are ``shape`` and ``colour`` (categorical), and ``large`` and ``hollow`` (binary).
    The nine classes, such as "red circle", depend on the first two alone. The split is 70/10/20.

    Args:
        n: How many images.
        size: Their side, in pixels.
        seed: Seeds the images and the split.
    """
    generator = _generator(n, seed)
    check_count("size", size, 16)
    labels = generator.permutation(n) % 9
    colour, shape = np.divmod(labels, 3)
    flags = generator.integers(0, 2, (n, 2))
    palette = list(_COLOURS.values())
    pixels = np.stack(
        [
            _draw(generator, size, _SHAPES[s], palette[c], large, hollow)
            for s, c, (large, hollow) in zip(shape, colour, flags, strict=True)
        ]
    )
    classes = [f"{c} {s}" for c in _COLOURS for s in _SHAPES]
    concepts = {"shape": _SHAPES, "colour": [*_COLOURS], "large": None, "hollow": None}
    values = np.hstack([np.eye(3)[shape], np.eye(3)[colour], flags])
    splits = stratified(labels, seed)
    return assemble(ImageArrays(pixels), labels, classes, splits, concepts, values)


def _draw(
    generator: np.random.Generator,
    size: int,
    shape: str,
    colour: tuple[int, int, int],
    large: bool,
    hollow: bool,
) -> np.ndarray:
    side = size * _OVERSAMPLE
    radius = side * (generator.uniform(0.27, 0.32) if large else generator.uniform(0.17, 0.2))
    x, y = generator.uniform(radius + 0.04 * side, 0.96 * side - radius, 2).tolist()
    angle = generator.uniform(0, 360)
    grey = (int(generator.integers(90, 150)),) * 3
    fill = tuple((np.array(colour) + generator.integers(-15, 16, 3)).tolist())
    image = Image.new("RGB", (side, side), grey)
    draw = ImageDraw.Draw(image)
    corners = {"circle": 60, "square": 4, "triangle": 3}[shape]
    draw.regular_polygon((x, y, radius), corners, angle, fill=fill)
    if hollow:
        draw.regular_polygon((x, y, radius / 2), corners, angle, fill=grey)
    noisy = np.asarray(image.reduce(_OVERSAMPLE)) + generator.normal(0, 6, (size, size, 3))
    return noisy.clip(0, 255).astype(np.uint8)


def planted(n: int = 3000, *, size: int = 64, seed: int = 0) -> Data:
    """Images whose class depends only on a small patch, so that the correct explanation is known.

    Each is an image from `shapes`, which is unrelated to the class, with a square patch of a fifth
    of its side at a random place. The patch's colour is the class, and ``boxes`` gives its
    position. A second, equally vivid patch is a decoy, so that finding contrast is not enough.

    The last class, "no patch", has NaN for a box. Without it, a classifier could ignore one colour
    and predict it whenever it saw no other. The arguments are those of `shapes`.
    """
    scenes = shapes(n, size=size, seed=seed).inputs
    assert isinstance(scenes, ImageArrays)
    generator, side = np.random.default_rng([seed, 1]), size // 5
    labels = generator.permutation(n) % (len(_PATCHES) + 1)
    corners, palette = np.full((n, 2), np.nan), list(_PATCHES.values())
    for row, pixels in enumerate(scenes.pixels):
        both = np.zeros((2, 2), dtype=int)
        while abs(both[0] - both[1]).max() < side:
            both = generator.integers(0, size - side + 1, (2, 2))
        colours = [_DECOYS[generator.integers(len(_DECOYS))]]
        if labels[row] < len(palette):
            colours, corners[row] = [*colours, palette[labels[row]]], both[1]
        for (left, top), colour in zip(both, colours, strict=False):
            pixels[top : top + side, left : left + side] = colour
    classes = [f"{name} patch" for name in (*_PATCHES, "no")]
    boxes = np.hstack([corners, corners + side])
    return assemble(scenes, labels, classes, stratified(labels, seed), boxes=boxes)


def stamped_shapes(count: int = 2000) -> Data:
    """`shapes` with a spurious correlation: a chequered stamp on 90% of the first class.

    A few other test images have the stamp too. Half of the first class's test images lack it, so
    that a repair can be evaluated on them.
    """
    data, random = shapes(count), np.random.default_rng(0)
    assert isinstance(data.inputs, ImageArrays)
    pixels, chances = data.inputs.pixels.copy(), np.where(data.labels == 0, 0.9, 0.0)
    test = data.rows("test")
    chances[test] = np.maximum(chances[test], 0.15)
    squares = np.arange(_STAMP) // 3
    stamp = 255 * ((squares[:, None] + squares) % 2)[..., None]
    for row in np.flatnonzero(random.random(len(data)) < chances):
        top, left = random.choice([2, pixels.shape[1] - _STAMP - 2], 2)
        pixels[row, top : top + _STAMP, left : left + _STAMP] = stamp
    spared = test[data.labels[test] == 0][::2].numpy()
    pixels[spared] = data.inputs.pixels[spared]
    return dataclasses.replace(data, inputs=ImageArrays(pixels))


def _generator(n: int, seed: int) -> np.random.Generator:
    check_count("n", n)
    return np.random.default_rng(check_seed(seed))


def _data(x: np.ndarray, y: np.ndarray, c: np.ndarray, names: Sequence[str], seed: int) -> Data:
    inputs = x.astype(np.float32)
    return load_tensors(inputs, y, c, concept_names=names, classes=["no", "yes"], seed=seed)


def xor(n: int = 3000, *, seed: int = 0) -> Data:
    """Two uniform numbers. A concept says that one is over a half, and the class is their XOR."""
    x = _generator(n, seed).random((n, 2))
    high = x > 0.5
    return _data(x, high[:, 0] != high[:, 1], high, ["x1 high", "x2 high"], seed)


def trig(n: int = 3000, *, task: str = "reference", seed: int = 0) -> Data:
    """Seven functions of three hidden normal numbers, whose signs are the concepts.

    Args:
        task: ``"reference"`` asks whether all three sum to more than 1, as the authors' code does.
            ``"paper"`` asks whether the first two sum to more than 0, as their text does.
    """
    check_choice("task", task, ("reference", "paper"))
    h = _generator(n, seed).normal(0, 2, (n, 3))
    waves = np.stack([np.sin(h) + h, np.cos(h) + h], axis=2).reshape(n, 6)
    x = np.hstack([waves, np.square(h).sum(1, keepdims=True)])
    y = h.sum(1) > 1 if task == "reference" else h[:, :2].sum(1) > 0
    return _data(x, y, h > 0, [f"h{i} positive" for i in (1, 2, 3)], seed)


def dot(n: int = 3000, *, seed: int = 0) -> Data:
    """The sum and difference of two plane vectors. The class is whether they point the same way.

    The concepts say whether the first points along (1, 1) and the second along (−1, −1), which is
    far from enough to tell the class.
    """
    first, second = _generator(n, seed).normal(0, 2, (2, n, 2))
    c = np.stack([first.sum(1) > 0, second.sum(1) < 0], axis=1)
    x = np.hstack([first + second, first - second])
    return _data(x, (first * second).sum(1) > 0, c, ["v1 along", "v2 against"], seed)


def write_images(data: Data, folder: Path, table: Path, overwrite: bool = False) -> Data:
    """Write fully labelled data as PNG files and a table, and return it over those files."""
    paths = [folder.absolute() / f"shape-{row:04}.png" for row in range(len(data))]
    splits = np.empty(len(data), dtype=object)
    for name, rows in data.splits.items():
        splits[rows.numpy()] = name
    columns = {"image": [path.name for path in paths], "split": splits}
    columns["label"] = [data.classes[label] for label in data.labels]
    indices = SlotLayout(data.concepts).indices(data.concept_values)
    for concept, values in zip(data.concepts, indices.T, strict=True):
        columns[concept.name] = [concept.choices[value] for value in values]
    listing = Output(table, "table of generated images", overwrite)
    for row, output in enumerate([Output(path, "picture", overwrite) for path in paths]):
        output.write(functools.partial(encode_picture, cast(Image.Image, data.inputs[row]), None))
    listing.write_text(pd.DataFrame(columns).to_csv(index=False))
    return dataclasses.replace(data, inputs=ImageFiles(paths))
