"""An audit's experiments: which tests it runs, on the cues and on its patterns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.auditing import verdict
from xbottleneck.auditing.concept_tests import concept_findings
from xbottleneck.auditing.marks import Allowed, AllowLike
from xbottleneck.auditing.results import Record
from xbottleneck.auditing.verdict import GROUPS, SOURCES, Baseline, Doubt, same_group
from xbottleneck.base import parallel
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import balanced_rate
from xbottleneck.base.text import quote_all
from xbottleneck.confounds.data_check import DataCheck, checked_data
from xbottleneck.confounds.groups import LEAST_FOR_WORST, Answers, Group, Groups, guessed_column
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_image
from xbottleneck.models.task import UNKNOWN_CLASS
from xbottleneck.patterns.cells import CellReader, pooled
from xbottleneck.patterns.pattern import Pattern, by_rank, identity_of
from xbottleneck.patterns.search import Regions
from xbottleneck.repair.judging import one_source
from xbottleneck.swaps.cue import PATTERN, WHOLE_REGION, Background, CheckedCue
from xbottleneck.swaps.experiment import (
    LEAST_DONORS,
    MOST_IF_ALLOWED,
    Experiment,
    Pairing,
    Pairs,
    Test,
)
from xbottleneck.swaps.findings import RELIES, Finding
from xbottleneck.swaps.judging import THRESHOLD
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.subject import MAYBE, SubjectLike, feathered

# The images on which it is judged whether a pattern lies off the subject.
_PLACED_ON = 8
# A pattern on the subject is never accused, so only the largest are tested, and on few images.
_MOST_ON_SUBJECT, _PASTED_ON = 12, 16
_MASKS_SHOWN, _MASK_SIDE = 8, 160


@dataclass(frozen=True)
class AuditPlan:
    """What `audit` was asked to test."""

    cues: list[CheckedCue]
    tests_patterns: bool
    subject: SubjectLike
    allow: AllowLike
    columns: dict[str, pd.Categorical]
    threshold: float
    baseline: Baseline | None = None


@dataclass(frozen=True)
class Results:
    """What the experiments gave.

    Attributes:
        concepts: For a concept model, a finding for each concept and cue.
        untested: What could not be tested, in sentences.
        masks: A few images, with all but the subject dimmed. They are not saved.
        subject: Where those came from: ``"auto"``, ``"given"``, or None if there were none.
        plan: What the audit was asked, and
        audited: its data. Neither is saved.
        gaps: What a pass needs, and was neither tested nor waived.
        weak_groups: Those that are significantly far behind, and were not accepted.
        older: The baseline's findings, if there was one.
        fine: What files of marks allowed, as patterns' ids or as pairs of a cue and a class.
    """

    findings: list[Finding] = field(default_factory=list)
    groups: Groups = field(default_factory=Groups)
    data: DataCheck = field(default_factory=lambda: DataCheck([], []))
    threshold: float = THRESHOLD
    untested: list[str] = field(default_factory=list)
    masks: list[Image.Image] = field(default_factory=list)
    subject: str | None = None
    plan: AuditPlan | None = None
    audited: Data | None = None
    concepts: list[Finding] = field(default_factory=list)
    gaps: list[Doubt] = field(default_factory=list)
    weak_groups: list[Group] = field(default_factory=list)
    older: list[Finding] | None = None
    fine: list[Any] = field(default_factory=list)

    def config(self) -> dict[str, Any]:
        # The older model's patterns are not kept, and they are all compared as one cue.
        older = [one.to_dict() | {"sentence": None, "pattern": None} for one in self.older or ()]
        return {
            "findings": [one.to_dict() | {"sentence": None} for one in self.findings],
            "concepts": [one.to_dict() | {"sentence": None} for one in self.concepts],
            "groups": [one.to_dict() for one in self.groups],
            "data": self.data.config(),
            "threshold": self.threshold,
            "untested": self.untested,
            "subject": self.subject,
            "gaps": self.gaps,
            "weak_groups": [self.groups.index(one) for one in self.weak_groups],
            "older": older or None,
            "fine": self.fine,
        }

    def as_baseline(self, data: str | None) -> Baseline:
        weak = [one for one in self.groups if one.behind > self.threshold]
        return Baseline(self.findings, weak, data)

    @classmethod
    def from_config(cls, config: dict[str, Any] | None, patterns: Sequence[Pattern]) -> Self:
        if config is None:
            return cls()
        findings = [Finding.from_dict(one, patterns) for one in config["findings"]]
        groups, data = Groups.from_config(config["groups"]), DataCheck.from_config(config["data"])
        untested, subject = config["untested"], config.get("subject")
        concepts = [Finding.from_dict(one, ()) for one in config.get("concepts", ())]
        more: dict[str, Any] = {"subject": subject, "concepts": concepts}
        older = config.get("older")
        more |= {
            "gaps": [Doubt(*one) for one in config.get("gaps", [verdict.EARLIER_VERSION])],
            "weak_groups": [groups[at] for at in config.get("weak_groups", ())],
            "older": older and [Finding.from_dict(one, ()) for one in older],
            "fine": config.get("fine", []),
        }
        return cls(findings, groups, data, config["threshold"], untested, **more)


def saved_baseline(config: dict[str, Any]) -> Baseline:
    """From a saved audit's config alone. Its patterns have no crops."""
    patterns = [Pattern(**one | {"examples": []}) for one in config.get("patterns", ())]
    results = Results.from_config(config["results"], patterns)
    return results.as_baseline(config["data"])


