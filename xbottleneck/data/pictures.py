"""The one input that is being explained, and how it is shown."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import shape_text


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
