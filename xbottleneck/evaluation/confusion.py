"""Confusion matrices, and their counterpart for multi-label tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xbottleneck.base.statistics import beyond_chance, effective_size
from xbottleneck.base.text import printable, table_text
from xbottleneck.models.task import UNKNOWN_CLASS

_MOST_PRINTED, _MOST_IN_JSON = 10, 200
_WIDEST = 100
# The true value and the predicted value of each cell.
_CELLS = {
    "true_positives": (1, 1),
    "false_negatives": (1, 0),
    "false_positives": (0, 1),
    "true_negatives": (0, 0),
}


def _inflation(predicted: Tensor, labels: Tensor, units: Tensor | None) -> float:
    """The design effect: how many images count as one, as a patient's errors are correlated."""
    known = (labels != UNKNOWN_CLASS).reshape(len(labels), -1).any(1)
    if units is None or not known.any():
        return 1.0
    hits = (predicted == labels).reshape(len(labels), -1).double().mean(1)[known]
    return len(hits) / effective_size(hits, units[known])


@dataclass(frozen=True, repr=False)
class Confusion:
    """A confusion matrix. A large one prints only its most confused pairs.

    Attributes:
        classes: The class names.
        pairs: The true class, the predicted class and the count of every cell that is not zero,
            the largest first.
    """

    classes: list[str]
    pairs: list[tuple[str, str, int]]
    _inflation: float = 1.0

    @classmethod
    def of(
        cls, predicted: Tensor, labels: Tensor, classes: Sequence[str], units: Tensor | None = None
    ) -> "Confusion":
        cells = torch.stack([labels, predicted], 1)[labels != UNKNOWN_CLASS]
        cells, counts = cells.unique(dim=0, return_counts=True)
        pairs = [
            (classes[true], classes[given], count)
            for (true, given), count in zip(cells.tolist(), counts.tolist(), strict=True)
        ]
        pairs.sort(key=lambda pair: -pair[2])
        return cls(list(classes), pairs, _inflation(predicted, labels, units))

    @property
    def matrix(self) -> Tensor:
        """classes×classes counts: a row for each true class, a column for each predicted one."""
        position = {name: at for at, name in enumerate(self.classes)}
        matrix = torch.zeros(len(position), len(position), dtype=torch.long)
        for true, given, count in self.pairs:
            matrix[position[true], position[given]] = count
        return matrix

    @property
    def mistakes(self) -> list[tuple[str, str, int]]:
        """The `pairs` that are off the diagonal."""
        return [pair for pair in self.pairs if pair[0] != pair[1]]

    def beyond_chance(self, if_perfect: bool = False) -> float:
        """How many standard deviations above chance these predictions are, or perfect ones."""
        table = [(t, t if if_perfect else p, n) for t, p, n in self.pairs]
        return beyond_chance([table], self._inflation)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. Beyond 200 classes the matrix is None, and only the pairs are given."""
        return {
            "classes": self.classes,
            "matrix": self.matrix.tolist() if len(self.classes) <= _MOST_IN_JSON else None,
            "pairs": [{"true": t, "predicted": p, "count": count} for t, p, count in self.pairs],
        }

    def __repr__(self) -> str:
        return self._whole() if len(self.classes) <= _MOST_PRINTED else self._worst()

    def _whole(self) -> str:
        names = titles = list(map(printable, self.classes))
        if sum(len(name) + 2 for name in names) + max(map(len, names)) > _WIDEST:
            titles = [f"({number})" for number in range(1, len(names) + 1)]
            names = [f"{title} {name}" for title, name in zip(titles, names, strict=True)]
        rows = [["true \\ predicted", *titles]]
        for name, counts in zip(names, self.matrix.tolist(), strict=True):
            rows.append([name, *(f"{count:,}" for count in counts)])
        return table_text(rows, range(1, len(names) + 1))

    def _worst(self) -> str:
        if not (mistakes := self.mistakes):
            return "No class is predicted as another."
        rows = [["true class", "predicted as", "inputs"]]
        for true, given, count in mistakes[:_MOST_PRINTED]:
            size = sum(pair[2] for pair in self.pairs if pair[0] == true)
            rows.append([printable(true), printable(given), f"{count:,} of {size:,}"])
        return f"The most confused pairs, of {len(mistakes):,}:\n\n{table_text(rows, {2})}"


@dataclass(frozen=True, repr=False)
class LabelCounts:
    """The multi-label counterpart of a confusion matrix.

    Attributes:
        counts: Each label's ``true_positives``, ``false_negatives``, ``false_positives`` and
            ``true_negatives``, among the inputs for which it is known.
    """

    counts: dict[str, dict[str, int]]
    _inflation: float = 1.0

    @classmethod
    def of(
        cls, predicted: Tensor, labels: Tensor, classes: Sequence[str], units: Tensor | None = None
    ) -> "LabelCounts":
        totals = {
            cell: ((labels == true) & (predicted == given)).sum(0).tolist()
            for cell, (true, given) in _CELLS.items()
        }
        counts = {name: {c: totals[c][at] for c in _CELLS} for at, name in enumerate(classes)}
        return cls(counts, _inflation(predicted, labels, units))

    def beyond_chance(self, if_perfect: bool = False) -> float:
        """As `Confusion.beyond_chance`, over all labels."""
        tables = (
            [(t, t if if_perfect else p, own[cell]) for cell, (t, p) in _CELLS.items()]
            for own in self.counts.values()
        )
        return beyond_chance(tables, self._inflation)

    def to_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    def __repr__(self) -> str:
        rows = [["label", "found", "missed", "false alarms", "correctly absent"]]
        for name, cells in self.counts.items():
            rows.append([printable(name), *(f"{count:,}" for count in cells.values())])
        return table_text(rows, range(1, 5))