class Trials:
    """Make it before the patterns are searched for, so that a wrong argument does not wait.

    Args:
        rows: Those that are audited.
        names: Of the model's classes.
    """

    def __init__(
        self,
        plan: AuditPlan,
        reader: CellReader,
        data: Data,
        rows: Tensor,
        names: list[str],
        seed: int,
    ) -> None:
        self._plan, self._data, self._names, self._seed = plan, data, names, seed
        cues = [*(cue.name for cue in plan.cues), PATTERN]
        self._allowed, self._rows = (
            Allowed(plan.allow, [*cues, GROUPS, SOURCES], names),
            sample(rows, None, seed),
        )
        # Whether the model is worth a faster copy depends on the swaps, and not on the images.
        swaps = 2 * min(len(rows), MOST_IF_ALLOWED) * len(cues)
        self._reader = (
            reader if reader.is_large else CellReader(reader.classifier, data.inputs, swaps)
        )
        self._score = functools.partial(self._reader.scores, with_concepts=True)
        self._pixels = Pixels(self._reader, self._score, self._rows)
        needs_masks = plan.tests_patterns or any(cue.takes_masks for cue in plan.cues)
        self._untested = self._pixels.find_subject(plan.subject, data, rows) if needs_masks else []

    def run(
        self,
        record: Record,
        scores: Tensor,
        chosen: Sequence[int],
        patterns: Sequence[Pattern],
        regions: Sequence[Regions],
        progress: bool,
    ) -> Results:
        """It also sets where each pattern lies, and which are suspects."""
        plan, units = self._plan, self._data.units
        pairing = Pairing(self._rows, record.classes, scores, units)
        seen = self._allowed.patterns_of(identity_of(patterns))
        tests: list[tuple[Test, Pattern | None]] = [
            (t, None) for t in self._cue_tests(pairing, chosen)
        ]
        if plan.tests_patterns:
            tests += self._pattern_tests(pairing, patterns, regions)
        tests = [pair for pair in tests if len(pair[0].pairs.hosts) >= LEAST_DONORS]
        if not tests and (plan.cues or plan.tests_patterns):
            self._untested.append(
                f"A test needs {LEAST_DONORS} images of a class, and as many others."
            )
        classifier = self._reader.classifier
        experiment = Experiment(
            self._pixels, scores, classifier, self._names, plan.threshold, self._seed, units
        )

        def is_allowed(test: Test, pattern: Pattern | None) -> bool:
            is_seen = pattern is not None and pattern.id in seen
            return is_seen or self._allowed.has(test.cue.name, test.class_index)

        run = [t.only(slice(MOST_IF_ALLOWED)) if is_allowed(t, one) else t for t, one in tests]
        findings = experiment.run(run, progress)
        for finding, (test, pattern) in zip(findings, tests, strict=True):
            is_fair = pattern is not None and not test.can_accuse
            finding.allowed = is_fair or is_allowed(test, pattern)
            finding.pattern = pattern
            if pattern is not None and not is_fair and finding.verdict == RELIES:
                pattern.suspicion = finding.extra_flips.low
                pattern.suspect = (
                    f"it lies off the subject, and {finding.flips:.0%} of other images are given "
                    f"this class once they have it, against {finding.control_flips:.0%} of controls"
                )
        concepts = self._concept_findings(experiment, scores.shape[1])
        groups = parallel.from_first(lambda: self._groups(record))
        if plan.columns and not groups:
            self._untested.append("No group was measured: no image has both a label and a value.")
        data = checked_data(self._data, plan.cues, self._seed, progress)
        is_auto = isinstance(plan.subject, str) and plan.subject == "auto"
        subject = ("auto" if is_auto else "given") if self._pixels.has_subject else None
        masks = self._shown_masks(), subject
        return Results(
            findings,
            groups,
            data,
            plan.threshold,
            self._untested,
            *masks,
            plan,
            self._data,
            concepts,
            self._gaps(record, chosen, findings, groups, data),
            self._weak(groups),
            plan.baseline and plan.baseline.findings,
            [*map(list, self._allowed.marked), *seen],
        )

    def _gaps(
        self,
        record: Record,
        chosen: Sequence[int],
        findings: list[Finding],
        groups: Groups,
        data: DataCheck,
    ) -> list[Doubt]:
        """Passing ``subject=None`` waives the tests that need a subject."""
        plan, pixels, names = self._plan, self._pixels, self._names
        wanted = [(cue, at) for cue in plan.cues for at in chosen if cue.has_donor]
        wanted = [(cue, at) for cue, at in wanted if not self._allowed.has(cue.name, at)]
        is_masked = pixels.has_subject and pixels.unmasked <= plan.threshold * len(self._rows)
        blind = [cue.name for cue, _ in wanted if cue.needs_subject and not is_masked]
        gaps = [verdict.no_subject(blind)] if blind and plan.subject is not None else []
        done = {(one.cue, one.class_name) for one in findings}
        lacking = [
            names[at]
            for cue, at in wanted
            if (cue.name, names[at]) not in done and (pixels.has_subject or not cue.needs_subject)
        ]
        gaps += [verdict.too_few_images(list(dict.fromkeys(lacking)))] if lacking else []
        is_measured = any(len(one.rows) >= LEAST_FOR_WORST for one in groups)
        if plan.columns and not (is_measured or self._allowed.has_whole(GROUPS)):
            gaps.append(verdict.NO_GROUPS)
        if (reason := one_source(data)) and not self._allowed.has_whole(SOURCES):
            gaps.append(verdict.separate_sources(reason))
        return gaps + [verdict.NO_SKILL] * _may_be_guessing(record, self._data.units)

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
        cues = [
            cue
            for cue in self._plan.cues
            if cue.has_donor and (self._pixels.has_subject or not cue.needs_subject)
        ]
        if not (concepts and cues):
            return []

        def read(rows: Tensor) -> Tensor:
            return torch.cat(
                list(self._reader.each(rows, lambda _, x: self._score(x)[:, outputs:]))
            )

        labelled = align_concepts(self._data, concepts, self._data.person_values)
        findings = concept_findings(experiment, cues, self._rows, concepts, labelled, read)
        for finding in findings:
            finding.allowed = self._allowed.has_whole(finding.cue)
        tested = {one.concept for one in findings}
        if rare := [name for name in concepts.names if name not in tested]:
            self._untested.append(f"Too few images differ in {quote_all(rare, 3)} to test that.")
        return findings

    def _cue_tests(self, pairing: Pairing, chosen: Sequence[int]) -> list[Test]:
        members = {at: own for at in chosen if len(own := pairing.members(at))}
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
        for cue in self._plan.cues:
            for at, pairs in (
                each.items() if self._pixels.has_subject or not cue.needs_subject else ()
            ):
                if not cue.has_donor:
                    changed = (pairs.targets, pairs.donors) if at is None else (at, members[at])
                    pairs = pairing.unpaired(*changed)
                tests.append(Test(cue, at, pairs, can_accuse=cue.has_donor))
        return tests

    def _pattern_tests(
        self, pairing: Pairing, patterns: Sequence[Pattern], regions: Sequence[Regions]
    ) -> list[tuple[Test, Pattern | None]]:
        """Off the subject, neither image's subject takes part. On it, all of a region moves."""
        for pattern, share in zip(
            patterns, parallel.shared_map(self._off_subject, regions), strict=True
        ):
            pattern.off_subject = share
        off = CheckedCue(Background(), PATTERN)
        listed = by_rank(one for one in patterns if not one.is_off_subject)[:_MOST_ON_SUBJECT]
        tests: list[tuple[Test, Pattern | None]] = []
        for pattern, own in zip(patterns, regions, strict=True):
            if pattern.is_off_subject or pattern in listed:
                at = self._names.index(pattern.class_name)
                pairs = pairing.towards(at, own.rows)
                test = Test(
                    off, at, pairs, own.masks[torch.arange(len(pairs.hosts)) % len(own.rows)]
                )
                if not pattern.is_off_subject:
                    test = replace(test, cue=WHOLE_REGION, can_accuse=False).only(slice(_PASTED_ON))
                tests.append((test, pattern))
        return tests

    def _off_subject(self, regions: Regions) -> float:
        weights = regions.weights[:_PLACED_ON].float()
        cover = pooled(self._pixels.masks(regions.rows[:_PLACED_ON])[:, 0], weights.shape[1:])  # type: ignore[arg-type]
        # A small subject fills no cell, so the fullest cell counts as wholly on it.
        cover = cover / cover.amax((1, 2), keepdim=True).clamp(min=1e-6)
        return float((weights * (1 - cover)).sum() / weights.sum())

    def _groups(self, record: Record) -> Groups:
        columns, answers = self._plan.columns, (record.labels, record.decisions)
        if not columns and self._pixels.has_subject and record.labels.ndim == 1:
            columns = guessed_column(self._pixels, self._reader.embeddings, self._rows, *answers)
        each = Answers(*answers, self._data.units, self._names)
        return Groups.of(columns, each, record.rows, record.held_out)

    def _shown_masks(self) -> list[Image.Image]:
        if not self._pixels.has_subject:
            return []
        rows = self._rows[:_MASKS_SHOWN]
        light = 0.25 + 0.75 * feathered(self._pixels.masks(rows) > MAYBE)
        return [as_image(one, _MASK_SIDE) for one in self._pixels.images(rows) * light]


def _may_be_guessing(record: Record, units: Tensor) -> bool:
    """A model that always gives one answer has no flips, and would pass every test."""
    labels, decisions = record.labels[record.rows], record.decisions[record.rows]
    known = labels != UNKNOWN_CLASS
    if (count := len(labels[known].unique())) < 2:
        return False
    own = units[record.rows].view(-1, *[1] * (labels.ndim - 1)).expand_as(labels)
    return balanced_rate((labels == decisions)[known], labels[known], own[known]).low <= 1 / count
