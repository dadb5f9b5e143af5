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
from xbottleneck.setup_check.labels import ComparableLabels, Order, Skill, with_own_names
from xbottleneck.setup_check.runs import RESIZE, Candidate, Runs, Space, decodings
from xbottleneck.setup_check.search import LIKELY, CandidateSearch, Found

# The chance of a false alarm that each test allows.
SIGNIFICANCE = 0.01
# By how much accuracy must be higher for one set-up to be far better than another.
FAR_BETTER = 0.15
# The accuracy that shows two classes to be swapped, or a head that is to be replaced to be trained.
LEAST_RIGHT = 0.75
_FEWEST_ROWS, _MOST_ROWS, _ROWS_FOR_A_CLASS = 64, 4000, 4
# A decoding is searched for with the rest if it changes this share of the files; else afterwards.
_COMMON = 0.25
# The origins of the values that the first search leaves alone.
SAID = (DECLARED, STORED)


class Result(NamedTuple):
    """What a search found, with the class order that suits it and its accuracy in that order.

    Attributes:
        doubts_transform_input: Whether the other value fits as well, and gives other logits.
    """

    found: Found
    order: Order
    skill: Skill
    doubts_transform_input: bool = False

    @property
    def beats_guessing(self) -> bool:
        return self.skill.p_value() < SIGNIFICANCE

    @property
    def is_good(self) -> bool:
        """Whether no other set-up can be far better."""
        return self.beats_guessing and self.skill.accuracy > 1 - FAR_BETTER


