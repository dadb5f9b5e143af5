"""Keeping the cores busy: reading batches ahead of the model, or running several at once."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")

_MOST_THREADS, _MOST_LANES = 16, 8


def core_count() -> int:
    """This process's share of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def reader_count(device: torch.device) -> int:
    """A model on the CPU needs most of the cores itself."""
    return max(1, min(core_count() // (2 if device.type == "cpu" else 1), _MOST_THREADS))


def prefetched(read: Callable[[A], B], jobs: Iterable[A], threads: int) -> Iterator[B]:
    """``map(read, jobs)``, a few jobs ahead. Pillow decodes and resizes without Python's lock."""
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[B]]()
    try:
        for job in jobs:
            waiting.append(pool.submit(read, job))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def lane_count(device: torch.device) -> int:
    """How many batches to run at once. Only OpenMP lets each thread have a team of its own."""
    if device.type != "cpu" or not torch.backends.openmp.is_available():
        return 1
    threads = torch.get_num_threads()
    return max(count for count in range(1, _MOST_LANES + 1) if threads % count == 0)


def in_lanes(work: Callable[[A], B], jobs: Iterable[A], lanes: int) -> Generator[B, None, None]:
    """``map(work, jobs)``, with torch's threads shared out among several jobs at once.

    One team on one batch waits for its slowest thread at every layer, and so for any decoding.
    """
    threads = torch.get_num_threads()

    def narrowed(job: A) -> B:
        if torch.get_num_threads() != threads // lanes:
            torch.set_num_threads(threads // lanes)
        return work(job)

    try:
        yield from prefetched(narrowed, jobs, lanes)
    finally:
        torch.set_num_threads(threads)  # it is also the default for threads yet to start
