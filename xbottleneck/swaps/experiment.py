"""The swap test.

Images of other classes, the hosts, are given the cue of an image of one class, the donor. As the
control, each is also given the cue of an image of its own class, which does the same damage.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import in_turns, seeded
from xbottleneck.base.statistics import corrected, looks
from xbottleneck.data.inputs import as_image, encode_picture, enlarged
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import has_class
from xbottleneck.swaps.cue import CheckedCue
from xbottleneck.swaps.findings import NO_SIGN, Finding, Picture, Swap
from xbottleneck.swaps.judging import ERROR_RATE, Rule, Units, judge
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.subject import feathered

# A test is judged at so many hosts, and again whenever they have doubled. Fewer could not bound an
# effect. It accuses only from the second number on, or when the hosts run out.
FIRST_LOOK, _LEAST_TO_ACCUSE = 32, 64
# That many settle any effect, if they are independent. A test that decides nothing takes fewer.
_MOST_HOSTS, MOST_IF_ALLOWED = 4096, 256
# A class with fewer images has no tests of its own.
LEAST_DONORS = 8
# So many classes give their images as hosts in turn, before any that are less alike.
_ALIKE = 3
_EXAMPLES, _PICTURE_SIDE = 3, 224


class Pairs(NamedTuple):
    """N swaps.

    Attributes:
        hosts: The rows that are changed. None comes twice.
        donors: The rows that give the cue, and
        controls: those that give it for the control.
        targets: The donors' classes, and
        origins: the hosts', or -1 with many labels.
    """

    hosts: Tensor
    donors: Tensor
    controls: Tensor
    targets: Tensor
    origins: Tensor

    def only(self, chosen: Tensor | slice) -> "Pairs":
        return Pairs(*(part[chosen] for part in self))


class Pairing:
    """Chooses hosts, donors and controls.

    Args:
        rows: Shuffled.
        classes: For every row of the data: its class, or with many labels 0 or 1 for each.
        scores: The model's, for every row.
        units: Those of every row, as `Data.units` gives them. Each takes its turn.
    """

    def __init__(
        self, rows: Tensor, classes: Tensor, scores: Tensor, units: Tensor | None = None
    ) -> None:
        rows = rows if units is None else in_turns(rows, units[rows])
        self._classes, self._scores, self._is_many = classes, scores, classes.ndim == 2
        self._rows = rows if self._is_many else in_turns(rows, classes[rows])
        # The next image of each one's class.
        self._next = torch.arange(len(classes))
        if not self._is_many:
            own, order = classes[rows].sort(stable=True)
            for members in rows[order].split(own.unique(return_counts=True)[1].tolist()):
                self._next[members] = members.roll(-1)

    def members(self, class_index: int) -> Tensor:
        return self._rows[has_class(self._classes[self._rows], class_index)]

    def towards(self, class_index: int, donors: Tensor) -> Pairs:
        """The donors are taken in turn.

        The hosts come first from the classes that the model finds most like the donors, since that
        is where a shortcut changes a decision.
        """
        hosts = self._rows[~has_class(self._classes[self._rows], class_index)]
        hosts = hosts[~torch.isin(hosts, donors)]
        if not self._is_many:
            present, which = self._classes[hosts].unique(return_inverse=True)
            likeness = self._scores[donors[:LEAST_DONORS]].mean(0)
            ranks = likeness[present].argsort(descending=True, stable=True).argsort()
            hosts = hosts[(ranks[which] // _ALIKE).argsort(stable=True)]
        hosts = hosts[:_MOST_HOSTS]
        own = donors[torch.arange(len(hosts)) % len(donors)]
        return self._pairs(hosts, own, torch.full_like(hosts, class_index))

    def together(self, class_indices: Sequence[int]) -> Pairs:
        """One test for several classes: each of their images gives its cue once."""
        each = [self.members(at) for at in class_indices]
        targets = torch.tensor(class_indices).repeat_interleave(torch.tensor([*map(len, each)]))
        order = in_turns(torch.arange(len(targets)), targets)[: min(_MOST_HOSTS, len(self._rows))]
        donors, targets, hosts = torch.cat(each)[order], targets[order], self._rows.flip(0)
        pairs = self._pairs(hosts[: len(donors)], donors, targets)
        has = [has_class(self._classes[rows], targets) for rows in (pairs.hosts, pairs.controls)]
        return pairs.only(~has[0] & ~has[1])

    @staticmethod
    def unpaired(class_index: int | Tensor, rows: Tensor) -> Pairs:
        """For a change with no donor, which is made to a class's own images."""
        rows = rows[:MOST_IF_ALLOWED]
        targets = torch.as_tensor(class_index).expand_as(rows)
        return Pairs(rows, rows, rows, targets, targets)

    def _pairs(self, hosts: Tensor, donors: Tensor, targets: Tensor) -> Pairs:
        # Where a host has no classmate, another host stands in.
        controls = self._next[hosts].where(self._next[hosts] != hosts, hosts.roll(-1))
        origins = torch.full_like(hosts, -1) if self._is_many else self._classes[hosts]
        return Pairs(hosts, donors, controls, targets, origins)


