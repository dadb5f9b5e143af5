"""Figures with their 95% intervals."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy import stats
from torch import Tensor

_RESAMPLES = 2000


class Estimate(float):
    """A number, with the ``low`` and ``high`` ends of its 95% interval.

    ``size`` is how many values it rests on, if that is known.
    """

    low: float
    high: float
    size: int | None
    mean = property(float)

    def __new__(cls, value: float, low: float, high: float, size: int | None = None) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high, estimate.size = float(low), float(high), size
        return estimate

    @property
    def span(self) -> str:
        """The interval of a rate, in words."""
        return f"{self.low:z.0%} to {self.high:z.0%}".replace("-", "−")

    def __getnewargs__(self) -> tuple[Any, ...]:
        return float(self), self.low, self.high, self.size


def rate(hits: Tensor, counted: Tensor | None = None) -> Estimate:
    """The share of true values among the ``counted``, with Wilson's interval.

    With N×D values, those of one row may go together, as the labels of one image do. The interval
    then rests on as many independent values as would vary as much as the rows do.
    """
    counted = torch.ones_like(hits, dtype=torch.bool) if counted is None else counted
    right, sizes = (
        part.reshape(len(hits), -1).sum(1).cpu().double()
        for part in (hits.bool() & counted, counted)
    )
    total, rows = int(sizes.sum()), int((sizes > 0).sum())
    share = float(right.sum()) / total
    variance = float((right - share * sizes).square().sum()) / total**2
    size = min(share * (1 - share) / variance, total) if variance else rows
    z = stats.norm.ppf(0.975)
    centre = (size * share + z**2 / 2) / (size + z**2)
    reach = z * math.sqrt(size * share * (1 - share) + z**2 / 4) / (size + z**2)
    low, high = (0 if share == 0 else centre - reach), (1 if share == 1 else centre + reach)
    return Estimate(share, low, high, rows)


def balanced_rate(hits: Tensor, classes: Tensor) -> Estimate:
    """The mean over the classes of each one's share of true values, with a normal interval."""
    _, which, sizes = classes.unique(return_inverse=True, return_counts=True)
    right = which.bincount(hits.double())
    # With one more of each result, so that a small class with one result is not taken for certain.
    padded, value = (right + 1) / (sizes + 2), float((right / sizes).mean())
    reach = stats.norm.ppf(0.975) * float((padded * (1 - padded) / sizes).sum().sqrt()) / len(sizes)
    return Estimate(value, max(value - reach, 0), min(value + reach, 1), len(hits))


def mean(values: Tensor | Sequence[float]) -> float:
    """The mean, with Student's interval if there are two values or more."""
    array = np.asarray(values, dtype=float)
    if len(array) < 2:
        return float(array.mean())
    error = array.std(ddof=1) / math.sqrt(len(array))
    reach = stats.t.ppf(0.975, len(array) - 1) * error
    return Estimate(array.mean(), array.mean() - reach, array.mean() + reach, len(array))


def bootstrap(values: np.ndarray) -> Estimate | None:
    """The mean, with its percentile bootstrap interval. NaN is left out."""
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    if values.min() == values.max():
        return Estimate(values[0], values[0], values[0], len(values))
    found = stats.bootstrap(
        (values,), np.mean, n_resamples=_RESAMPLES, method="percentile", batch=100, rng=0
    )
    low, high = found.confidence_interval
    return Estimate(values.mean(), low, high, len(values))
