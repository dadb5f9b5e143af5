"""Figures with their 95% intervals."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import stats
from torch import Tensor


class Estimate(float):
    """A number, with the ``low`` and ``high`` ends of its 95% interval."""

    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    def __getnewargs__(self) -> tuple[float, float, float]:  # type: ignore[override]
        return float(self), self.low, self.high


def rate(hits: Tensor) -> Estimate:
    """The share of true values, with Wilson's interval."""
    count = int(hits.sum())
    low, high = stats.binomtest(count, len(hits)).proportion_ci(method="wilson")
    return Estimate(count / len(hits), low, high)


def mean(values: Tensor | Sequence[float]) -> float:
    """The mean, with Student's interval if there are two values or more."""
    array = np.asarray(values, dtype=float)
    if len(array) < 2:
        return float(array.mean())
    error = array.std(ddof=1) / math.sqrt(len(array))
    reach = stats.t.ppf(0.975, len(array) - 1) * error
    return Estimate(array.mean(), array.mean() - reach, array.mean() + reach)
