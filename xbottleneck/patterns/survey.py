"""One pass over the images, which finds every class's patterns in bounded memory.

A class's images are those that have its label, and those that the model gives to it. The first of
them wait on disk until there are enough to find patterns in; the rest are only counted.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from xbottleneck.base.errors import StorageError, first_line
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.data.task import Task
from xbottleneck.patterns.findings import Findings, Search
from xbottleneck.patterns.labels import as_marks, has_class
from xbottleneck.patterns.places import Places, Reader

_LEAST_SAMPLE, _MOST_SAMPLE = 24, 100
_MOST_BYTES_WAITING = 4_000_000_000
_LEAST_REFERENCE, _MOST_REFERENCE = 48, 128


@dataclass(frozen=True)
class Survey:
    """The findings of each class that has two images or more, and the model's decisions.

    The decisions are in the form of labels, with -1 for rows that were not read.
    """

    findings: list[Findings]
    decisions: Tensor


class _Waiting:
    """Each class's first places, in one file."""

    def __init__(self, file: IO[bytes], like: Places) -> None:
        self._file = file
        self._widths = [like.looks.shape[2], 1, like.colours.shape[2]]
        self._shape = like.looks.shape[1], sum(self._widths)
        self.bytes_each = 2 * math.prod(self._shape)
        self.offsets: dict[int, dict[int, int]] = defaultdict(dict)

    def put(self, owner: int, places: Places) -> None:
        packed = torch.cat([places.looks, places.evidence[..., None], places.colours], -1)
        for row, one in zip(places.rows.tolist(), packed.bfloat16(), strict=True):
            self.offsets[owner][row] = self._file.seek(0, 2)
            self._file.write(one.view(torch.uint8).numpy().tobytes())

    def take(self, owner: int) -> Places:
        offsets, content = self.offsets.pop(owner), bytearray()
        for offset in offsets.values():
            self._file.seek(offset)
            content += self._file.read(self.bytes_each)
        packed = torch.frombuffer(content, dtype=torch.bfloat16).view(-1, *self._shape)
        looks, evidence, colours = (part.float() for part in packed.split(self._widths, -1))
        return Places(torch.tensor(list(offsets)), looks, evidence[..., 0], colours)


def survey(
    reader: Reader,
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
    found: dict[int, Findings] = {}

    def settle(owner: int) -> None:
        is_own = has_class(labels[reference.rows], owner) | has_class(decided, owner)
        found[owner] = Findings(owner, waiting.take(owner), reference.only(~is_own), search)

    def file(places: Places, owners: Tensor) -> None:
        for owner in owners.unique().tolist():
            if owner in found:
                found[owner].add(places.only(owners == owner))
                continue
            waiting.put(owner, places.only(owners == owner))
            if len(waiting.offsets[owner]) >= enough:
                settle(owner)

    def read(part: Tensor, x: Tensor) -> tuple[Tensor, Tensor, list[tuple[Places, Tensor]]]:
        # When every class is wanted, the pass that decides can also give the evidence.
        is_one_pass = labels.ndim == 1 and bool(is_chosen.all())
        places, scores = reader.read(part, x) if is_one_pass else (None, reader.scores(x))
        own = task.decide(scores)
        marks, filed = as_marks(own, reader.outputs), [] if places is None else [(places, own)]
        wanted = (as_marks(labels[part], reader.outputs) | marks) & is_chosen
        pairs = (wanted & ~marks if filed else wanted).nonzero()
        for at, owners in (some.T for some in pairs.split(reader.batch_size) if len(some)):
            filed.append((reader.read(part[at], x[at], owners)[0], owners))
        return part, own, filed

    try:
        with tempfile.TemporaryFile() as scratch, quiet_fitting():
            waiting = _Waiting(scratch, reference)
            enough = _MOST_BYTES_WAITING // (waiting.bytes_each * len(chosen))
            enough = min(max(enough, _LEAST_SAMPLE), _MOST_SAMPLE)
            with progress_bar("Reading images", len(rows), progress) as bar:
                for part, own, filed in reader.each(rows, read):
                    decisions[part] = own.to(decisions)
                    for places, owners in filed:
                        file(places, owners)
                    bar.advance(len(part))
            left = [owner for owner, own in waiting.offsets.items() if len(own) > 1]
            with progress_bar("Finding patterns", len(left), progress) as bar:
                for owner in left:
                    settle(owner)
                    bar.advance()
    except OSError as error:
        raise StorageError(
            f"The audit's working file in {tempfile.gettempdir()} failed: {first_line(error)}. "
            "Make room there, or set TMPDIR to another folder."
        ) from error
    return Survey([found[owner] for owner in sorted(found)], decisions)


def _reference_rows(rows: Tensor, labels: Tensor) -> Tensor:
    """A few of some shuffled rows, in which each class takes its turn."""
    count = min(max(len(rows) // 12, _LEAST_REFERENCE), _MOST_REFERENCE)
    if labels.ndim == 2:
        return rows[:count]
    own, order = labels[rows].sort(stable=True)
    turns = torch.empty_like(order)
    turns[order] = torch.arange(len(rows)) - torch.searchsorted(own, own)
    return rows[turns.argsort(stable=True)[:count]]
