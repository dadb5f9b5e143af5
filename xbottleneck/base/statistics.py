"""Every interval, test and correction for several tests.

Images of one patient or lesion are not independent. Where a function takes ``units``, that is a
number for each value, and values with the same number count together. `Data.units` gives them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import stats
from torch import Tensor

_RESAMPLES = 2000
# The chance that the truth lies beyond one end of a 95% interval.
TAIL = 0.025
# A few units may agree by luck, so this many are imagined whose values all go together.
_IMAGINED_UNITS = 2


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


def effective_size(values: Tensor, *units: Tensor) -> float:
    """How many independent values would have a mean as certain as that of these shares or signs.

    It lies between the number of units and the number of values. Several ``units`` are crossed, as
    the hosts and the donors of swaps are.
    """
    gaps = values.cpu().double() - values.cpu().double().mean()
    effect, largest = 1.0, 1.0
    for own in units:
        which, sizes = own.cpu().unique(return_inverse=True, return_counts=True)[1:]
        usual = float(sizes.square().sum()) / len(gaps)
        together = float(which.bincount(gaps).square().sum()) + _IMAGINED_UNITS * usual**2
        apart = float(gaps.square().sum()) + _IMAGINED_UNITS * usual
        effect, largest = effect + max(together / apart - 1, 0), max(largest, usual)
    return len(gaps) / min(effect, largest)


def share_bounds(share: float, size: float, tail: float = TAIL) -> tuple[float, float]:
    """Clopper and Pearson's. The truth lies beyond each with a chance of at most ``tail``."""
    hits, misses = share * size, (1 - share) * size
    low = stats.beta.ppf(tail, hits, misses + 1) if share > 0 else 0
    high = stats.beta.isf(tail, hits + 1, misses) if share < 1 else 1
    return float(low), float(high)


def rate(hits: Tensor, counted: Tensor | None = None, units: Tensor | None = None) -> Estimate:
    """The share of true values among the ``counted``.

    With N×D values, those of one row may go together, as the labels of one image do.
    """
    hits = hits.cpu().reshape(len(hits), -1)
    counted = torch.ones_like(hits) if counted is None else counted.cpu().reshape(hits.shape)
    rows, columns = counted.nonzero(as_tuple=True)
    values = hits[rows, columns].bool()
    share, size = float(values.double().mean()), effective_size(values, _of_rows(units, rows))
    return Estimate(share, *share_bounds(share, size), len(rows.unique()))


def _of_rows(units: Tensor | None, rows: Tensor) -> Tensor:
    return rows if units is None else units.cpu()[rows]


class Paired(NamedTuple):
    """How much more often one thing happens than another, to the same images.

    Attributes:
        gained: The share of the images to which only the first happens.
        lost: The share to which only the second happens.
        size: Their effective number.
    """

    gained: float
    lost: float
    size: float

    @classmethod
    def of(cls, first: Tensor, second: Tensor, *units: Tensor) -> Self:
        signs = first.double() - second.double()
        shares = (float((signs == sign).double().mean()) for sign in (1, -1))
        return cls(next(shares), next(shares), effective_size(signs, *units))

    def bounds(self, tail: float = TAIL) -> tuple[float, float]:
        """Those of the two shares, combined by Zou and Donner's method (MOVER)."""
        gained, lost, size = self
        first, second = (share_bounds(one, size, tail) for one in (gained, lost))
        # An image that is gained cannot be lost, so the two shares err in opposite ways.
        link = math.sqrt(gained * lost / max((1 - gained) * (1 - lost), 1e-12))
        down, up = (
            math.sqrt(a**2 + b**2 + 2 * link * a * b)
            for a, b in (
                (gained - first[0], second[1] - lost),
                (first[1] - gained, lost - second[0]),
            )
        )
        return max(gained - lost - down, -1), min(gained - lost + up, 1)

    def estimate(self, count: int | None = None, tail: float = TAIL) -> Estimate:
        return Estimate(self.gained - self.lost, *self.bounds(tail), count)


def gap_bounds(
    first: tuple[float, float], second: tuple[float, float], tail: float
) -> tuple[float, float]:
    """Of one share minus another that is of other images. Each comes with its effective size."""
    (a, b), (c, d) = (share_bounds(*one, tail) for one in (first, second))
    p, q = first[0], second[0]
    return p - q - math.hypot(p - a, d - q), p - q + math.hypot(b - p, q - c)


def difference(first: Estimate, second: Estimate, tests: int = 1) -> Estimate:
    """Of two independent figures, from their intervals. It is one of so many that are looked at."""
    scale, gap = stats.norm.isf(corrected(TAIL, tests)) / stats.norm.isf(TAIL), first - second
    down = math.hypot(first - first.low, second.high - second)
    up = math.hypot(first.high - first, second - second.low)
    return Estimate(gap, gap - scale * down, gap + scale * up)


def corrected(tail: float, *counts: int) -> float:
    """Bonferroni's: the chance of an error that each of so many tests, or looks at one, may have."""
    return tail / max(math.prod(counts), 1)


def looks(first: int, count: int) -> list[int]:
    """The sizes at which a test that may stop early is judged. They double up to ``count``."""
    sizes = (first * 2**step for step in range(count.bit_length()))
    # A look just before the last would cost as much certainty as any other, and save little.
    return [*(size for size in sizes if 3 * size <= 2 * count), count]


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
