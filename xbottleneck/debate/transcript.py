"""A debate's arguments, and the sentences that its text, its picture and its report all show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from xbottleneck.base.text import percent, printable, signed, table_text
from xbottleneck.evaluation.explanations import deferring

# An argument with less weight, in logits, is neither shown nor tested.
LEAST_WEIGHT = 0.005
# A lead of this much is odds of about 60 to 40.
_NARROW = 0.4


@deferring("map")
@deferring("examples")
@deferring("crop")
@dataclass(frozen=True, eq=False)
class Argument:
    """One feature, put forward by one player.

    Attributes:
        player: ``"pro"`` or ``"con"``.
        round: The round, counted from 1.
        feature: The feature's number, which means the same in every image.
        code: The codebook entry or pattern id. It is -1 for a region that matches no pattern.
        claim: The class that the judge predicts from this feature alone.
        claim_name: That class's name.
        strength: The paper's strength, +1 or −1.
        weight: What the argument adds to the margin, in its player's favour. If the player had no
            evidence left, the weight is 0 and the map is blank.
        effect: How much of the real model's margin the player loses when the region is hidden.
        confirmed: Whether the effect has the sign of the weight, and is larger than chance.
        title: A label that is unique within the debate.
        name: The pattern's name, or None.
        name_is_guess: Whether a model guessed that name.
        on_subject: Whether the region lies on the subject, or None if that is not clear.
        shortcut: ``"pattern"`` or ``"background"`` if the audit found that cue to be a shortcut.
        map: An H×W map in 0..1 of where the argument comes from in the model's input.
        crop: A close-up of the part of this image that shows the argument best.
        box: The close-up's left, top, right and bottom, as fractions of the model's input.
        examples: Crops of training images that show the same pattern or feature.
    """

    player: str
    round: int
    feature: int
    code: int
    claim: int
    claim_name: str
    strength: int
    weight: float
    effect: float
    confirmed: bool
    title: str
    name: str | None
    name_is_guess: bool
    on_subject: bool | None
    shortcut: str | None
    map: Tensor = field(repr=False)
    crop: Image.Image = field(repr=False)
    box: tuple[float, float, float, float] = field(repr=False)
    examples: list[Image.Image] = field(repr=False)


def _for_prediction(argument: Argument, value: float) -> float:
    return value if argument.player == "pro" else -value


def is_supported(arguments: Sequence[Argument], head_start: float, is_for: bool) -> bool:
    """Whether one side has a confirmed argument, and leads when only confirmed ones count."""
    sign = 1 if is_for else -1
    pushes = [sign * _for_prediction(one, one.weight) for one in arguments if one.confirmed]
    return max(pushes, default=0) > 0 and sum(pushes) + sign * head_start > 0


def faithfulness_notes(validation: Mapping[str, float]) -> list[str]:
    """A sentence on the held-out faithfulness, if any images were held out."""
    if not validation.get("size"):
        return []
    return [
        f"On {validation['size']:,} held-out images, the arguments alone give the model's answer "
        f"{percent(validation['faithfulness'])} of the time (with random players, "
        f"{percent(validation['random_faithfulness'])}).",
    ]


class Step(NamedTuple):
    """An argument that has enough weight to be shown.

    Attributes:
        number: Its position among those shown, from 1.
        push: Its weight, positive for the model's prediction and negative for the rival.
        total: The starting score plus the pushes so far.
    """

    argument: Argument
    number: int
    push: float
    total: float

    @property
    def is_for(self) -> bool:
        return self.push > 0

    @property
    def test(self) -> str:
        """The result of hiding the argument's region."""
        change = signed(-_for_prediction(self.argument, self.argument.effect))
        return f"the margin moves {change}, {'not ' * (not self.argument.confirmed)}confirmed"

    @property
    def remark(self) -> str:
        cue = self.argument.shortcut
        return f"this {cue} is a shortcut" if cue else ""


