"""Every confidence interval, significance test and correction for multiple comparisons.

Images of one patient or lesion are not independent. The ``units`` argument gives each value's
cluster, such as its patient, as an integer. `Data.units` provides them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

# The probability that the true value lies beyond one end of a 95% interval.
TAIL = 0.025
# A few units may look independent by luck, so this many perfectly correlated ones are added.
_IMAGINED_UNITS = 2
# The sign-flip test is exact up to this many sign patterns. Beyond that, it samples this many.
_SIGN_PATTERNS = 2**14
_RESAMPLES = 30
# In cross-validation two neighbours predict each other, so their errors come in pairs.
_CROSS_VALIDATION = 2

Values = Tensor | np.ndarray | Sequence[float]
# The lowest and highest possible values.
Limits = tuple[float, float]
UNLIMITED = (-math.inf, math.inf)


class Estimate(float):
    """A number, with the ``low`` and ``high`` ends of its 95% confidence interval.

    ``size`` is the sample size, if that is known.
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
        """The interval of a rate as text, such as "28% to 56%"."""
        return f"{self.low:z.0%} to {self.high:z.0%}"

    def __getnewargs__(self) -> tuple[Any, ...]:
        return float(self), self.low, self.high, self.size


def effective_size(values: Tensor, *units: Tensor) -> float:
    """Estimate the effective sample size of clustered values, which are proportions or signs.

    It lies between the number of units and the number of values. Several ``units`` are treated as
    crossed factors, such as the hosts and the donors of swaps.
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
    """Return the Clopper-Pearson interval of a proportion, with ``tail`` beyond each end."""
    hits, misses = share * size, (1 - share) * size
    # stats.beta.ppf gives the same quantiles, but is far slower.
    low = special.betaincinv(hits, misses + 1, tail) if share > 0 else 0
    high = special.betainccinv(hits + 1, misses, tail) if share < 1 else 1
    return float(low), float(high)


def rate(hits: Tensor, counted: Tensor | None = None, units: Tensor | None = None) -> Estimate:
    """Estimate the proportion of true values among the ``counted``.

    With N×D values, each row is treated as a cluster, like the labels of one image.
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
    """The difference between the rates of two events on the same images.

    Attributes:
        gained: The proportion of images with only the first event.
        lost: The proportion of images with only the second event.
        size: The effective number of images.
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
        """Combine the intervals of the two proportions by Zou and Donner's method (MOVER)."""
        gained, lost, size = self
        first, second = (share_bounds(one, size, tail) for one in (gained, lost))
        # An image cannot be both gained and lost, so the two proportions are negatively correlated.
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
    """Bound the difference of two independent proportions, each given with its effective size."""
    (a, b), (c, d) = (share_bounds(*one, tail) for one in (first, second))
    p, q = first[0], second[0]
    return p - q - math.hypot(p - a, d - q), p - q + math.hypot(b - p, q - c)


def difference(first: Estimate, second: Estimate, tests: int = 1) -> Estimate:
    """Subtract independent estimates, with Bonferroni's correction for ``tests`` comparisons."""
    scale, gap = stats.norm.isf(corrected(TAIL, tests)) / stats.norm.isf(TAIL), first - second
    down = math.hypot(first - first.low, second.high - second)
    up = math.hypot(first.high - first, second - second.low)
    return Estimate(gap, gap - scale * down, gap + scale * up)


def corrected(tail: float, *counts: int) -> float:
    """Apply Bonferroni's correction: divide ``tail`` by the product of the numbers of tests."""
    return tail / max(math.prod(counts), 1)


def looks(first: int, count: int) -> list[int]:
    """List the sample sizes at which a sequential test may stop. They double up to ``count``."""
    sizes = (first * 2**step for step in range(count.bit_length()))
    # An interim look just before the last one would cost as much power as any, and save little.
    return [*(size for size in sizes if 3 * size <= 2 * count), count]


def balanced_rate(
    hits: Tensor,
    classes: Tensor,
    units: Tensor | None = None,
    tail: float = TAIL,
    is_cross_validated: bool = False,
) -> Estimate:
    """Estimate the mean over the classes of each class's rate, such as a balanced accuracy.

    Each end is the wider of two bounds. The classes' own intervals, combined by MOVER, suit a rare
    class. The interval of one weighted rate suits many small classes, and units that span classes.
    """
    hits, units = hits.cpu().double(), _of_rows(units, torch.arange(len(hits)))
    members = classes.cpu() == classes.cpu().unique()[:, None]
    shares = np.array([float(hits[own].mean()) for own in members])
    inflation = _CROSS_VALIDATION if is_cross_validated else 1
    sizes = np.array([effective_size(hits[own], units[own]) for own in members]) / inflation
    ends = np.array([share_bounds(*one, tail) for one in zip(shares, sizes, strict=True)])
    down, up = np.linalg.norm(ends - shares[:, None], axis=0) / len(shares)
    size = min(len(sizes) ** 2 / (1 / sizes).sum(), effective_size(hits, units) / inflation)
    low, high = share_bounds(value := float(shares.mean()), size, tail)
    return Estimate(value, min(low, value - down), max(high, value + up), len(hits))