@dataclass(frozen=True)
class Test:
    """One cue, towards one class or, with None, towards several.

    Attributes:
        regions: If only a part of each image is swapped: N×h×w masks, one for each pair.
        can_accuse: Whether its verdict may be a shortcut, and so counts in the error rate.
    """

    cue: CheckedCue
    class_index: int | None
    pairs: Pairs
    regions: Tensor | None = None
    can_accuse: bool = True

    def only(self, chosen: Tensor | slice) -> "Test":
        regions = None if self.regions is None else self.regions[chosen]
        return replace(self, pairs=self.pairs.only(chosen), regions=regions)


class Outcomes(NamedTuple):
    """For each of N pairs.

    Attributes:
        flips: Whether the swapped host is given to the target class,
        control_flips: whether its control is, and
        is_steady: whether the host, its control and the donor are each given their own class.
        moves: The swapped host's margin for that class, less its control's.
        gaps: The donor's margin, less the host's.
        others: N×2×k: any further outputs, for the swapped host and for its control.
    """

    flips: Tensor
    control_flips: Tensor
    is_steady: Tensor
    moves: Tensor
    gaps: Tensor
    others: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def _telling(each: Sequence[Outcomes], are_shown: Sequence[bool]) -> Tensor:
    """The pairs in order, with those that agree with each model's verdict first.

    So an example is a usual one, and not the most striking.
    """
    pairs = zip(each, are_shown, strict=True)
    agreement = torch.stack(
        [2 * (one.flips == is_shown) + one.is_steady for one, is_shown in pairs]
    )
    return agreement.sum(0).argsort(descending=True, stable=True)


