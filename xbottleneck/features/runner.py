"""Running a model over rows: batches, the device, precision, progress and processes."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.devices import CPU, batch_size, in_bfloat16, is_large, pinned
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.inputs import Inputs, Tensors, as_tensor, stacked
from xbottleneck.data.workers import RowList, in_threads, read_batches
from xbottleneck.models import Backbone
from xbottleneck.models.fused import FusedCopy

T = TypeVar("T")
# Maps some rows and their batch to a result on the CPU.
Work = Callable[[Tensor, Any], T]
# Maps lists of rows to a batch for each list.
Reader = Callable[[Sequence[RowList]], Iterator[Any]]

_MOST_LANES = 8
# Small images make a few large batches, and lanes would stand idle at the end.
_MOST_ROWS_IN_A_LANE = 32


def run(
    work: Work[T], read: Reader, rows: Tensor, size: int, title: str | None = None, lanes: int = 1
) -> Generator[T, None, None]:
    """Yield ``work(rows, batch)`` for each batch, in order. Every process gets every result.

    Processes share out whole batches, so a row's result does not depend on their number. If a batch
    does not fit in the device's memory, it and all later batches are split.

    Args:
        title: The progress bar's title. Without one, no bar is shown.
        lanes: The number of batches to work on at once, each in its own thread.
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


def item_reader(read: Callable[[int], Any], workers: int | None, fork: bool = True) -> Reader:
    """A reader for `run` whose batches are lists of ``read(row)``."""
    return lambda batches: read_batches(read, lambda _, items: list(items), batches, workers, fork)


def _in_lanes(work: Callable[[Any], T], jobs: Iterable[Any], lanes: int) -> Iterator[T]:
    """``map(work, jobs)``, with torch's threads divided among several jobs that run at once.

    When all threads work on one batch, every layer waits for the slowest. That thread may be held
    up by image decoding.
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
            torch.set_num_threads(threads)  # new threads also inherit this number


class Runner:
    """Applies `run` to a backbone and a data set's inputs.

    Args:
        count: The approximate number of inputs in the whole job. A large job may use bfloat16.
        reduced: Whether a large JPEG may be decoded at a reduced size.
        own_logits: Whether `quickly` returns the model's own logits instead of its embeddings.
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
        """Turn bfloat16 off, for passes whose predictions are reported."""
        return self.quickly.unrounded() if isinstance(self.quickly, FusedCopy) else nullcontext()

    def rounding(self) -> AbstractContextManager[object]:
        """Run the original model in the same precision as `quickly`."""
        return in_bfloat16(self.backbone.device, self.uses_bfloat16)

    def load(self, rows: Tensor) -> Tensor:
        """Read one batch onto the device."""
        return self.placed(next(self._read([rows.tolist()])))

    def on_cpu(self, rows: Tensor) -> Iterator[Tensor]:
        """Read the rows in batches, leaving them on the CPU."""
        return self._read([part.tolist() for part in rows.split(self.batch_size)])

    def each(
        self, rows: Tensor, work: Work[T], title: str | None = None, in_lanes: bool = False
    ) -> Generator[T, None, None]:
        """Yield ``work(rows, x)`` for each batch. ``in_lanes`` needs a thread-safe ``work``."""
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
        """Lanes need OpenMP's per-thread pools. A user's own model may not be thread-safe."""
        is_safe = self.backbone.device == CPU and self.backbone.source.is_stock
        is_worth = self.is_large and self.batch_size <= _MOST_ROWS_IN_A_LANE
        if not (is_safe and is_worth and torch.backends.openmp.is_available()):
            return 1
        threads = torch.get_num_threads()
        return max(count for count in range(1, _MOST_LANES + 1) if threads % count == 0)