def worst_gain(groups: Sequence[tuple[Tensor, Tensor]], tail: float = TAIL) -> Estimate:
    """Estimate the gain in worst-group accuracy, when the worst group is not known in advance.

    The gain is at least d if every group afterwards lies d above some group before. The lower end
    therefore compares each group afterwards with all groups before, with Bonferroni's correction.
    The upper end does the reverse.

    Args:
        groups: For each group, a 2×n tensor of correctness before and after, and the n units.
    """
    tail = corrected(tail, len(groups))
    shares = np.array([hits.double().mean(1).tolist() for hits, _ in groups])
    ends = np.array(
        [
            [
                share_bounds(float(one.double().mean()), effective_size(one, units), tail)
                for one in hits
            ]
            for hits, units in groups
        ]
    )
    down, up = np.abs(ends - shares[..., None]).transpose(2, 1, 0)
    # Rows are the groups afterwards and columns the groups before. The bounds are `gap_bounds`'s.
    gaps = shares[:, 1, None] - shares[:, 0]
    lows, highs = gaps - np.hypot(down[1, :, None], up[0]), gaps + np.hypot(up[1, :, None], down[0])
    for at, ((before, after), units) in enumerate(groups):
        lows[at, at], highs[at, at] = Paired.of(after, before, units).bounds(tail)
    return Estimate(np.diff(shares.min(0))[0], lows.max(1).min(), highs.min(0).max())


