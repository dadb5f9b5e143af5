"""The parts of an audit: its plan, its test results, and its record of each image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.auditing.marks import AllowLike
from xbottleneck.auditing.verdict import EARLIER_VERSION, Baseline, Doubt
from xbottleneck.base.text import printable
from xbottleneck.confounds.data_check import DataCheck
from xbottleneck.confounds.groups import Group, Groups
from xbottleneck.data.dataset import Data
from xbottleneck.models.task import UNKNOWN_CLASS, has_class
from xbottleneck.patterns.pattern import Pattern
from xbottleneck.patterns.search import FoundPatterns
from xbottleneck.swaps.cue import CheckedCue
from xbottleneck.swaps.findings import Finding
from xbottleneck.swaps.judging import THRESHOLD
from xbottleneck.swaps.subject import SubjectFinder, SubjectLike


@dataclass(frozen=True, kw_only=True)
class AuditPlan:
    """The checked arguments of `audit` that its tests need. They are not saved."""

    data: Data
    cues: list[CheckedCue]
    tests_patterns: bool
    tests_spots: bool
    subject: SubjectLike
    allow: AllowLike
    columns: dict[str, pd.Categorical]
    threshold: float
    budget: int
    baseline: Baseline | None
    seed: int
    progress: bool


@dataclass(frozen=True, kw_only=True)
class Results:
    """The results of an audit's tests.

    Attributes:
        concepts: For a concept model, a finding for each concept and cue.
        untested: Sentences that say what could not be tested.
        masks: A few images, with all but the subject dimmed. They are not saved.
        subject: Where the masks came from: ``"auto"``, ``"given"``, or None if there were none.
        plan: What the audit was asked to test. A loaded audit has None.
        found_masks: The automatic masks, which a repair uses again.
        gaps: The tests that a pass needs, and that were neither run nor waived.
        weak_groups: The groups that are significantly far behind, and were not accepted.
        older: The baseline's findings, if there was a baseline.
        fine: What the files of marks allowed, as pattern ids or as pairs of a cue and a class.
    """

    findings: list[Finding] = field(default_factory=list)
    concepts: list[Finding] = field(default_factory=list)
    groups: Groups = field(default_factory=Groups)
    data: DataCheck = field(default_factory=lambda: DataCheck([], []))
    threshold: float = THRESHOLD
    untested: list[str] = field(default_factory=list)
    masks: list[Image.Image] = field(default_factory=list)
    subject: str | None = None
    plan: AuditPlan | None = None
    found_masks: SubjectFinder | None = None
    gaps: list[Doubt] = field(default_factory=list)
    weak_groups: list[Group] = field(default_factory=list)
    older: list[Finding] | None = None
    fine: list[Any] = field(default_factory=list)

    def as_baseline(self, data: str | None) -> Baseline:
        weak = [one for one in self.groups if one.behind > self.threshold]
        return Baseline(self.findings, weak, data)

    def config(self) -> dict[str, Any]:
        return {
            "findings": list(map(as_saved, self.findings)),
            "concepts": list(map(as_saved, self.concepts)),
            "groups": [one.to_dict() for one in self.groups],
            "data": self.data.config(),
            "threshold": self.threshold,
            "untested": self.untested,
            "subject": self.subject,
            "gaps": self.gaps,
            "weak_groups": [self.groups.index(one) for one in self.weak_groups],
            # The older model's patterns are not kept, and they are all compared as one cue.
            "older": [as_saved(one) | {"pattern": None} for one in self.older or ()] or None,
            "fine": self.fine,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any] | None, patterns: Sequence[Pattern]) -> Self:
        if config is None:
            return cls()
        groups = Groups.from_config(config["groups"])
        return cls(
            findings=[Finding.from_dict(one, patterns) for one in config["findings"]],
            concepts=[Finding.from_dict(one, ()) for one in config.get("concepts", ())],
            groups=groups,
            data=DataCheck.from_config(config["data"]),
            threshold=config["threshold"],
            untested=config["untested"],
            subject=config.get("subject"),
            gaps=[Doubt(*one) for one in config.get("gaps", [EARLIER_VERSION])],
            weak_groups=[groups[at] for at in config.get("weak_groups", ())],
            older=[Finding.from_dict(one, ()) for one in config.get("older") or ()] or None,
            fine=config.get("fine", []),
        )


def as_saved(finding: Finding) -> dict[str, Any]:
    """A finding without its sentence, which changes when its pattern is renamed."""
    return finding.to_dict() | {"sentence": None}


def saved_baseline(config: dict[str, Any]) -> Baseline:
    """A baseline from a saved audit's config alone. Its patterns have no crops."""
    patterns = [Pattern(**one | {"examples": []}) for one in config.get("patterns", ())]
    return Results.from_config(config["results"], patterns).as_baseline(config["data"])


