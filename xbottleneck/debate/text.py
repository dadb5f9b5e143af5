"""A debate in words. The text, the picture and the page all tell this one story."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from xbottleneck.base.names import printable
from xbottleneck.base.text import percent, signed, table_text
from xbottleneck.evaluation.explanations import Row

if TYPE_CHECKING:
    from xbottleneck.debate.results import Argument, Debate

# A lead of this much is odds of about 60 to 40.
_NARROW = 0.4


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
