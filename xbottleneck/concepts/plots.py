"""An explanation as a picture."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from xbottleneck.base.text import percent, signed
from xbottleneck.concepts import text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, OTHER, short

if TYPE_CHECKING:
    from xbottleneck.concepts.results import ConceptReading, Explanation

_WIDTH, _MAPS_ACROSS = 13.0, 6


def draw(figure: Figure, explanation: Explanation, top: int) -> None:
    shown, _ = text.strongest(explanation, top)
    others = text.other_terms(explanation, top)
    mapped = [reading for reading in shown if reading.grid is not None]
    across = min(_MAPS_ACROSS, max(len(mapped), 4))
    heights = [max(3.6, 0.29 * (len(shown) + len(others)) + 1.0)]
    heights += [math.ceil(len(mapped) / across) * (_WIDTH / across + 0.4) + 0.4] if mapped else []
    remarks = text.all_labels(explanation) + text.suggestions(explanation)
    remarks = [
        line for one in remarks + text.remarks(explanation) for line in textwrap.wrap(one, 170)
    ]
    figure.set_size_inches(_WIDTH, sum(heights) + 0.5 + 0.2 * len(remarks))
    figure.suptitle(short(text.headline(explanation), 80), fontsize=15, fontweight="bold")
    figure.supxlabel("\n".join(remarks), fontsize=9, color=FAINT)
    panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    if explanation.image is None:
        bars = panels[0].subplots()
    else:
        picture, bars = panels[0].subplots(1, 2, width_ratios=[1, 1.5])
        picture.imshow(explanation.image)
        picture.set_axis_off()
    bars.set_title(short(text.before_correction(explanation) or "", 70), fontsize=10, color=FAINT)
    if explanation.concepts and explanation.bias is not None:
        _contribution_bars(bars, explanation, shown, others)
    else:
        _probability_bars(bars, explanation, shown, top)
    if mapped:
        _maps(panels[1], explanation, mapped, across)


def _label(reading: ConceptReading) -> str:
    certainty = short(text.certainty(reading), 32)
    return f"{short(reading.name, 30)}: {short(text.shown_value(reading), 24)} ({certainty})"


def _bars(
    axes: Axes,
    labels: list[str],
    values: list[float],
    colours: list[str],
    form: Callable[[float], str],
) -> None:
    bars = axes.barh(range(len(values)), values, color=colours, height=0.68)
    axes.bar_label(bars, [form(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(values)), labels)
    axes.set_ylim(len(values) - 0.4, -0.6)
    low, high = min(0, *values), max(0, *values)
    margin = 0.16 * (high - low or 1)
    axes.set_xlim(low - margin * (low < 0), high + margin)
    axes.set_xticks([])
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def _contribution_bars(
    axes: Axes,
    explanation: Explanation,
    shown: list[ConceptReading],
    others: list[tuple[str, float]],
) -> None:
    terms = [reading.contribution or 0.0 for reading in shown]
    _bars(
        axes,
        [*map(_label, shown), *(name for name, _ in others)],
        terms + [term for _, term in others],
        [FOR if term >= 0 else AGAINST for term in terms] + [OTHER] * len(others),
        signed,
    )
    for reading, label in zip(shown, axes.get_yticklabels(), strict=False):
        label.set_fontweight("bold" if reading.corrected else "normal")
    if any(trust := [text.reliability_of(reading) for reading in shown]):
        beside = axes.secondary_yaxis("right")
        beside.set_yticks([-0.9, *range(len(shown))], ["read rightly on held-out images:", *trust])
        beside.tick_params(length=0, labelsize=8, labelcolor=FAINT)
        beside.spines[:].set_visible(False)
        axes.set_ylim(top=-1.3)
    axes.set_xlabel(
        f"Contributions, which sum to the logit {signed(explanation.logit)}", color=FAINT
    )


def _probability_bars(
    axes: Axes, explanation: Explanation, shown: list[ConceptReading], top: int
) -> None:
    """With no contributions to draw: the concepts' probabilities, or else the classes'."""
    labels, values = list(map(_label, shown)), [reading.probability for reading in shown]
    if not shown:
        best = text.likeliest(explanation, top)
        labels, values = [short(name, 40) for name, _ in best], [chance for _, chance in best]
    _bars(axes, labels, values, [FOR] * len(values), percent)
    axes.set_xlabel("Probability", color=FAINT)


def _map_caption(reading: ConceptReading) -> str:
    if reading.place is None:
        return f"evidence for {reading.value}"
    return f"read at the {reading.place}" if reading.seen else f"{reading.place} not seen"


def _maps(
    panel: SubFigure, explanation: Explanation, mapped: list[ConceptReading], across: int
) -> None:
    assert explanation.image is not None
    panel.suptitle("Where each concept is read (yellow is strongest)", color=FAINT)
    grid = panel.subplots(math.ceil(len(mapped) / across), across, squeeze=False).flatten()
    for axes in grid:
        axes.set_axis_off()
    for axes, reading in zip(grid, mapped, strict=False):
        axes.imshow(canvas.overlay(explanation.image, cast(Tensor, reading.map) * reading.seen))
        weight = "bold" if reading.corrected else "normal"
        axes.set_title(
            f"{short(reading.name, 25)}\n{short(_map_caption(reading), 30)}",
            fontsize=9,
            fontweight=weight,
        )
