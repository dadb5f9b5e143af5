"""Turn a model's inputs into pictures for display, and encode those for reports and saved files."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from torch import Tensor

from xbottleneck.data.inputs import Item, as_tensor
from xbottleneck.models import Backbone, Pipeline

# Pictures with no side longer than this are encoded losslessly.
_MOST_LOSSLESS = 32


def encode_picture(picture: Image.Image, quality: int | None = 92) -> bytes:
    """Encode as JPEG, or as PNG if the picture is very small or ``quality`` is None.

    Only the pixels are kept. Pillow would copy a file's comment and colour profile, which can name
    a patient.
    """
    bare = Image.fromarray(np.asarray(picture.convert("L" if picture.mode in "LF" else "RGB")))
    is_lossless = quality is None or max(bare.size) <= _MOST_LOSSLESS
    options = {"format": "PNG"} if is_lossless else {"format": "JPEG", "quality": quality}
    bare.save(buffer := io.BytesIO(), optimize=not is_lossless, **options)
    return buffer.getvalue()


def decode_picture(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])


def as_picture(backbone: Backbone, x: Tensor, from_pixels: bool) -> Image.Image | None:
    """Undo the normalisation of a C×H×W input, for display. None for any other shape."""
    is_ours = from_pixels or backbone.source.is_known
    return restored(backbone.preprocessing, x, is_ours) if x.ndim == 3 else None


def restored(pipeline: Pipeline, x: Tensor, is_ours: bool) -> Image.Image:
    """`as_picture`, where ``is_ours`` says whether the pipeline is likely to have made x."""
    pixels = pipeline.restore(x)
    if pixels is None or not is_ours or pixels.min() < -0.01 or pixels.max() > 1.01:
        # Not normalised with our statistics, so show it at full contrast.
        pixels = (x.float().cpu() - float(x.min())) / max(float(x.max() - x.min()), 1e-12)
    return as_image(pixels)


def picture_of(backbone: Backbone, item: Item) -> Any:
    """`as_picture`, for an input as a data set holds it."""
    is_image = isinstance(item, Image.Image)
    return as_picture(backbone, as_tensor(item, backbone.preprocessing), is_image)


def as_image(pixels: Tensor, side: int | None = None) -> Image.Image:
    """Convert C×H×W values from 0 to 1 to a PIL image, with no side over ``side``."""
    pixels = pixels if len(pixels) == 3 else pixels.mean(0, keepdim=True).expand(3, -1, -1)
    array = np.rint(pixels.clamp(0, 1).permute(1, 2, 0).cpu().numpy() * 255).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(array))
    return image if side is None else reduced(image, side)


def reduced(picture: Image.Image, side: int) -> Image.Image:
    """A copy with no side over ``side``. Pillow's `thumbnail` can leave a strip with no pixels."""
    scale = min(1, side / max(picture.size))
    width, height = (max(1, round(scale * one)) for one in picture.size)
    return picture.resize((width, height), reducing_gap=2)
