"""The tables and pictures of the study of concept models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from xbottleneck.base.names import key
from xbottleneck.display import canvas
from xbottleneck.display.charts import Panel, Series, draw_panels
from xbottleneck.display.markdown import Table
from xbottleneck.evaluation.intervals import Estimate, mean
from xbottleneck.evaluation.runs import Record
from xbottleneck.papers.defaults import HEADS
from xbottleneck.papers.summaries import cell, distinct, where

# The paper's accuracy and alignment, in percent, for each of HEADS.
_PUBLISHED = {
    "xor": ((99.33, 51.33, 51.42, 99.23, 99.17), (79.65, 99.86, 99.92, 98.53, 98.79)),
    "trig": ((98.47, 77.77, 98.37, 98.67, 98.43), (63.02, 85.80, 97.84, 73.75, 97.55)),
    "dot": ((97.57, 48.00, 48.17, 96.67, 97.13), (57.31, 93.40, 87.86, 72.66, 95.98)),
    "cub": ((73.41, 67.11, 72.98, 70.70, 77.11), (82.12, 81.18, 80.79, 83.19, 86.14)),
    "celeba": ((26.80, 24.23, 25.07, 30.24, 30.63), (71.66, 74.48, 75.56, 77.48, 79.47)),
}
_OTHERS = ("cas_floor", "concept_accuracy", "intervened_accuracy", "steerability")
_percent = functools.partial(cell, digits=1, scale=100, interval=True)


def _published(data: str, head: str, which: int) -> str:
    is_known = key(data) in _PUBLISHED and head in HEADS
    return f"{_PUBLISHED[key(data)][which][HEADS.index(head)]:.2f}" if is_known else ""


def tables(main: list[Record], sweeps: Mapping[str, list[Record]]) -> list[Table]:
    rows = [["data", "head", "accuracy", "paper", "cas", "paper", *_OTHERS]]
    for setting in distinct(main, "data", "head"):
        seeds, row = where(main, **setting), list(setting.values())
        for which, name in enumerate(("accuracy", "cas")):
            row += [_percent(seeds, name), _published(**setting, which=which)]
        rows.append(row + [_percent(seeds, name, interval=False) for name in _OTHERS])
    found = [Table("Each head on the test split, in percent, ± a 95% interval over seeds", rows)]
    shown = ("accuracy", "cas", "intervened_accuracy", "steerability")
    for name, runs in sweeps.items():
        rows = [["data", "head", name, *shown]]
        for setting in distinct(runs, "data", "head", name):
            figures = (_percent(where(runs, **setting), n) for n in shown)
            rows.append([*map(str, setting.values()), *figures])
        found.append(Table(f"Varying {name}", rows))
    return found


def _means(columns: Sequence[Sequence[float]]) -> tuple[list[float], list[float]]:
    """Each column's mean, and half of its interval."""
    means = list(map(mean, columns))
    return list(map(float, means)), [m.high - m if isinstance(m, Estimate) else 0 for m in means]


def _trade_off(head: str, seeds: list[Record]) -> Series:
    (x, dx), (y, dy) = (_means([[run[name] for run in seeds]]) for name in ("cas", "accuracy"))
    return Series(head, x, y, dx, dy)


def _curve(answers: str, head: str, seeds: list[Record]) -> Series:
    y, dy = _means(list(zip(*(run["curves"][answers] for run in seeds), strict=True)))
    return Series(head, range(len(y)), y, None, dy)


def _sweep(name: str, measure: str, head: str, runs: list[Record]) -> Series:
    values = distinct(runs, name)
    y, dy = _means([[run[measure] for run in where(runs, **value)] for value in values])
    return Series(head, [str(value[name]) for value in values], y, None, dy)


def pictures(
    folder: Path, main: list[Record], sweeps: Mapping[str, list[Record]], overwrite: bool
) -> list[Path]:
    def panels(runs: list[Record], series: Callable[..., Series], *labels: str) -> list[Panel]:
        found = []
        for data in distinct(runs, "data"):
            own = where(runs, **data)
            lines = [series(one["head"], where(own, **one)) for one in distinct(own, "head")]
            found.append(Panel(data["data"], labels[0], labels[1], lines, *labels[2:]))
        return found

    drawn = {"accuracy-cas": panels(main, _trade_off, "Concept alignment", "Accuracy", "xy")}
    for answers in ("true", "wrong"):
        curve, across = functools.partial(_curve, answers), f"Groups given {answers} values"
        drawn[f"curves-{answers}"] = panels(main, curve, across, "Accuracy")
    for name, runs in sweeps.items():
        drawn[f"sweep-{name}"] = [
            panel
            for measure in ("accuracy", "intervened_accuracy")
            for panel in panels(runs, functools.partial(_sweep, name, measure), name, measure)
        ]
    for name, own in drawn.items():
        canvas.plot(functools.partial(draw_panels, panels=own), folder / f"{name}.png", overwrite)
    return [folder / f"{name}.png" for name in drawn]
