"""Locating an argument in the image.

A deep network's last feature map can misplace evidence. A CNN spreads a small patch over its whole
receptive field, and a transformer can copy it into any token. So an argument's map is its feature's
map multiplied by a map of the pixels that raise the classifier's logit for its claim. That second
map comes from integrated gradients, with a flat image of the mean colour as the baseline.
"""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.data.filters import smoothed
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.methods import captum

_STEPS = 8
_STEPS_AT_ONCE = 2
# The smoothing's standard deviation, as a fraction of the image's shorter side.
_BLUR = 1 / 28
_FLOOR = 0.25


def unit_range(maps: Tensor) -> Tensor:
    """Each of …×H×W maps, scaled to 0..1. A flat one becomes zero."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)


def unit_mass(maps: Tensor) -> Tensor:
    maps = unit_range(maps)
    return maps / maps.sum((-2, -1), keepdim=True).clamp(min=1)


def upsampled(grids: Tensor, x: Tensor) -> Tensor:
    """t×h×w feature maps at the size of a 1×C×H×W input, in 0..1."""
    return unit_range(functional.interpolate(grids[None].float(), x.shape[2:], mode="bilinear")[0])


def traced(classifier: FrozenClassifier, x: Tensor, claims: Tensor, grids: Tensor) -> Tensor:
    """t×H×W maps in 0..1, for t arguments about one 1×C×H×W input, from their t×h×w own maps."""
    distinct, positions = claims.unique(return_inverse=True)
    each = [_integrated_gradients(classifier, x, one, None, _STEPS) for one in distinct.tolist()]
    raising = torch.cat(each).relu()
    support = smoothed(raising, _BLUR)[positions]
    # A token's position says little about where its evidence is, so its map counts for less.
    floor = 0.25 if classifier.backbone.require_tap(x).layout == "NLC" else 0.02
    own = upsampled(grids, x)
    is_flat = support.amax((1, 2), keepdim=True) == 0
    return torch.where(is_flat, own, unit_range(support * (floor + own)))


def sharpened(
    classifier: FrozenClassifier, x: Tensor, sides: tuple[int, int], grids: Tensor
) -> Tensor:
    """`traced` for patterns: within each map, highlight the pixels that change the margin."""
    own = upsampled(grids, x)
    if classifier.backbone.require_tap(x).earlier:
        return own  # a class-token transformer's evidence is already traced through every block
    moving = _integrated_gradients(classifier, x, *sides, _STEPS_AT_ONCE).abs()
    return unit_range(own * (_FLOOR + unit_range(smoothed(moving, _BLUR))))


def _integrated_gradients(
    classifier: FrozenClassifier, x: Tensor, own: int, other: int | None, steps: int
) -> Tensor:
    """1×H×W: what each pixel adds to one logit's lead over another, or over the mean logit."""

    def lead(path: Tensor) -> Tensor:
        logits = classifier.logits(path)
        return logits[:, own] - (logits.mean(1) if other is None else logits[:, other])

    method, flat = captum().IntegratedGradients(lead), x.mean((2, 3), keepdim=True).expand_as(x)
    found = method.attribute(x, flat, None, None, steps, "riemann_middle", _STEPS_AT_ONCE)
    return found.detach().float().sum(1).nan_to_num(0, 0, 0)