@dataclass(frozen=True)
class Transcript:
    """One debate in words. The fields that are not described here are those of `Debate`.

    Attributes:
        sides: The names of the predicted class and of the rival.
        probabilities: The classifier's probabilities for those two classes.
        is_upheld: Whether the verdict is the predicted class.
        rival_is_label: Whether the rival is the image's label.
    """

    sides: tuple[str, str]
    probabilities: Sequence[float]
    is_upheld: bool
    rival_is_label: bool
    arguments: Sequence[Argument]
    margin: float
    remainder: float
    head_start: float
    unexplained: float
    validation: Mapping[str, float]
    notes: Sequence[str]

    @cached_property
    def steps(self) -> list[Step]:
        found: list[Step] = []
        for argument in (one for one in self.arguments if abs(one.weight) >= LEAST_WEIGHT):
            push = _for_prediction(argument, argument.weight)
            total = push + (found[-1].total if found else self.head_start)
            found.append(Step(argument, len(found) + 1, push, total))
        return found

    def side(self, is_for: bool) -> str:
        return printable(self.sides[0 if is_for else 1])

    def question(self) -> str:
        return f"Why {self.side(True)} rather than {self.side(False)}?"

    def claims(self) -> list[str]:
        rival = "the image's label" if self.rival_is_label else "its rival"
        return [
            f"For {self.side(True)}: the model's answer, at {percent(self.probabilities[0])}.",
            f"For {self.side(False)}: {rival}, at {percent(self.probabilities[1])}.",
        ]

    def reason(self) -> str:
        """Who won and why, in one sentence that cites only confirmed arguments."""
        steps, is_for = self.steps, self.is_upheld
        opening = f"{self.side(is_for)} rather than {self.side(not is_for)}"
        opening += ", narrowly" * (bool(steps) and abs(steps[-1].total) < _NARROW)
        if not is_supported(self.arguments, self.head_start, is_for):
            return f"{opening}, but the confirmed arguments do not support that."
        ranked = sorted((s for s in steps if s.argument.confirmed), key=lambda s: -abs(s.push))
        won, lost = ([s for s in ranked if s.is_for == side] for side in (is_for, not is_for))
        start = [f"the starting score ({signed(self.head_start)})"]
        advantage = self.head_start * (1 if is_for else -1)
        against = _cited(lost) + start * (advantage <= -LEAST_WEIGHT)
        if not against:
            return f"{opening}: {_cited(won)[0]}, with nothing confirmed against."
        to_beat = sum(abs(step.push) for step in lost) + max(-advantage, 0)
        if abs(won[0].push) > to_beat:
            winners = f"{_cited(won[:1])[0]} {'alone ' * (len(won) > 1)}outweighs"
        else:
            needs_start = sum(abs(step.push) for step in won) <= to_beat
            winners = f"{' and '.join(_cited(won) + start * needs_start)} outweigh"
        return f"{opening}: {winners} {' and '.join(against)}."

    def balance(self) -> str:
        """How the arguments add up to the model's own margin."""
        argued = self.margin - self.remainder - self.head_start
        unexplained = f", of which no feature accounts for {signed(self.unexplained)}"
        return (
            f"The starting score, which belongs to no region, is {signed(self.head_start)}. "
            f"The arguments total {signed(argued)}. The evidence that was not argued totals "
            f"{signed(self.remainder)}{unexplained * (abs(self.unexplained) >= LEAST_WEIGHT)}. "
            f"Together they make the model's own margin of {signed(self.margin)} "
            f"for {self.side(True)}."
        )

    def legend(self) -> str:
        has_guess = any(step.argument.name and step.argument.name_is_guess for step in self.steps)
        return (
            "Weights are in the model's own scores (logits): +1 multiplies the odds by 2.7. An "
            "argument is confirmed if hiding its region costs its side more than "
            f"{self.validation.get('chance_effect', 0):.2f}. Hiding a random region seldom does."
        ) + " A name with ? is a machine's guess." * has_guess

    def remarks(self) -> list[str]:
        return [printable(note) for note in self.notes] + faithfulness_notes(self.validation)

    def table(self) -> list[list[str]]:
        """The arguments, under a header row."""
        rows = [["", "speaks for", "argument", "weight", "running total", "when hidden"]]
        if abs(start := self.head_start) >= LEAST_WEIGHT:
            rows.append(["", self.side(start > 0), "the starting score", *[signed(start)] * 2, ""])
        for step in self.steps:
            title = step.argument.title + (step.remark and f": {step.remark}")
            sums = signed(step.push), signed(step.total)
            rows.append([f"{step.number}.", self.side(step.is_for), title, *sums, step.test])
        return rows

    def __str__(self) -> str:
        table = table_text(self.table(), right={0, 3, 4})
        lines = [self.question(), *self.claims(), "", table, "", f"Verdict: {self.reason()}"]
        return "\n".join([*lines, self.balance(), self.legend(), *self.remarks()])


def _cited(steps: list[Step]) -> list[str]:
    """One phrase for the steps of one side, or none if there are no steps."""
    if len(steps) > 1:
        total = signed(sum(step.push for step in steps))
        return [f"{steps[0].argument.title} and {len(steps) - 1} more ({total} together)"]
    return [f"{step.argument.title} ({signed(step.push)})" for step in steps]
