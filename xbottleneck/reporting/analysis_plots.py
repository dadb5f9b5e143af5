"""The analyses of a concept model, as pictures."""

import functools
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from xbottleneck.names import natural_order
from xbottleneck.reporting import canvas
from xbottleneck.reporting.analysis_text import neighbour_summary, saturation
from xbottleneck.reporting.canvas import AGAINST, FAINT, FOR, INK, OTHER, SERIES, PathLike, short
from xbottleneck.reporting.charts import Panel, Series, draw_panels, tidy
from xbottleneck.results.analyses import (
    Alignment,
    Curves,
    InformationPlane,
    Neighbours,
    Probes,
    Projection,
)

_MOST_BARS = 40


def plot_analysis(result: object, path: PathLike | None) -> Figure:
    return canvas.plot(functools.partial(_draw, result), path)


@functools.singledispatch
def _draw(result: object, figure: Figure) -> None:
    raise TypeError(f"There is no picture of a {type(result).__name__}.")


@_draw.register
def _curves(result: Curves, figure: Figure) -> None:
    panels: dict[str, list[Series]] = {}
    for curve in result.curves:
        line = Series(f"{curve.model}, {curve.policy}", range(len(curve.accuracy)), curve.accuracy)
        panels.setdefault(curve.answers, []).append(line)
    axes = f"{result.by.capitalize()}s corrected", f"Accuracy on {result.size:,} inputs"
    draw_panels(figure, [Panel(f"Answers: {n}", *axes, lines) for n, lines in panels.items()])


@_draw.register
def _plane(result: InformationPlane, figure: Figure) -> None:
    figure.set_size_inches(9.5, 4)
    grid = figure.subplots(1, 2)
    for axes, name, bits in zip(
        grid, ("class", "concepts"), (result.labels, result.concepts), strict=True
    ):
        axes.plot(result.inputs, bits, color=OTHER, linewidth=0.8, zorder=1)
        dots = axes.scatter(result.inputs, bits, c=result.epochs, cmap="viridis")
        across = f"Bits about the inputs (at most {np.log2(result.size):.1f})"
        tidy(axes, f"The bottleneck and the {name}", across, f"Bits about the {name}")
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(nbins=5)
    figure.supxlabel(saturation(result), fontsize=9, color=AGAINST)
    figure.colorbar(dots, ax=grid, label="Epoch", ticks=MaxNLocator(integer=True))


def _bars(
    figure: Figure,
    title: str,
    values: Mapping[str, float],
    marks: Mapping[str, Mapping[str, float]],
) -> None:
    """A bar for each name, or for the highest and the lowest of many, with marks to read it by."""
    names = sorted(values, key=lambda name: -values[name])
    label = f"The highest and lowest of {len(names)}" if len(names) > _MOST_BARS else ""
    names = names[: _MOST_BARS // 2] + names[_MOST_BARS // 2 :][-_MOST_BARS // 2 :]
    figure.set_size_inches(8.5, 1.5 + 0.25 * len(names))
    axes, rows = figure.subplots(), range(len(names))
    axes.barh(rows, [values[name] for name in names], color=SERIES[5], height=0.7)
    for (kind, marked), colour, sign in zip(marks.items(), (INK, AGAINST), "|o", strict=False):
        axes.scatter([marked[name] for name in names], rows, color=colour, marker=sign, label=kind)
    axes.set_yticks(rows, [short(name, 40) for name in names], fontsize=9)
    axes.set(xlim=(0, 1.01), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes, title, label, "")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


@_draw.register
def _alignment(result: Alignment, figure: Figure) -> None:
    floor = {"mean with shuffled labels": dict.fromkeys(result.per_concept, result.floor)}
    _bars(figure, f"Concept alignment: {result.score:.1%}", result.per_concept, floor)


@_draw.register
def _probes(result: Probes, figure: Figure) -> None:
    marks = {"commonest value": result.floor, "from the backbone's features": result.features}
    _bars(figure, f"Held-out concepts, read at {float(result):.1%}", result.accuracy, marks)


@_draw.register
def _neighbours(result: Neighbours, figure: Figure) -> None:
    down, across = len(result.values), len(result.values[0])
    figure.set_size_inches(max(7, 1.6 * across), 1.75 * down + 0.8)
    figure.suptitle(f"Nearest in {short(result.concept, 50)}", fontweight="bold")
    figure.supxlabel(neighbour_summary(result), fontsize=9, color=FAINT)
    for (row, column), axes in np.ndenumerate(figure.subplots(down, across, squeeze=False)):
        value, asked = result.values[row][column], result.values[row][0]
        if result.images is not None:
            axes.imshow(result.images[row][column])
        elif column:
            axes.text(0.5, 0.5, f"row {int(result.rows[row, column - 1])}", ha="center")
        differs = value != asked and "?" not in (value, asked)
        colour = FOR if column == 0 else AGAINST if differs else INK
        title = short(value, 20) if column else f"Query\n{short(value, 20)}"
        axes.set_title(title, fontsize=9, color=colour, fontweight="normal" if column else "bold")
        axes.set_axis_off()


@_draw.register
def _projection(result: Projection, figure: Figure) -> None:
    figure.set_size_inches(7, 5.5)
    axes, values = figure.subplots(), np.array(result.values)
    for index, value in enumerate(
        sorted(set(result.values), key=lambda v: (v == "?", natural_order(v)))
    ):
        colour = OTHER if value == "?" else SERIES[index % 7]
        x, y = result.points.numpy()[values == value].T
        sign = "os^D"[index // 7 % 4]
        axes.scatter(x, y, s=12, alpha=0.7, color=colour, marker=sign, label=f" {short(value, 24)}")
    tidy(axes, f"t-SNE of {result.concept}", "", "")
    axes.set_axis_off()
    figure.legend(loc="outside right center", title="True value", frameon=False, markerscale=2)
