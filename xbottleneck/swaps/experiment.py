"""The swap test.

A host is an image that gets the cue of a donor, which is an image of another class. As a control,
the host also gets the cue of an image of its own class. That damages the host just as much.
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
from xbottleneck.data.filters import enlarged
from xbottleneck.data.pictures import as_image, encode_picture
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import Task, has_class
from xbottleneck.swaps.cue import CheckedCue
from xbottleneck.swaps.findings import NO_SIGN, Finding, Picture, Swap
from xbottleneck.swaps.judging import ERROR_RATE, Rule, judge
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.subject import feathered

# A test first looks at its results after this many hosts, and again whenever they have doubled.
# Fewer hosts could not bound an effect. It reports a shortcut only from the second number on, or
# when the hosts run out.
FIRST_LOOK, _LEAST_TO_ACCUSE = 32, 64
# The first number of independent hosts settles any effect. An allowed cue needs only the second.
_MOST_HOSTS, MOST_IF_ALLOWED = 4096, 256
# A class with fewer images has no tests of its own.
LEAST_DONORS = 8
# Hosts are drawn in turn from this many similar classes, before any from less similar ones.
_ALIKE = 3
_EXAMPLES, _PICTURE_SIDE = 3, 224
# A donor's push is measured on this many hosts.
PROBES = 2


class Pairs(NamedTuple):
    """The rows and classes of N swaps.

    Attributes:
        hosts: The rows that are changed. No row appears twice.
        donors: The rows that give the cue.
        controls: The rows that give the cue for the control.
        targets: The donors' classes.
        origins: The hosts' classes, or -1 in a multi-label task.
    """

    hosts: Tensor
    donors: Tensor
    controls: Tensor
    targets: Tensor
    origins: Tensor

    def only(self, chosen: Tensor | slice) -> "Pairs":
        return Pairs(*(part[chosen] for part in self))

    def margins(self, task: Task, scores: Tensor) -> Tensor:
        """N: how far each target leads the host's own class."""
        return task.margin(scores, self.targets, self.origins)

    def with_donors(self, donors: Tensor) -> "Pairs":
        """The same hosts, which take these donors in turn."""
        return self._replace(donors=donors[torch.arange(len(self.hosts)) % len(donors)])


