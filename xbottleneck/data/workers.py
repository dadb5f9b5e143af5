"""Reading batches of rows, in worker processes or threads when that is faster."""

import itertools
import multiprocessing
import os
import pickle
import shutil
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

A = TypeVar("A")
B = TypeVar("B")
RowList = Sequence[int]
# Makes a batch from its rows and their items. The items come one at a time, so that a batch of
# full-size images is never in memory.
Collate = Callable[[RowList, Iterator[Any]], B]

_MOST_WORKERS = 16
# A worker takes a moment to start, so each must have at least this much reading to do.
_SECONDS_FOR_A_WORKER = 0.25
_LEAST_SHARED_MEMORY = 2**33
# torch's threads spin whenever they run out of work, or one of them is held up. So workers on the
# same cores hand over several batches at once, and run at a low priority.
_BATCHES_TOGETHER, _NICENESS = 8, 19


def core_count() -> int:
    """This process's share of the machine's CPU cores."""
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
        workers: 0 for none. By default, the number is chosen by timing the first batch.
        fork: False for batches that are too large to send between processes.
        shares_cores: Whether a model runs on the CPU meanwhile.
    """
    job = _BatchMaker(read, collate)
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


class _BatchMaker(Dataset[Any]):
    def __init__(self, read: Callable[[int], Any], collate: Collate[Any]) -> None:
        self._read, self._collate = read, collate

    def make(self, rows: RowList) -> Any:
        return self._collate(rows, map(self._read, rows))

    def __getitem__(self, rows: RowList) -> Any:
        """Runs in a worker. It pickles the batch if shared memory is scarce, as in a container."""
        try:
            batch = self.make(rows)
            has_room = shutil.disk_usage("/dev/shm").free >= _LEAST_SHARED_MEMORY
            return batch if has_room and isinstance(batch, Tensor) else pickle.dumps(batch)
        except Exception:
            return None  # DataLoader would bury the message, so the main process retries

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
    """``map(work, jobs)``, a few jobs ahead. Pillow and torch release the GIL."""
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
