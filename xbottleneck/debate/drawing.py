"""Drawing a debate: the verdict, one large map, the precedents and the arguments."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage
from skimage.segmentation import find_boundaries

from xbottleneck.base.text import signed
from xbottleneck.debate.precedents import Precedent
from xbottleneck.debate.rules import ROLES
from xbottleneck.debate.transcript import Step, Transcript
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, OTHER, short

# In inches. Everything is placed by hand, so that crops, words and bars line up.
_WIDTH, _MARGIN, _LINE = 13.0, 0.25, 0.19
_MAP, _IMAGE, _PRECEDENT, _CROP = 4.6, 3.0, 1.45, 0.8
# The left edge of each column.
_PLAIN, _CITED = 5.0, 8.2
_EXAMPLES, _WORDS, _BAR = 1.3, 4.0, 9.3
_MOST_EXAMPLES, _MAP_PIXELS = 3, 448
# The share of a pixel's colour that the strongest argument's tint takes.
_TINT = 0.45
# Beyond each side's first, a region is drawn only if it has this share of the largest weight.
_FAINTEST = 0.2


class Label(NamedTuple):
    """An argument's weight on the map, at a point given as shares of its width and height."""

    text: str
    x: float
    y: float
    is_for: bool


def verdict_map(debate: Transcript, image: Image.Image) -> tuple[Image.Image, list[Label]]:
    """The image with the main regions outlined, and tinted by its side and its weight."""
    scale = _MAP_PIXELS / max(image.size)
    size = round(scale * image.width), round(scale * image.height)
    pixels, labels = np.asarray(image.convert("RGB").resize(size)) / 255, []
    won, lost = debate.leaders()
    least = _FAINTEST * max((abs(step.push) for step in won + lost), default=0)
    steps = [*won[:1], *lost[:1], *(s for s in won[1:] + lost[1:] if abs(s.push) >= least)]
    steps.sort(key=lambda step: abs(step.push))
    for step in steps:
        heat = Image.fromarray(step.argument.map.numpy()).resize(size, Image.Resampling.BILINEAR)
        colour, inside = to_rgb(FOR if step.is_for else AGAINST), np.asarray(heat) > 0.5
        cover = _TINT * abs(step.push / steps[-1].push) * np.asarray(heat)[..., None]
        pixels += cover * (colour - pixels)
        edge = ndimage.binary_dilation(find_boundaries(inside, mode="inner"), iterations=2)
        pixels[edge & inside] = colour
        depth = ndimage.distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1]
        y, x = np.clip((np.array(divmod(depth.argmax(), size[0])) + 0.5) / size[::-1], 0.07, 0.93)
        labels.append(Label(f"{step.tag} {signed(step.push)}", float(x), float(y), step.is_for))
    return Image.fromarray(np.rint(255 * pixels).astype(np.uint8)), labels


