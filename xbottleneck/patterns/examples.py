"""The crops that show a pattern. They are cut from the images, or read from a saved audit."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image
from torch import Tensor

from xbottleneck.data.inputs import Inputs, as_tensor
from xbottleneck.data.pictures import as_picture, decode_picture, encode_picture
from xbottleneck.models import Backbone
from xbottleneck.models.preprocessing import Box as InputBox

Box = tuple[int, int, int, int]

# A crop's side, as a share of the shorter side of the model's input.
CROP = 0.36
# The range of a displayed crop's longer side, in pixels.
_LEAST_SHOWN, _MOST_SHOWN = 96, 256


class Spot(NamedTuple):
    """A point of one image, as shares of the model's input from its left and its top."""

    row: int
    x: float
    y: float


def shown(crop: Image.Image, least: int = _LEAST_SHOWN, most: int = _MOST_SHOWN) -> Image.Image:
    longest = max(crop.size)
    side = min(max(longest, least), most)
    return crop.resize((-(-crop.width * side // longest), -(-crop.height * side // longest)))


def box_around(centre: np.ndarray, sides: Any, low: Any = 0, high: Any = 1) -> np.ndarray:
    """The left, top, right and bottom of a box around a point, shifted to lie within the limits."""
    corner = np.maximum(np.minimum(centre - sides / 2, high - sides), low)
    return np.concatenate([corner, corner + sides])


class ImageSource:
    """Cuts crops from the data's images on demand, so an audit holds no image in memory."""

    def __init__(self, inputs: Inputs, backbone: Backbone) -> None:
        self.inputs, self._backbone = inputs, backbone
        self._boxes: dict[int, InputBox | None] = {}

    def __deepcopy__(self, memo: object) -> "ImageSource":
        return self

    def _input_box(self, row: int) -> InputBox | None:
        if row not in self._boxes:
            self._boxes[row] = self.inputs.input_box(row, self._backbone.preprocessing)
        return self._boxes[row]

    def _picture(self, row: int) -> Image.Image:
        """The original image, or the model's input if the preprocessing rotates or warps it."""
        item = self.inputs[row]
        if isinstance(item, Tensor) or self._input_box(row) is None:
            x = as_tensor(item, self._backbone.preprocessing)
            return cast(Image.Image, as_picture(self._backbone, x, x is not item))
        return item

    def box(self, spot: Spot) -> Box:
        """A square around a spot, within both the image and the part that the model saw."""
        seen = self._input_box(spot.row)
        size = self.inputs.size(spot.row) if seen else self._picture(spot.row).size
        first, last = corners = np.array(seen or (0, 0, *size), float).reshape(2, 2)
        side, centre = CROP * abs(last - first).min(), first + (last - first) * (spot.x, spot.y)
        box = box_around(centre, side, corners.min(0).clip(min=0), corners.max(0).clip(max=size))
        x0, y0 = map(math.floor, box[:2])
        x1, y1 = min(x0 + math.ceil(side), size[0]), min(y0 + math.ceil(side), size[1])
        return x0, y0, x1, y1

    def crop(self, spot: Spot) -> Image.Image:
        return shown(self._picture(spot.row).crop(self.box(spot)).convert("RGB"), 1)

    def file(self, spot: Spot) -> bytes:
        return encode_picture(self.crop(spot))


class KeptCrops:
    """The crops of a saved audit: each spot's box and compressed file."""

    def __init__(self, kept: Mapping[Spot, tuple[Box, bytes]]) -> None:
        self._kept = kept

    def box(self, spot: Spot) -> Box:
        return self._kept[spot][0]

    def crop(self, spot: Spot) -> Image.Image:
        return decode_picture(self.file(spot))

    def file(self, spot: Spot) -> bytes:
        return self._kept[spot][1]
