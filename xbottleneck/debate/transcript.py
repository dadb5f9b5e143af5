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
        effect: How much of the real model's margin the player loses without the region. The default
            judge measures the weight in that way, so the two are equal.
        confirmed: Whether the effect has the sign of the weight, and is larger than chance.
        title: A label that is unique within the debate.
        name: The name of its kind of region or its pattern, or None.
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


def is_supported(arguments: Sequence[Argument], head_start: float) -> bool:
    """Whether the prediction has a confirmed argument, and leads when only confirmed ones count."""
    pushes = [_for_prediction(one, one.weight) for one in arguments if one.confirmed]
    return max(pushes, default=0) > 0 and sum(pushes) + head_start > 0


def faithfulness_notes(validation: Mapping[str, float]) -> list[str]:
    """A sentence on the held-out faithfulness, if any images were held out."""
    if (correlation := validation.get("weight_correlation")) is not None:
        return [
            "As a check, some weights were measured twice with different replacements. The two "
            f"measurements had a rank correlation of {correlation:.2f}."
        ]
    if not validation.get("size"):
        return []
    return [
        f"On {validation['size']:,} held-out images, the arguments alone give the prediction "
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
    def tag(self) -> str:
        """The number or the letter with which its title ends."""
        return self.argument.title.rpartition(" ")[2].strip("()")

    @property
    def test(self) -> str:
        """The result of testing the argument on the real model."""
        if self.argument.effect == self.argument.weight:
            return "confirmed" if self.argument.confirmed else "within the noise"
        change = signed(-_for_prediction(self.argument, self.argument.effect))
        result = "confirmed" if self.argument.confirmed else "not confirmed"
        return f"hiding it moves the margin {change}, {result}"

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
    doubt: float | None
    doubt_basis: str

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

    def claims(self) -> list[str]:
        rival = "the true class" if self.rival_is_label else "the rival class"
        return [
            f"For {self.side(True)}: the predicted class, at {percent(self.probabilities[0])}.",
            f"For {self.side(False)}: {rival}, at {percent(self.probabilities[1])}.",
        ]

    def leaders(self) -> tuple[list[Step], list[Step]]:
        """The confirmed arguments of the winning side and of the other, the strongest first."""
        ranked = sorted((s for s in self.steps if s.argument.confirmed), key=lambda s: -abs(s.push))
        won, lost = ([s for s in ranked if (s.is_for == self.is_upheld) == own] for own in (1, 0))
        return won, lost

    def reason(self) -> str:
        """What won and against what, in one sentence that cites only confirmed arguments."""
        won, lost = self.leaders()
        winner, loser = self.side(self.is_upheld), self.side(not self.is_upheld)
        if not self.is_upheld:
            return f"The model predicts {loser}, but the arguments that were made favour {winner}."
        if not won:
            return f"No region clearly explains why the model prefers {winner} to {loser}."
        first, own = won[0].argument.title, sum(step.push for step in won)
        against = f"{lost[0].argument.title} speaks for {loser}" if lost else ""
        if self.head_start > own or sum(step.push for step in self.steps) <= 0:
            rest = f", and {against}" if against else ""
            return f"No single region decides, though {first} speaks for {winner}{rest}."
        to_beat = -sum(step.push for step in lost) - min(self.head_start, 0)
        count = len(won) - 1 if won[0].push < max(own / 2, to_beat) else 0
        others = f", helped by {count} other region{'s' * (count > 1)}," * bool(count)
        narrowly = "narrowly " * (self.steps[-1].total < _NARROW)
        ending = f", although {against}" if against else f" rather than {loser}"
        return f"{first[0].upper()}{first[1:]}{others} {narrowly}won for {winner}{ending}."

    def warning(self) -> str:
        """The doubt and what it rests on, or nothing."""
        if self.doubt is None:
            return ""
        return f"The chance that the model is wrong is {percent(self.doubt)}. {self.doubt_basis}"

    def balance(self) -> str:
        """How the arguments add up to the model's own margin."""
        argued = self.margin - self.remainder - self.head_start
        unexplained = f", of which no feature accounts for {signed(self.unexplained)}"
        return (
            "The starting score, which no single region accounts for, is "
            f"{signed(self.head_start)}. "
            f"The arguments total {signed(argued)}. Evidence that neither side used totals "
            f"{signed(self.remainder)}{unexplained * (abs(self.unexplained) >= LEAST_WEIGHT)}. "
            f"These add up to the model's margin of {signed(self.margin)} "
            f"for {self.side(True)}."
        )

    def legend(self) -> str:
        has_guess = any(step.argument.name and step.argument.name_is_guess for step in self.steps)
        chance = self.validation.get("chance_effect", 0)
        method = (
            "A weight is how far the margin moves when other images' pixels replace the region. "
            f"A weight under {chance:.2f} could be noise, so it is not confirmed."
            if all(step.argument.effect == step.argument.weight for step in self.steps)
            else "An argument is confirmed if hiding its region costs its side more than "
            f"{chance:.2f}. Hiding a random region seldom does."
        )
        scale = "Weights are in logits: +1 multiplies the odds by 2.7."
        return f"{scale} {method}" + " A name with ? was guessed by a model." * has_guess

    def remarks(self) -> list[str]:
        return [printable(note) for note in self.notes] + faithfulness_notes(self.validation)

    def table(self) -> list[list[str]]:
        """The arguments, under a header row."""
        rows = [["", "speaks for", "argument", "weight", "running total", "test"]]
        if abs(start := self.head_start) >= LEAST_WEIGHT:
            rows.append(["", self.side(start > 0), "the starting score", *[signed(start)] * 2, ""])
        for step in self.steps:
            title = step.argument.title + (step.remark and f": {step.remark}")
            sums = signed(step.push), signed(step.total)
            rows.append([f"{step.number}.", self.side(step.is_for), title, *sums, step.test])
        return rows

    def __str__(self) -> str:
        table = table_text(self.table(), right={0, 3, 4})
        opening = filter(None, [self.reason(), *self.claims(), self.warning()])
        return "\n".join([*opening, "", table, "", self.balance(), self.legend(), *self.remarks()])
