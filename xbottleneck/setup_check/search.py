"""Finding the preprocessing that a model was trained with, and the rivals that fit as well.

The loss rules out what is far off. On new images it cannot tell near misses apart: a slightly wrong
size often has a lower loss than the right one. Batch norm can, since it remembers the statistics of
what it was trained on.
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
from xbottleneck.setup_check.runs import AXES, Candidate, Runs, Space

# Every candidate is tried on the first number of images. Those still in doubt get the next.
SAMPLES = (32, 96, 256)
# How much higher a loss must be to rule a candidate out: in standard errors, as a ratio, and in
# nats. On new images, the true set-up's loss can be a fifth above the lowest.
CLEARLY, _LOSS_RATIO, _LEAST_GAP = 3.0, 1.5, 0.02
# So many standard errors show which of just two candidates has the lower loss.
LIKELY = 2.0
# The share of decisions in which set-ups may differ, and still count as the same.
MOST_DISAGREEMENT = 0.01
# Up to this share, the library's own set-up stands beside a rival, as a usual one does beside a
# rare one. The doubt is then stated.
MOST_DOUBT = 0.05
# Batch norm is believed only if the best candidate's inputs lie this near to its statistics, as a
# squared distance in deviations between images. Further off, it remembers other images.
_MOST_DISTANCE = 0.2
# Augmentation, and statistics that lag behind the weights, leave a mismatch under every candidate.
# So a rival is ruled out only if its own is this many times as large.
_LEAST_RATIO = 1.3
_GLANCE, _MOST_RIVALS = 8, 6


class Found(NamedTuple):
    """The best candidate.

    Attributes:
        rival: Of those that could not be ruled out, the one that differs most; if any does.
        disagreement: The share of the decisions that it changes.
        is_tie: Whether that is too much doubt to go on with.
    """

    best: Candidate
    rival: Candidate | None = None
    disagreement: float = 0.0
    is_tie: bool = False


def mismatch(moments: Tensor) -> float:
    """How far some inputs' means and variances lie from batch norm's: 0 if they are the same."""
    mean, square = moments.mean(0).unbind(1)
    variance = (square - mean.square()).clamp(min=1e-6)
    return float((mean.square() + variance.log().square() / 2).nanmedian(1).values.nanmean())


def _is_remembered(moments: Tensor) -> bool:
    if not moments.shape[1]:
        return False
    gaps = moments - torch.tensor([[0.0], [1.0]])
    distances = (gaps.mean(0).square() / gaps.var(0)).flatten(1).nanmedian(1).values
    return float(distances.nanmedian()) < _MOST_DISTANCE


class CandidateSearch:
    """Over the candidates of one space.

    Args:
        decodings: Those that matter to enough of the images to be part of the search.
        order: Of the classes. None takes the best for each candidate.
    """

    def __init__(
        self,
        runs: Runs,
        labels: ComparableLabels,
        space: Space | None,
        decodings: Sequence[Decoding],
        order: Order | None,
    ) -> None:
        self._runs, self._labels, self._space = runs, labels, space
        self._decodings, self._order, self._rows = decodings, order, labels.rows()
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

    def _try(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        usable = self._runs.run(list(dict.fromkeys(candidates)), self._rows[: SAMPLES[0]])
        self._tried |= dict.fromkeys(usable)
        return usable

    def _descend(
        self, best: Candidate, score: Callable[[Candidate], float], tries_rare: bool = True
    ) -> Candidate:
        """Change one thing at a time, for as long as that helps. Rare values come last."""
        space = self._space
        for with_rare in (False, True)[: 1 + tries_rare]:
            last = None
            while best != last:
                last = best
                others = [replace(best, decoding=one) for one in self._decodings]
                best = min(self._try([best, *others]), key=score)
                for axis in AXES if space else ():
                    assert space is not None
                    best = min(self._try(space.along(axis, best, with_rare)), key=score)
                if space and best == last and not with_rare:
                    best = min(self._try([best, *space.around(best)]), key=score)
        return best

    def lowest_loss(self, first: Candidate) -> Candidate:
        """A quick look, at the usual values alone."""
        return self._descend(first, self._loss, tries_rare=False)

    def challenger(self, first: Candidate, own: Candidate) -> Candidate:
        """The same, to set against ``own``.

        Resizing can blur a shortcut away. So another size is passed over if it lies clearly further
        from batch norm's statistics than ``own`` does.
        """
        best, size = self.lowest_loss(first), own.pipeline.input_size
        if best.pipeline.input_size == size or not self._moments(own).shape[1]:
            return best
        if best in self._by_batch_norm([own, best], SAMPLES[1]):
            return best
        same_size = (one for one in self._tried if one.pipeline.input_size == size)
        return min(same_size, key=self._loss, default=own)

    def explore(self, first: Candidate) -> tuple[Candidate, bool]:
        """The best on a small sample, and whether batch norm is what says so."""
        self._try([first])
        if self._moments(first).shape[1]:
            grid = [first, *self._space.grid(first)] if self._space else [first]
            usable = self._runs.run(grid, self._rows[:_GLANCE])
            start = min(usable, key=lambda one: self._mismatch(one, _GLANCE))
            best = self._descend(start, self._mismatch)
            if _is_remembered(self._moments(best)) and best in self._by_loss(
                [*self._tried], SAMPLES[0]
            ):
                return best, True
        return self._descend(
            min(self._usual([first, *self._tried]), key=self._loss), self._loss
        ), False

    def _by_loss(self, candidates: list[Candidate], count: int) -> list[Candidate]:
        """Those whose loss is not clearly worse than the lowest, from the lowest up."""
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
        """Likewise for the mismatch. Its standard error comes from resampling the images."""
        moments = {one: self._moments(one, count) for one in candidates}
        scores = {one: mismatch(own) for one, own in moments.items()}
        best, *others = sorted(candidates, key=scores.__getitem__)

        def is_worse(one: Candidate) -> bool:
            def gap(rows: Tensor) -> float:
                return mismatch(moments[one][rows]) - mismatch(moments[best][rows])

            if scores[one] < _LEAST_RATIO * scores[best]:
                return False
            if count == SAMPLES[-1]:  # on the last sample, the ratio has to do
                return True
            return scores[one] - scores[best] > LIKELY * resampled_error(gap, len(moments[best]))

        return [best, *(one for one in others if not is_worse(one))]

    def remembered(self, pair: list[Candidate], count: int = SAMPLES[-1]) -> Candidate | None:
        """The one of two that batch norm shows the model to have been trained with, if it does."""
        if not self._moments(pair[0], count).shape[1]:
            return None
        best, *others = self._by_batch_norm(pair, count)
        is_shown = not others and _is_remembered(self._moments(best, count))
        return best if is_shown and best in self._by_loss(pair, count) else None

    def with_best_statistics(self, start: Candidate) -> Candidate:
        """Of the usual ones, by their loss."""
        assert self._space is not None
        return min(self._try(self._space.along("statistics", start, False)), key=self._loss)

    def weigh(self, own: Candidate, other: Candidate) -> Found:
        """``own`` stays unless batch norm vouches for the other. A lower loss only raises a doubt.

        Swapping the channels can undo a shortcut by colour, which lowers the loss too.
        """
        for count in SAMPLES:
            if best := self.remembered([own, other], count):
                return Found(best)
            lead = errors_above(self._losses(own, count), self._losses(other, count))
            gap = self.disagreement(own, other, count)
            if lead < -LIKELY or (count > SAMPLES[0] and gap <= MOST_DISAGREEMENT):
                return Found(own)
        return Found(own, other, gap, is_tie=True) if lead > LIKELY else Found(own)

    def disagreement(self, one: Candidate, other: Candidate, count: int = SAMPLES[-1]) -> float:
        """The share of the decisions in which two differ."""
        answers = (self._runs.answers(each, self._rows[:count]).logits for each in (one, other))
        return float(torch.ne(*map(self._labels.decisions, answers)).float().mean())

    def find(self, first: Candidate) -> Found:
        best, has_memory = self.explore(first)
        if len(self._tried) == 1:  # all was declared
            return Found(best)
        if has_memory:
            controls = self._space.random_crops(best) if self._space else []
            tried = self._runs.run([first, *self._tried, *controls], self._rows[: SAMPLES[0]])
            left = self._race(first, list(dict.fromkeys(tried)), by_batch_norm=True)
            # Training on random crops says nothing of how the model is evaluated.
            if not any(one.random_crop for one in left):
                return self._choose(first, left, has_memory)
            self._descend(min(self._usual([first, *self._tried]), key=self._loss), self._loss)
        left = self._race(first, [*self._tried], by_batch_norm=False)
        # A crop that cuts a shortcut off lowers the loss too, so the loss cannot vouch for a crop.
        wider = self._space.wider((self._usual(left) or left)[0]) if self._space else []
        left = self._runs.run(list(dict.fromkeys(left + wider)), self._rows[: SAMPLES[0]])
        return self._choose(first, left, False)

    def _race(
        self, first: Candidate, left: list[Candidate], by_batch_norm: bool
    ) -> list[Candidate]:
        """Spend more images on the candidates that are left, until the rest are ruled out."""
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

    def _choose(self, first: Candidate, left: list[Candidate], has_memory: bool) -> Found:
        """A rare set-up is taken only if no usual one fits. ``first`` stays unless it is beaten."""
        count, likely = SAMPLES[-1], self._usual(left) or left
        best = likely[0]
        if len(left) == 1:
            return Found(best)
        # With the same decisions, a lower loss is only more confidence, as from zooming in.
        if first in likely and (
            has_memory
            or self.disagreement(first, best) <= MOST_DISAGREEMENT
            or errors_above(self._losses(first, count), self._losses(best, count)) < 1
        ):
            best = first
        gaps = {one: self.disagreement(one, best) for one in left}
        for rivals in (likely, left):
            if gaps[rival := max(rivals, key=gaps.__getitem__)] > MOST_DISAGREEMENT:
                is_bearable = gaps[rival] <= MOST_DOUBT and (best == first or rivals is not likely)
                return Found(best, rival, gaps[rival], is_tie=not is_bearable)
        return Found(best)
