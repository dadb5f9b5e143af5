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


def cell(
    runs: Sequence[Record], name: str, digits: int = 2, scale: float = 1.0, interval: bool = False
) -> str:
    """The mean over seeds; with ``interval``, ± half of its 95% interval."""
    values = [run[name] for run in runs if run.get(name) is not None]
    if not values:
        return ""
    value = mean(values)
    shown = [value, value.high - value] if interval and isinstance(value, Estimate) else [value]
    return " ± ".join(f"{scale * part:.{digits}f}" for part in shown)
