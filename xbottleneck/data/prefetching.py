"""Reading the next batches while the model works on this one."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")

_MOST_THREADS = 16


def reader_count(device: torch.device) -> int:
    """A model on the CPU needs most of the cores itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(own // 2 if device.type == "cpu" else own, _MOST_THREADS))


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