class Contest:
    """Compares the set-ups of one model. It refuses nothing, and leaves the backbone as it was.

    Args:
        data: As the backbone reads it.

    Attributes:
        first: The set-up that the backbone has.
    """

    def __init__(self, backbone: Backbone, names: Sequence[str], data: Data, bar: Bar) -> None:
        self.backbone, self.origins, self.names = backbone, backbone.origins, list(names)
        self.declared, self.data, inputs = backbone.source.declared, data, data.inputs
        decoding = inputs.decoding if isinstance(inputs, ImageFiles) else backbone.decoding
        self.first = Candidate(
            backbone.preprocessing, decoding, transform_input=self.origins.transform_input
        )
        self.runs = Runs(backbone, inputs, bar)

    @cached_property
    def labels(self) -> ComparableLabels:
        backbone = self.backbone
        x = probe_input(self.data.inputs.shape(backbone.preprocessing)).to(backbone.device)
        with torch.no_grad(), evaluating(backbone):
            count = max(backbone.logits(x).shape[1], 2)
        data = with_own_names(self.data, self.names)
        return ComparableLabels(data, self.names, count, backbone.task)

    @cached_property
    def rows(self) -> list[int]:
        """Those that accuracy is measured on. An open order needs every class among them."""
        wanted = _ROWS_FOR_A_CLASS * len(self.labels.classes) * self.labels.is_open
        return self.labels.balanced_rows()[: min(max(wanted, _FEWEST_ROWS), _MOST_ROWS)]

    def search(
        self, first: Candidate, fixed: Sequence[str], order: Order | None, may_crop: bool = True
    ) -> CandidateSearch:
        """``fixed`` are the origins of the values that must stay."""
        inputs, space = self.data.inputs, None
        kept = [name for name in PREPROCESSING if self.origins[name] in fixed]
        if inputs.tensor_shape is None and isinstance(first.pipeline, Preprocessing):
            images = [self.runs.item(first, row) for row in self.rows[:16]]
            space = Space(first.pipeline, kept, images, may_crop)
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
        return [row for row in self.labels.rows() if row in facts and facts[row].is_ambiguous]

    @property
    def is_transform_input_open(self) -> bool:
        return self.first.transform_input is not None and self.origins["transform_input"] == ASSUMED

    def as_built(self, start: Candidate) -> list[Candidate]:
        """With each value that transform_input may have. torchvision's weights turn it on."""
        if not self.is_transform_input_open:
            return [start]
        return [replace(start, transform_input=value) for value in (True, False)]

    def best(self, first: Candidate, fixed: Sequence[str]) -> Result:
        """The best set-up. Each value of transform_input has a search of its own.

        It only rescales the input, so other statistics can make up for it, and a loss that is
        lower may only show more contrast. Batch norm or the accuracy has to decide.
        """
        results = [self._in_either_order(one, fixed) for one in self.as_built(first)]
        pair = [one.found.best for one in results]
        if len(results) == 1 or same_output(self.logits(pair[0]), self.logits(pair[1]), 1e-3):
            return results[0]
        best, other = sorted(results, key=lambda one: -one.skill.accuracy)
        if remembered := self.search(first, fixed, best.order).remembered(pair):
            return results[pair.index(remembered)]
        return best._replace(doubts_transform_input=not is_better(best.skill, other.skill, 0))

    def logits(self, candidate: Candidate) -> torch.Tensor:
        return self.runs.answers(candidate, self.rows).logits

    def _in_either_order(self, first: Candidate, fixed: Sequence[str]) -> Result:
        """The other channel order gets a search of its own only if a glance at it is promising."""
        result = self._searched(first, fixed)
        own, is_said = result.found.best, self.origins["channel_order"] == DECLARED
        if is_said or not own.channel_order or self.data.inputs.tensor_shape is not None:
            return result
        if not isinstance((start := first.swapped()).pipeline, Preprocessing):
            return result
        glance = self.search(start, fixed, None).with_best_statistics(own.swapped())
        if self.weighed(result, glance, FAR_BETTER) == Found(own):
            return result
        other = self._searched(start, fixed)
        found = self.weighed(result, other.found.best, 0)
        if found == Found(own) or not other.beats_guessing:
            return result
        return result._replace(found=found) if found.is_tie else other

    def weighed(self, result: Result, swapped: Candidate, least: float) -> Found:
        """A result beside a candidate in the other channel order.

        Renaming the classes can do for the labels just what swapping the channels does. So a
        result in an unusual class order stands only if it is more accurate, by ``least``.
        """
        own = result.found.best
        other = result if result.order in self.labels.orders else self.scored(Found(swapped))
        if other.order == result.order:
            return self.search(own, SAID, result.order).weigh(own, swapped)
        if is_better(result.skill, other.skill, least):
            return Found(own)
        search = self.search(own, SAID, None)
        if search.remembered([own, swapped]) == swapped:
            return Found(swapped)
        return Found(own, swapped, search.disagreement(own, swapped), is_tie=True)

    def _searched(self, first: Candidate, fixed: Sequence[str]) -> Result:
        """A rough preprocessing shows the class order, and with that the search is made again."""
        rough = self.scored(Found(self.search(first, fixed, None).explore(first)[0]))
        return self.scored(self.search(first, fixed, rough.order).find(first))

    def scored(self, found: Found) -> Result:
        """In the likely order that fits best; or in any other, if that fits clearly better."""
        labels, rows = self.labels, self.rows
        logits = self.logits(found.best)
        order = labels.best_order(logits, rows, labels.orders)
        other = labels.any_order(logits, rows) or order
        skill = labels.skill(logits, rows, other)
        # Of so many orders, one is sure to fit a little.
        if other != order and skill.accuracy - skill.chance > FAR_BETTER:
            many = self._many_rows
            more = self.runs.answers(found.best, many).logits
            order = labels.best_order(more, many, labels.orders)
            other = labels.any_order(more, many) or order
            if is_better(labels.skill(more, many, other), labels.skill(more, many, order), 0):
                order = other
        return Result(found, order, labels.skill(logits, rows, order))

    @cached_property
    def _many_rows(self) -> list[int]:
        """Enough to tell two swapped classes from two that are confused."""
        count = 6 * _ROWS_FOR_A_CLASS * len(self.labels.classes)
        return self.labels.balanced_rows()[: min(max(count, _FEWEST_ROWS), _MOST_ROWS)]

    def is_sure_of_order(self, result: Result) -> bool:
        """Whether each half of the images gives it, by itself."""
        labels, rows = self.labels, self._many_rows
        if len(labels.classes) == 2 and result.skill.accuracy < LEAST_RIGHT:
            return False
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        answers = (self.runs.answers(result.found.best, half).logits for half in halves)
        return set(map(labels.any_order, answers, halves)) == {result.order}

    def far_better(self, start: Candidate, fixed: Sequence[str], than: Result) -> Result | None:
        """A set-up that is far more accurate than ``than``, and crops no more off the image.

        A tighter crop may only have cut a shortcut off.
        """
        if isinstance(seen := than.found.best.pipeline, Preprocessing):
            start = start.changed(**{name: getattr(seen, name) for name in RESIZE})
        try:
            search = self.search(start, fixed, None, may_crop=False)
            other = self.scored(Found(search.challenger(start, than.found.best)))
        except DataError:  # the model takes only what its own transform makes
            return None
        return (
            other
            if other.beats_guessing and is_better(other.skill, than.skill, FAR_BETTER)
            else None
        )

    def rare_decoding(self, result: Result) -> Candidate:
        """On just the files that loaders read differently, which a sample may have missed."""
        best, rows = result.found.best, self._ambiguous_rows[:_FEWEST_ROWS]
        if not rows:
            return best
        others = self.runs.run([best, *(replace(best, decoding=d) for d in self._decodings)], rows)
        logits = {one: self.runs.answers(one, rows).logits for one in others}
        losses = {one: self.labels.losses(own, rows, result.order) for one, own in logits.items()}
        lowest = min(others, key=lambda one: float(losses[one].mean()))
        return lowest if errors_above(losses[best], losses[lowest]) > LIKELY else best


def is_better(first: Skill, second: Skill, least: float) -> bool:
    """Whether the first is right on more of the same labels than luck explains, and by so much."""
    gained, lost = (int((a.right & ~b.right).sum()) for a, b in ((first, second), (second, first)))
    is_real = binomial_test(gained, gained + lost, 0.5) < SIGNIFICANCE
    return is_real and first.accuracy - second.accuracy >= least
