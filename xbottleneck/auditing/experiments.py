"""The tests that an audit runs: swaps of cues and patterns, and accuracy in groups."""

import functools
import itertools
from typing import cast

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.auditing import verdict
from xbottleneck.auditing.causes import Causes, Tested
from xbottleneck.auditing.concept_tests import concept_findings
from xbottleneck.auditing.marks import Allowed
from xbottleneck.auditing.results import AuditPlan, Record, Results
from xbottleneck.auditing.verdict import GROUPS, SOURCES, Doubt, same_group
from xbottleneck.base import parallel
from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import balanced_rate
from xbottleneck.base.text import quote_all
from xbottleneck.confounds.data_check import DataCheck, checked_data
from xbottleneck.confounds.groups import LEAST_FOR_WORST, Answers, Group, Groups, guessed_column
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.filters import pooled
from xbottleneck.data.pictures import as_image
from xbottleneck.models.task import UNKNOWN_CLASS
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.pattern import Pattern, identity_of
from xbottleneck.patterns.search import ClassPatterns, FoundPatterns, Regions
from xbottleneck.repair.judging import one_source
from xbottleneck.swaps.balanced import with_second_tests
from xbottleneck.swaps.builtin import Background
from xbottleneck.swaps.cue import PATTERN, SPOT, CheckedCue
from xbottleneck.swaps.experiment import (
    LEAST_DONORS,
    MOST_IF_ALLOWED,
    Experiment,
    Pairing,
    Pairs,
    Test,
)
from xbottleneck.swaps.findings import NO_SIGN, RELIES, Finding
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.spot import SpotFinder
from xbottleneck.swaps.subject import MAYBE, feathered, is_auto

# The images on which it is judged whether a pattern lies off the subject.
_PLACED_ON = 8
_MASKS_SHOWN, _MASK_SIDE = 8, 160


