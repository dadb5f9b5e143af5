"""Generated images, whose concepts are known exactly."""

import numpy as np
import torch
from PIL import Image, ImageDraw

from xbottleneck.checks import check_count, check_seed
from xbottleneck.concepts import Concepts
from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.data.splits import stratified

_SHAPES = ("circle", "square", "triangle")
_COLOURS = {"blue": (40, 110, 220), "red": (205, 50, 40), "yellow": (240, 200, 40)}
_OVERSAMPLE = 3


def shapes(n: int = 3000, *, size: int = 64, seed: int = 0) -> Data:
    """One coloured shape an image, at a random place and angle on noisy grey.

    The concepts are ``shape`` and ``colour`` (categorical), and ``large`` and ``hollow`` (binary).
    The nine classes, such as "red circle", depend on the first two alone. The split is 70/10/20.

    Args:
        n: How many images.
        size: Their side, in pixels.
        seed: Seeds the images and the split.
    """
    check_count("n", n)
    check_count("size", size, 16)
    generator = np.random.default_rng(check_seed(seed))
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
    return Data(
        inputs=ImageArrays(pixels),
        labels=torch.from_numpy(labels).long(),
        concept_values=torch.tensor(
            np.hstack([np.eye(3)[shape], np.eye(3)[colour], flags])
        ).float(),
        concepts=Concepts({"shape": _SHAPES, "colour": [*_COLOURS], "large": None, "hollow": None}),
        classes=[f"{c} {s}" for c in _COLOURS for s in _SHAPES],
        splits=rows_by_split(stratified(labels, seed)),
    )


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
