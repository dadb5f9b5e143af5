"""Blur, upsample and inpaint batches of images and masks."""

import torch
from torch import Tensor
from torch.nn import functional


def smoothed(maps: Tensor, share: float) -> Tensor:
    """Gaussian blur of …×H×W maps, with sigma as a share of the shorter side. Flat stays flat."""
    deviation = share * min(maps.shape[-2:])
    for _ in range(2):
        steps = torch.arange(maps.shape[-1], device=maps.device)
        kernel = (-0.5 * ((steps[:, None] - steps) / deviation).square()).softmax(0)
        maps = (maps @ kernel.to(maps.dtype)).mT
    return maps


def blurred(x: Tensor) -> Tensor:
    """Blur images so that they keep their colours and lose their detail."""
    return smoothed(x, 1 / 16)


def enlarged(masks: Tensor, x: Tensor) -> Tensor:
    """Upsample B×h×w masks to B×1×H×W weights at the size of the batch ``x``."""
    return functional.interpolate(masks[:, None].to(x), x.shape[-2:], mode="nearest-exact")


def filled(x: Tensor, holes: Tensor) -> Tensor:
    """Fill B×1×H×W holes with the colours around them. A flat patch would itself be a mark."""
    kept = 1 - holes.float()
    usual = (x * kept).sum((2, 3), keepdim=True) / kept.sum((2, 3), keepdim=True).clamp(min=1)
    fill = (smoothed(x * kept, 1 / 16) + 1e-3 * usual) / (smoothed(kept, 1 / 16) + 1e-3)
    return fill.lerp(x.float(), kept).to(x)
