"""Timing rivals in turn, so that a busy moment falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def medians(
    rivals: Mapping[str, Callable[[], object]], rounds: int, warm: int = 2, calls_each: int = 1
) -> dict[str, float]:
    """Each one's median seconds. The order is reversed in every other round."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(warm + rounds):
        for name in list(rivals)[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            for _ in range(calls_each):
                rivals[name]()
            times[name].append((time.perf_counter() - started) / calls_each)
    return {name: statistics.median(own[warm:]) for name, own in times.items()}


def show(title: str, seconds: Mapping[str, float], ours: str = "ours") -> None:
    print(f"{title}: {ours} takes {1000 * seconds[ours]:,.2f} ms")
    for name in (name for name in seconds if name != ours):
        ratio = seconds[name] / seconds[ours]
        print(f"  {name:46} {ratio:7.2f} times as long; ours is {1 / ratio:.3f} of it", flush=True)


def megabytes(field: str) -> float:
    """One of Linux's figures for this process's memory."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1000
