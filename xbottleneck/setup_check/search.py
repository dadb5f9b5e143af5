"""Finding the preprocessing that a model was trained with, and any rivals that fit as well.

The loss rules out candidates that are far off. It cannot separate near misses on new images, where
a slightly wrong size often has a lower loss than the correct one. Batch norm can, because it stores
the statistics of the training inputs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from xbottleneck.base.statistics import errors_above, resampled_error
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.setup_check.labels import ComparableLabels, Order
from xbottleneck.setup_check.runs import AXES, Candidate, CandidateRunner, SearchSpace

# Every candidate is tried on the first number of images. Those still undecided get the next.
SAMPLES = (32, 96, 256)
# How much higher a loss must be to rule a candidate out: in standard errors, as a ratio, and in
# nats. On new images, the true set-up's loss can be a fifth above the lowest.
CLEARLY, _LOSS_RATIO, _LEAST_GAP = 3.0, 1.5, 0.02
# The standard errors needed to choose between just two candidates.
LIKELY = 2.0
# Two set-ups are equivalent if at most this share of their predictions differ.
MOST_DISAGREEMENT = 0.01
# Up to this disagreement, the library's own set-up is preferred to a rival, and a common one to a
# rare one. The uncertainty is then reported.
MOST_DOUBT = 0.05
# Batch norm is trusted only if the best candidate's inputs are this close to its statistics, as a
# squared distance in standard deviations between images. Otherwise it saw other kinds of images.
_MOST_DISTANCE = 0.2
# Augmentation, and statistics that lag behind the weights, leave a mismatch under every candidate.
# So a rival is ruled out only if its mismatch is this many times the lowest.
_LEAST_RATIO = 1.3
_GLANCE, _MOST_RIVALS = 8, 6


class BestSetup(NamedTuple):
    """The best candidate of a search.

    Attributes:
        rival: The candidate that differs most among those that could not be ruled out, if any.
        disagreement: The share of predictions that the rival changes.
        is_tie: Whether the disagreement is too large to continue.
    """

    best: Candidate
    rival: Candidate | None = None
    disagreement: float = 0.0
    is_tie: bool = False


def mismatch(moments: Tensor) -> float:
    """The distance from some inputs' means and variances to batch norm's. 0 is a perfect match."""
    mean, square = moments.mean(0).unbind(1)
    variance = (square - mean.square()).clamp(min=1e-6)
    return float((mean.square() + variance.log().square() / 2).nanmedian(1).values.nanmean())


def _matches_batch_norm(moments: Tensor) -> bool:
    if not moments.shape[1]:
        return False
    gaps = moments - torch.tensor([[0.0], [1.0]])
    distances = (gaps.mean(0).square() / gaps.var(0)).flatten(1).nanmedian(1).values
    return float(distances.nanmedian()) < _MOST_DISTANCE


class CandidateSearch:
    """Searches the candidates of one `SearchSpace`.

    Args:
        space: None if the preprocessing cannot vary.
        decodings: The decodings that affect enough images to be part of the search.
        order: The class order. None uses the best order for each candidate.
    """

    def __init__(
        self,
        runs: CandidateRunner,
        labels: ComparableLabels,
        space: SearchSpace | None,
        decodings: Sequence[Decoding],
        order: Order | None,
    ) -> None:
        self._runs, self._labels, self._space = runs, labels, space
        self._decodings, self._order, self._rows = decodings, order, labels.rows
        self._tried: dict[Candidate, None] = {}
        self._losses = functools.cache(self._compute_losses)

    def _compute_losses(self, candidate: Candidate, count: int) -> Tensor:
        labels, rows = self._labels, self._rows[:count]
        logits = self._runs.answers(candidate, rows).logits
        orders = [self._order] if self._order else [*labels.orders, labels.any_order(logits, rows)]
        return labels.losses(logits, rows, labels.best_order(logits, rows, [*filter(None, orders)]))

    def _loss(self, candidate: Candidate, count: int = SAMPLES[0]) -> float:
        return float(self._losses(candidate, count).mean())

    def _moments(self, candidate: Candidate, count: int = SAMPLES[0]) -> Tensor:
        return self._runs.answers(candidate, self._rows[:count]).moments

    def _mismatch(self, candidate: Candidate, count: int = SAMPLES[0]) -> float:
        return mismatch(self._moments(candidate, count))

    def _usable(self, candidates: Sequence[Candidate], count: int = SAMPLES[0]) -> list[Candidate]:
        return self._runs.run(list(dict.fromkeys(candidates)), self._rows[:count])

    def _try(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        usable = self._usable(candidates)
        self._tried |= dict.fromkeys(usable)
        return usable

    def _descend(
        self, best: Candidate, score: Callable[[Candidate], float], tries_rare: bool = True
    ) -> Candidate:
        """Coordinate descent: change one setting at a time. Rare values are tried last."""
        space = self._space
        for with_rare in (False, True)[: 1 + tries_rare]:
            last = None
            while best != last:
                last = best
                others = [replace(best, decoding=one) for one in self._decodings]
                best = min(self._try([best, *others]), key=score)
                if space is None:
                    continue
                for axis in AXES:
                    best = min(self._try(space.along(axis, best, with_rare)), key=score)
                if best == last and not with_rare:
                    best = min(self._try([best, *space.around(best)]), key=score)
        return best

    def lowest_loss(self, first: Candidate) -> Candidate:
        """A quick search of the common values only."""
        return self._descend(first, self._loss, tries_rare=False)

    def challenger(self, first: Candidate, own: Candidate) -> Candidate:
        """The result of `lowest_loss`, as a rival to ``own``.

        Resizing can blur a shortcut away. So another size is skipped if it matches batch norm's
        statistics clearly worse than ``own`` does.
        """
        best, size = self.lowest_loss(first), own.pipeline.input_size
        if best.pipeline.input_size == size or not self._moments(own).shape[1]:
            return best
        if best in self._by_batch_norm([own, best], SAMPLES[1]):
            return best
        same_size = (one for one in self._tried if one.pipeline.input_size == size)
        return min(same_size, key=self._loss, default=own)

    def explore(self, first: Candidate) -> tuple[Candidate, bool]:
        """The best candidate on a small sample, and whether batch norm chose it."""
        self._try([first])
        if self._moments(first).shape[1]:
            grid = [first, *self._space.grid(first)] if self._space else [first]
            start = min(self._usable(grid, _GLANCE), key=lambda one: self._mismatch(one, _GLANCE))
            best = self._descend(start, self._mismatch)
            is_match = _matches_batch_norm(self._moments(best))
            if is_match and best in self._by_loss([*self._tried], SAMPLES[0]):
                return best, True
        return self._descend_by_loss(first), False

    def _descend_by_loss(self, first: Candidate) -> Candidate:
        return self._descend(min(self._usual([first, *self._tried]), key=self._loss), self._loss)

    def _by_loss(self, candidates: list[Candidate], count: int) -> list[Candidate]:
        """The candidates whose loss is not clearly worse than the lowest, in order of loss."""
        ranked = sorted(candidates, key=lambda one: self._loss(one, count))
        lowest = self._losses(ranked[0], count)
        losses = {one: self._losses(one, count) for one in ranked}
        return [
            one
            for one, own in losses.items()
            if errors_above(own, lowest) < CLEARLY
            or own.mean() < _LOSS_RATIO * lowest.mean() + _LEAST_GAP
        ]

    def _by_batch_norm(self, candidates: list[Candidate], count: int) -> list[Candidate]:
        """The candidates whose `mismatch` is not clearly worse than the lowest, by bootstrap."""
        moments = {one: self._moments(one, count) for one in candidates}
        scores = {one: mismatch(own) for one, own in moments.items()}
        best, *others = sorted(candidates, key=scores.__getitem__)

        def is_worse(one: Candidate) -> bool:
            def gap(rows: Tensor) -> float:
                return mismatch(moments[one][rows]) - mismatch(moments[best][rows])

            if scores[one] < _LEAST_RATIO * scores[best]:
                return False
            if count == SAMPLES[-1]:  # on the largest sample, the ratio alone decides
                return True
            return scores[one] - scores[best] > LIKELY * resampled_error(gap, len(moments[best]))

        return [best, *(one for one in others if not is_worse(one))]

    def chosen_by_batch_norm(
        self, pair: list[Candidate], count: int = SAMPLES[-1]
    ) -> Candidate | None:
        """The one of two candidates that batch norm shows was used in training, or None."""
        if not self._moments(pair[0], count).shape[1]:
            return None
        best, *others = self._by_batch_norm(pair, count)
        is_shown = not others and _matches_batch_norm(self._moments(best, count))
        return best if is_shown and best in self._by_loss(pair, count) else None

    def with_best_statistics(self, start: Candidate) -> Candidate:
        """``start`` with the common mean and std that give the lowest loss."""
        assert self._space is not None
        return min(self._try(self._space.along("statistics", start)), key=self._loss)

    def compare_channel_orders(self, own: Candidate, other: Candidate) -> BestSetup:
        """Keep ``own`` unless batch norm supports ``other``. A lower loss only makes it a tie.

        Swapping the channels can undo a colour shortcut, which also lowers the loss.
        """
        for count in SAMPLES:
            if best := self.chosen_by_batch_norm([own, other], count):
                return BestSetup(best)
            lead = errors_above(self._losses(own, count), self._losses(other, count))
            gap = self.disagreement(own, other, count)
            if lead < -LIKELY or (count > SAMPLES[0] and gap <= MOST_DISAGREEMENT):
                return BestSetup(own)
        return BestSetup(own, other, gap, is_tie=True) if lead > LIKELY else BestSetup(own)

    def disagreement(self, one: Candidate, other: Candidate, count: int = SAMPLES[-1]) -> float:
        """The share of predictions on which two candidates differ."""
        answers = (self._runs.answers(each, self._rows[:count]).logits for each in (one, other))
        return float(torch.ne(*map(self._labels.task.decide, answers)).float().mean())

    def find(self, first: Candidate) -> BestSetup:
        best, trusts_batch_norm = self.explore(first)
        if len(self._tried) == 1:  # everything was declared
            return BestSetup(best)
        if trusts_batch_norm:
            controls = self._space.random_crops(best) if self._space else []
            tried = self._usable([first, *self._tried, *controls])
            left = self._race(first, tried, by_batch_norm=True)
            # If a random-crop control fits too, batch norm cannot show how the model is evaluated.
            if not any(one.random_crop for one in left):
                return self._choose(first, left, trusts_batch_norm)
            self._descend_by_loss(first)
        left = self._race(first, [*self._tried], by_batch_norm=False)
        # A crop that cuts off a shortcut also lowers the loss, so wider resizes stay in the race.
        wider = self._space.wider((self._usual(left) or left)[0]) if self._space else []
        return self._choose(first, self._usable(left + wider), False)

    def _race(
        self, first: Candidate, left: list[Candidate], by_batch_norm: bool
    ) -> list[Candidate]:
        """Give the remaining candidates more images, until all but one are ruled out."""
        for count in SAMPLES:
            self._runs.run(left, self._rows[:count])
            ranked = self._by_batch_norm(left, count) if by_batch_norm else left
            controls = [one for one in ranked if one.random_crop][:2]
            if not (real := [one for one in ranked if not one.random_crop]):
                return controls
            fitting = self._by_loss(real, count)
            real = [one for one in real if one in fitting] if by_batch_norm else fitting
            kept = {*real[:2], *self._usual(real)[:_MOST_RIVALS], first}
            left = [one for one in real if one in kept] + controls
            if len(left) == 1:
                break
        return left

    def _usual(self, candidates: list[Candidate]) -> list[Candidate]:
        return [one for one in candidates if self._space is None or self._space.is_usual(one)]

    def _choose(
        self, first: Candidate, left: list[Candidate], trusts_batch_norm: bool
    ) -> BestSetup:
        """Choose a rare set-up only if no common one fits. Keep ``first`` unless it is beaten."""
        count, likely = SAMPLES[-1], self._usual(left) or left
        best = likely[0]
        if len(left) == 1:
            return BestSetup(best)
        # With the same predictions, a lower loss only means more confidence, as from zooming in.
        if first in likely and (
            trusts_batch_norm
            or self.disagreement(first, best) <= MOST_DISAGREEMENT
            or errors_above(self._losses(first, count), self._losses(best, count)) < 1
        ):
            best = first
        gaps = {one: self.disagreement(one, best) for one in left}
        for rivals in (likely, left):
            if gaps[rival := max(rivals, key=gaps.__getitem__)] > MOST_DISAGREEMENT:
                is_tolerable = gaps[rival] <= MOST_DOUBT and (best == first or rivals is not likely)
                return BestSetup(best, rival, gaps[rival], is_tie=not is_tolerable)
        return BestSetup(best)
