"""Running a model over rows: reading, batches, the device, precision, progress and processes."""

import functools
import itertools
import multiprocessing
import os
import pickle
import shutil
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.fused import FusedCopy
from xbottleneck.base import parallel
from xbottleneck.base.devices import CPU, batch_size, is_large, pinned
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.inputs import Inputs, Tensors, as_tensor, stacked

A = TypeVar("A")
B = TypeVar("B")
RowList = Sequence[int]
# Makes a batch of some rows, from their items. Those come one at a time, so that no batch of large
# originals is ever in memory.
Collate = Callable[[RowList, Iterator[Any]], B]

_MOST_WORKERS = 16
# A worker takes a moment to start, so each must have at least so much reading to do.
_SECONDS_FOR_A_WORKER = 0.25
_LEAST_SHARED_MEMORY = 2**33
# torch's threads spin whenever they run out of work, or one of them is held up. So workers on the
# same cores hand over several batches at once, and give way.
_BATCHES_TOGETHER, _NICENESS = 8, 19

T = TypeVar("T")
# From some rows and their batch to a result on the CPU.
Work = Callable[[Tensor, Any], T]

_MOST_LANES = 8
# Small images make a few large batches, and lanes would stand idle at the end.
_MOST_ROWS_IN_A_LANE = 32


def core_count() -> int:
    """This process's share of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def read_batches(
    read: Callable[[int], Any],
    collate: Collate[B],
    batches: Sequence[RowList],
    workers: int | None = None,
    fork: bool = True,
    shares_cores: bool = False,
) -> Iterator[B]:
    """Each batch in order, on the CPU.

    Workers are forked on Linux. Elsewhere they are threads, since a process that is started afresh
    would run the user's script again. Threads only ``read``, so ``collate`` may draw at random.

    Args:
        workers: 0 for none. By default as many as the time of the first batch calls for.
        fork: False for batches that are too large to send between processes.
        shares_cores: Whether a model runs on the CPU meanwhile.
    """
    job = _Job(read, collate)
    if workers is None and batches:
        started = time.perf_counter()
        first, batches = job.make(batches[0]), batches[1:]
        worth = int((time.perf_counter() - started) * len(batches) / _SECONDS_FOR_A_WORKER)
        workers = min(core_count(), _MOST_WORKERS, len(batches), worth)
        workers = workers if workers > 1 else 0
        yield first
    if not workers:
        yield from map(job.make, batches)
    elif fork and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        yield from job.in_processes(batches, workers, shares_cores)
    else:
        items = in_threads(read, itertools.chain(*batches), workers)
        yield from (collate(rows, itertools.islice(items, len(rows))) for rows in batches)


class _Job(Dataset[Any]):
    def __init__(self, read: Callable[[int], Any], collate: Collate[Any]) -> None:
        self._read, self._collate = read, collate

    def make(self, rows: RowList) -> Any:
        return self._collate(rows, map(self._read, rows))

    def __getitem__(self, rows: RowList) -> Any:
        """In a worker. A container often has too little shared memory to send tensors through."""
        try:
            batch = self.make(rows)
            has_room = shutil.disk_usage("/dev/shm").free >= _LEAST_SHARED_MEMORY
            return batch if has_room and isinstance(batch, Tensor) else pickle.dumps(batch)
        except Exception:
            return None  # DataLoader would bury the message, so the main process meets it itself

    def in_processes(
        self, batches: Sequence[RowList], workers: int, shares_cores: bool
    ) -> Iterator[Any]:
        together = min(_BATCHES_TOGETHER * shares_cores, len(batches) // (4 * workers))
        loader = DataLoader(
            self,
            batch_size=max(1, together),
            sampler=batches,
            num_workers=workers,
            collate_fn=list,
            worker_init_fn=lambda _: _start_worker(_NICENESS * shares_cores),
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        for rows, batch in zip(batches, itertools.chain.from_iterable(loader), strict=True):
            if batch is None:
                yield self.make(rows)
            else:
                yield pickle.loads(batch) if isinstance(batch, bytes) else batch


def _start_worker(niceness: int) -> None:
    os.nice(niceness)
    # Forked processes share their position in each open file, such as a data set's archive.
    for link in list(Path("/proc/self/fd").iterdir()):
        # Linux gives such a link the access with which its file was opened.
        if link.is_file() and not link.lstat().st_mode & stat.S_IWUSR:
            with suppress(OSError), link.open("rb", buffering=0) as own:
                own.seek(os.lseek(int(link.name), 0, os.SEEK_CUR))
                os.dup2(own.fileno(), int(link.name))


def in_threads(work: Callable[[A], B], jobs: Iterable[A], threads: int) -> Iterator[B]:
    """``map(work, jobs)``, a few jobs ahead. Pillow and torch work without Python's lock."""
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[B]]()
    try:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