class Trials:
    """Runs an audit's tests. It is built before the pattern search, so bad arguments fail early.

    Args:
        rows: The rows that are audited.
        names: The names of the model's classes.
        chosen: The indices of the classes to test.

    Attributes:
        likeliest: After `run`, the classes that are within the budget.
    """

    def __init__(
        self, plan: AuditPlan, reader: CellReader, rows: Tensor, names: list[str], chosen: list[int]
    ) -> None:
        self._plan, self._names, self._chosen, data = plan, names, chosen, plan.data
        cues = [*(cue.name for cue in plan.cues), PATTERN, SPOT]
        self._allowed = Allowed(plan.allow, [*cues, GROUPS, SOURCES], names)
        self._rows = sample(rows, None, plan.seed)
        self._tests_patterns = plan.tests_patterns and reader.has_map
        if not reader.is_large:
            # Whether a faster copy of the model pays off depends on the number of swaps.
            swaps = 2 * min(len(rows), MOST_IF_ALLOWED) * len(cues)
            reader = CellReader(reader.classifier, data.inputs, swaps)
        self._reader, self._score = reader, functools.partial(reader.scores, with_concepts=True)
        self._pixels = Pixels(reader, self._score, self._rows)
        needs_masks = any(cue.takes_masks or cue.needs_subject for cue in plan.cues)
        needs_masks |= self._tests_patterns
        self._untested = self._pixels.find_subject(plan.subject, data, rows) if needs_masks else []
        self._cues = [c for c in plan.cues if self._pixels.has_subject or not c.needs_subject]

    def run(self, record: Record, found: FoundPatterns) -> Results:
        """Run every test. This also sets each pattern's ``off_subject`` and ``suspect``."""
        plan, units, classifier = self._plan, self._plan.data.units, self._reader.classifier
        experiment = Experiment(
            self._pixels, found.scores, classifier, self._names, plan.threshold, plan.seed, units
        )
        fine = self._allowed.patterns_of(identity := identity_of(found.patterns))
        self._allowed.take_spots(identity)
        pairing = Pairing(self._rows, record.classes, found.scores, units)
        self._keep_within_budget(pairing, found)
        spots = SpotFinder(classifier, self._pixels, self._rows, record.classes)
        tested = self._first_tests(experiment, pairing, spots, found, fine)
        concepts = self._concept_findings(experiment, found.scores.shape[1])
        findings, tests = [one for one, _ in tested], [test for _, test in tested]
        tested = with_second_tests(experiment, findings, tests)
        findings = [one for one, _ in tested]
        for one, test in tested:
            if one.cue == SPOT and one.verdict != NO_SIGN:
                self._ask(one, test, spots, record)
        Causes(experiment, spots).name([Tested(*one) for one in tested])
        groups = parallel.from_first(lambda: self._groups(record))
        if plan.columns and not groups:
            self._untested.append("No group was measured: no image has both a label and a value.")
        check = checked_data(plan.data, plan.cues, plan.seed, plan.progress)
        return Results(
            findings=findings,
            concepts=concepts,
            groups=groups,
            data=check,
            threshold=plan.threshold,
            untested=self._untested,
            masks=self._shown_masks(),
            subject=("auto" if is_auto(plan.subject) else "given")
            if self._pixels.has_subject
            else None,
            plan=plan,
            found_masks=self._pixels.finder,
            gaps=self._gaps(record, findings, groups, check),
            weak_groups=self._weak(groups),
            older=plan.baseline.findings if plan.baseline else None,
            fine=[*map(list, self._allowed.marked), *fine],
        )

    def _keep_within_budget(self, pairing: Pairing, found: FoundPatterns) -> None:
        """Keep the classes whose evidence lies most in the border, as a shortcut's often does.

        Classes with few images share one test, so they are outside the budget.
        """
        in_border = {one.class_index: _in_border(one) for one in found.by_class}
        large = {at for at in self._chosen if len(pairing.members(at)) >= LEAST_DONORS}
        ranked = sorted(self._chosen, key=lambda at: (at not in large, -in_border.get(at, 0)))
        self.likeliest = set(ranked[: self._plan.budget])
        self._left = sorted(large - self.likeliest)
        self._chosen = [at for at in self._chosen if at in self.likeliest or at not in large]

    def _first_tests(
        self,
        experiment: Experiment,
        pairing: Pairing,
        spots: SpotFinder,
        found: FoundPatterns,
        fine: list[int],
    ) -> list[tuple[Finding, Test]]:
        """Test the cues, patterns and spots. ``fine`` has the ids of the allowed patterns."""
        tests: list[tuple[Test, Pattern | None]] = [(t, None) for t in self._cue_tests(pairing)]
        tests += self._pattern_tests(pairing, found) if self._tests_patterns else []
        tests += (
            [(t, None) for t in self._spot_tests(pairing, spots)] if self._plan.tests_spots else []
        )
        planned, tests = tests, [one for one in tests if len(one[0].pairs.hosts) >= LEAST_DONORS]
        if planned and not tests:
            least = LEAST_DONORS
            self._untested.append(f"A test needs {least} images of a class, and as many others.")

        def is_allowed(test: Test, pattern: Pattern | None) -> bool:
            is_marked = pattern is not None and pattern.id in fine
            return is_marked or self._allowed.has(test.cue.name, test.class_index)

        run = [t.only(slice(MOST_IF_ALLOWED)) if is_allowed(t, one) else t for t, one in tests]
        findings = experiment.run(run, self._plan.progress)
        for finding, (test, pattern) in zip(findings, tests, strict=True):
            finding.allowed, finding.pattern = is_allowed(test, pattern), pattern
            if pattern is not None and finding.verdict == RELIES:
                pattern.suspicion = finding.extra_flips.low
                pattern.suspect = (
                    f"it lies off the subject, and {finding.flips:.0%} of other images switch to "
                    f"this class once it is pasted, against {finding.control_flips:.0%} of controls"
                )
        return list(zip(findings, run, strict=True))

    def _spot_tests(self, pairing: Pairing, spots: SpotFinder) -> list[Test]:
        chosen = [at for at in self._chosen if len(pairing.members(at)) >= LEAST_DONORS]
        each = [(pairs, at) for at in chosen if len((pairs := spots.pairs(pairing, at)).hosts)]
        try:
            return list(parallel.shared_map(lambda one: spots.test_on(*one), each))
        except NotApplicable as reason:
            self._untested.append(f"No spot was tested, since {reason}.")
            return []

    def _ask(self, spot: Finding, test: Test, spots: SpotFinder, record: Record) -> None:
        """Show a spot's crops, and ask about it unless it is marked or more images may clear it."""
        if spot.allowed or spot.extra_flips.low <= 0:
            return
        at = cast(int, test.class_index)
        spot.crops = spots.crops(test.pairs.donors, at)
        if at in self._allowed.spot_shortcuts:
            spot.verdict, spot.rows = RELIES, spots.carriers(record.images_of(at), at)
        else:
            spot.is_question = spot.is_shown or spot.images == MOST_IF_ALLOWED

    def _gaps(
        self, record: Record, findings: list[Finding], groups: Groups, check: DataCheck
    ) -> list[Doubt]:
        """What a pass needs and was not tested. ``subject=None`` waives tests that need masks."""
        plan, pixels, names = self._plan, self._pixels, self._names
        wanted = [(cue, at) for cue in plan.cues for at in self._chosen if cue.has_donor]
        wanted = [(cue, at) for cue, at in wanted if not self._allowed.has(cue.name, at)]
        is_masked = pixels.has_subject and pixels.unmasked <= plan.threshold * len(self._rows)
        blind = [cue.name for cue, _ in wanted if cue.needs_subject and not is_masked]
        gaps = [verdict.no_subject(blind)] if blind and plan.subject is not None else []
        done = {(one.cue, one.class_name) for one in findings}
        runnable = [(cue.name, names[at]) for cue, at in wanted if cue in self._cues]
        lacking = [name for cue, name in runnable if (cue, name) not in done]
        gaps += [verdict.too_few_images(list(dict.fromkeys(lacking)))] if lacking else []
        gaps += [verdict.over_budget([names[at] for at in self._left])] if self._left else []
        is_measured = any(len(one.rows) >= LEAST_FOR_WORST for one in groups)
        if plan.columns and not (is_measured or self._allowed.has_whole(GROUPS)):
            gaps.append(verdict.NO_GROUPS)
        if (reason := one_source(check)) and not self._allowed.has_whole(SOURCES):
            gaps.append(verdict.separate_sources(reason))
        return gaps + [verdict.NO_SKILL] * _may_be_guessing(record, self._plan.data.units)

    def _weak(self, groups: Groups) -> list[Group]:
        baseline = self._plan.baseline
        known = set(map(same_group, baseline.weak_groups if baseline else ()))
        return [
            one
            for one in groups
            if one.behind > self._plan.threshold and same_group(one) not in known
            if not self._allowed.has(GROUPS, self._names.index(one.class_name))
        ]

    def _concept_findings(self, experiment: Experiment, outputs: int) -> list[Finding]:
        concepts = getattr(self._reader.classifier.wrapped, "concepts", None)
        cues, data = [cue for cue in self._cues if cue.has_donor], self._plan.data
        if not (concepts and cues):
            return []

        def read(rows: Tensor) -> Tensor:
            return torch.cat([*self._reader.each(rows, lambda _, x: self._score(x)[:, outputs:])])

        labelled = align_concepts(data, concepts, data.person_values)
        findings = concept_findings(experiment, cues, self._rows, concepts, labelled, read)
        for finding in findings:
            finding.allowed = self._allowed.has_whole(finding.cue)
        tested = {one.concept for one in findings}
        if rare := [name for name in concepts.names if name not in tested]:
            self._untested.append(f"Too few images differ in {quote_all(rare, 3)} to test that.")
        return findings

    def _cue_tests(self, pairing: Pairing) -> list[Test]:
        members = {at: own for at in self._chosen if len(own := pairing.members(at))}
        each: dict[int | None, Pairs] = {
            at: pairing.towards(at, own) for at, own in members.items() if len(own) >= LEAST_DONORS
        }
        if small := [at for at in members if at not in each]:
            each[None] = pairing.together(small)
            names = quote_all((self._names[at] for at in small), 3)
            self._untested.append(
                f"With under {LEAST_DONORS} images each, {names} had no tests of their own."
            )
        tests = []
        for cue, (at, pairs) in itertools.product(self._cues, each.items()):
            if not cue.has_donor:
                changed = (pairs.targets, pairs.donors) if at is None else (at, members[at])
                pairs = pairing.unpaired(*changed)
            tests.append(Test(cue, at, pairs, can_accuse=cue.has_donor))
        return tests

    def _pattern_tests(self, pairing: Pairing, found: FoundPatterns) -> list[tuple[Test, Pattern]]:
        """Each pattern off the subject is swapped, without either image's subject."""
        patterns, regions = found.patterns, [one for own in found.by_class for one in own.regions]
        index = {name: at for at, name in enumerate(self._names)}
        kept = [index[one.class_name] in self.likeliest for one in patterns]
        patterns, regions = (
            [*itertools.compress(patterns, kept)],
            [*itertools.compress(regions, kept)],
        )
        shares = parallel.shared_map(self._off_subject, regions)
        for pattern, share in zip(patterns, shares, strict=True):
            pattern.off_subject = share
        off = CheckedCue(Background(), PATTERN)
        tests = []
        for pattern, own in zip(patterns, regions, strict=True):
            at = index[pattern.class_name]
            if pattern.is_off_subject and len(pairing.members(at)) >= LEAST_DONORS:
                pairs = pairing.towards(at, own.rows)
                masks = own.masks[torch.arange(len(pairs.hosts)) % len(own.rows)]
                tests.append((Test(off, at, pairs, masks), pattern))
        return tests

    def _off_subject(self, regions: Regions) -> float:
        weights = regions.weights[:_PLACED_ON].float()
        masks = self._pixels.masks(regions.rows[:_PLACED_ON])[:, 0]
        cover = pooled(masks, (weights.shape[1], weights.shape[2])).cpu()
        # A small subject fills no cell, so the fullest cell counts as wholly on it.
        cover = cover / cover.amax((1, 2), keepdim=True).clamp(min=1e-6)
        return float((weights * (1 - cover)).sum() / weights.sum())

    def _groups(self, record: Record) -> Groups:
        columns, answers = self._plan.columns, (record.labels, record.decisions)
        if not columns and self._pixels.has_subject and record.labels.ndim == 1:
            columns = guessed_column(self._pixels, self._reader.embeddings, self._rows, *answers)
        each = Answers(*answers, self._plan.data.units, self._names)
        return Groups.of(columns, each, record.rows, record.held_out)

    def _shown_masks(self) -> list[Image.Image]:
        if not self._pixels.has_subject:
            return []
        rows = self._rows[:_MASKS_SHOWN]
        light = 0.25 + 0.75 * feathered(self._pixels.masks(rows) > MAYBE)
        return [as_image(one, _MASK_SIDE) for one in self._pixels.images(rows) * light]


def _in_border(found: ClassPatterns) -> float:
    """The share of the evidence of a class's patterns that lies in the outer cells."""
    weights = torch.cat([one.weights for one in found.regions]).float()
    return float(1 - weights[:, 1:-1, 1:-1].sum() / weights.sum())


def _may_be_guessing(record: Record, units: Tensor) -> bool:
    """A model that always predicts one class has no flips, and would pass every test."""
    labels, decisions = record.labels[record.rows], record.decisions[record.rows]
    known = labels != UNKNOWN_CLASS
    if (count := len(labels[known].unique())) < 2:
        return False
    own = units[record.rows].view(-1, *[1] * (labels.ndim - 1)).expand_as(labels)
    return balanced_rate((labels == decisions)[known], labels[known], own[known]).low <= 1 / count