def draw(
    figure: Figure, debate: Transcript, image: Image.Image, precedents: Sequence[Precedent]
) -> None:
    verdict = textwrap.wrap(short(debate.reason(), 300), 92)
    warning = textwrap.wrap(short(debate.warning(), 330), 150)
    notes = [*debate.remarks(), debate.balance(), debate.legend()]
    footer = [
        (line, AGAINST if index < len(debate.notes) else FAINT)
        for index, remark in enumerate(notes)
        for line in textwrap.wrap(remark, 180)
    ]
    claims = 0.25 + 0.3 * len(verdict)
    top = claims + 0.6 + 0.21 * len(warning) + 0.25
    rows = top + _MAP * min(1, image.height / image.width)
    rows = max(rows, top + 2 * (_PRECEDENT + 0.6) * bool(precedents)) + 0.45
    foot = rows + len(debate.steps) * (_CROP + 0.08) + 0.1
    figure.set_layout_engine("none")
    figure.set_size_inches(_WIDTH, foot + _LINE * len(footer) + _MARGIN)

    _write(figure, _MARGIN, 0.18, "\n".join(verdict), 15, INK, bold=True)
    for at, (claim, colour) in enumerate(zip(debate.claims(), (FOR, AGAINST), strict=True)):
        _write(figure, _MARGIN, claims + 0.25 * at, short(claim, 120), 11, colour, bold=True)
    _write(figure, _MARGIN, claims + 0.55, "\n".join(warning), 11, INK)
    picture, labels = verdict_map(debate, image)
    axes = _show(figure, _MARGIN, top, _MAP, picture)
    for text, x, y, is_for in labels:
        box = {"color": FOR if is_for else AGAINST, "pad": 2}
        where = x * picture.width, y * picture.height
        axes.text(*where, text, color="white", ha="center", va="center", size=9, bbox=box)
    _write(figure, _MARGIN, top - 0.2, "The main regions, in their side's colour", 9, FAINT)
    _write(figure, _PLAIN, top - 0.2, "The image", 9, FAINT)
    _show(figure, _PLAIN, top, _IMAGE, image)
    for side, role in enumerate(ROLES):
        own = [one for one in precedents if one.player == role]
        _precedents(figure, top + side * (_PRECEDENT + 0.7), own, (FOR, AGAINST)[side])
    headings = {_MARGIN: "Here", _EXAMPLES: "Similar training regions", _WORDS: "Argument"}
    start = f"Weight, after a starting score of {signed(debate.head_start)}"
    for x, heading in (headings | {_BAR + 0.4: start}).items():
        _write(figure, x, rows - 0.2, heading, 9, FAINT)
    reach = max((abs(step.push) for step in debate.steps), default=1)
    for step in debate.steps:
        _argument(figure, rows + (step.number - 1) * (_CROP + 0.08), debate, step, reach)
    for index, (line, colour) in enumerate(footer):
        _write(figure, _MARGIN, foot + index * _LINE, line, 9, colour)


def _precedents(figure: Figure, y: float, precedents: list[Precedent], colour: str) -> None:
    for at, one in enumerate(precedents):
        if not at:
            title = f"The most similar images labelled {short(one.class_name, 32)}"
            _write(figure, _CITED, y - 0.2, title, 9, colour, bold=True)
        x = _CITED + at * (_PRECEDENT + 0.07)
        if one.image is not None:
            _show(figure, x, y, _PRECEDENT, one.image.convert("RGB"))
        _write(figure, x, y + _PRECEDENT + 0.04, f"similarity {one.similarity:.2f}", 9, FAINT)


def _argument(figure: Figure, y: float, debate: Transcript, step: Step, reach: float) -> None:
    argument, colour = step.argument, FOR if step.is_for else AGAINST
    for edge in _show(figure, _MARGIN, y, _CROP, argument.crop).spines.values():
        edge.set(visible=True, color=colour, linewidth=2)
    for index, crop in enumerate(argument.examples[:_MOST_EXAMPLES]):
        _show(figure, _EXAMPLES + index * (_CROP + 0.03), y, _CROP, crop)
    ink = INK if argument.confirmed else FAINT
    _write(figure, _WORDS, y + 0.05, short(argument.title, 60), 11, ink, bold=argument.confirmed)
    words = f"for {short(debate.side(step.is_for), 32)}; {step.test}"
    _write(figure, _WORDS, y + 0.3, words, 9, colour)
    _write(figure, _WORDS, y + 0.5, step.remark, 9, AGAINST, bold=True)
    bar = _axes(figure, _BAR, y + 0.15, _WIDTH - _BAR - _MARGIN, 0.4)
    drawn = bar.barh(0, step.push, color=colour if argument.confirmed else OTHER)
    bar.bar_label(drawn, [signed(step.push)], padding=3)
    bar.axvline(0, color=INK, linewidth=0.8)
    bar.set(xlim=(-1.6 * reach, 1.6 * reach), ylim=(-0.6, 0.6))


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
