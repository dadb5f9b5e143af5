"""The crops that show a pattern. They are cut from the images, or read from a saved audit."""

import math
from collections.abc import Mapping
from typing import NamedTuple, cast

from PIL import Image
from torch import Tensor

from xbottleneck.data.inputs import Inputs, as_picture, as_tensor, decode_picture, encode_picture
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
        width, height = self.inputs.size(spot.row) if seen else self._picture(spot.row).size
        left, top, right, bottom = seen or (0, 0, width, height)
        side = CROP * min(abs(right - left), abs(bottom - top))

        def span(first: float, last: float, share: float, limit: int) -> tuple[int, int]:
            low, high = max(min(first, last), 0), min(max(first, last), limit)
            start = math.floor(
                max(min(first + share * (last - first) - side / 2, high - side), low)
            )
            return start, min(start + math.ceil(side), limit)

        (x0, x1), (y0, y1) = span(left, right, spot.x, width), span(top, bottom, spot.y, height)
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
