"""The picture of an explanation: the image, a bar for each concept, and their heat maps."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image
from torch import Tensor

from xbottleneck.base.text import percent, signed
from xbottleneck.concepts.reading import ConceptReading, certainty, reliability_of
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, short

_WIDTH, _MAPS_ACROSS = 13.0, 6
_UNPLACED = "A concept with no place is read from the whole subject and its surroundings."


@dataclass(frozen=True, eq=False)
class ExplanationChart:
    """The contents of the picture.

    Attributes:
        shown: The concepts that get a bar and a map.
        against: The sentence that says what the bars measure.
        likeliest: The class probabilities, which are drawn if there are no concepts.
    """

    title: str
    subtitle: str
    footer: list[str]
    image: Image.Image | None
    shown: list[ConceptReading]
    against: str
    likeliest: list[tuple[str, float]]

    def draw(self, figure: Figure) -> None:
        mapped = [reading for reading in self.shown if reading.grid is not None]
        across = min(_MAPS_ACROSS, max(len(mapped), 4))
        heights = [max(3.6, 0.29 * len(self.shown) + 1.2)]
        if mapped:
            heights.append(math.ceil(len(mapped) / across) * (_WIDTH / across + 0.4) + 0.4)
        footer = [line for one in self.footer for line in textwrap.wrap(one, 170)]
        figure.set_size_inches(_WIDTH, sum(heights) + 0.5 + 0.2 * len(footer))
        figure.suptitle(short(self.title, 80), fontsize=15, fontweight="bold")
        figure.supxlabel("\n".join(footer), fontsize=9, color=FAINT)
        panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        if self.image is None:
            bars = panels[0].subplots()
        else:
            picture, bars = panels[0].subplots(1, 2, width_ratios=[1, 1.5])
            picture.imshow(self.image)
            picture.set_axis_off()
        bars.set_title(short(self.subtitle, 70), fontsize=10, color=FAINT)
        if self.shown:
            self._effects(bars)
        else:
            self._probabilities(bars)
        if mapped:
            self._maps(panels[1], mapped, across)

    def _effects(self, axes: Axes) -> None:
        terms = [(_label(reading), reading.effect) for reading in self.shown]
        colours = [FOR if term >= 0 else AGAINST for _, term in terms]
        _bars(axes, terms, colours, signed)
        for reading, label in zip(self.shown, axes.get_yticklabels(), strict=False):
            label.set_fontweight("bold" if reading.corrected else "normal")
        if any(trust := [reliability_of(reading) for reading in self.shown]):
            beside = axes.secondary_yaxis("right")
            beside.set_yticks([-0.9, *range(len(trust))], ["validation accuracy:", *trust])
            beside.tick_params(length=0, labelsize=8, labelcolor=FAINT)
            beside.spines[:].set_visible(False)
            axes.set_ylim(top=-1.3)
        axes.set_xlabel(textwrap.fill(self.against, 70), color=FAINT)

    def _probabilities(self, axes: Axes) -> None:
        bars = [(short(name, 40), chance) for name, chance in self.likeliest]
        _bars(axes, bars, [FOR] * len(bars), percent)
        axes.set_xlabel("Probability", color=FAINT)

    def _maps(self, panel: SubFigure, mapped: list[ConceptReading], across: int) -> None:
        assert self.image is not None
        title = "Where the evidence for each value lies (yellow is strongest)."
        if any(reading.place is None for reading in mapped):
            title += f" {_UNPLACED}"
        panel.suptitle(title, color=FAINT, fontsize=10)
        grid = panel.subplots(math.ceil(len(mapped) / across), across, squeeze=False).flatten()
        for axes in grid:
            axes.set_axis_off()
        for axes, reading in zip(grid, mapped, strict=False):
            axes.imshow(canvas.overlay(self.image, cast(Tensor, reading.map) * reading.seen))
            title = f"{short(reading.name, 25)}\n{short(_map_caption(reading), 30)}"
            axes.set_title(title, fontsize=9, fontweight="bold" if reading.corrected else "normal")


def _label(reading: ConceptReading) -> str:
    sure = short(certainty(reading), 32)
    return f"{short(reading.name, 30)}: {short(reading.value, 24)} ({sure})"


def _bars(
    axes: Axes, named: list[tuple[str, float]], colours: list[str], form: Callable[[float], str]
) -> None:
    labels, values = zip(*named, strict=True)
    bars = axes.barh(range(len(values)), values, color=colours, height=0.68)
    axes.bar_label(bars, [form(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(values)), labels)
    axes.set_ylim(len(values) - 0.4, -0.6)
    low, high = min(0, *values), max(0, *values)
    margin = 0.24 * (high - low or 1)
    axes.set_xlim(low - margin * (low < 0), high + margin)
    axes.set_xticks([])
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def _map_caption(reading: ConceptReading) -> str:
    if reading.place is None:
        return f"evidence for {reading.value}"
    return f"read at the {reading.place}" if reading.seen else f"{reading.place} not seen"
