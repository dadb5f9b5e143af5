"""The result of a swap test, and the differences between the results of two models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from PIL import Image

from xbottleneck.base.statistics import Estimate, difference
from xbottleneck.base.text import key, printable
from xbottleneck.data.pictures import decode_picture
from xbottleneck.patterns.pattern import Pattern
from xbottleneck.swaps.cue import SPOT

RELIES, FRAGILE, UNCLEAR, NO_SIGN = "relies", "fragile", "unclear", "no sign"
_ESTIMATES = ("flips", "control_flips", "extra_flips", "share")


class Picture(NamedTuple):
    """A compressed image as the model saw it, with the model's prediction."""

    file: bytes
    answer: str
    probability: float

    @property
    def image(self) -> Image.Image:
        return decode_picture(self.file)

    def __repr__(self) -> str:
        return f"{printable(self.answer)} ({self.probability:.0%})"


class Swap(NamedTuple):
    """One example from a test. A cue with no donor has no ``donor`` and no ``control``.

    Attributes:
        row: The image's row in the data.
        before: The unchanged image.
        after: The image with the donor's cue.
        donor: The image that gave the cue.
        control: The image with the cue of another image of its own class.
    """

    row: int
    before: Picture
    after: Picture
    donor: Picture | None = None
    control: Picture | None = None


