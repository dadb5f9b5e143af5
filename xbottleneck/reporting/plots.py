"""An explanation as a picture."""

import io
import math
import os
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from xbottleneck.atomic import replacing_file
from xbottleneck.checks import check_count
from xbottleneck.errors import StorageError, UsageError, first_line
from xbottleneck.names import printable, quote
from xbottleneck.reporting import summary
from xbottleneck.results import ConceptReading, Explanation

# Okabe and Ito's palette, which survives colour blindness.
_FOR, _AGAINST, _OTHER, _INK, _FAINT = "#0072b2", "#d55e00", "#a0a0a0", "#222222", "#666666"
_WIDTH, _MAPS_ACROSS, _DPI = 11.0, 6, 130
_WIDE_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")


def _style() -> dict[Any, Any]:
    installed = font_manager.get_font_names()
    return {
        "font.family": ["DejaVu Sans", *(font for font in _WIDE_FONTS if font in installed)],
        "font.size": 10,
        "text.color": _INK,
        # Names are the user's text: a "$" in one must not start mathematics.
        "text.parse_math": False,
        "text.usetex": False,
    }


def _short(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def plot_explanation(
    explanation: Explanation, path: str | os.PathLike[str] | None, top: int
) -> Figure:
    check_count("top", top)
    if path is not None:
        figure = draw(Figure(), explanation, top)
        _write(figure, Path(path).expanduser())
        return figure
    # Only a figure that pyplot made can be shown by plt.show().
    from matplotlib import pyplot

    return draw(pyplot.figure(), explanation, top)


def render(figure: Figure, form: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(_style()):
        figure.savefig(buffer, format=form, dpi=_DPI, facecolor="white")
    return buffer.getvalue()


def _write(figure: Figure, path: Path) -> None:
    form = path.suffix.lower().lstrip(".") or "png"
    if form not in figure.canvas.get_supported_filetypes():
        raise UsageError(
            f"A picture cannot be saved as {quote(path.suffix)}. Use .png, .pdf or .svg."
        )
    try:
        with replacing_file(path) as draft:
            draft.write_bytes(render(figure, form))
    except OSError as error:
        raise StorageError(f"{path} could not be written: {first_line(error)}.") from error


def draw(figure: Figure, explanation: Explanation, top: int) -> Figure:
    shown, _ = summary.strongest(explanation, top)
    others = summary.other_terms(explanation, top)
    mapped = [reading for reading in shown if reading.grid is not None]
    across = min(_MAPS_ACROSS, max(len(mapped), 4))
    heights = [max(3.6, 0.29 * (len(shown) + len(others)) + 1.0)]
    heights += [math.ceil(len(mapped) / across) * (_WIDTH / across + 0.4) + 0.4] if mapped else []
    remarks = summary.remarks(explanation)
    with matplotlib.rc_context(_style()):
        figure.set_size_inches(_WIDTH, sum(heights) + 0.5 + 0.2 * len(remarks))
        figure.set_layout_engine("constrained", h_pad=0.06, w_pad=0.06)
        figure.suptitle(_short(summary.headline(explanation), 80), fontsize=15, fontweight="bold")
        figure.supxlabel("\n".join(_short(r, 150) for r in remarks), fontsize=9, color=_FAINT)
        panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        if explanation.image is None:
            bars = panels[0].subplots()
        else:
            picture, bars = panels[0].subplots(1, 2, width_ratios=[1, 1.5])
            picture.imshow(explanation.image)
            picture.set_axis_off()
        bars.set_title(
            _short(summary.before_correction(explanation) or "", 70), fontsize=10, color=_FAINT
        )
        if explanation.concepts and explanation.bias is not None:
            _contribution_bars(bars, explanation, shown, others)
        else:
            _probability_bars(bars, explanation, shown, top)
        if mapped:
            _maps(panels[1], explanation, mapped, across)
    return figure


def _label(reading: ConceptReading) -> str:
    certainty = _short(summary.certainty(reading), 32)
    return f"{_short(reading.name, 30)}: {_short(reading.value, 24)} ({certainty})"


def _bars(
    axes: Axes, labels: list[str], values: list[float], colours: list[str], form: str
) -> None:
    bars = axes.barh(range(len(values)), values, color=colours, height=0.68)
    axes.bar_label(bars, [format(value, form) for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(values)), labels)
    axes.set_ylim(len(values) - 0.4, -0.6)
    low, high = min(0, *values), max(0, *values)
    margin = 0.16 * (high - low or 1)
    axes.set_xlim(low - margin * (low < 0), high + margin)
    axes.set_xticks([])
    axes.axvline(0, color=_INK, linewidth=0.8)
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
        [_FOR if term >= 0 else _AGAINST for term in terms] + [_OTHER] * len(others),
        "+.2f",
    )
    for reading, label in zip(shown, axes.get_yticklabels(), strict=False):
        label.set_fontweight("bold" if reading.corrected else "normal")
    axes.set_xlabel(f"Contributions, which sum to the logit {explanation.logit:+.2f}", color=_FAINT)


def _probability_bars(
    axes: Axes, explanation: Explanation, shown: list[ConceptReading], top: int
) -> None:
    """With no contributions to draw: the concepts' probabilities, or else the classes'."""
    labels, values = list(map(_label, shown)), [reading.probability for reading in shown]
    if not shown:
        best = explanation.logits.softmax(0).topk(min(top, len(explanation.classes)))
        labels = [_short(explanation.classes[index], 40) for index in best.indices]
        values = best.values.tolist()
    _bars(axes, labels, values, [_FOR] * len(values), ".1%")
    axes.set_xlabel("Probability", color=_FAINT)


def _maps(
    panel: SubFigure, explanation: Explanation, mapped: list[ConceptReading], across: int
) -> None:
    assert explanation.image is not None
    # Grey underneath, so that every colour in a map means evidence.
    grey = np.asarray(explanation.image.convert("L"), dtype=float)[..., None] / 255
    panel.suptitle("Where the evidence for each value lies (yellow is strongest)", color=_FAINT)
    grid = panel.subplots(math.ceil(len(mapped) / across), across, squeeze=False).flatten()
    for axes in grid:
        axes.set_axis_off()
    for axes, reading in zip(grid, mapped, strict=False):
        heat = np.asarray(reading.map)
        colour = matplotlib.colormaps["plasma"](0.15 + 0.85 * heat)[..., :3]
        cover = 0.65 * np.sqrt(heat)[..., None]
        axes.imshow((1 - cover) * 0.85 * grey + cover * colour)
        weight = "bold" if reading.corrected else "normal"
        axes.set_title(
            f"{_short(reading.name, 25)}\n{_short(reading.value, 25)}",
            fontsize=9,
            fontweight=weight,
        )
