"""Standard preprocessing: decoding an image file, then resizing, cropping and normalising it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import (
    MAX_IMAGE_PIXELS,
    DataError,
    UsageError,
    check_choice,
    check_count,
    check_number,
)

# The key of the bit depth in a decoded image's ``info``. An image that has it is not decoded again.
# A grey image of more than 8 bits is held in floating point, from 0 to 255.
DECODED = "xbottleneck_bit_depth"

Box = tuple[float, float, float, float]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_INTERPOLATIONS = [method.name.lower() for method in Image.Resampling]
_MODES = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class Decoding:
    """The settings for reading image files. None means that a setting is not decided yet.

    Attributes:
        mode: ``"viewer"`` applies the EXIF orientation, and puts transparent images on white.
            ``"pillow"`` does neither, like ``Image.open(file).convert("RGB")``.
        bit_depth: How many bits of a 16-bit file are in use. Larger values are white.
    """

    mode: str | None = None
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_choice("decoding", self.mode, ("viewer", "pillow"))
        if self.bit_depth is not None and not 8 <= check_count("bit_depth", self.bit_depth) <= 16:
            raise UsageError(f"bit_depth must be from 8 to 16; got {self.bit_depth}.")

    def over(self, other: "Decoding") -> Self:
        """Return a copy whose undecided settings are taken from ``other``."""
        return type(self)(self.mode or other.mode, self.bit_depth or other.bit_depth)


OPEN = Decoding()
# Pillow's conversion to RGB keeps the values of a 16-bit grey file up to 255.
IMAGE_FOLDER = Decoding("pillow", 8)


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation transform, as plain values that travel with the model.

    Attributes:
        input_size: Channels, height and width of the model's input.
        mean: Subtracted from each channel, on a scale of 0 to 1.
        std: Divides each channel.
        crop_pct: The share of the resized image's side that the central crop keeps.
        crop_mode: ``"center"`` fits the short side, ``"border"`` fits the long side and pads, and
            ``"squash"`` fits both.
        interpolation: A Pillow resampling filter's name.
        channel_order: ``"rgb"``, or ``"bgr"`` as OpenCV reads files. ``mean`` and ``std`` are
            listed in this order.
    """

    input_size: tuple[int, int, int]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        channels, height, width = (check_count("input_size", n) for n in self.input_size)
        if height * width > MAX_IMAGE_PIXELS:
            raise UsageError(f"input_size is over the limit of {MAX_IMAGE_PIXELS:,} pixels.")
        object.__setattr__(self, "input_size", (channels, height, width))
        object.__setattr__(self, "mean", _per_channel("mean", self.mean, channels, -math.inf))
        object.__setattr__(self, "std", _per_channel("std", self.std, channels, 1e-6))
        object.__setattr__(self, "crop_pct", check_number("crop_pct", self.crop_pct, 0.05, 4))
        check_choice("crop_mode", self.crop_mode, ("center", "border", "squash"))
        check_choice("interpolation", self.interpolation, _INTERPOLATIONS)
        check_choice("channel_order", self.channel_order, ("rgb", "bgr"))
        if self.channel_order == "bgr" and channels != 3:
            raise UsageError(
                "The channel order 'bgr' needs a model of 3 channels, but this one takes "
                f"{channels}. Leave it out."
            )

    def updated(self, changes: Mapping[str, Any]) -> "Preprocessing":
        for name in changes:
            check_choice("A key of preprocessing", name, dataclasses.asdict(self))
        return dataclasses.replace(self, **changes)

    def swapped(self) -> "Preprocessing":
        """Return a copy with the other channel order."""
        return self.updated({"channel_order": "bgr" if self.channel_order == "rgb" else "rgb"})

    def _geometry(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the resized image's width and height, and the crop's left and top within it."""
        (width, height), (_, out_height, out_width) = size, self.input_size
        fit_width, fit_height = (math.floor(n / self.crop_pct) for n in (out_width, out_height))
        if self.crop_mode == "center" and fit_width == fit_height:
            short = min(size)
            fit_width, fit_height = int(fit_width * width / short), int(fit_height * height / short)
        elif self.crop_mode != "squash":
            side = max if self.crop_mode == "border" else min
            ratio = side(width / fit_width, height / fit_height)
            fit_width, fit_height = max(1, round(width / ratio)), max(1, round(height / ratio))
        left, top = (
            round(spare / 2) if spare >= 0 else -(-spare // 2)
            for spare in (fit_width - out_width, fit_height - out_height)
        )
        return fit_width, fit_height, left, top

    def crop_box(self, size: tuple[int, int]) -> Box:
        """Return the crop's left, top, right and bottom on an image of this width and height."""
        fit_width, fit_height, left, top = self._geometry(size)
        x, y = size[0] / fit_width, size[1] / fit_height
        return left * x, top * y, (left + self.input_size[2]) * x, (top + self.input_size[1]) * y

    def locate(self, image: Image.Image) -> Box:
        return self.crop_box(image.size)

    def __call__(self, image: Image.Image) -> Tensor:
        """Turn an image into a C×H×W tensor."""
        return torch.from_numpy(self.as_array(image)).permute(2, 0, 1)

    def as_array(self, image: Image.Image) -> np.ndarray:
        """Turn an image into an H×W×C array. It avoids torch, whose threads run the model."""
        channels, height, width = self.input_size
        if channels not in _MODES:
            raise DataError(
                f"The model takes {channels} channels, but images are read with 1 or 3. "
                "Give it tensors, through xb.load_tensors."
            )
        # A grey image is resized once, and then repeated in every channel.
        is_deep = image.mode == "F" and DECODED in image.info
        is_grey = is_deep or (image.mode == "L" and self.crop_mode != "border")
        image = image if is_grey else image.convert(_MODES[channels])
        if self.channel_order == "bgr" and not is_grey:
            image = swap_red_and_blue(image)
        resample = Image.Resampling[self.interpolation.upper()]
        fit_width, fit_height, left, top = self._geometry(image.size)
        if fit_width * fit_height > 64 * height * width and min(left, top) >= 0:
            # A long thin strip would be enlarged to a huge image only to be cropped.
            image = image.resize((width, height), resample, self.crop_box(image.size))
        else:
            # As timm does: a border has the mean colour, and any other padding is black.
            fill = tuple(round(255 * mean * (self.crop_mode == "border")) for mean in self.mean)
            resized = image.resize((fit_width, fit_height), resample)
            image = Image.new(image.mode, (width, height), fill[0] if is_grey else fill)
            image.paste(resized, (-left, -top))
        pixels = np.asarray(image).reshape(height, -1).astype(np.float32)
        pixels = pixels.repeat(channels, 1) if is_grey else pixels
        pixels /= 255
        pixels -= np.tile(np.array(self.mean, np.float32), width)
        pixels /= np.tile(np.array(self.std, np.float32), width)
        return pixels.reshape(height, width, channels)

    def restore(self, x: Tensor) -> Tensor | None:
        """Undo the normalisation of a C×H×W tensor. Return None if the channels do not match."""
        if len(x) != len(self.mean):
            return None
        mean, std = (torch.tensor(values)[:, None, None] for values in (self.mean, self.std))
        pixels = x.float().cpu() * std + mean
        return pixels.flip(0) if self.channel_order == "bgr" else pixels


def swap_red_and_blue(image: Image.Image) -> Image.Image:
    return Image.merge("RGB", image.split()[::-1])


def crop_share(crop: int, resized: int) -> float:
    """Return the ``crop_pct`` that gives exactly ``resized`` pixels after rounding down."""
    share = crop / resized
    return share if math.floor(crop / share) == resized else crop / (resized + 1e-6)


def _per_channel(
    name: str, given: float | Sequence[float], channels: int, least: float
) -> tuple[float, ...]:
    values = [check_number(name, value, least) for value in np.ravel(given).tolist()]
    if len(values) == channels:
        return tuple(values)
    # timm keeps three-channel statistics on a model built with another in_chans.
    if len(values) in (1, 3):
        return (sum(values) / len(values),) * channels
    raise UsageError(f"{name} needs one value for each of {channels} channels; got {len(values)}.")