def _by_unit(values: Values, units: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the values as an array, and the index of each one's unit."""
    array = np.asarray(values, dtype=float)
    return array, np.unique(_of_rows(units, torch.arange(len(array))), return_inverse=True)[1]


def mean(values: Values, units: Tensor | None = None, tail: float = TAIL) -> float:
    """Return the mean, as an `Estimate` with Student's interval if there are two units or more.

    Use it for roughly normal values, such as the scores of several seeds. The variance is
    cluster-robust, with Bell and McCaffrey's correction for the sizes of the units.
    """
    array, which = _by_unit(values, units)
    if len(shares := np.bincount(which) / len(array)) < 2:
        return float(array.mean())
    sums = np.bincount(which, array - array.mean()) / len(array)
    freedom = max(1 / np.square(shares).sum() - 1, 1)
    reach = stats.t.isf(tail, freedom) * math.sqrt((sums**2 / (1 - shares)).sum())
    return Estimate(array.mean(), array.mean() - reach, array.mean() + reach, len(array))


def ratio(above: Tensor, below: Tensor, first: Tensor, second: Tensor) -> Estimate | None:
    """Estimate a ratio of two means by the delta method, over two crossed kinds of unit.

    The result is None unless the denominator is positive, and each kind has two units or more.
    """
    above, below = above.cpu().double(), below.cpu().double()
    counts = [len(units.unique()) for units in (first, second)]
    if not below.mean() > 0 or min(counts) < 2:
        return None
    value = float(above.mean() / below.mean())
    errors = (above - value * below) / below.mean()
    shared = [units for units, n in zip((first, second), counts, strict=True) if n < len(errors)]
    reach = math.hypot(*(cast(Estimate, mean(errors, units)).high for units in shared or [first]))
    return Estimate(value, value - reach, value + reach, len(errors))


def skewed_mean(
    values: Values, units: Tensor | None = None, limits: Limits = UNLIMITED
) -> Estimate:
    """Estimate the mean of values with any distribution, such as a score for each image.

    A sample may have missed the rare values that move the mean. Each end therefore allows for one
    more unit at that limit (Gaffke, 2005). For values of 0 and 1, this is the Clopper-Pearson
    interval. Without a limit, the extra unit lies as far from the mean as the furthest value.
    """
    array, which = _by_unit(values, units)
    if limits in ((0, 1), UNLIMITED) and np.isin(array, (0, 1)).all():
        return rate(torch.from_numpy(array), units=units)
    imagined = np.where(np.isfinite(limits), limits, _beyond(array))
    return _with_imagined(array, which, imagined, limits, TAIL)


def mean_difference(
    gaps: Values, units: Tensor | None = None, most: float = math.inf, tail: float = TAIL
) -> Estimate:
    """Estimate the mean of paired differences, as `skewed_mean` does.

    ``most`` is the largest possible difference. Real ones are often far smaller, so the extra units
    follow the sample. If ``most`` is finite, they also allow for the largest one changing sign.
    """
    array, which = _by_unit(gaps, units)
    low, high = _beyond(array)
    if math.isfinite(most) or np.isin(array, (-1, 0, 1)).all():
        largest = np.abs(array).max() or (most if math.isfinite(most) else 1)
        low, high = max(min(low, -largest), -most), min(max(high, largest), most)
    return _with_imagined(array, which, np.array([low, high]), (-most, most), tail)


def _beyond(array: np.ndarray) -> np.ndarray:
    return array.mean() + np.array([-1, 1]) * np.abs(array - array.mean()).max()


def _with_imagined(
    array: np.ndarray, which: np.ndarray, imagined: np.ndarray, limits: Limits, tail: float
) -> Estimate:
    """Approximate the mean's quantiles under Dirichlet weights, from its first three moments."""
    value, units = float(array.mean()), torch.from_numpy(which)
    if not which.any():
        return Estimate(value, min(limits[0], value), max(limits[1], value), len(array))
    size = effective_size(torch.from_numpy(array / (np.ptp(array) or 1)), units)
    weights = np.append(np.full(len(array), size / len(array)), 1) / (size + 1)
    both = np.column_stack([np.tile(array, (2, 1)), imagined])
    gaps = both - (centres := both @ weights)[:, None]
    errors = np.sqrt(gaps**2 @ weights / (size + 2))
    skews = 2 * (gaps**3 @ weights) / ((size + 2) * (size + 3) * np.maximum(errors, 1e-100) ** 3)
    low, high = centres + errors * stats.pearson3.ppf([tail, 1 - tail], skews)
    # With few units the variance is itself uncertain, which Student's interval allows for.
    if isinstance(student := mean(array, units, tail), Estimate):
        low, high = min(low, student.low), max(high, student.high)
    return Estimate(
        value, min(max(low, limits[0]), value), max(min(high, limits[1]), value), len(array)
    )


def sign_flip_test(gaps: Values, units: Tensor | None = None) -> float:
    """Return the two-sided p-value of paired differences, by flipping each unit's sign."""
    array, which = _by_unit(gaps, units)
    sums, totals, random = np.bincount(which, array), np.zeros(1), np.random.default_rng(0)
    # scipy's permutation_test does the same, but takes seconds for a table of differences.
    for one in sums[sums != 0]:
        if len(totals) < _SIGN_PATTERNS:
            totals = np.concatenate([totals + one, totals - one])
        else:
            # The first pattern stays the one that was observed, so the p-value is never zero.
            totals += one * np.append(1, 2 * random.integers(2, size=len(totals) - 1) - 1)
    # A sample of patterns cannot show a very small p-value, but Hoeffding's inequality bounds it.
    bound = 2 * math.exp(-(sums.sum() ** 2) / (2 * np.square(sums).sum() or 1))
    return min(float(np.mean(np.abs(totals) >= abs(sums.sum()) * (1 - 1e-9))), bound)


def holm(p_values: Sequence[float], excludes_zero: Callable[[int, float], bool]) -> list[bool]:
    """Say which of several two-sided tests are significant, by Holm's correction.

    Args:
        excludes_zero: Whether the interval of the test at an index excludes zero, given the
            corrected tail. A test must pass this too, since a p-value may take skew for a shift.
    """
    found: set[int] = set()
    while len(found) < len(p_values):
        tail = corrected(TAIL, len(p_values) - len(found))
        rest = (at for at, p in enumerate(p_values) if at not in found and p <= 2 * tail)
        if not (passed := {at for at in rest if excludes_zero(at, tail)}):
            break
        found |= passed
    return [at in found for at in range(len(p_values))]


def binomial_test(hits: int, size: int, chance: float) -> float:
    """Return the one-sided p-value of at least ``hits`` successes in ``size`` trials."""
    return float(stats.binom.sf(hits - 1, size, chance))


def errors_above(worse: Tensor, better: Tensor) -> float:
    """Return how many standard errors the mean of paired differences lies above zero."""
    gaps = worse - better
    error = float(gaps.std()) / math.sqrt(len(gaps)) if len(gaps) > 1 else math.inf
    return float(gaps.mean()) / max(error, 1e-6)


def resampled_error(statistic: Callable[[Tensor], float], size: int) -> float:
    """Return the bootstrap standard error of ``statistic(rows)``."""
    draws = torch.randint(size, (_RESAMPLES, size), generator=torch.Generator().manual_seed(0))
    return float(torch.tensor([statistic(rows) for rows in draws]).std())


def beyond_chance(tables: Iterable[Sequence[tuple[Any, Any, int]]], inflation: float = 1) -> float:
    """Return the z-score of the number of correct predictions, against shuffled predictions.

    The variance is that of Cohen's kappa under independence, so always predicting the commonest
    class scores zero. A continuity correction of two discounts one lucky hit on a rare class.

    Args:
        tables: Confusion tables, each a list of (true class, predicted class, count).
        inflation: The design effect: how many predictions count as one independent prediction.
    """
    excess = variance = 0.0
    for cells in tables:
        size = max(sum(count for *_, count in cells), 1)
        trues, givens = Counter[Any](), Counter[Any]()
        for true, given, count in cells:
            trues[true] += count
            givens[given] += count
        shares = [(count / size, givens[answer] / size) for answer, count in trues.items()]
        chance = sum(p * q for p, q in shares)
        excess += sum(count for true, given, count in cells if true == given) - size * chance
        variance += size * (chance + chance**2 - sum(p * q * (p + q) for p, q in shares))
    excess = math.copysign(max(abs(excess) - 2 * inflation, 0), excess)
    return excess / math.sqrt(variance * inflation) if variance > 1e-9 else 0.0


def placements(scores: Tensor, is_positive: Tensor, weights: Tensor) -> Tensor:
    """For each image, return the proportion of the opposite class that is ranked correctly.

    A tie counts half. The weighted mean over either class is the AUC (DeLong et al., 1988).
    """
    values, ranks = scores.unique(return_inverse=True)
    ours, theirs = (
        ranks.bincount(weights.double() * side, len(values)) for side in (is_positive, ~is_positive)
    )
    below, above = theirs.cumsum(0) - theirs / 2, ours.sum() - ours.cumsum(0) + ours / 2
    return torch.where(is_positive, below[ranks] / theirs.sum(), above[ranks] / ours.sum())


class Ranking(NamedTuple):
    """The data of one AUC, for an original and a changed model.

    Attributes:
        scores: The two models' scores, 2×N.
        is_positive: Whether each of the N images is in the positive class.
        groups: Each image's group, or -1 to leave it out. A class's groups get equal weight.
    """

    title: str
    scores: Tensor
    is_positive: Tensor
    groups: Tensor

    @property
    def is_defined(self) -> bool:
        return len(self.is_positive[self.groups >= 0].unique()) == 2

    def measured(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the two AUCs, each image's weight, and its influence on their difference."""
        used = self.groups >= 0
        sides = self.is_positive[used]
        cells, sizes = (2 * self.groups[used] + sides).unique(
            return_inverse=True, return_counts=True
        )[1:]
        weights = 1 / sizes[cells].double()
        weights /= sides.long().bincount(weights)[sides.long()]
        each = torch.stack([placements(one[used], sides, weights) for one in self.scores])
        gaps = each[1] - each[0]
        gaps -= (cells.bincount(gaps) / sizes)[cells]
        gaps *= (sizes / (sizes - 1).clamp(min=1)).sqrt()[cells]
        every = torch.zeros(2, len(used), dtype=torch.double)
        every[:, used] = torch.stack([weights, weights * gaps])
        return each @ (weights * sides), every[0], every[1]


def auc_gain(rankings: Sequence[Ranking], shares: Sequence[float], units: Tensor) -> Estimate:
    """Estimate the gain in a weighted mean of AUCs, by DeLong's method.

    Args:
        shares: The weight of each AUC. The weights sum to one.
    """
    aucs, weights, parts = (
        torch.tensor(shares, dtype=torch.double) @ torch.stack(each)
        for each in zip(*(one.measured() for one in rankings), strict=True)
    )
    # Rounding makes the gain of an unchanged ranking exactly zero.
    gain, count = round(float(aucs[1] - aucs[0]), 12), int((used := weights > 0).sum())
    # The limit is what one image would add by moving from the worst rank to the best.
    found = mean_difference(count * parts[used], units[used], count * float(weights.max()))
    return Estimate(gain, max(gain + found.low, -1), min(gain + found.high, 1), count)


def least_auc(rankings: Sequence[tuple[Tensor, Tensor]], units: Tensor) -> Estimate:
    """Estimate a mean of AUCs on the same images, with a one-sided 95% lower bound.

    The bound is Newcombe's score bound, which stays wide when a few images are ranked perfectly.

    Args:
        rankings: For each value of one variable, N scores and whether each image has that value.
    """
    true, aucs, variances = np.linspace(0, 1, 1001), [], []
    shape = (1 - true) / (2 - true) + true / (1 + true)
    for scores, is_positive in rankings:
        each = placements(scores, is_positive, torch.ones(len(scores)))
        m, n = (effective_size(each[side], units[side]) for side in (is_positive, ~is_positive))
        aucs.append(float(each[is_positive].mean()))
        variances.append(true * (1 - true) * (1 + ((m + n) / 2 - 1) * shape) / (m * n))
    # The values of one variable share their images, so two count as only one comparison.
    auc, deviation = np.mean(aucs), np.sqrt(np.mean(variances, 0) / max(len(aucs) - 1, 1))
    low = true[np.argmax(true + stats.norm.isf(2 * TAIL) * deviation >= auc)]
    return Estimate(float(auc), low, 1)