class Pairing:
    """Chooses hosts, donors and controls.

    Args:
        rows: The rows to choose from, shuffled.
        classes: The class of every row of the data, or its 0/1 labels in a multi-label task.
        scores: The model's scores for every row.
        units: The `Data.units` of every row. Rows are drawn from each unit in turn.
    """

    def __init__(
        self, rows: Tensor, classes: Tensor, scores: Tensor, units: Tensor | None = None
    ) -> None:
        rows = rows if units is None else in_turns(rows, units[rows])
        self._classes, self._scores, self._is_multi_label = classes, scores, classes.ndim == 2
        self._rows = rows if self._is_multi_label else in_turns(rows, classes[rows])
        # For each row, the next image of the same class.
        self._next = torch.arange(len(classes))
        if not self._is_multi_label:
            own, order = classes[rows].sort(stable=True)
            for members in rows[order].split(own.unique(return_counts=True)[1].tolist()):
                self._next[members] = members.roll(-1)

    def members(self, class_index: int) -> Tensor:
        return self._rows[has_class(self._classes[self._rows], class_index)]

    def towards(self, class_index: int, donors: Tensor) -> Pairs:
        """Pairs that give one class's cue to images of other classes. Donors are used in turn.

        The first hosts come from the classes that the model finds most similar to the donors. That
        is where a shortcut changes a prediction.
        """
        hosts = self._rows[~has_class(self._classes[self._rows], class_index)]
        hosts = hosts[~torch.isin(hosts, donors)]
        if not self._is_multi_label:
            present, which = self._classes[hosts].unique(return_inverse=True)
            likeness = self._scores[donors[:LEAST_DONORS]].mean(0)
            ranks = likeness[present].argsort(descending=True, stable=True).argsort()
            hosts = hosts[(ranks[which] // _ALIKE).argsort(stable=True)]
        hosts = hosts[:_MOST_HOSTS]
        own = donors[torch.arange(len(hosts)) % len(donors)]
        return self._pairs(hosts, own, torch.full_like(hosts, class_index))

    def together(self, class_indices: Sequence[int]) -> Pairs:
        """Pairs for one test of several classes. Each of their images is a donor once."""
        each = [self.members(at) for at in class_indices]
        targets = torch.tensor(class_indices).repeat_interleave(torch.tensor([*map(len, each)]))
        order = in_turns(torch.arange(len(targets)), targets)[: min(_MOST_HOSTS, len(self._rows))]
        donors, targets, hosts = torch.cat(each)[order], targets[order], self._rows.flip(0)
        pairs = self._pairs(hosts[: len(donors)], donors, targets)
        has = [has_class(self._classes[rows], targets) for rows in (pairs.hosts, pairs.controls)]
        return pairs.only(~has[0] & ~has[1])

    @staticmethod
    def unpaired(class_index: int | Tensor, rows: Tensor) -> Pairs:
        """Pairs for a cue with no donor, which is applied to a class's own images."""
        rows = rows[:MOST_IF_ALLOWED]
        targets = torch.as_tensor(class_index).expand_as(rows)
        return Pairs(rows, rows, rows, targets, targets)

    def _pairs(self, hosts: Tensor, donors: Tensor, targets: Tensor) -> Pairs:
        # If a host is the only image of its class, another host serves as its control.
        controls = self._next[hosts].where(self._next[hosts] != hosts, hosts.roll(-1))
        origins = torch.full_like(hosts, -1) if self._is_multi_label else self._classes[hosts]
        return Pairs(hosts, donors, controls, targets, origins)


@dataclass(frozen=True)
class Test:
    """The test of one cue for one class, or for several if ``class_index`` is None.

    Attributes:
        regions: N×h×w masks, one for each pair, if only a part of each image is swapped.
        can_accuse: Whether the test can report a shortcut, and so counts in the error rate.
    """

    cue: CheckedCue
    class_index: int | None
    pairs: Pairs
    regions: Tensor | None = None
    can_accuse: bool = True

    def only(self, chosen: Tensor | slice) -> "Test":
        regions = None if self.regions is None else self.regions[chosen]
        return replace(self, pairs=self.pairs.only(chosen), regions=regions)

    def swapped(self, pixels: Pixels, donors: Tensor, images: Tensor | None = None) -> Tensor:
        """The hosts with the donors' cue. ``images`` are the hosts after another swap, if any."""
        hosts = self.pairs.hosts
        images = pixels.images(hosts) if images is None else images
        masks = (pixels.masks(one) if self.cue.takes_masks else images for one in (hosts, donors))
        swapped = self.cue.swap(images, pixels.images(donors), *masks)
        if self.regions is None:
            return swapped
        return images.lerp(swapped, feathered(enlarged(self.regions, images)))

    def pushes(self, pixels: Pixels, task: Task, probes: Pairs) -> Tensor:
        """N: how far each donor's cue raises the mean margin of a few hosts."""

        def push(part: Test, probe: int) -> Tensor:
            pairs = probes.only(torch.full_like(part.pairs.donors, probe))
            swapped = replace(part, pairs=pairs).swapped(pixels, part.pairs.donors)
            return pairs.margins(task, pixels.score(swapped))

        before = probes.margins(task, pixels.score(pixels.images(probes.hosts)))
        parts = map(self.only, torch.arange(len(self.pairs.donors)).split(pixels.batch_size))
        each = [torch.stack([push(one, at) for at in range(len(before))]) for one in parts]
        return torch.cat(each, 1).mean(0) - before.mean()


class Outcomes(NamedTuple):
    """The model's response to each of N pairs.

    Attributes:
        flips: Whether the swapped host is predicted as the target class.
        control_flips: Whether the control is predicted as the target class.
        is_steady: Whether the host, the control and the donor are all predicted correctly.
        moves: The swapped host's margin for the target class, minus the control's.
        gaps: The donor's margin, minus the host's.
        others: N×2×k: any further outputs, for the swapped host and for the control.
    """

    flips: Tensor
    control_flips: Tensor
    is_steady: Tensor
    moves: Tensor
    gaps: Tensor
    others: Tensor


def _typical_first(each: Sequence[Outcomes], are_shown: Sequence[bool]) -> Tensor:
    """Order the pairs by agreement with each model's verdict, so that examples are typical."""
    pairs = zip(each, are_shown, strict=True)
    agreement = [2 * (one.flips == is_shown) + one.is_steady for one, is_shown in pairs]
    return torch.stack(agreement).sum(0).argsort(descending=True, stable=True)


class Experiment:
    """Runs swap tests on one model.

    Args:
        scores: The model's scores for every unchanged row.
        names: The model's class names. Any further outputs are only recorded, in `seen`.
        units: The `Data.units` of every row.

    Attributes:
        seen: Each test that `run` made, cut to the pairs that it used, with `Outcomes.others`.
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
        self.pixels, self.task, self.threshold, self.seed = pixels, classifier.task, threshold, seed
        self._classifier, self._names, self._scores = classifier, names, scores
        self._units = torch.arange(len(scores)) if units is None else units
        self.seen: list[tuple[Test, Tensor]] = []

    def run(self, tests: Sequence[Test], progress: bool, rate: float = ERROR_RATE) -> list[Finding]:
        """The tests that can accuse share ``rate``, the chance of any false alarm."""
        findings, count = [], max(sum(one.can_accuse for one in tests), 1)
        with progress_bar("Testing cues", len(tests), progress) as bar:
            found = parallel.shared_map(
                lambda t: self._finding(t, rate / count if t.can_accuse else rate), tests
            )
            for test, (one, others) in zip(tests, found, strict=True):
                findings.append(one)
                self.seen.append((test.only(slice(len(others))), others))
                bar.advance()
        return findings

    def others(self, test: Test) -> Tensor:
        """Make swaps that test no class, and return their `Outcomes.others`."""
        parts = torch.arange(len(test.pairs.hosts)).split(self.pixels.batch_size)
        with seeded(self.seed):
            each = [torch.stack(self._scored(test.only(at), self.pixels.score), 1) for at in parts]
        return torch.cat(each)[..., self._scores.shape[1] :]

    def _finding(self, test: Test, rate: float) -> tuple[Finding, Tensor]:
        """Add hosts until the verdict is clear. ``rate`` is the chance of a false alarm."""
        sizes = looks(FIRST_LOOK, len(test.pairs.hosts))
        accusing = [size for size in sizes if size >= min(_LEAST_TO_ACCUSE, sizes[-1])]
        tails = corrected(rate, len(accusing)), corrected(ERROR_RATE, len(sizes))
        score = self.pixels.score
        each_look = self._looks(test, sizes, lambda x: score(x)[:, None], self._scores[:, None])
        with seeded(self.seed):  # a user's cue may draw at random
            for size, (outcomes,) in zip(sizes, each_look, strict=True):
                finding = self.judged(test, outcomes, *tails)
                if size in accusing if finding.is_shown else finding.verdict == NO_SIGN:
                    break
            shown = _EXAMPLES if finding.is_shown else 1
            chosen = _typical_first([outcomes], [finding.is_shown])[:shown]
            finding.examples = self._examples(test.only(chosen), score, self._scores)
        return finding, outcomes.others

    def _looks(
        self, test: Test, sizes: list[int], score: Callable[[Tensor], Tensor], scores: Tensor
    ) -> Iterator[list[Outcomes]]:
        """At each of ``sizes``, the outcomes so far of M models. Scores are rows×M×outputs."""
        each: list[list[Outcomes]] = [[] for _ in range(scores.shape[1])]
        for done, size in itertools.pairwise([0, *sizes]):
            for at in torch.arange(done, size).split(self.pixels.batch_size):
                part = test.only(at)
                answers = scores, *self._scored(part, score)
                for model, own in enumerate(each):
                    own.append(self._outcomes(part, *(one[:, model] for one in answers)))
            yield [Outcomes(*map(torch.cat, zip(*own, strict=True))) for own in each]

    def compare(
        self, test: Test, score: Callable[[Tensor], Tensor], scores: Tensor, may_stop: bool
    ) -> list[Finding]:
        """Run one test on M models, with the same swaps and the same example.

        Args:
            score: Maps a batch of the models' inputs to B×M×outputs scores.
            scores: The same scores for every unchanged row.
            may_stop: Stop as soon as the last model clearly shows no sign, and keep no example.
        """

        def score_all(images: Tensor) -> Tensor:
            return score(self.pixels.as_inputs(images))

        def score_one(model: int, images: Tensor) -> Tensor:
            return score_all(images)[:, model]

        count = len(test.pairs.hosts)
        sizes = looks(FIRST_LOOK, count) if may_stop else [count]
        tails = ERROR_RATE, corrected(ERROR_RATE, len(sizes))
        with seeded(self.seed):
            for outcomes in self._looks(test, sizes, score_all, scores):
                findings = [self.judged(test, own, *tails) for own in outcomes]
                if may_stop and findings[-1].verdict == NO_SIGN:
                    break
        are_shown = [True, *(one.is_shown for one in findings[1:])]
        chosen = test.only(_typical_first(outcomes, are_shown)[:1])
        for model, one in enumerate([] if may_stop else findings):
            with seeded(self.seed):
                one.examples = self._examples(chosen, partial(score_one, model), scores[:, model])
        return findings

    def judged(self, test: Test, outcomes: Outcomes, accusing: float, passing: float) -> Finding:
        """``accusing`` and ``passing`` are the error rates that this look may spend."""
        units = [self._units[rows] for rows in test.pairs[:3]]
        name = None if test.class_index is None else self._names[test.class_index]
        moves = (outcomes.moves, outcomes.gaps) if test.cue.has_donor else None
        rule = Rule(self.threshold, accusing, passing)
        flips = outcomes.flips, outcomes.control_flips
        return judge(test.cue.name, name, *flips, moves, units, test.regions is not None, rule)

    def _scored(self, test: Test, score: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The scores of the swapped hosts, and of their controls."""
        pairs, count = test.pairs, len(test.pairs.hosts)
        donors = torch.cat([pairs.donors, pairs.controls][: 1 + test.cue.has_donor])
        # One batch holds both, so that the device is waited for only once.
        scores = score(test.only(torch.arange(len(donors)) % count).swapped(self.pixels, donors))
        return scores[:count], scores[-count:]

    def _outcomes(self, test: Test, usual: Tensor, after: Tensor, control: Tensor) -> Outcomes:
        """``usual`` holds the scores of every unchanged row."""
        pairs, count = test.pairs, usual.shape[1]
        others = torch.stack([after, control], 1)[..., count:]
        after, control = after[:, :count], control[:, :count]
        task, before = self.task, usual[pairs.hosts]

        margin = partial(pairs.margins, task)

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
        pairs, pixels = chosen.pairs, self.pixels

        def pictures(images: Tensor, scores: Tensor) -> Iterator[Picture]:
            return map(self._picture, images, scores, pairs.targets.tolist())

        def unchanged(rows: Tensor) -> Iterator[Picture]:
            return pictures(pixels.images(rows), usual[rows])

        def swapped(donors: Tensor) -> Iterator[Picture]:
            images = chosen.swapped(pixels, donors)
            return pictures(images, score(images)[:, : usual.shape[1]])

        columns = [unchanged(pairs.hosts), swapped(pairs.donors)]
        if chosen.cue.has_donor:
            columns += [unchanged(pairs.donors), swapped(pairs.controls)]
        return [Swap(*parts) for parts in zip(pairs.hosts.tolist(), *columns, strict=True)]

    def _picture(self, image: Tensor, scores: Tensor, target: int) -> Picture:
        file = encode_picture(as_image(image, _PICTURE_SIDE), 85)
        chances = self._classifier.probabilities(scores)
        return Picture(file, *self.task.answer(chances, self._names, target))
