"""A debate as a picture: the image, and a row of arguments for each player."""

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from xbottleneck.debate import text
from xbottleneck.debate.results import Argument, DebateData
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, short

# In inches. Everything is placed by hand, because crops must line up with their map.
_MAP, _GAP, _LABEL, _NAME, _IMAGE, _MARGIN, _LINE = 1.65, 0.22, 0.55, 0.36, 2.8, 0.25, 0.19
_MOST_ACROSS, _CROPS = 5, 3
_CELL, _ROW = _MAP * (1 + 1 / _CROPS) + 0.04 + _GAP, _NAME + _LABEL + _MAP + 0.12
_COLOURS = {"pro": FOR, "con": AGAINST}


def draw(figure: Figure, debate: DebateData) -> None:
    rounds = len(debate.arguments) // 2
    blocks = math.ceil(rounds / _MOST_ACROSS)
    across, start = math.ceil(rounds / blocks), 2 * _MARGIN + _IMAGE + 0.1
    width = start + max(across, 2) * _CELL
    key = "Each map shows where an argument comes from (yellow is strongest)."
    if any(argument.examples for argument in debate.arguments):
        key += " Beside it are the training crops that fire the same feature most."
    remarks = [
        (line, AGAINST if index < len(debate.notes) else FAINT)
        for index, remark in enumerate([*text.remarks(debate), key])
        for line in textwrap.wrap(remark, int(14 * (width - 2 * _MARGIN)))
    ]
    top, bottom = 0.65, 0.65 + 2 * blocks * _ROW
    figure.set_layout_engine("none")
    figure.set_size_inches(width, bottom + _LINE * len(remarks) + _MARGIN)

    title = f"Prediction: {short(text.headline(debate), 60)}"
    _write(figure, _MARGIN, 0.2, title, 15, INK, bold=True)
    _show(figure, _MARGIN, top + 0.08, _IMAGE, debate.image)
    ending = textwrap.fill(short(text.verdict(debate), 110), 27)
    follows = debate.verdict == debate.prediction
    _write(figure, _MARGIN, top + _IMAGE + 0.25, ending, 11, INK if follows else AGAINST, bold=True)
    for argument in debate.arguments:
        block, column = divmod(argument.round - 1, across)
        y = top + (2 * block + (argument.player == "con")) * _ROW
        if column == 0:
            stance = short(text.stance(debate, argument.player), 50)
            name = f"The {text.TITLES[argument.player]} {stance}"
            _write(figure, start, y + 0.08, name, 12, _COLOURS[argument.player], bold=True)
        _argument(figure, start + column * _CELL, y + _NAME, argument, debate.image)
    for index, (line, colour) in enumerate(remarks):
        _write(figure, _MARGIN, bottom + index * _LINE, line, 9, colour)


def _argument(figure: Figure, x: float, y: float, argument: Argument, image: Image.Image) -> None:
    claim = f"Like {short(argument.claim_name, 22)}"
    _write(figure, x, y + 0.1, claim, 10, INK, bold=argument.strength > 0)
    facts = f"{text.strength(argument)} · {argument.weight:+.2f} · feature {argument.feature}"
    facts = f"{argument.round}. {facts}"
    _write(figure, x, y + 0.32, facts, 9, FAINT)
    axes = _show(figure, x, y + _LABEL, _MAP, canvas.overlay(image, argument.map))
    for edge in axes.spines.values():
        edge.set(visible=argument.strength > 0, color=_COLOURS[argument.player], linewidth=3)
    side = _MAP / _CROPS
    for index, crop in enumerate(argument.examples[:_CROPS]):
        _show(figure, x + _MAP + 0.05, y + _LABEL + index * side + 0.01, side - 0.02, crop)


def _show(figure: Figure, x: float, y: float, side: float, picture: object) -> Axes:
    """Positions are in inches from the top left."""
    width, height = figure.get_size_inches()
    axes = figure.add_axes((x / width, 1 - (y + side) / height, side / width, side / height))
    axes.imshow(picture)  # type: ignore[arg-type]
    axes.set(xticks=[], yticks=[], anchor="NW")
    axes.spines[:].set_visible(False)
    return axes


def _write(
    figure: Figure, x: float, y: float, words: str, size: int, colour: str, bold: bool = False
) -> None:
    width, height = figure.get_size_inches()
    weight = "bold" if bold else "normal"
    figure.text(x / width, 1 - y / height, words, size=size, color=colour, weight=weight, va="top")
