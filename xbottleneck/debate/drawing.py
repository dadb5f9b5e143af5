"""Drawing a debate with matplotlib."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from xbottleneck.base.text import signed
from xbottleneck.debate.transcript import Step, Transcript
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, OTHER, short

# In inches. Everything is placed by hand, so that crops, maps and bars line up.
_WIDTH, _MARGIN, _TOP, _ROW, _LINE = 14.6, 0.25, 1.5, 1.45, 0.19
_IMAGE, _CROP, _SIDE, _BAR_WIDTH = 2.3, 1.35, 1.0, 1.8
# The left edge of each column.
_HERE, _EXAMPLES, _MAP, _WORDS, _BAR, _TOTAL = 2.75, 4.2, 7.45, 8.6, 11.3, 13.2
_MOST_EXAMPLES = 3


def draw(figure: Figure, debate: Transcript, image: Image.Image) -> None:
    rows = debate.steps
    ending = textwrap.wrap(f"Verdict: {short(debate.reason(), 300)}", 115)
    notes = [*debate.remarks(), debate.balance(), debate.legend()]
    footer = [
        (line, AGAINST if index < len(debate.notes) else FAINT)
        for index, remark in enumerate(notes)
        for line in textwrap.wrap(remark, 205)
    ]
    bottom = _TOP + max(len(rows) * _ROW, _IMAGE) + 0.15
    foot = bottom + 0.28 * len(ending) + 0.1
    figure.set_layout_engine("none")
    figure.set_size_inches(_WIDTH, foot + _LINE * len(footer) + _MARGIN)

    _write(figure, _MARGIN, 0.18, short(debate.question(), 90), 15, INK, bold=True)
    for at, (claim, colour) in enumerate(zip(debate.claims(), (FOR, AGAINST), strict=True)):
        _write(figure, _MARGIN, 0.56 + 0.25 * at, short(claim, 120), 11, colour, bold=True)
    _show(figure, _MARGIN, _TOP, _IMAGE, image)
    start = f"Starting score: {signed(debate.head_start)}"
    _write(figure, _WIDTH - 2.1, _TOP - 0.55, start, 10, INK, bold=True)
    headings = {_HERE: "In this image", _EXAMPLES: "The same in training images"}
    headings |= {_MAP: "Where (yellow)", _WORDS: "Argument", _BAR + 0.65: "Weight"}
    for x, heading in (headings | {_TOTAL: "Running total"}).items():
        _write(figure, x, _TOP - 0.24, heading, 9, FAINT)
    reach = max((abs(step.push) for step in rows), default=1)
    for step in rows:
        _argument(figure, debate, image, step, reach)
    winner = FOR if debate.is_upheld else AGAINST
    _write(figure, _MARGIN, bottom, "\n".join(ending), 13, winner, bold=True)
    for index, (line, colour) in enumerate(footer):
        _write(figure, _MARGIN, foot + index * _LINE, line, 9, colour)


def _argument(
    figure: Figure, debate: Transcript, image: Image.Image, step: Step, reach: float
) -> None:
    y = _TOP + (step.number - 1) * _ROW
    argument, colour = step.argument, FOR if step.is_for else AGAINST
    for edge in _show(figure, _HERE, y, _CROP, argument.crop).spines.values():
        edge.set(visible=True, color=colour, linewidth=1 + 3 * abs(step.push) / reach)
    for index, crop in enumerate(argument.examples[:_MOST_EXAMPLES]):
        _show(figure, _EXAMPLES + index * (_SIDE + 0.03), y, _SIDE, crop)
    if argument.code < 0:
        _write(figure, _EXAMPLES, y + 0.4, "It looks like no pattern of this class.", 9, FAINT)
    axes = _show(figure, _MAP, y, _SIDE, canvas.overlay(image, argument.map))
    left, top, right, bottom = argument.box
    frame: dict[str, Any] = {"fill": False, "color": "white", "transform": axes.transAxes}
    axes.add_patch(Rectangle((left, 1 - bottom), right - left, bottom - top, **frame))
    title = textwrap.fill(short(f"{step.number}. {argument.title}", 52), 28)
    ink = INK if argument.confirmed else FAINT
    _write(figure, _WORDS, y, title, 11, ink, bold=argument.confirmed)
    _write(figure, _WORDS, y + 0.45, f"for {short(debate.side(step.is_for), 32)}", 9, colour)
    _write(figure, _WORDS, y + 0.65, f"when hidden: {step.test}", 9, ink)
    _write(figure, _WORDS, y + 0.85, step.remark, 9, AGAINST, bold=True)
    colour = colour if argument.confirmed else OTHER
    bar = _axes(figure, _BAR, y + 0.25, _BAR_WIDTH, 0.4)
    bar.bar_label(bar.barh(0, step.push, color=colour), [signed(step.push)], padding=3)
    bar.axvline(0, color=INK, linewidth=0.8)
    bar.set(xlim=(-2.2 * reach, 2.2 * reach), ylim=(-0.6, 0.6))
    leader = FOR if step.total >= 0 else AGAINST
    _write(figure, _TOTAL, y + 0.22, signed(step.total), 11, leader, bold=True)
    ahead = short(debate.side(step.total >= 0), 20)
    _write(figure, _TOTAL, y + 0.46, f"{ahead}\nleads", 8, leader)


def _axes(figure: Figure, x: float, y: float, across: float, down: float) -> Axes:
    """Positions are in inches from the top left."""
    width, height = figure.get_size_inches()
    axes = figure.add_axes((x / width, 1 - (y + down) / height, across / width, down / height))
    axes.set(xticks=[], yticks=[], anchor="NW")
    axes.spines[:].set_visible(False)
    return axes


def _show(figure: Figure, x: float, y: float, side: float, picture: object) -> Axes:
    axes = _axes(figure, x, y, side, side)
    axes.imshow(picture)  # type: ignore[arg-type]
    return axes


def _write(
    figure: Figure, x: float, y: float, words: str, size: int, colour: str, bold: bool = False
) -> None:
    width, height = figure.get_size_inches()
    weight = "bold" if bold else "normal"
    figure.text(x / width, 1 - y / height, words, size=size, color=colour, weight=weight, va="top")
