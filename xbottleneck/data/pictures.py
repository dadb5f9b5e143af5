"""The one input that is being explained, and how a picture is shown and written."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import shape_text
from xbottleneck.data.inputs import as_tensor

# A picture with no longer side keeps every pixel.
_MOST_LOSSLESS = 32


def encode_picture(picture: Image.Image, quality: int | None = 92) -> bytes:
    """A JPEG; or a PNG, if it is very small or has no ``quality``.

    It is made from the pixels alone. Pillow would carry over a file's comment and colour profile,
    which can name a patient.
    """
    bare = Image.fromarray(np.asarray(picture.convert("L" if picture.mode in "LF" else "RGB")))
    is_lossless = quality is None or max(bare.size) <= _MOST_LOSSLESS
    options = {"format": "PNG"} if is_lossless else {"format": "JPEG", "quality": quality}
    bare.save(buffer := io.BytesIO(), optimize=not is_lossless, **options)
    return buffer.getvalue()


def decode_picture(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])


def one_input(x: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    if shape is None or x.ndim != len(shape) + 1:
        return x[None]
    if len(x) != 1:
        raise DataError(
            f"explain takes one input, but this tensor has shape {shape_text(x.shape)}. "
            "Pass x[0], or use predict for a batch."
        )
    return x


def as_picture(backbone: Backbone, x: Tensor, from_pixels: bool) -> Image.Image | None:
    if x.ndim != 3:
        return None
    pixels = backbone.preprocessing.restore(x)
    is_ours = from_pixels or backbone.source.is_known
    if pixels is None or not is_ours or pixels.min() < -0.01 or pixels.max() > 1.01:
        # Not normalised with our statistics, so show it at full contrast.
        pixels = (x.float().cpu() - float(x.min())) / max(float(x.max() - x.min()), 1e-12)
    pixels = pixels if len(pixels) == 3 else pixels.mean(0, keepdim=True).expand(3, -1, -1)
    array = np.rint(pixels.clamp(0, 1).permute(1, 2, 0).numpy() * 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(array))


def crop_box(
    backbone: Backbone, item: Image.Image | Tensor, x: Tensor
) -> tuple[float, float, float, float] | None:
    if isinstance(item, Image.Image):
        return backbone.preprocessing.locate(item)
    return (0.0, 0.0, float(x.shape[3]), float(x.shape[2])) if x.ndim == 4 else None


def smoothed(maps: Tensor, share: float) -> Tensor:
    """…×H×W under a Gaussian whose deviation is a share of the shorter side. Flat stays flat."""
    deviation = share * min(maps.shape[-2:])
    for _ in range(2):
        steps = torch.arange(maps.shape[-1], device=maps.device)
        kernel = (-0.5 * ((steps[:, None] - steps) / deviation).square()).softmax(0)
        maps = (maps @ kernel.to(maps.dtype)).mT
    return maps


def blurred(x: Tensor) -> Tensor:
    """Images with their colours left, and no detail."""
    return smoothed(x, 1 / 16)


def picture_of(backbone: Backbone, item: Image.Image | Tensor) -> Any:
    """`as_picture`, for an input as a data set holds it."""
    is_image = isinstance(item, Image.Image)
    return as_picture(backbone, as_tensor(item, backbone.preprocessing), is_image)
