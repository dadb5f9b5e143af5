"""From a study's runs to the cells of its tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from xbottleneck.evaluation.intervals import Estimate, mean
from xbottleneck.evaluation.runs import Record


def where(runs: Iterable[Record], **settings: Any) -> list[Record]:
    return [run for run in runs if all(run.get(n) == value for n, value in settings.items())]


def distinct(runs: Iterable[Record], *names: str) -> list[Record]:
    """The combinations of some settings, in the order that they first occur."""
    found = dict.fromkeys(tuple(run[name] for name in names) for run in runs)
    return [dict(zip(names, values, strict=True)) for values in found]


def average(runs: Sequence[Record], name: str) -> float | None:
    values = [run[name] for run in runs if run.get(name) is not None]
    return mean(values) if values else None


def cell(runs: Sequence[Record], name: str, digits: int = 2, scale: float = 1.0) -> str:
    """The mean over seeds."""
    value = average(runs, name)
    return "" if value is None else f"{scale * value:.{digits}f}"


def cell_with_interval(runs: Sequence[Record], name: str, digits: int, scale: float = 1.0) -> str:
    """The mean over seeds, ± half of its 95% interval."""
    value, text = average(runs, name), cell(runs, name, digits, scale)
    if not isinstance(value, Estimate):
        return text
    return f"{text} ± {scale * (value.high - value):.{digits}f}"
