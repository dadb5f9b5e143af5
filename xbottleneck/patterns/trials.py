"""An audit's experiments: which tests it runs, on the cues and on its patterns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote_all
from xbottleneck.cues.concept_tests import concept_findings
from xbottleneck.cues.cue import PATTERN, WHOLE_REGION, Background, CheckedCue
from xbottleneck.cues.data_check import DataCheck, checked_data
from xbottleneck.cues.experiment import (
    LEAST_DONORS,
    STAGES,
    THRESHOLD,
    Experiment,
    Pairing,
    Pairs,
    Test,
)
from xbottleneck.cues.findings import RELIES, Finding
from xbottleneck.cues.groups import Groups, guessed_column
from xbottleneck.cues.marks import Allowed, AllowLike
from xbottleneck.cues.pixels import Pixels
from xbottleneck.cues.subject import MAYBE, SubjectLike, feathered
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_image
from xbottleneck.patterns.cells import CellReader, pooled
from xbottleneck.patterns.results import Pattern, Record, by_rank
from xbottleneck.patterns.search import Regions

# The images on which it is judged whether a pattern lies off the subject.
_PLACED_ON = 8
# A pattern on the subject is never accused, so only the largest are tested, and on few images.
_MOST_ON_SUBJECT = 12
_MASKS_SHOWN, _MASK_SIDE = 8, 160


@dataclass(frozen=True)
class Plan:
    """What `audit` was asked to test."""

    cues: list[CheckedCue]
    tests_patterns: bool
    subject: SubjectLike
    allow: AllowLike
    columns: dict[str, pd.Categorical]
    threshold: float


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
    """

    findings: list[Finding] = field(default_factory=list)
    groups: Groups = field(default_factory=Groups)
    data: DataCheck = field(default_factory=lambda: DataCheck([], []))
    threshold: float = THRESHOLD
    untested: list[str] = field(default_factory=list)
    masks: list[Image.Image] = field(default_factory=list)
    subject: str | None = None
    plan: Plan | None = None
    audited: Data | None = None
    concepts: list[Finding] = field(default_factory=list)

    def config(self) -> dict[str, Any]:
        return {
            "findings": [one.to_dict() | {"sentence": None} for one in self.findings],
            "concepts": [one.to_dict() | {"sentence": None} for one in self.concepts],
            "groups": [one.to_dict() for one in self.groups],
            "data": self.data.config(),
            "threshold": self.threshold,
            "untested": self.untested,
            "subject": self.subject,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any] | None, patterns: Sequence[Pattern]) -> Self:
        if config is None:
            return cls()
        findings = [Finding.from_dict(one, patterns) for one in config["findings"]]
        groups, data = Groups.from_config(config["groups"]), DataCheck.from_config(config["data"])
        untested, subject = config["untested"], config.get("subject")
        concepts = [Finding.from_dict(one, ()) for one in config.get("concepts", ())]
        more: dict[str, Any] = {"subject": subject, "concepts": concepts}
        return cls(findings, groups, data, config["threshold"], untested, **more)


def require_findings(findings: list[Finding]) -> list[Finding]:
    if not findings:
        raise UsageError("The baseline holds no tests to compare with. Audit that model again.")
    return findings


def saved_findings(config: dict[str, Any]) -> list[Finding]:
    """Those in a saved audit's config. Their patterns have no crops."""
    patterns = [Pattern(**one | {"examples": []}) for one in config.get("patterns", ())]
    return require_findings(Results.from_config(config["results"], patterns).findings)


class Trials:
    """Make it before the patterns are searched for, so that a wrong argument does not wait.

    Args:
        rows: Those that are audited.
        names: Of the model's classes.
    """

    def __init__(
        self, plan: Plan, reader: CellReader, data: Data, rows: Tensor, names: list[str], seed: int
    ) -> None:
        self._plan, self._data, self._names, self._seed = plan, data, names, seed
        cues = [*(cue.name for cue in plan.cues), PATTERN]
        self._allowed, self._rows = Allowed(plan.allow, cues, names), sample(rows, None, seed)
        # Whether the model is worth a faster copy depends on the swaps, and not on the images.
        swaps = 2 * min(len(rows), STAGES[-1]) * len(cues)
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
        plan, pairing = self._plan, Pairing(self._rows, record.classes, scores)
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
            self._pixels, scores, classifier, self._names, plan.threshold, self._seed
        )
        findings = experiment.run([test for test, _ in tests], progress)
        for finding, (test, pattern) in zip(findings, tests, strict=True):
            is_fair = pattern is not None and not test.can_accuse
            finding.allowed = is_fair or self._allowed.has(finding.cue, test.class_index)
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
        )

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
                    test = replace(test, cue=WHOLE_REGION, can_accuse=False).only(slice(STAGES[0]))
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
        return Groups.of(columns, record.rows, *answers, self._names)

    def _shown_masks(self) -> list[Image.Image]:
        if not self._pixels.has_subject:
            return []
        rows = self._rows[:_MASKS_SHOWN]
        light = 0.25 + 0.75 * feathered(self._pixels.masks(rows) > MAYBE)
        return [as_image(one, _MASK_SIDE) for one in self._pixels.images(rows) * light]
