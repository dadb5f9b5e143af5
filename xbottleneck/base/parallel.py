"""Sharing work between the processes that ``accelerate launch`` or ``torchrun`` started.

Every process runs the same program, and must reach these calls in the same order. With one process
they cost nothing, and import neither torch nor accelerate.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import nn

J = TypeVar("J")
T = TypeVar("T")

# The other processes wait while the first one writes, and a large report takes a long time.
_TIMEOUT = timedelta(hours=2)
_is_alone = ContextVar("is_alone", default=False)


def _is_cpu_requested() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def _rank_and_count() -> tuple[int, int]:
    """Return this process's rank and the number of processes, without connecting them."""
    # A scheduler sets MPI's variables for independent jobs too, so they need accelerate's as well.
    if _is_cpu_requested():
        from accelerate.utils import get_cpu_distributed_information

        launch = get_cpu_distributed_information()
        return launch.rank, launch.world_size
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)


def is_launched() -> bool:
    return _rank_and_count()[1] > 1


def wants_cpu() -> bool:
    """Whether to ask accelerate for the CPU. Otherwise it leaves CPU processes unconnected."""
    import torch

    has_accelerator = torch.cuda.is_available() or torch.xpu.is_available()
    return _is_cpu_requested() or (is_launched() and not has_accelerator)


def state() -> Any:
    """Return accelerate's state. The first call connects the processes."""
    from accelerate import PartialState

    return PartialState(cpu=wants_cpu(), timeout=_TIMEOUT)


def count() -> int:
    return 1 if _is_alone.get() else _rank_and_count()[1]


def rank() -> int:
    return 0 if _is_alone.get() else _rank_and_count()[0]


@contextmanager
def alone() -> Iterator[None]:
    """Within this block, this process does all of the work and the writing, and waits for no other.

    Use it for a call that only some of the launched processes make, as under ``if rank == 0``.
    """
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def gathered(compute: Callable[[], T]) -> list[T]:
    """Return every process's result, by rank. An error in one process is raised in all of them."""
    if count() == 1:
        return [compute()]
    from accelerate.utils import gather_object

    state()
    try:
        with alone():
            own = compute()
    except Exception as error:
        gather_object([(None, _sendable(error))])
        raise
    results = gather_object([(own, None)])
    for _, failure in results:
        if failure is not None:
            raise failure
    return [result for result, _ in results]


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"Another process failed with {error!r}")


def from_first(compute: Callable[[], T]) -> T:
    """Call ``compute`` in the first process only. The others wait, and get its result."""
    is_first = rank() == 0
    results: list[Any] = gathered(compute if is_first else lambda: None)
    return results[0]


def sync_weights(module: "nn.Module") -> None:
    """Give every process the first one's weights and buffers."""
    if count() > 1:
        from accelerate.utils import broadcast

        for name, value in module.state_dict().items():
            if not name.endswith("_extra_state"):  # extra state is a copy, and its length varies
                value.copy_(broadcast(value.to(state().device).contiguous()))


def share(size: int) -> tuple[slice, float]:
    """Return this process's rows of a batch, and a weight that makes the parts sum to the whole."""
    processes = count()
    if size < 2 * processes:  # batch norm cannot train on one row, so each takes them all
        return slice(0, size), 1 / processes
    return slice(size * rank() // processes, size * (rank() + 1) // processes), 1.0


def shared(run: Callable[[Sequence[J]], Iterable[T]], jobs: Sequence[J]) -> Iterator[T]:
    """Split the jobs among the processes. ``run`` must give one result for each job.

    Every process gets every result, in order.
    """
    if (processes := count()) == 1:
        yield from run(jobs)
        return
    own = iter(run(jobs[rank() :: processes]))
    for start in range(0, len(jobs), processes):
        results: list[Any] = gathered(lambda: next(own, None))
        yield from results[: len(jobs) - start]


def shared_map(work: Callable[[J], T], jobs: Sequence[J]) -> Iterator[T]:
    return shared(lambda own: map(work, own), jobs)
