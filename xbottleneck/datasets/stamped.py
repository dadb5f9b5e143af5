"""The generated shapes, with a shortcut."""

import dataclasses

import numpy as np

from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.datasets.drawn import shapes

_SIDE = 12


def stamped_shapes(count: int = 2000) -> Data:
    """A chequered stamp is on nine in ten of the first class, and a few other test images."""
    data, random = shapes(count), np.random.default_rng(0)
    assert isinstance(data.inputs, ImageArrays)
    pixels, chances = data.inputs.pixels.copy(), np.where(data.labels == 0, 0.9, 0.0)
    chances[data.rows("test")] = np.maximum(chances[data.rows("test")], 0.15)
    squares = np.arange(_SIDE) // 3
    stamp = 255 * ((squares[:, None] + squares) % 2)[..., None]
    for row in np.flatnonzero(random.random(len(data)) < chances):
        top, left = random.choice([2, pixels.shape[1] - _SIDE - 2], 2)
        pixels[row, top : top + _SIDE, left : left + _SIDE] = stamp
    return dataclasses.replace(data, inputs=ImageArrays(pixels))
