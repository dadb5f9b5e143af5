"""Calibrating model-labelled concepts with a person's labels of a few images.

Each slot's values are first shifted and scaled to fit the person's labels, which discards
uninformative words. Kernel ridge regression on the backbone's features then carries the remaining
errors over to similar images. The class is not used, since a concept that is looked up from the
class would explain nothing.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.seeding import sample
from xbottleneck.data.schema import SlotLayout

_MOST_LABELLED = 1000
# Each pair is tried, and judged by leaving out one labelled image at a time.
_SHARPNESS, _RIDGE = (1.0, 3.0, 6.0), (0.03, 0.3, 3.0)
# The weight of the uncalibrated labels as a prior, in images.
_PRIOR = 2.0
_MOST_STRETCH = 4.0


def calibrated(
    layout: SlotLayout, given: Tensor, guessed: Tensor, features: Tensor, is_training: Tensor
) -> Tensor:
    """N×k labels: a person's where ``given`` has them, and elsewhere the calibrated ``guessed``.

    Args:
        features: N×D, standardised.
        is_training: N: the rows whose labels may be learned from. The rest are held out.
    """
    labelled = (is_training & ~given.isnan().all(1)).nonzero().flatten()
    labelled, values = sample(labelled, _MOST_LABELLED, 0), guessed.clone()
    unit_features = functional.normalize(features, dim=1)
    known = (~given[labelled].isnan() & ~guessed[labelled].isnan()).T
    masks, kinds = known.unique(dim=0, return_inverse=True) if len(labelled) else ((), known)
    for kind, mask in enumerate(masks):
        rows, slots = labelled[mask], kinds == kind
        if len(rows) > 1:
            values[:, slots] = _calibrated_slots(
                given[rows][:, slots], guessed[:, slots], unit_features, rows
            )
    values = values.clamp(1e-3, 1 - 1e-3)
    values = values.where(~layout.exclusive, values / layout.total(values)[:, layout.owner])
    return given.where(~given.isnan(), values)


def _calibrated_slots(
    truth: Tensor, guessed: Tensor, unit_features: Tensor, rows: Tensor
) -> Tensor:
    own, count = guessed[rows], len(rows)
    spread, miss = own - own.mean(0), truth - truth.mean(0)
    weight = _PRIOR * spread.square().mean() + 1e-9
    usual = ((spread * miss).sum() + weight) / (spread.square().sum() + weight)
    slope = ((spread * miss).sum(0) + 5 * weight * usual) / (spread.square().sum(0) + 5 * weight)
    level = (truth.sum(0) + _PRIOR * own.mean(0)) / (count + _PRIOR)
    start = level + slope.clamp(min=0) * (guessed - own.mean(0))
    left, cosines = truth - start[rows], unit_features @ unit_features[rows].T

    def solved(sharpness: float, ridge: float) -> tuple[float, float, Tensor]:
        inverse = ((sharpness * (cosines[rows] - 1)).exp() + ridge * torch.eye(count)).inverse()
        weights = inverse @ left
        return float((weights / inverse.diag()[:, None]).square().sum()), sharpness, weights

    trials = itertools.starmap(solved, itertools.product(_SHARPNESS, _RIDGE))
    _, sharpness, weights = min(trials, key=lambda trial: trial[0])
    fitted = start + (sharpness * (cosines - 1)).exp() @ weights
    # Regression shrinks all labels to their mean, and a rare value would then never be learned.
    stretch = (truth.std(0) / fitted.std(0).clamp(min=1e-3)).clamp(1, _MOST_STRETCH)
    return fitted.mean(0) + (fitted - fitted.mean(0)) * stretch
