"""What an audit remembers of each image."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from xbottleneck.data.task import UNKNOWN_CLASS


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
    """

    rows: Tensor
    labels: Tensor
    decisions: Tensor
    rows_with_pattern: Tensor
    amounts: Tensor
    ends: Tensor
    trained: Tensor

    @classmethod
    def of(
        cls, rows: Tensor, labels: Tensor, decisions: Tensor, each: Sequence[tuple[Tensor, Tensor]]
    ) -> Self:
        rows_with_pattern, amounts = map(
            torch.cat, zip((rows[:0], torch.zeros(0)), *each, strict=True)
        )
        ends = torch.tensor([len(own) for own, _ in each], dtype=torch.long).cumsum(0)
        return cls(rows, labels, decisions, rows_with_pattern, amounts, ends, rows[:0])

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
