"""Generated images, whose concepts are known exactly."""

import numpy as np
from PIL import Image, ImageDraw

from xbottleneck.base.checks import check_count, check_seed
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.data.splits import stratified
from xbottleneck.datasets.assembly import assemble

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
    classes = [f"{c} {s}" for c in _COLOURS for s in _SHAPES]
    concepts = {"shape": _SHAPES, "colour": [*_COLOURS], "large": None, "hollow": None}
    values = np.hstack([np.eye(3)[shape], np.eye(3)[colour], flags])
    return assemble(
        ImageArrays(pixels), labels, classes, stratified(labels, seed), concepts, values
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


def planted(n: int = 3000, *, size: int = 64, seed: int = 0) -> Data:
    """Images whose class only a small patch gives away, so that the right explanation is known.

    Each is an image of `shapes`, which has nothing to do with the class, with a square patch of a
    fifth of its side at a random place. The patch's colour is the class, and ``boxes`` says where
    it lies. A second patch, as vivid, means nothing, so that finding contrast is not enough. The
    last class, "no patch", has NaN for a box: without it, a classifier could ignore one colour and
    name it whenever it saw no other. The arguments are those of `shapes`.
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
