"""A debate in words and as a picture, with the reasons to doubt it."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from xbottleneck.base.text import percent, printable, signed, table_text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, short
from xbottleneck.evaluation.explanations import Row

if TYPE_CHECKING:
    from xbottleneck.debate.results import Argument, Debate


LEAST_AGREEMENT = 0.8
_FEWEST_CHECKED = 20

# A lead of this much is odds of about 60 to 40.
_NARROW = 0.4

# In inches. Everything is placed by hand, so that maps, crops and bars line up.
_WIDTH, _MARGIN, _IMAGE, _TOP, _SIDE, _ROW, _LINE = 13.4, 0.25, 2.5, 1.5, 0.95, 1.05, 0.19
_MAP, _CROPS, _WORDS, _BAR, _BAR_WIDTH, _TOTAL = 3.0, 4.1, 7.15, 9.35, 2.3, 11.85
_MOST_CROPS = 3


def doubt_about_surrogate(agreement: float, size: int) -> str | None:
    if agreement >= LEAST_AGREEMENT:
        return None
    return (
        f"The judge agrees with the model on only {agreement:.0%} of {size:,} held-out "
        "images, too rarely for its debates to be trusted. Fit it on more images."
    )


def doubts(validation: Mapping[str, Any]) -> list[str]:
    """What the held-out images of a `fit` leave in doubt."""
    size = validation.get("size", 0)
    if not size:
        return ["No image was held out, so nothing shows that the judge follows the model."]
    found = [doubt_about_surrogate(validation["surrogate_agreement"], size)]
    own, chance = validation["faithfulness"], validation["random_faithfulness"]
    if size >= _FEWEST_CHECKED and own <= chance and own < LEAST_AGREEMENT:
        found.append(
            "On held-out images these players' verdicts were no more faithful than random players'."
        )
    return [doubt for doubt in found if doubt]


def is_reliable(validation: Mapping[str, Any]) -> bool:
    return validation.get("surrogate_agreement", 0) >= LEAST_AGREEMENT


class Step(NamedTuple):
    """An argument that has any weight.

    Attributes:
        number: From 1.
        push: Its weight, positive for the model's answer and negative for the rival.
        total: The sum so far.
    """

    argument: Argument
    number: int
    title: str
    push: float
    total: float

    @property
    def is_for(self) -> bool:
        return self.push > 0


def steps(debate: Debate) -> list[Step]:
    found: list[Step] = []
    for argument in (one for one in debate.arguments if abs(one.weight) >= 0.005):
        push = argument.weight * (1 if argument.player == "pro" else -1)
        total = push + (found[-1].total if found else debate.head_start)
        found.append(Step(argument, len(found) + 1, _title(argument), push, total))
    return found


def _title(argument: Argument) -> str:
    if argument.name:
        return printable(argument.name) + "?" * argument.name_is_guess
    return f"pattern #{argument.code}" if argument.code >= 0 else "evidence of no known pattern"


def side(debate: Debate, is_for: bool) -> str:
    return printable(debate.class_name if is_for else debate.rival_name)


def headline(debate: Debate) -> str:
    return f"Why {side(debate, True)} rather than {side(debate, False)}?"


def claims(debate: Debate) -> list[str]:
    chances = debate.logits.softmax(0)
    return [
        f"For {side(debate, True)}: the model's answer, at {percent(debate.probability)}.",
        f"For {side(debate, False)}: its rival, at {percent(float(chances[debate.rival]))}.",
    ]


def standing(debate: Debate, total: float) -> str:
    return f"{side(debate, total >= 0)} leads by {abs(total):.2f}"


def reason(debate: Debate) -> str:
    """Who won and why, in one sentence."""
    every, is_for = steps(debate), debate.verdict == debate.prediction
    start = f"{side(debate, is_for)} rather than {side(debate, not is_for)}"
    start += ", narrowly" * (bool(every) and abs(every[-1].total) < _NARROW)
    ranked = sorted(every, key=lambda step: -abs(step.push))
    won, lost = ([step for step in ranked if step.is_for == own] for own in (is_for, not is_for))
    sums = [sum(abs(step.push) for step in own) for own in (won, lost)]
    if sums[0] <= sums[1]:
        return f"{start}, by the judge's bias alone: the arguments do not favour it."

    def named(own: list[Step], others: bool = True) -> str:
        if own[1:] and others:
            total = sum(step.push for step in own)
            return f"{own[0].title} and {len(own) - 1} more ({signed(total)} together)"
        return f"{own[0].title} ({signed(own[0].push)})"

    if not lost:
        return f"{start}: {named(won)}, with nothing against."
    is_enough = abs(won[0].push) > sums[1]
    verb = "outweighs" if is_enough or len(won) == 1 else "outweigh"
    verb = "alone " * (is_enough and len(won) > 1) + verb
    return f"{start}: {named(won, not is_enough)} {verb} {named(lost)}."


def balance(debate: Debate) -> str:
    """How the arguments' total relates to the model's own margin."""
    argued = debate.margin - debate.remainder
    unexplained = f", of which no pattern accounts for {signed(debate.unexplained)}"
    return (
        f"The arguments total {signed(argued)}, and all that was not argued "
        f"{signed(debate.remainder)}{unexplained * (abs(debate.unexplained) >= 0.005)}. "
        f"Together that is the model's own margin of {signed(debate.margin)} "
        f"for {side(debate, True)}."
    )


def remarks(debate: Debate) -> list[str]:
    return [printable(note) for note in debate.notes] + held_out(debate.validation)


def key(debate: Debate) -> str:
    has_guess = any(step.argument.name and step.argument.name_is_guess for step in steps(debate))
    return (
        "A weight is in the model's own scores (logits): +1 multiplies the odds by 2.7."
        + " A name with ? is a machine's guess." * has_guess
    )


def held_out(held: Mapping[str, float]) -> list[str]:
    if not held.get("size"):
        return []
    return [
        f"On {held['size']:,} held-out images, a judge who hears only the arguments gives the "
        f"model's answer {percent(held['faithfulness'])} of the time (with random players, "
        f"{percent(held['random_faithfulness'])}).",
        *hiding(held),
    ]


def hiding(held: Mapping[str, float]) -> list[str]:
    if not {"pro_hiding", "con_hiding"} <= held.keys():
        return []
    return [
        f"On {held['hiding_size']:,} held-out images, hiding the region of a side's first argument "
        f"weakens that side {percent(held['pro_hiding'])} of the time for the model's answer, and "
        f"{percent(held['con_hiding'])} for its rival. Near 50% or below, do not trust the regions."
    ]


def table_row(debate: Debate) -> Row:
    brief = {
        "class": debate.class_name,
        "probability": debate.probability,
        "verdict": debate.verdict_name,
        "rival": debate.rival_name,
        "trusted": debate.trusted,
    }
    rest = {"margin": debate.margin, "contested": debate.contested, "reason": reason(debate)}
    return Row(brief, rest | {"notes": " ".join(debate.notes)})


def argument_rows(debate: Debate) -> list[list[str]]:
    """A table with its header first."""
    rows = [["", "speaks for", "argument", "weight", "running total"]]
    if abs(start := debate.head_start) >= 0.005:
        rows.append(["", side(debate, start > 0), "the judge's bias", signed(start), signed(start)])
    return rows + [
        [f"{one.number}.", side(debate, one.is_for), one.title, signed(one.push), signed(one.total)]
        for one in steps(debate)
    ]


def debate_text(debate: Debate) -> str:
    table = table_text(argument_rows(debate), right={0, 3, 4})
    lines = [headline(debate), *claims(debate), "", table, "", f"Verdict: {reason(debate)}"]
    return "\n".join([*lines, balance(debate), key(debate), *remarks(debate)])


def draw(figure: Figure, debate: Debate) -> None:
    rows = steps(debate)
    ending = textwrap.wrap(f"Verdict: {short(reason(debate), 300)}", 105)
    notes = [*remarks(debate), balance(debate), key(debate)]
    footer = [
        (line, AGAINST if index < len(debate.notes) else FAINT)
        for index, remark in enumerate(notes)
        for line in textwrap.wrap(remark, 185)
    ]
    bottom = _TOP + max(len(rows) * _ROW, _IMAGE) + 0.15
    foot = bottom + 0.28 * len(ending) + 0.1
    figure.set_layout_engine("none")
    figure.set_size_inches(_WIDTH, foot + _LINE * len(footer) + _MARGIN)

    _write(figure, _MARGIN, 0.18, short(headline(debate), 90), 15, INK, bold=True)
    for at, (claim, colour) in enumerate(zip(claims(debate), (FOR, AGAINST), strict=True)):
        _write(figure, _MARGIN, 0.56 + 0.25 * at, short(claim, 120), 11, colour, bold=True)
    _show(figure, _MARGIN, _TOP, _IMAGE, debate.image)
    headings = {_MAP: "Here (yellow)", _CROPS: "The same in training images", _WORDS: "Argument"}
    for x, heading in (headings | {_BAR + 0.9: "Weight", _TOTAL: "Running total"}).items():
        _write(figure, x, _TOP - 0.24, heading, 9, FAINT)
    reach = max((abs(step.push) for step in rows), default=1)
    for step in rows:
        _argument(figure, _TOP + (step.number - 1) * _ROW, debate, step, reach)
    winner = FOR if debate.verdict == debate.prediction else AGAINST
    _write(figure, _MARGIN, bottom, "\n".join(ending), 13, winner, bold=True)
    for index, (line, colour) in enumerate(footer):
        _write(figure, _MARGIN, foot + index * _LINE, line, 9, colour)


def _argument(figure: Figure, y: float, debate: Debate, step: Step, reach: float) -> None:
    colour, is_heavy = FOR if step.is_for else AGAINST, abs(step.push) >= reach / 2
    axes = _show(figure, _MAP, y, _SIDE, canvas.overlay(debate.image, step.argument.map))
    for edge in axes.spines.values():
        edge.set(visible=True, color=colour, linewidth=1 + 3 * abs(step.push) / reach)
    for index, crop in enumerate(step.argument.examples[:_MOST_CROPS]):
        _show(figure, _CROPS + index * (_SIDE + 0.03), y, _SIDE, crop)
    title = textwrap.fill(short(f"{step.number}. {step.title}", 46), 23)
    _write(figure, _WORDS, y + 0.08, title, 11, INK, bold=is_heavy)
    _write(figure, _WORDS, y + 0.55, f"for {short(side(debate, step.is_for), 28)}", 9, colour)
    bar = _axes(figure, _BAR, y + 0.25, _BAR_WIDTH, 0.4)
    bar.bar_label(bar.barh(0, step.push, color=colour), [signed(step.push)], padding=3)
    bar.axvline(0, color=INK, linewidth=0.8)
    bar.set(xlim=(-1.7 * reach, 1.7 * reach), ylim=(-0.6, 0.6))
    leader = FOR if step.total >= 0 else AGAINST
    _write(figure, _TOTAL, y + 0.22, signed(step.total), 11, leader, bold=True)
    _write(
        figure, _TOTAL, y + 0.46, f"{short(side(debate, step.total >= 0), 20)}\nleads", 8, leader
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