@dataclass(eq=False, repr=False)
class Finding:
    """The result of giving one class's cue to other images, compared with a control.

    Each rate is a float with the ``low`` and ``high`` ends of its 95% interval.

    Attributes:
        cue: The cue's name, or ``"pattern"`` for any pattern.
        class_name: The class, or None for the small classes, which are tested together.
        verdict: ``"relies"``, ``"unclear"`` or ``"no sign"``. A cue with no donor has
            ``"fragile"`` instead of ``"relies"``.
        flips: The share of other classes' images that are predicted as this class after the swap.
            With no donor, it is the share of the class's own images whose prediction changes.
        control_flips: The same share when the cue comes from their own class. None with no donor.
        extra_flips: ``flips`` minus ``control_flips``. The verdict is based on it.
        share: How far the cue moves the margin beyond the control, as a share of the usual gap
            between the classes. None with no donor or chosen ones, or if there is no such gap.
        images: The number of images that were changed.
        visible: The smallest ``extra_flips`` that this test would detect with 80% power.
        allowed: Whether you declared it valid evidence, with ``allow=``.
        examples: A few of the swaps. They hold whole images, so they are not saved.
        pattern: The `Pattern`, if the cue is one.
        concept: The concept's name, if the test is of a concept rather than a class. A flip is
            then a prediction of the donor's value. The control's donor has the host's own value.
        shortfall: For an unclear test, about how many times as many images would settle it.
        lost_flips: The share of images that the control flips and the class's cue does not.
        cause: The name of another cue that explains this finding, or None.
        is_question: Whether it is a spot that flips images, and that no person has marked yet.
        has_chosen_donors: Whether the donors were chosen for their push, as on a balanced split.
        crops: For a spot, crops of the donors that flip images. They are not saved.
        rows: For a spot that is marked as a shortcut, the rows of the data that carry it.
    """

    cue: str
    class_name: str | None
    verdict: str
    flips: Estimate
    control_flips: Estimate | None
    extra_flips: Estimate
    share: Estimate | None
    images: int
    visible: float
    allowed: bool = False
    examples: list[Swap] = field(default_factory=list)
    pattern: Pattern | None = None
    concept: str | None = None
    shortfall: float | None = None
    lost_flips: float = 0.0
    cause: str | None = None
    is_question: bool = False
    has_chosen_donors: bool = False
    crops: list[Image.Image] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    @property
    def has_control(self) -> bool:
        return self.control_flips is not None

    @property
    def is_shown(self) -> bool:
        """Whether the effect is significantly over the threshold."""
        return self.verdict in (RELIES, FRAGILE)

    @property
    def is_shortcut(self) -> bool:
        return self.verdict == RELIES and not (self.allowed or self.is_question)

    @property
    def key(self) -> tuple[str, str]:
        """Identifies the finding across runs, which a pattern's id does not."""
        return key(self.cue), key(self.class_name or "")

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        each = {name: getattr(self, name) for name in _ESTIMATES}
        return {name: (one.low, one.high) for name, one in each.items() if one is not None}

    @property
    def title(self) -> str:
        return printable(self.cue if self.pattern is None else f"pattern {self.pattern.title}")

    @property
    def sentence(self) -> str:
        name, count = self.class_name, f"{self.flips:.0%} of {self.images:,}"
        if self.control_flips is None:
            whose = f"{name} images" if name else "images"
            return printable(f"With {self.title}, the prediction changes for {count} {whose}.")
        if self.concept is not None:
            return printable(
                f"With the {self.title} of an image that has another value of {self.concept}, "
                f"{count} images are predicted to have that value, against "
                f"{self.control_flips:.0%} with the {self.title} of an image that has their own."
            )
        donor = f"{name} images" if name else "images of a small class"
        if self.has_chosen_donors:
            donor = f"the images that push most towards {name}"
        what, control = f"the {self.title} of {donor}", f"the {self.title} of their own class"
        if self.cue == SPOT:
            what, control = (
                f"the most influential spot from {donor}",
                "the same area from their own class",
            )
        if self.pattern is not None:
            what, control = f"{self.title} from {donor}", "the same area from their own class"
        return printable(
            f"Given {what}, {count} other images are predicted as {name or 'that class'}, against "
            f"{self.control_flips:.0%} given {control}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures, ready for JSON."""
        names = (one.name for one in fields(self) if one.name not in ("examples", "crops"))
        own = {name: getattr(self, name) for name in names}
        own |= {name: float(own[name]) for name in self.intervals}
        intervals = {name: list(ends) for name, ends in self.intervals.items()}
        more = {"pattern": self.pattern and self.pattern.id, "intervals": intervals}
        return own | more | {"sentence": self.sentence}

    @classmethod
    def from_dict(cls, given: dict[str, Any], patterns: Sequence[Pattern]) -> Self:
        own = {one.name: given[one.name] for one in fields(cls) if one.name in given}
        for name, (low, high) in given["intervals"].items():
            own[name] = Estimate(own[name], low, high, own["images"])
        own["pattern"] = None if own["pattern"] is None else patterns[own["pattern"]]
        return cls(**own)

    def __repr__(self) -> str:
        return f"Finding({self.verdict}{', allowed' * self.allowed}: {self.sentence})"


def strongest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Causes come before the findings that they explain."""
    return sorted(findings, key=lambda one: (one.cause is not None, -one.extra_flips.low))


def causes_of(shortcuts: Sequence[Finding], questions: Sequence[Finding]) -> list[Finding]:
    """The shortcuts that no other cue explains, and the questions that explain one of them."""
    explained = {one.class_name for one in shortcuts if one.cause == SPOT}
    spots = [one for one in questions if one.class_name in explained]
    return strongest_first([*spots, *(one for one in shortcuts if one.cause is None)] or shortcuts)


@dataclass(frozen=True, repr=False)
class Differences:
    """How a model's shortcuts differ from an older model's, by cue and class.

    Attributes:
        new: The shortcuts that the older model did not have.
        gone: The older shortcuts that were tested again and are no longer found.
        larger: The older and the newer finding, for each shortcut that has grown significantly.
        smaller: The older and the newer finding, for each shortcut that has shrunk significantly.
        untested: The older shortcuts that were not tested again, or whose test is now unclear.
    """

    new: list[Finding]
    gone: list[Finding]
    larger: list[tuple[Finding, Finding]]
    smaller: list[tuple[Finding, Finding]]
    untested: list[Finding]

    @classmethod
    def between(cls, older: Sequence[Finding], newer: Sequence[Finding]) -> Self:
        before, now = (
            {one.key: one for one in reversed(strongest_first(f for f in each if f.is_shortcut))}
            for each in (older, newer)
        )
        # An unclear test shows neither that a shortcut has gone nor that it is still there.
        tested = {one.key for one in newer} - {f.key for f in newer if f.verdict == UNCLEAR}
        result = cls([one for name, one in now.items() if name not in before], [], [], [], [])
        for name, old in before.items():
            if (own := now.get(name)) is None:
                (result.gone if name in tested else result.untested).append(old)
                continue
            change = difference(own.extra_flips, old.extra_flips, len(before))
            if change.low > 0 or change.high < 0:
                (result.larger if change > 0 else result.smaller).append((old, own))
        return result

    @property
    def changed(self) -> list[tuple[Finding, Finding]]:
        return self.larger + self.smaller

    @property
    def is_worse(self) -> bool:
        return bool(self.new or self.larger)

    def to_dict(self) -> dict[str, Any]:
        def plain(one: Finding | tuple[Finding, Finding]) -> Any:
            return one.to_dict() if isinstance(one, Finding) else list(map(plain, one))

        return {name: list(map(plain, own)) for name, own in vars(self).items()}

    def __repr__(self) -> str:
        def named(one: Finding) -> str:
            return printable(f"{one.cue} for {one.class_name or 'the small classes'}")

        lines = [f"New: {one.sentence}" for one in strongest_first(self.new)]
        for word, pairs in (("Larger", self.larger), ("Smaller", self.smaller)):
            lines += [
                f"{word}: {named(own)}, from {old.extra_flips:.0%} to {own.extra_flips:.0%} more "
                "flips than the control."
                for old, own in pairs
            ]
        lines += [f"No longer found: {named(one)}." for one in self.gone]
        lines += [f"Not settled this time: {named(one)}." for one in self.untested]
        return "\n".join(lines) or "No shortcut is new, gone or changed."
