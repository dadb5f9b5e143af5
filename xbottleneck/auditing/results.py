"""What an audit finds, and what it remembers of each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from xbottleneck.base.text import printable
from xbottleneck.models.task import UNKNOWN_CLASS
from xbottleneck.patterns.pattern import Pattern


class Record(NamedTuple):
    """All is on the CPU.

    Attributes:
        rows: Those that were audited.
        labels: Of every row of the data, in the model's order of classes, and
        decisions: the model's own, in the same form.
        rows_with_pattern: One pattern's after another's, the strongest first;
        amounts: the pattern's evidence in each of them; and
        ends: where each pattern's rows end.
        trained: Those of ``rows`` that the model is known to have been trained on.
        held_out: The others, or only those in the data's own test split if it has one. It is empty
            if that would be all of ``rows``.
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
        cls, rows: Tensor, labels: Tensor, decisions: Tensor, each: Sequence[tuple[Tensor, Tensor]]
    ) -> Self:
        rows_with_pattern, amounts = map(
            torch.cat, zip((rows[:0], torch.zeros(0)), *each, strict=True)
        )
        ends = torch.tensor([len(own) for own, _ in each], dtype=torch.long).cumsum(0)
        return cls(rows, labels, decisions, rows_with_pattern, amounts, ends, rows[:0], rows[:0])

    def without(self, trained: Tensor, tested: Tensor) -> Self:
        """Given the rows that the model was trained on, and those that were set aside for tests."""
        left = self.rows[torch.isin(self.rows, tested) & ~torch.isin(self.rows, trained)]
        is_part = len(left) < len(self.rows)
        return self._replace(trained=trained, held_out=left if is_part else left[:0])

    def with_pattern(self, index: int) -> tuple[Tensor, Tensor]:
        span = slice(int(self.ends[index - 1]) if index else 0, int(self.ends[index]))
        return self.rows_with_pattern[span], self.amounts[span]

    @property
    def classes(self) -> Tensor:
        """The labels, with the model's decisions where they are unknown."""
        return self.labels.where(self.labels != UNKNOWN_CLASS, self.decisions)

    def mistakes(self) -> Tensor:
        """The rows that the model gives to another class than their label. None for many labels."""
        if self.labels.ndim == 2:
            return self.rows[:0]
        labels = self.labels[self.rows]
        return self.rows[(labels != UNKNOWN_CLASS) & (labels != self.decisions[self.rows])]


class ConfusedPair(NamedTuple):
    """Images of one class that the model calls another.

    Attributes:
        mistakes: How many.
        rate: Their share of the true class's images.
        rows: Which.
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
        classes: The two names.
        telling: By class: its patterns that speak for it, and against the other, in its images.
        mistakes: By true class: the rows that were called the other.
        behind: By true class: the other's patterns that speak in those rows.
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
                    f"  {len(rows):,} of {own}'s images are called {other}, because of "
                    f"{listed(self.behind[own])}."
                )
        return "\n".join(map(printable, [*lines, "Weights are in logits, for an average image."]))
