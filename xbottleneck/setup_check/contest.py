"""Running the searches that a model needs, and scoring their results against the labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from xbottleneck.base.errors import DataError
from xbottleneck.base.progress import Bar
from xbottleneck.base.statistics import binomial_test, errors_above
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.models import Backbone, Preprocessing
from xbottleneck.models.declaration import ASSUMED, DECLARED, PREPROCESSING, STORED
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.models.probing import evaluating, probe_input, same_output
from xbottleneck.setup_check.labels import ComparableLabels, LabelScore, Order
from xbottleneck.setup_check.runs import RESIZE, Candidate, CandidateRunner, SearchSpace, decodings
from xbottleneck.setup_check.search import LIKELY, BestSetup, CandidateSearch

# The significance level of each test.
SIGNIFICANCE = 0.01
# The gain in accuracy that makes one set-up far better than another.
FAR_BETTER = 0.15
# The accuracy needed to conclude that two classes are swapped, or that an old head was trained.
LEAST_ACCURACY = 0.75
_FEWEST_ROWS, _MOST_ROWS, _ROWS_FOR_A_CLASS = 64, 4000, 4
# Decoding is part of the main search if it affects this share of the files. Otherwise it is last.
_COMMON = 0.25
# Values with these origins stay fixed in the first search.
GIVEN = (DECLARED, STORED)


class ScoredSetup(NamedTuple):
    """A search's result, with the class order that fits it and its score in that order.

    Attributes:
        doubts_transform_input: Whether the other value fits equally well but gives other logits.
    """

    found: BestSetup
    order: Order
    score: LabelScore
    doubts_transform_input: bool = False

    @property
    def beats_guessing(self) -> bool:
        return self.score.p_value() < SIGNIFICANCE

    @property
    def is_good(self) -> bool:
        """Whether the accuracy is so high that no other set-up can be far better."""
        return self.beats_guessing and self.score.accuracy > 1 - FAR_BETTER


class SetupComparison:
    """Compares the possible set-ups of one model. It leaves the backbone unchanged.

    Args:
        data: The data, decoded as the backbone decodes it.

    Attributes:
        first: The backbone's current set-up.
    """

    def __init__(self, backbone: Backbone, names: Sequence[str], data: Data, bar: Bar) -> None:
        self.backbone, self.origins, self.names = backbone, backbone.origins, list(names)
        self.declared, self.data, inputs = backbone.source.declared, data, data.inputs
        decoding = inputs.decoding if isinstance(inputs, ImageFiles) else backbone.decoding
        self.first = Candidate(
            backbone.preprocessing, decoding, transform_input=self.origins.transform_input
        )
        self.runs = CandidateRunner(backbone, inputs, bar)

    @cached_property
    def labels(self) -> ComparableLabels:
        backbone = self.backbone
        x = probe_input(self.data.inputs.shape(backbone.preprocessing)).to(backbone.device)
        with torch.no_grad(), evaluating(backbone):
            count = max(backbone.logits(x).shape[1], 2)
        return ComparableLabels(self.data, self.names, count, backbone.task)

    @cached_property
    def rows(self) -> list[int]:
        """The rows for measuring accuracy. Finding the class order needs some of every class."""
        return self._sample(_ROWS_FOR_A_CLASS * self.labels.is_open)

    def _sample(self, per_class: int) -> list[int]:
        count = per_class * len(self.labels.classes)
        return self.labels.balanced_rows[: min(max(count, _FEWEST_ROWS), _MOST_ROWS)]

    def search(
        self, first: Candidate, fixed: Sequence[str], order: Order | None, may_crop: bool = True
    ) -> CandidateSearch:
        """Start a search in which the values whose origins are in ``fixed`` cannot change."""
        inputs, space = self.data.inputs, None
        kept = [name for name in PREPROCESSING if self.origins[name] in fixed]
        if inputs.tensor_shape is None and isinstance(first.pipeline, Preprocessing):
            images = [self.runs.item(first, row) for row in self.rows[:16]]
            space = SearchSpace(first.pipeline, kept, images, may_crop)
        return CandidateSearch(self.runs, self.labels, space, self.search_decodings, order)

    @property
    def search_decodings(self) -> list[Decoding]:
        files = len(getattr(self.data.inputs, "facts", ()))
        return self._decodings if len(self._ambiguous_rows) >= _COMMON * files else []

    @cached_property
    def _decodings(self) -> list[Decoding]:
        return decodings(self.data.inputs, self.first.decoding, self.declared.decoding)

    @cached_property
    def _ambiguous_rows(self) -> list[int]:
        facts = getattr(self.data.inputs, "facts", {})
        return [row for row in self.labels.rows if row in facts and facts[row].is_ambiguous]

    @property
    def is_transform_input_open(self) -> bool:
        return self.first.transform_input is not None and self.origins["transform_input"] == ASSUMED

    def transform_input_variants(self, start: Candidate) -> list[Candidate]:
        """``start`` with each possible transform_input. torchvision's weights turn it on."""
        if not self.is_transform_input_open:
            return [start]
        return [replace(start, transform_input=value) for value in (True, False)]

    def best(self, first: Candidate, fixed: Sequence[str]) -> ScoredSetup:
        """The best set-up. Each value of transform_input is searched separately.

        That option only rescales the input, so other statistics can compensate for it. A lower loss
        may only reflect more contrast. Batch norm or accuracy therefore has to decide.
        """
        results = [
            self._in_either_order(one, fixed) for one in self.transform_input_variants(first)
        ]
        pair = [one.found.best for one in results]
        if len(results) == 1 or same_output(self.logits(pair[0]), self.logits(pair[1]), 1e-3):
            return results[0]
        best, other = sorted(results, key=lambda one: -one.score.accuracy)
        if chosen := self.search(first, fixed, best.order).chosen_by_batch_norm(pair):
            return results[pair.index(chosen)]
        return best._replace(doubts_transform_input=not is_better(best.score, other.score, 0))

    def logits(self, candidate: Candidate) -> torch.Tensor:
        return self.runs.answers(candidate, self.rows).logits

    def _in_either_order(self, first: Candidate, fixed: Sequence[str]) -> ScoredSetup:
        """Search the other channel order too, but only if a quick trial of it is promising."""
        result = self._searched(first, fixed)
        own, is_declared = result.found.best, self.origins["channel_order"] == DECLARED
        if is_declared or not own.channel_order or self.data.inputs.tensor_shape is not None:
            return result
        if not isinstance((start := first.swapped()).pipeline, Preprocessing):
            return result
        glance = self.search(start, fixed, None).with_best_statistics(own.swapped())
        if self.compare_channel_orders(result, glance, FAR_BETTER) == BestSetup(own):
            return result
        other = self._searched(start, fixed)
        found = self.compare_channel_orders(result, other.found.best, 0)
        if found == BestSetup(own) or not other.beats_guessing:
            return result
        return result._replace(found=found) if found.is_tie else other

    def compare_channel_orders(
        self, result: ScoredSetup, swapped: Candidate, least: float
    ) -> BestSetup:
        """Choose between a result and a candidate in the other channel order.

        Renaming the classes can fit the labels just as swapping the channels does. So a result with
        an unusual class order is kept only if its accuracy is higher by at least ``least``.
        """
        own = result.found.best
        other = result if result.order in self.labels.orders else self.scored(BestSetup(swapped))
        if other.order == result.order:
            return self.search(own, GIVEN, result.order).compare_channel_orders(own, swapped)
        if is_better(result.score, other.score, least):
            return BestSetup(own)
        search = self.search(own, GIVEN, None)
        if search.chosen_by_batch_norm([own, swapped]) == swapped:
            return BestSetup(swapped)
        return BestSetup(own, swapped, search.disagreement(own, swapped), is_tie=True)

    def _searched(self, first: Candidate, fixed: Sequence[str]) -> ScoredSetup:
        """Find the class order with a rough search, then search again in that order."""
        rough = self.scored(BestSetup(self.search(first, fixed, None).explore(first)[0]))
        return self.scored(self.search(first, fixed, rough.order).find(first))

    def scored(self, found: BestSetup) -> ScoredSetup:
        """Score a set-up in the best likely class order, or in any clearly better order."""
        labels, rows = self.labels, self.rows
        logits = self.logits(found.best)
        order = labels.best_order(logits, rows, labels.orders)
        other = labels.any_order(logits, rows) or order
        score = labels.score(logits, rows, other)
        # Some order always fits a little by chance, so confirm this one on more images.
        if other != order and score.accuracy - score.chance > FAR_BETTER:
            many = self._many_rows
            more = self.runs.answers(found.best, many).logits
            order = labels.best_order(more, many, labels.orders)
            other = labels.any_order(more, many) or order
            if is_better(labels.score(more, many, other), labels.score(more, many, order), 0):
                order = other
        return ScoredSetup(found, order, labels.score(logits, rows, order))

    @cached_property
    def _many_rows(self) -> list[int]:
        """Enough rows to tell two swapped classes from two that the model confuses."""
        return self._sample(6 * _ROWS_FOR_A_CLASS)

    def is_sure_of_order(self, result: ScoredSetup) -> bool:
        """Whether both halves of the images give this class order independently."""
        labels, rows = self.labels, self._many_rows
        if len(labels.classes) == 2 and result.score.accuracy < LEAST_ACCURACY:
            return False
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        answers = (self.runs.answers(result.found.best, half).logits for half in halves)
        return set(map(labels.any_order, answers, halves)) == {result.order}

    def far_better(
        self, start: Candidate, fixed: Sequence[str], than: ScoredSetup
    ) -> ScoredSetup | None:
        """A set-up that is far more accurate than ``than`` and crops no more tightly, or None.

        A tighter crop may be more accurate only because it cuts off a shortcut.
        """
        if isinstance(seen := than.found.best.pipeline, Preprocessing):
            start = start.changed(**{name: getattr(seen, name) for name in RESIZE})
        try:
            search = self.search(start, fixed, None, may_crop=False)
            other = self.scored(BestSetup(search.challenger(start, than.found.best)))
        except DataError:  # the model takes only what its own transform makes
            return None
        is_far_better = other.beats_guessing and is_better(other.score, than.score, FAR_BETTER)
        return other if is_far_better else None

    def rare_decoding(self, result: ScoredSetup) -> Candidate:
        """Choose the decoding on just the files that it affects, which a sample may miss."""
        best, rows = result.found.best, self._ambiguous_rows[:_FEWEST_ROWS]
        if not rows:
            return best
        others = self.runs.run([best, *(replace(best, decoding=d) for d in self._decodings)], rows)
        logits = {one: self.runs.answers(one, rows).logits for one in others}
        losses = {one: self.labels.losses(own, rows, result.order) for one, own in logits.items()}
        lowest = min(others, key=lambda one: float(losses[one].mean()))
        return lowest if errors_above(losses[best], losses[lowest]) > LIKELY else best


def is_better(first: LabelScore, second: LabelScore, least: float) -> bool:
    """Whether ``first`` is significantly more accurate on the same labels, by ``least``."""
    gained, lost = (
        int((a.correct & ~b.correct).sum()) for a, b in ((first, second), (second, first))
    )
    is_real = binomial_test(gained, gained + lost, 0.5) < SIGNIFICANCE
    return is_real and first.accuracy - second.accuracy >= least