class Experiment:
    """Runs tests on one model.

    Args:
        scores: The model's, for every row as it is.
        names: Of the model's classes. Any outputs beyond those are only kept, in `seen`.
        units: Those of every row, as `Data.units` gives them.

    Attributes:
        seen: Each test that `run` made, as far as it went, with its `Outcomes.others`.
    """

    def __init__(
        self,
        pixels: Pixels,
        scores: Tensor,
        classifier: FrozenClassifier,
        names: Sequence[str],
        threshold: float,
        seed: int,
        units: Tensor | None = None,
    ) -> None:
        self._pixels, self._classifier, self._names = pixels, classifier, names
        self._scores, self._threshold, self._seed = scores, threshold, seed
        self._units = torch.arange(len(scores)) if units is None else units
        self.seen: list[tuple[Test, Tensor]] = []

    def run(self, tests: Sequence[Test], progress: bool) -> list[Finding]:
        findings, count = [], sum(one.can_accuse for one in tests)
        with progress_bar("Testing cues", len(tests), progress) as bar:
            found = parallel.shared_map(lambda t: self._finding(t, count * t.can_accuse), tests)
            for test, (one, others) in zip(tests, found, strict=True):
                findings.append(one)
                self.seen.append((test.only(slice(len(others))), others))
                bar.advance()
        return findings

    def others(self, test: Test) -> Tensor:
        """`Outcomes.others`, for swaps that test no class."""
        parts = torch.arange(len(test.pairs.hosts)).split(self._pixels.batch_size)
        with seeded(self._seed):
            each = [torch.stack(self._scored(test.only(at), self._pixels.score), 1) for at in parts]
        return torch.cat(each)[..., self._scores.shape[1] :]

    def _finding(self, test: Test, tests: int) -> tuple[Finding, Tensor]:
        """It goes on while it is open and hosts remain. It is one of so many that may accuse."""
        sizes, done = looks(FIRST_LOOK, len(test.pairs.hosts)), 0
        accusing = [size for size in sizes if size >= min(_LEAST_TO_ACCUSE, sizes[-1])]
        tails = (
            corrected(ERROR_RATE, max(tests, 1), len(accusing)),
            corrected(ERROR_RATE, len(sizes)),
        )
        parts: list[Outcomes] = []
        with seeded(self._seed):  # a user's cue may draw at random
            for size in sizes:
                for at in torch.arange(done, size).split(self._pixels.batch_size):
                    part = test.only(at)
                    swapped = self._scored(part, self._pixels.score)
                    parts.append(self._outcomes(part, self._scores, *swapped))
                outcomes, done = Outcomes.joined(parts), size
                finding = self.judged(test, outcomes, *tails)
                if size in accusing if finding.is_shown else finding.verdict == NO_SIGN:
                    break
            shown = _EXAMPLES if finding.is_shown else 1
            chosen = _telling([outcomes], [finding.is_shown])[:shown]
            finding.examples = self._examples(test.only(chosen), self._pixels.score, self._scores)
        return finding, outcomes.others

    def compare(
        self, test: Test, score: Callable[[Tensor], Tensor], scores: Tensor, may_stop: bool
    ) -> list[Finding]:
        """One test of M models, on the very same swaps. They share one example.

        Args:
            score: From a batch of their inputs to B×M×outputs scores.
            scores: The same for every row as it is.
            may_stop: Use no more hosts once it is clear that the last model shows no sign.
                It then has no example.
        """

        def score_all(images: Tensor) -> Tensor:
            return score(self._pixels.as_inputs(images))

        def score_one(model: int, images: Tensor) -> Tensor:
            return score_all(images)[:, model]

        each: list[list[Outcomes]] = [[] for _ in range(scores.shape[1])]
        count = len(test.pairs.hosts)
        sizes = looks(FIRST_LOOK, count) if may_stop else [count]
        tails = ERROR_RATE, corrected(ERROR_RATE, len(sizes))
        with seeded(self._seed):
            for done, size in itertools.pairwise([0, *sizes]):
                for at in torch.arange(done, size).split(self._pixels.batch_size):
                    part = test.only(at)
                    answers = scores, *self._scored(part, score_all)
                    for model, own in enumerate(each):
                        own.append(self._outcomes(part, *(one[:, model] for one in answers)))
                findings = [self.judged(test, Outcomes.joined(own), *tails) for own in each]
                if may_stop and findings[-1].verdict == NO_SIGN:
                    break
        are_shown = [True, *(one.is_shown for one in findings[1:])]
        chosen = test.only(_telling(list(map(Outcomes.joined, each)), are_shown)[:1])
        for model, one in enumerate([] if may_stop else findings):
            with seeded(self._seed):
                one.examples = self._examples(chosen, partial(score_one, model), scores[:, model])
        return findings

    def judged(self, test: Test, outcomes: Outcomes, accusing: float, passing: float) -> Finding:
        """The two are the chances of an error that this look may take, in either verdict."""
        hosts, donors, controls = (self._units[rows] for rows in test.pairs[:3])
        units = Units(hosts, donors, controls, test.regions is not None)
        name = None if test.class_index is None else self._names[test.class_index]
        moves = (outcomes.moves, outcomes.gaps) if test.cue.has_donor else None
        rule = Rule(self._threshold, accusing, passing)
        return judge(
            test.cue.name, name, outcomes.flips, outcomes.control_flips, moves, units, rule
        )

    def _swapped(self, test: Test, donors: Tensor) -> Tensor:
        hosts, pixels = test.pairs.hosts, self._pixels
        images = pixels.images(hosts)
        masks = (pixels.masks(one) if test.cue.takes_masks else images for one in (hosts, donors))
        swapped = test.cue.swap(images, pixels.images(donors), *masks)
        if test.regions is None:
            return swapped
        return images.lerp(swapped, feathered(enlarged(test.regions, images)))

    def _scored(self, test: Test, score: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The scores of the swapped hosts, and of their controls."""
        after = score(self._swapped(test, test.pairs.donors))
        has_control = test.cue.has_donor
        return after, score(self._swapped(test, test.pairs.controls)) if has_control else after

    def _outcomes(self, test: Test, usual: Tensor, after: Tensor, control: Tensor) -> Outcomes:
        """``usual`` has the scores of every row as it is."""
        pairs, count = test.pairs, usual.shape[1]
        others = torch.stack([after, control], 1)[..., count:]
        after, control = after[:, :count], control[:, :count]
        task, before = self._classifier.task, usual[pairs.hosts]

        def margin(scores: Tensor) -> Tensor:
            return task.margin(scores, pairs.targets, pairs.origins)

        def is_target(scores: Tensor) -> Tensor:
            return task.is_predicted(scores, pairs.targets)

        if not test.cue.has_donor:
            first, second = (task.choice(one, pairs.targets) for one in (before, after))
            never = torch.zeros(len(pairs.hosts), dtype=torch.bool)
            return Outcomes(first != second, never, never, never, never, others)
        gaps = margin(usual[pairs.donors]) - margin(before)
        is_own = [task.is_own(one, pairs.origins, pairs.targets) for one in (before, control)]
        is_steady = torch.stack(is_own).all(0) & is_target(usual[pairs.donors])
        moves = margin(after) - margin(control)
        return Outcomes(is_target(after), is_target(control), is_steady, moves, gaps, others)

    def _examples(
        self, chosen: Test, score: Callable[[Tensor], Tensor], usual: Tensor
    ) -> list[Swap]:
        pairs, pixels = chosen.pairs, self._pixels

        def pictures(images: Tensor, scores: Tensor) -> Iterator[Picture]:
            return map(self._picture, images, scores, pairs.targets.tolist())

        def as_it_is(rows: Tensor) -> Iterator[Picture]:
            return pictures(pixels.images(rows), usual[rows])

        def swapped(donors: Tensor) -> Iterator[Picture]:
            images = self._swapped(chosen, donors)
            return pictures(images, score(images)[:, : usual.shape[1]])

        columns = [as_it_is(pairs.hosts), swapped(pairs.donors)]
        if chosen.cue.has_donor:
            columns += [as_it_is(pairs.donors), swapped(pairs.controls)]
        return [Swap(*parts) for parts in zip(pairs.hosts.tolist(), *columns, strict=True)]

    def _picture(self, image: Tensor, scores: Tensor, target: int) -> Picture:
        file = encode_picture(as_image(image, _PICTURE_SIDE), 85)
        chances = self._classifier.probabilities(scores)
        return Picture(file, *self._classifier.task.answer(chances, self._names, target))
