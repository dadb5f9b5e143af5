"""Panels of lines and points, and a sheet of images as a model sees them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xbottleneck.base.seeding import sample
from xbottleneck.data.dataset import Data
from xbottleneck.data.pictures import as_picture
from xbottleneck.data.schema import SlotLayout
from xbottleneck.display import canvas
from xbottleneck.display.canvas import FAINT, SERIES, PathLike, short
from xbottleneck.models import Backbone
from xbottleneck.models.task import as_marks

_MARKERS = "osD^vP*X"
_PANELS_ACROSS = 3

_IMAGES, _IMAGES_ACROSS, _CONCEPTS = 10, 5, 6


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
    """One chart. ``rates`` names the axes whose fractions are shown as percentages."""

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
    """Draw panels with one legend. A series keeps its colour and marker in every panel."""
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


def plot_sample(data: Data, backbone: Backbone, path: PathLike, overwrite: bool = False) -> Figure:
    rows = sample(torch.arange(len(data)), _IMAGES, 0)
    indices = SlotLayout(data.concepts).indices(data.concept_values[rows]).tolist()
    x = data.read_by(backbone).inputs.batch(rows.tolist(), backbone.preprocessing)

    def draw(figure: Figure) -> None:
        down, lines = math.ceil(len(rows) / _IMAGES_ACROSS), min(len(data.concepts), _CONCEPTS + 1)
        figure.set_size_inches(12, down * (2.8 + 0.15 * lines) + 0.4)
        figure.suptitle("Random images as the model sees them, with the labels that were read")
        grid = figure.subplots(down, _IMAGES_ACROSS, squeeze=False).flatten()
        for axes in grid:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, row, one, values in zip(grid, rows.tolist(), x, indices, strict=False):
            axes.imshow(as_picture(backbone, one, True))
            name = data.paths[row].name if data.paths else f"row {row}"
            axes.set_title(f"{short(_label(data, row), 28)}\n{short(name, 28)}", fontsize=9)
            axes.set_xlabel(_concepts(data, values), fontsize=8, color=FAINT)

    return canvas.plot(draw, path, overwrite)


def _label(data: Data, row: int) -> str:
    marks = as_marks(data.labels[row, None], len(data.classes))[0].tolist()
    return ", ".join(itertools.compress(data.classes, marks)) or "(no label)"


def _concepts(data: Data, values: list[int]) -> str:
    lines = [
        f"{short(concept.name, 22)}: {short(concept.choices[at], 16) if at >= 0 else '(unknown)'}"
        for concept, at in zip(data.concepts, values, strict=True)
    ]
    rest = [f"and {len(lines) - _CONCEPTS} more"] if lines[_CONCEPTS:] else []
    return "\n".join(lines[:_CONCEPTS] + rest)
