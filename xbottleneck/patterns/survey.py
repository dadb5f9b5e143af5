"""One pass over the images, which finds every class's patterns in bounded memory.

A class's images are those that have its label, and those that the model gives to it. The first of
them wait on disk until there are enough to find patterns in; the rest are only counted.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from xbottleneck.base.progress import progress_bar
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.data.task import Task
from xbottleneck.features.memory_map import mapped
from xbottleneck.patterns.findings import ClassPatterns, Search
from xbottleneck.patterns.labels import as_marks, has_class
from xbottleneck.patterns.places import CellReader, Cells

_LEAST_SAMPLE, _MOST_SAMPLE = 24, 100
_MOST_BYTES_WAITING = 4_000_000_000
_LEAST_REFERENCE, _MOST_REFERENCE = 48, 128


@dataclass(frozen=True)
class Survey:
    """The findings of each class that has two images or more, and the model's decisions.

    The decisions are in the form of labels, with -1 for rows that were not read.
    """

    findings: list[ClassPatterns]
    decisions: Tensor


class _Waiting:
    """Each class's first images, in bfloat16. They are in a file if they are many.

    Attributes:
        enough: How many a class waits for.
        slots: For each class, where each of its rows is.
    """

    def __init__(self, like: Cells, classes: int, most_images: int) -> None:
        self._widths = [like.unit_features.shape[2], 1, like.colours.shape[2]]
        shape = like.unit_features.shape[1], sum(self._widths)
        affordable = _MOST_BYTES_WAITING // (2 * math.prod(shape) * classes)
        self.enough = min(max(affordable, _LEAST_SAMPLE), _MOST_SAMPLE)
        count = min(self.enough * classes, most_images)
        self._values = mapped((count, *shape), torch.bfloat16, Path(tempfile.gettempdir()))
        self._free = iter(range(count))
        self.slots: dict[int, dict[int, int]] = defaultdict(dict)

    def put(self, class_index: int, cells: Cells) -> None:
        packed = torch.cat([cells.unit_features, cells.evidence[..., None], cells.colours], -1)
        for row, one in zip(cells.rows.tolist(), packed, strict=True):
            self._values[self.slots[class_index].setdefault(row, next(self._free))] = one

    def take(self, class_index: int) -> Cells:
        slots = self.slots.pop(class_index)
        parts = self._values[list(slots.values())].float().split(self._widths, -1)
        return Cells(torch.tensor(list(slots)), parts[0], parts[1][..., 0], parts[2])


def survey(
    reader: CellReader,
    rows: Tensor,
    labels: Tensor,
    task: Task,
    chosen: Sequence[int],
    most: int,
    trials: int,
    seed: int,
    progress: bool,
) -> Survey:
    """Find up to ``most`` patterns for each of the ``chosen`` classes. It calibrates the reader."""
    rows = sample(rows, None, seed)
    reference, scores = reader.calibrate(_reference_rows(rows, labels))
    search = Search(most, trials, seed, reader.grid, reader.mean)
    decisions, decided = torch.full_like(labels, -1), task.decide(scores)
    is_chosen = torch.isin(torch.arange(reader.outputs), torch.tensor(chosen))
    found: dict[int, ClassPatterns] = {}

    def settle(class_index: int) -> None:
        is_own = has_class(labels[reference.rows], class_index) | has_class(decided, class_index)
        found[class_index] = ClassPatterns(
            class_index, waiting.take(class_index), reference.only(~is_own), search
        )

    def file(cells: Cells, class_index: int) -> None:
        """A class's sample is its first images, whatever the size of a batch."""
        if class_index not in found:
            room = waiting.enough - len(waiting.slots[class_index])
            waiting.put(class_index, cells.only(slice(room)))
            if len(cells.rows) >= room:
                settle(class_index)
            cells = cells.only(slice(room, None))
        if len(cells.rows):
            found[class_index].add(cells)

    def read(part: Tensor, x: Tensor) -> tuple[Tensor, Tensor, list[tuple[Cells, Tensor]]]:
        # When every class is wanted, the pass that decides can also give the evidence.
        is_one_pass = labels.ndim == 1 and bool(is_chosen.all())
        cells, scores = reader.read(part, x) if is_one_pass else (None, reader.scores(x))
        own = task.decide(scores)
        marks, filed = as_marks(own, reader.outputs), [] if cells is None else [(cells, own)]
        wanted = (as_marks(labels[part], reader.outputs) | marks) & is_chosen
        pairs = (wanted & ~marks if filed else wanted).nonzero()
        for at, class_indices in (some.T for some in pairs.split(len(part)) if len(some)):
            filed.append((reader.read(part[at], x[at], class_indices)[0], class_indices))
        return part, own, filed

    # An image stands for its label and for the model's decision; or for any of many labels.
    waiting = _Waiting(reference, len(chosen), len(rows) * (2 if labels.ndim == 1 else len(chosen)))
    turn = torch.zeros(len(labels), dtype=torch.long).index_copy(0, rows, torch.arange(len(rows)))
    with quiet_fitting():
        for part, own, filed in reader.each(rows, read, "Reading images" if progress else None):
            decisions[part] = own.to(decisions)
            if filed:
                cells, class_indices = (
                    Cells.joined([p for p, _ in filed]),
                    torch.cat([o for _, o in filed]),
                )
                order = turn[cells.rows].argsort(stable=True)
                for class_index in class_indices.unique().tolist():
                    file(cells.only(order[class_indices[order] == class_index]), class_index)
        left = [class_index for class_index, own in waiting.slots.items() if len(own) > 1]
        with progress_bar("Finding patterns", len(left), progress) as bar:
            for class_index in left:
                settle(class_index)
                bar.advance()
    return Survey([found[class_index] for class_index in sorted(found)], decisions)


def _reference_rows(rows: Tensor, labels: Tensor) -> Tensor:
    """A few of some shuffled rows, in which each class takes its turn."""
    count = min(max(len(rows) // 12, _LEAST_REFERENCE), _MOST_REFERENCE)
    if labels.ndim == 2:
        return rows[:count]
    own, order = labels[rows].sort(stable=True)
    turns = torch.empty_like(order)
    turns[order] = torch.arange(len(rows)) - torch.searchsorted(own, own)
    return rows[turns.argsort(stable=True)[:count]]
