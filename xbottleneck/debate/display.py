"""A debate in words and as a picture, with the reasons to doubt it."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from xbottleneck.base.text import percent, printable, signed, table_text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, OTHER, short
from xbottleneck.evaluation.explanations import SummaryRow

if TYPE_CHECKING:
    from xbottleneck.debate.results import Argument, Debate


LEAST_AGREEMENT = 0.8
_FEWEST_CHECKED = 20

# A lead of this much is odds of about 60 to 40.
_NARROW = 0.4

# An argument with less weight, in logits, is neither shown nor tested.
LEAST_WEIGHT = 0.005

# In inches. Everything is placed by hand, so that crops, maps and bars line up.
_WIDTH, _MARGIN, _IMAGE, _TOP, _CROP, _SIDE, _ROW, _LINE = (
    14.6,
    0.25,
    2.3,
    1.5,
    1.35,
    1.0,
    1.45,
    0.19,
)
_HERE, _EXAMPLES, _MAP, _WORDS, _BAR, _BAR_WIDTH, _TOTAL = 2.75, 4.2, 7.45, 8.6, 11.3, 1.8, 13.2
_MOST_EXAMPLES = 3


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
    if "chance_effect" not in validation:
        found.append(
            "This debate was fitted before arguments were tested against chance, so any effect "
            "of the right sign counts as confirmed. Fit it again."
        )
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
    push: float
    total: float

    @property
    def is_for(self) -> bool:
        return self.push > 0

    @property
    def title(self) -> str:
        return self.argument.title

    @property
    def test(self) -> str:
        """What hiding it did."""
        change = signed(-_for_decision(self.argument, self.argument.effect))
        return f"the margin moves {change}, {'not ' * (not self.argument.confirmed)}confirmed"

    @property
    def remark(self) -> str:
        cue = self.argument.shortcut
        return f"this {cue} is a shortcut" if cue else ""


def _for_decision(argument: Argument, value: float) -> float:
    return value if argument.player == "pro" else -value


def steps(debate: Debate) -> list[Step]:
    found: list[Step] = []
    for argument in (one for one in debate.arguments if abs(one.weight) >= LEAST_WEIGHT):
        push = _for_decision(argument, argument.weight)
        total = push + (found[-1].total if found else debate.head_start)
        found.append(Step(argument, len(found) + 1, push, total))
    return found


def is_carried(arguments: Sequence[Argument], start: float, is_for: bool) -> bool:
    """Whether one side leads on the confirmed arguments, and has one of its own."""
    sign = 1 if is_for else -1
    pushes = [sign * _for_decision(one, one.weight) for one in arguments if one.confirmed]
    return max(pushes, default=0) > 0 and sum(pushes) + sign * start > 0


def pattern_title(code: int, name: str | None, is_guess: bool) -> str:
    return f"#{code} {printable(name)}{'?' * is_guess}" if name else f"pattern #{code}"


def region_title(index: int, box: Sequence[float], on_subject: bool | None) -> str:
    """As in "region A (top left, off the subject)"."""
    across, down = (int(3 * (box[at] + box[at + 2]) / 2) for at in (0, 1))
    place = f"{('top', '', 'bottom')[down]} {('left', '', 'right')[across]}".strip() or "middle"
    subject = {True: ", on the subject", False: ", off the subject", None: ""}[on_subject]
    return f"region {chr(ord('A') + index) if index < 26 else index + 1} ({place}{subject})"


def side(debate: Debate, is_for: bool) -> str:
    return printable(debate.class_name if is_for else debate.rival_name)


def headline(debate: Debate) -> str:
    return f"Why {side(debate, True)} rather than {side(debate, False)}?"


def claims(debate: Debate) -> list[str]:
    chances = debate.logits.softmax(0)
    rival = "the image's label" if debate.rival == debate.true_class else "its rival"
    return [
        f"For {side(debate, True)}: the model's answer, at {percent(debate.probability)}.",
        f"For {side(debate, False)}: {rival}, at {percent(float(chances[debate.rival]))}.",
    ]


def reason(debate: Debate) -> str:
    """Who won and why, in one sentence that rests only on the confirmed arguments."""
    every, is_for = steps(debate), debate.verdict == debate.prediction
    opening = f"{side(debate, is_for)} rather than {side(debate, not is_for)}"
    opening += ", narrowly" * (bool(every) and abs(every[-1].total) < _NARROW)
    if not is_carried(debate.arguments, debate.head_start, is_for):
        return f"{opening}, but the confirmed arguments do not carry that."
    ranked = sorted((s for s in every if s.argument.confirmed), key=lambda step: -abs(step.push))
    won, lost = ([step for step in ranked if step.is_for == own] for own in (is_for, not is_for))

    def named(own: list[Step]) -> list[str]:
        if own[1:]:
            total = sum(step.push for step in own)
            return [f"{own[0].title} and {len(own) - 1} more ({signed(total)} together)"]
        return [f"{step.title} ({signed(step.push)})" for step in own]

    start = [f"the starting score ({signed(debate.head_start)})"]
    help = debate.head_start * (1 if is_for else -1)
    against = named(lost) + start * (help <= -LEAST_WEIGHT)
    if not against:
        return f"{opening}: {named(won)[0]}, with nothing confirmed against."
    to_beat = sum(abs(step.push) for step in lost) + max(-help, 0)
    if abs(won[0].push) > to_beat:
        winners = f"{named(won[:1])[0]} {'alone ' * (len(won) > 1)}outweighs"
    else:
        needs_start = sum(abs(step.push) for step in won) <= to_beat
        winners = f"{' and '.join(named(won) + start * needs_start)} outweigh"
    return f"{opening}: {winners} {' and '.join(against)}."


def balance(debate: Debate) -> str:
    """How the arguments' total relates to the model's own margin."""
    argued = debate.margin - debate.remainder - debate.head_start
    unexplained = f", of which no feature accounts for {signed(debate.unexplained)}"
    return (
        f"The starting score, which belongs to no place, is {signed(debate.head_start)}. "
        f"The arguments total {signed(argued)}, and all that was not argued "
        f"{signed(debate.remainder)}{unexplained * (abs(debate.unexplained) >= LEAST_WEIGHT)}. "
        f"Together that is the model's own margin of {signed(debate.margin)} "
        f"for {side(debate, True)}."
    )


def remarks(debate: Debate) -> list[str]:
    return [printable(note) for note in debate.notes] + held_out(debate.validation)


def key(debate: Debate) -> str:
    has_guess = any(step.argument.name and step.argument.name_is_guess for step in steps(debate))
    return (
        "A weight is in the model's own scores (logits): +1 multiplies the odds by 2.7. An "
        "argument is confirmed if hiding its region costs its side more than "
        f"{debate.validation.get('chance_effect', 0):.2f}, which hiding at random seldom does."
        + " A name with ? is a machine's guess."
        * has_guess
    )


def held_out(held: Mapping[str, float]) -> list[str]:
    if not held.get("size"):
        return []
    return [
        f"On {held['size']:,} held-out images, a judge who hears only the arguments gives the "
        f"model's answer {percent(held['faithfulness'])} of the time (with random players, "
        f"{percent(held['random_faithfulness'])}).",
    ]


def table_row(debate: Debate) -> SummaryRow:
    brief = {
        "class": debate.class_name,
        "probability": debate.probability,
        "verdict": debate.verdict_name,
        "rival": debate.rival_name,
        "trusted": debate.trusted,
    }
    rest = {"margin": debate.margin, "contested": debate.contested, "reason": reason(debate)}
    return SummaryRow(brief, rest | {"notes": " ".join(debate.notes)})


def argument_rows(debate: Debate) -> list[list[str]]:
    """A table with its header first."""
    rows = [["", "speaks for", "argument", "weight", "running total", "when hidden"]]
    if abs(start := debate.head_start) >= LEAST_WEIGHT:
        rows.append(["", side(debate, start > 0), "the starting score", *[signed(start)] * 2, ""])
    for one in steps(debate):
        title = f"{one.title}: {one.remark}" if one.remark else one.title
        sums = signed(one.push), signed(one.total)
        rows.append([f"{one.number}.", side(debate, one.is_for), title, *sums, one.test])
    return rows


def debate_text(debate: Debate) -> str:
    table = table_text(argument_rows(debate), right={0, 3, 4})
    lines = [headline(debate), *claims(debate), "", table, "", f"Verdict: {reason(debate)}"]
    return "\n".join([*lines, balance(debate), key(debate), *remarks(debate)])


def draw(figure: Figure, debate: Debate) -> None:
    rows = steps(debate)
    ending = textwrap.wrap(f"Verdict: {short(reason(debate), 300)}", 115)
    notes = [*remarks(debate), balance(debate), key(debate)]
    footer = [
        (line, AGAINST if index < len(debate.notes) else FAINT)
        for index, remark in enumerate(notes)
        for line in textwrap.wrap(remark, 205)
    ]
    bottom = _TOP + max(len(rows) * _ROW, _IMAGE) + 0.15
    foot = bottom + 0.28 * len(ending) + 0.1
    figure.set_layout_engine("none")
    figure.set_size_inches(_WIDTH, foot + _LINE * len(footer) + _MARGIN)

    _write(figure, _MARGIN, 0.18, short(headline(debate), 90), 15, INK, bold=True)
    for at, (claim, colour) in enumerate(zip(claims(debate), (FOR, AGAINST), strict=True)):
        _write(figure, _MARGIN, 0.56 + 0.25 * at, short(claim, 120), 11, colour, bold=True)
    _show(figure, _MARGIN, _TOP, _IMAGE, debate.image)
    start = f"Starting score: {signed(debate.head_start)}"
    _write(figure, _WIDTH - 2.1, _TOP - 0.55, start, 10, INK, bold=True)
    headings = {_HERE: "In this image", _EXAMPLES: "The same in training images"}
    headings |= {_MAP: "Where (yellow)", _WORDS: "Argument", _BAR + 0.65: "Weight"}
    for x, heading in (headings | {_TOTAL: "Running total"}).items():
        _write(figure, x, _TOP - 0.24, heading, 9, FAINT)
    reach = max((abs(step.push) for step in rows), default=1)
    for step in rows:
        _argument(figure, _TOP + (step.number - 1) * _ROW, debate, step, reach)
    winner = FOR if debate.verdict == debate.prediction else AGAINST
    _write(figure, _MARGIN, bottom, "\n".join(ending), 13, winner, bold=True)
    for index, (line, colour) in enumerate(footer):
        _write(figure, _MARGIN, foot + index * _LINE, line, 9, colour)


def _argument(figure: Figure, y: float, debate: Debate, step: Step, reach: float) -> None:
    argument, colour = step.argument, FOR if step.is_for else AGAINST
    for edge in _show(figure, _HERE, y, _CROP, argument.crop).spines.values():
        edge.set(visible=True, color=colour, linewidth=1 + 3 * abs(step.push) / reach)
    for index, crop in enumerate(argument.examples[:_MOST_EXAMPLES]):
        _show(figure, _EXAMPLES + index * (_SIDE + 0.03), y, _SIDE, crop)
    if argument.code < 0:
        _write(figure, _EXAMPLES, y + 0.4, "It looks like no pattern of this class.", 9, FAINT)
    axes = _show(figure, _MAP, y, _SIDE, canvas.overlay(debate.image, argument.map))
    left, top, right, bottom = argument.box
    frame: dict[str, Any] = {"fill": False, "color": "white", "transform": axes.transAxes}
    axes.add_patch(Rectangle((left, 1 - bottom), right - left, bottom - top, **frame))
    title = textwrap.fill(short(f"{step.number}. {step.title}", 52), 28)
    ink = INK if argument.confirmed else FAINT
    _write(figure, _WORDS, y, title, 11, ink, bold=argument.confirmed)
    _write(figure, _WORDS, y + 0.45, f"for {short(side(debate, step.is_for), 32)}", 9, colour)
    _write(figure, _WORDS, y + 0.65, f"when hidden: {step.test}", 9, ink)
    _write(figure, _WORDS, y + 0.85, step.remark, 9, AGAINST, bold=True)
    colour = colour if argument.confirmed else OTHER
    bar = _axes(figure, _BAR, y + 0.25, _BAR_WIDTH, 0.4)
    bar.bar_label(bar.barh(0, step.push, color=colour), [signed(step.push)], padding=3)
    bar.axvline(0, color=INK, linewidth=0.8)
    bar.set(xlim=(-2.2 * reach, 2.2 * reach), ylim=(-0.6, 0.6))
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
