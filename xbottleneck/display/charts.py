"""Panels of lines and points, for analyses and studies alike."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xbottleneck.display.canvas import FAINT, SERIES, short

_MARKERS = "osD^vP*X"
_PANELS_ACROSS = 3


@dataclass(frozen=True)
class Series:
    """Points in order. ``dx`` and ``dy`` are half of each one's interval."""

    name: str
    x: Sequence[float | str]
    y: Sequence[float]
    dx: Sequence[float] | None = None
    dy: Sequence[float] | None = None


@dataclass(frozen=True)
class Panel:
    """``rates`` names the axes that hold fractions, to be shown as percentages."""

    title: str
    xlabel: str
    ylabel: str
    series: Sequence[Series]
    rates: str = "y"


def tidy(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.set_title(short(title, 48), fontweight="bold", fontsize=11)
    axes.set_xlabel(xlabel, color=FAINT)
    axes.set_ylabel(ylabel, color=FAINT)
    axes.spines[["top", "right"]].set_visible(False)


def draw_panels(figure: Figure, panels: Sequence[Panel]) -> None:
    """A name has one colour and one marker in every panel, and one legend serves them all."""
    names = list(dict.fromkeys(series.name for panel in panels for series in panel.series))
    styles = dict(zip(names, itertools.cycle(zip(SERIES, _MARKERS, strict=True))))
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    figure.set_size_inches(max(7, 4.2 * across), 3.8 * down + 0.3 * math.ceil(len(names) / 3))
    grid, drawn = figure.subplots(down, across, squeeze=False).flatten(), {}
    for axes, panel in zip(grid, panels, strict=False):
        for series in panel.series:
            colour, marker = styles[series.name]
            drawn[series.name] = axes.errorbar(
                series.x,
                series.y,
                series.dy,
                series.dx,
                color=colour,
                marker=marker,
                markersize=7 if len(series.y) < 3 else 4,
                markevery=max(1, len(series.y) // 30),
                linestyle="-" if names.index(series.name) < len(SERIES) else "--",
                elinewidth=0.8,
            )
        tidy(axes, panel.title, panel.xlabel, panel.ylabel)
        axes.grid(alpha=0.25)
        if all(isinstance(x, int) for series in panel.series for x in series.x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for letter in panel.rates:
            getattr(axes, f"{letter}axis").set_major_formatter(lambda v, _: f"{100 * v:.4g}%")
    for axes in grid[len(panels) :]:
        axes.set_axis_off()
    figure.legend(
        drawn.values(),
        [f" {short(name, 40)}" for name in drawn],  # a legend drops names that begin with "_"
        loc="outside lower center",
        ncols=min(len(names), 2 * across + 1),
        frameon=False,
    )
