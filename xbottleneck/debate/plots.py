"""A debate as a picture: both claims, a row for each argument, and who won and why."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from xbottleneck.base.text import signed
from xbottleneck.debate import text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, short

if TYPE_CHECKING:
    from xbottleneck.debate.results import Debate

# In inches. Everything is placed by hand, so that maps, crops and bars line up.
_WIDTH, _MARGIN, _IMAGE, _TOP, _SIDE, _ROW, _LINE = 13.4, 0.25, 2.5, 1.5, 0.95, 1.05, 0.19
_MAP, _CROPS, _WORDS, _BAR, _BAR_WIDTH, _TOTAL = 3.0, 4.1, 7.15, 9.35, 2.3, 11.85
_MOST_CROPS = 3


def draw(figure: Figure, debate: Debate) -> None:
    steps = text.steps(debate)
    ending = textwrap.wrap(f"Verdict: {short(text.reason(debate), 300)}", 105)
    notes = [*text.remarks(debate), text.balance(debate), text.key(debate)]
    remarks = [
        (line, AGAINST if index < len(debate.notes) else FAINT)
        for index, remark in enumerate(notes)
        for line in textwrap.wrap(remark, 185)
    ]
    bottom = _TOP + max(len(steps) * _ROW, _IMAGE) + 0.15
    foot = bottom + 0.28 * len(ending) + 0.1
    figure.set_layout_engine("none")
    figure.set_size_inches(_WIDTH, foot + _LINE * len(remarks) + _MARGIN)

    _write(figure, _MARGIN, 0.18, short(text.headline(debate), 90), 15, INK, bold=True)
    for at, (claim, colour) in enumerate(zip(text.claims(debate), (FOR, AGAINST), strict=True)):
        _write(figure, _MARGIN, 0.56 + 0.25 * at, short(claim, 120), 11, colour, bold=True)
    _show(figure, _MARGIN, _TOP, _IMAGE, debate.image)
    headings = {_MAP: "Here (yellow)", _CROPS: "The same in training images", _WORDS: "Argument"}
    for x, heading in (headings | {_BAR + 0.9: "Weight", _TOTAL: "Running total"}).items():
        _write(figure, x, _TOP - 0.24, heading, 9, FAINT)
    reach = max((abs(step.push) for step in steps), default=1)
    for step in steps:
        _argument(figure, _TOP + (step.number - 1) * _ROW, debate, step, reach)
    winner = FOR if debate.verdict == debate.prediction else AGAINST
    _write(figure, _MARGIN, bottom, "\n".join(ending), 13, winner, bold=True)
    for index, (line, colour) in enumerate(remarks):
        _write(figure, _MARGIN, foot + index * _LINE, line, 9, colour)


def _argument(figure: Figure, y: float, debate: Debate, step: text.Step, reach: float) -> None:
    colour, is_heavy = FOR if step.is_for else AGAINST, abs(step.push) >= reach / 2
    axes = _show(figure, _MAP, y, _SIDE, canvas.overlay(debate.image, step.argument.map))
    for edge in axes.spines.values():
        edge.set(visible=True, color=colour, linewidth=1 + 3 * abs(step.push) / reach)
    for index, crop in enumerate(step.argument.examples[:_MOST_CROPS]):
        _show(figure, _CROPS + index * (_SIDE + 0.03), y, _SIDE, crop)
    title = textwrap.fill(short(f"{step.number}. {step.title}", 46), 23)
    _write(figure, _WORDS, y + 0.08, title, 11, INK, bold=is_heavy)
    _write(figure, _WORDS, y + 0.55, f"for {short(text.side(debate, step.is_for), 28)}", 9, colour)
    bar = _axes(figure, _BAR, y + 0.25, _BAR_WIDTH, 0.4)
    bar.bar_label(bar.barh(0, step.push, color=colour), [signed(step.push)], padding=3)
    bar.axvline(0, color=INK, linewidth=0.8)
    bar.set(xlim=(-1.7 * reach, 1.7 * reach), ylim=(-0.6, 0.6))
    leader = FOR if step.total >= 0 else AGAINST
    _write(figure, _TOTAL, y + 0.22, signed(step.total), 11, leader, bold=True)
    _write(
        figure,
        _TOTAL,
        y + 0.46,
        f"{short(text.side(debate, step.total >= 0), 20)}\nleads",
        8,
        leader,
    )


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
