"""Mending a model's concept labels with a person's labels of a few images.

Each slot's model label is first shifted and scaled to fit the person's, which discards words that
say nothing. What it still gets wrong is then carried over to the images that look alike, by kernel
ridge regression on the backbone's features. The class is not used: a concept that is looked up from
the class would explain nothing.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.seeding import sample
from xbottleneck.data.schema import SlotLayout

_MOST_TEACHERS = 1000
# Each pair is tried, and judged by leaving out one labelled image at a time.
_SHARPNESS, _RIDGE = (1.0, 3.0, 6.0), (0.03, 0.3, 3.0)
# How many images' worth of belief there is in the model's labels as they stand.
_PRIOR = 2.0
_MOST_STRETCH = 4.0


def calibrated(
    layout: SlotLayout, given: Tensor, guessed: Tensor, features: Tensor, is_teacher: Tensor
) -> Tensor:
    """N×k labels: a person's where ``given`` has them, and elsewhere the mended ``guessed``.

    Args:
        features: N×D, standardised.
        is_teacher: N: whose labels may be learnt from. The rest are kept for checking.
    """
    teachers = (is_teacher & ~given.isnan().all(1)).nonzero().flatten()
    teachers, values = sample(teachers, _MOST_TEACHERS, 0), guessed.clone()
    unit_features = functional.normalize(features, dim=1)
    known = (~given[teachers].isnan() & ~guessed[teachers].isnan()).T
    masks, kinds = known.unique(dim=0, return_inverse=True) if len(teachers) else ((), known)
    for kind, mask in enumerate(masks):
        rows, slots = teachers[mask], kinds == kind
        if len(rows) > 1:
            values[:, slots] = _mended(
                given[rows][:, slots], guessed[:, slots], unit_features, rows
            )
    values = values.clamp(1e-3, 1 - 1e-3)
    values = values.where(~layout.exclusive, values / layout.total(values)[:, layout.owner])
    return given.where(~given.isnan(), values)


def _mended(truth: Tensor, guessed: Tensor, unit_features: Tensor, rows: Tensor) -> Tensor:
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
    mended = start + (sharpness * (cosines - 1)).exp() @ weights
    # Regression shrinks all labels to their mean, and a rare value would then never be taught.
    stretch = (truth.std(0) / mended.std(0).clamp(min=1e-3)).clamp(1, _MOST_STRETCH)
    return mended.mean(0) + (mended - mended.mean(0)) * stretch
