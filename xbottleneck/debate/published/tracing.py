"""Locating a distilled judge's argument in the image.

A deep network's last feature map can misplace evidence. A CNN spreads a small patch over its whole
receptive field, and a transformer can copy it into any token. So an argument's map is its feature's
map multiplied by a map of the pixels that raise the classifier's logit for its claim. That second
map comes from integrated gradients, with a flat image of the mean colour as the baseline.
"""

import torch
from torch import Tensor

from xbottleneck.data.filters import smoothed, unit_range
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.methods import captum
from xbottleneck.saliency.request import enlarged_grid

_STEPS = 8
_STEPS_AT_ONCE = 2
# The smoothing's standard deviation, as a fraction of the image's shorter side.
_BLUR = 1 / 28


def traced(classifier: FrozenClassifier, x: Tensor, claims: Tensor, grids: Tensor) -> Tensor:
    """t×H×W maps in 0..1, for t arguments about one 1×C×H×W input, from their t×h×w own maps."""
    distinct, positions = claims.unique(return_inverse=True)
    each = [_integrated_gradients(classifier, x, one) for one in distinct.tolist()]
    raising = torch.cat(each).relu()
    support = smoothed(raising, _BLUR)[positions]
    # A token's position says little about where its evidence is, so its map counts for less.
    floor = 0.25 if classifier.backbone.require_tap(x).layout == "NLC" else 0.02
    own = unit_range(enlarged_grid(grids, x))
    is_flat = support.amax((1, 2), keepdim=True) == 0
    return torch.where(is_flat, own, unit_range(support * (floor + own)))


def _integrated_gradients(classifier: FrozenClassifier, x: Tensor, own: int) -> Tensor:
    """1×H×W: what each pixel adds to one logit's lead over the mean logit."""

    def lead(path: Tensor) -> Tensor:
        logits = classifier.logits(path)
        return logits[:, own] - logits.mean(1)

    method, flat = captum().IntegratedGradients(lead), x.mean((2, 3), keepdim=True).expand_as(x)
    found = method.attribute(x, flat, None, None, _STEPS, "riemann_middle", _STEPS_AT_ONCE)
    return found.detach().float().sum(1).nan_to_num(0, 0, 0)