class Record(NamedTuple):
    """What an audit keeps about each image, as tensors on the CPU.

    Attributes:
        rows: The rows that were audited.
        labels: The label of every row of the data, in the model's order of classes.
        decisions: The model's predictions, in the same form.
        rows_with_pattern: The rows that have each pattern, concatenated, the strongest first.
        amounts: The pattern's evidence in each of those rows.
        ends: Where each pattern's rows end.
        trained: The audited rows that the model is known to have been trained on.
        held_out: The other audited rows, or only those in the data's own test split if it has one.
            It is empty if that would be all of ``rows``.
    """

    rows: Tensor
    labels: Tensor
    decisions: Tensor
    rows_with_pattern: Tensor
    amounts: Tensor
    ends: Tensor
    trained: Tensor
    held_out: Tensor

    @classmethod
    def of(
        cls, data: Data, rows: Tensor, labels: Tensor, found: FoundPatterns, is_trained: Tensor
    ) -> Self:
        each = found.rows_with_pattern
        having, amounts = map(torch.cat, zip((rows[:0], torch.zeros(0)), *each, strict=True))
        ends = torch.tensor([len(own) for own, _ in each], dtype=torch.long).cumsum(0)
        splits = data.splits if data.has_own_splits else {}
        held_out = rows[torch.isin(rows, splits.get("test", splits.get("val", rows))) & ~is_trained]
        held_out = held_out if len(held_out) < len(rows) else rows[:0]
        return cls(rows, labels, found.decisions, having, amounts, ends, rows[is_trained], held_out)

    def with_pattern(self, index: int) -> tuple[Tensor, Tensor]:
        span = slice(int(self.ends[index - 1]) if index else 0, int(self.ends[index]))
        return self.rows_with_pattern[span], self.amounts[span]

    @property
    def classes(self) -> Tensor:
        """The labels, with the model's predictions where they are unknown."""
        return self.labels.where(self.labels != UNKNOWN_CLASS, self.decisions)

    def images_of(self, class_index: int) -> Tensor:
        """The audited rows that belong to a class, or are predicted as it."""
        labelled, predicted = (
            has_class(one, class_index) for one in (self.classes, self.decisions)
        )
        return self.rows[(labelled | predicted)[self.rows]]

    def mistakes(self) -> Tensor:
        """The rows that are predicted as the wrong class. It is empty for multi-label data."""
        if self.labels.ndim == 2:
            return self.rows[:0]
        labels = self.labels[self.rows]
        return self.rows[(labels != UNKNOWN_CLASS) & (labels != self.decisions[self.rows])]

    def accuracy(self, rows: Tensor) -> float | None:
        known = self.labels[rows] != UNKNOWN_CLASS
        hits = (self.labels[rows] == self.decisions[rows])[known]
        return float(hits.double().mean()) if len(hits) else None

    def strongest_in(self, rows: Tensor, patterns: Sequence[Pattern]) -> Pattern | None:
        """The pattern that has most evidence in some rows, if any has some."""

        def amount(pattern: Pattern) -> float:
            having, amounts = self.with_pattern(pattern.id)
            return float(amounts[torch.isin(having, rows)].sum())

        best = max(patterns, key=amount, default=None)
        return best if best and amount(best) else None


class ConfusedPair(NamedTuple):
    """The images of one class that are predicted as another.

    Attributes:
        mistakes: The number of those images.
        rate: Their share of the true class's images.
        rows: Their rows in the data.
        behind: The predicted class's pattern that brings most evidence in them, if any does.
    """

    true_class: str
    predicted_class: str
    mistakes: int
    rate: float
    rows: list[int]
    behind: Pattern | None

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "behind": self.behind and self.behind.id}


class Reason(NamedTuple):
    """A pattern, and its mean weight in the margin between two classes, in logits."""

    pattern: Pattern
    weight: float


@dataclass(frozen=True, repr=False)
class Contrast:
    """What sets two classes apart, in the model's view.

    Attributes:
        classes: The two class names.
        telling: For each class, the patterns in its images that favour it over the other class.
        mistakes: For each true class, the rows that are predicted as the other class.
        behind: For each true class, the other class's patterns that have evidence in those rows.
    """

    classes: tuple[str, str]
    telling: dict[str, list[Reason]]
    mistakes: dict[str, list[int]]
    behind: dict[str, list[Reason]]

    def to_dict(self) -> dict[str, Any]:
        def plain(reasons: dict[str, list[Reason]]) -> dict[str, Any]:
            return {
                name: [{"pattern": one.pattern.id, "weight": one.weight} for one in own]
                for name, own in reasons.items()
            }

        parts = {"telling": plain(self.telling), "behind": plain(self.behind)}
        return {"classes": list(self.classes), "mistakes": self.mistakes, **parts}

    def __repr__(self) -> str:
        def listed(reasons: list[Reason]) -> str:
            return ", ".join(f"{p.title} ({weight:+.1f})" for p, weight in reasons[:3]) or "nothing"

        lines = []
        for own, other in (self.classes, self.classes[::-1]):
            lines.append(f"{own} rather than {other} rests on {listed(self.telling[own])}.")
            if rows := self.mistakes[own]:
                lines.append(
                    f"  {len(rows):,} of {own}'s images are predicted as {other}, because of "
                    f"{listed(self.behind[own])}."
                )
        return "\n".join(map(printable, [*lines, "Weights are in logits, for an average image."]))
