"""Running a model over rows: batches, the device, precision, progress and processes."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.devices import CPU, batch_size, is_large, pinned
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.inputs import Inputs, Tensors, as_tensor, stacked
from xbottleneck.data.workers import RowList, in_threads, read_batches
from xbottleneck.models import Backbone
from xbottleneck.models.fused import FusedCopy

T = TypeVar("T")
# From some rows and their batch to a result on the CPU.
Work = Callable[[Tensor, Any], T]

_MOST_LANES = 8
# Small images make a few large batches, and lanes would stand idle at the end.
_MOST_ROWS_IN_A_LANE = 32


def run(
    work: Work[T],
    read: Callable[[Sequence[RowList]], Iterator[Any]],
    rows: Tensor,
    size: int,
    title: str | None = None,
    lanes: int = 1,
) -> Generator[T, None, None]:
    """``work(rows, batch)`` for each batch, in order. Every launched process gets every result.

    Whole batches are dealt out, so a row's result does not depend on how many processes there are.
    A batch that is too large for the device's memory is worked on in parts, as all later ones are.

    Args:
        read: `read_batches`, with all but the batches given.
        title: Of the progress bar, if there is to be one.
        lanes: How many batches to work on at once.
    """
    most = size

    def in_parts(part: Tensor, batch: Any) -> list[T]:
        nonlocal most
        while True:
            try:
                starts = range(0, len(part), most)
                return [work(part[at : at + most], batch[at : at + most]) for at in starts]
            except RuntimeError as error:
                if most == 1 or "out of memory" not in str(error):
                    raise
            most = (min(most, len(part)) + 1) // 2

    def share(parts: Sequence[Tensor]) -> Iterator[list[T]]:
        loaded = zip(parts, read([part.tolist() for part in parts]), strict=True)
        return _in_lanes(lambda pair: in_parts(*pair), loaded, lanes)

    parts = rows.split(size) if len(rows) else ()
    with progress_bar(title or "", len(rows), bool(title and parts)) as bar:
        for part, results in zip(parts, parallel.shared(share, parts), strict=True):
            yield from results
            bar.advance(len(part))


def _in_lanes(work: Callable[[Any], T], jobs: Iterable[Any], lanes: int) -> Iterator[T]:
    """``map(work, jobs)``, with torch's threads shared out among several jobs at once.

    One team on one batch waits for its slowest thread at every layer, and so for any decoding.
    """
    threads = torch.get_num_threads()

    def narrowed(job: Any) -> T:
        if torch.get_num_threads() != threads // lanes:
            torch.set_num_threads(threads // lanes)
        return work(job)

    try:
        yield from in_threads(narrowed, jobs, lanes) if lanes > 1 else map(work, jobs)
    finally:
        if lanes > 1:
            torch.set_num_threads(threads)  # it is also the default for threads yet to start


class Runner:
    """`run`, for a backbone on a data set's inputs.

    Args:
        count: About how many inputs the whole job has. A large job may use bfloat16.
        reduced: Let a large JPEG be decoded at a reduced size.
        own_logits: Whether `quickly` gives the model's own logits, or its embeddings.
    """

    def __init__(
        self,
        backbone: Backbone,
        inputs: Inputs,
        count: int = 0,
        reduced: bool = False,
        own_logits: bool = False,
    ) -> None:
        self.backbone, self.inputs, self.is_reduced = backbone, inputs, reduced
        self.shape = inputs.shape(backbone.preprocessing)
        self.batch_size = batch_size(self.shape, backbone.device)
        plain = Backbone.logits if own_logits else Backbone.__call__
        self.quickly: Callable[[Tensor], Tensor] = functools.partial(plain, backbone)
        self.is_large = is_large(self.shape, count)
        if self.is_large:
            self.quickly = FusedCopy(backbone, plain, self.shape, count)

    @property
    def uses_bfloat16(self) -> bool:
        return isinstance(self.quickly, FusedCopy) and self.quickly.uses_bfloat16

    def unrounded(self) -> AbstractContextManager[object]:
        """For passes whose decisions are reported, which must be the model's own."""
        return self.quickly.unrounded() if isinstance(self.quickly, FusedCopy) else nullcontext()

    def rounding(self) -> AbstractContextManager[object]:
        """For passes through the model itself: the precision that `quickly` has."""
        device = self.backbone.device.type
        return torch.autocast(device, torch.bfloat16) if self.uses_bfloat16 else nullcontext()

    def load(self, rows: Tensor) -> Tensor:
        """One batch, on the device."""
        return self.placed(next(self._read([rows.tolist()])))

    def on_cpu(self, rows: Tensor) -> Iterator[Tensor]:
        """Each batch, as it is read."""
        return self._read([part.tolist() for part in rows.split(self.batch_size)])

    def each(
        self, rows: Tensor, work: Work[T], title: str | None = None, in_lanes: bool = False
    ) -> Generator[T, None, None]:
        """``work(rows, x)`` for each batch. ``in_lanes`` says that it bears several threads."""
        lanes = self._lane_count() if in_lanes else 1

        def on_device(part: Tensor, x: Tensor) -> T:
            return work(part, self.placed(x))

        return run(on_device, self._read, rows, self.batch_size, title, lanes)

    def _read(self, batches: Sequence[RowList]) -> Iterator[Tensor]:
        inputs, pipeline = self.inputs, self.backbone.preprocessing
        if isinstance(inputs, Tensors):
            return (inputs.batch(rows, pipeline) for rows in batches)

        def read(row: int) -> Tensor:
            item = inputs.reduced(row, pipeline) if self.is_reduced else inputs[row]
            return as_tensor(item, pipeline)

        on_cpu = self.backbone.device == CPU
        return read_batches(
            read, lambda _, x: stacked(list(x)), batches, inputs.workers, shares_cores=on_cpu
        )

    def placed(self, x: Tensor) -> Tensor:
        return self.backbone.accept(self.backbone.arrange(pinned(x, self.backbone.device)))

    def _lane_count(self) -> int:
        """Only OpenMP gives each thread a team. The user's own code may not bear threads at all."""
        is_safe = self.backbone.device == CPU and self.backbone.source.is_stock
        is_worth = self.is_large and self.batch_size <= _MOST_ROWS_IN_A_LANE
        if not (is_safe and is_worth and torch.backends.openmp.is_available()):
            return 1
        threads = torch.get_num_threads()
        return max(count for count in range(1, _MOST_LANES + 1) if threads % count == 0)
