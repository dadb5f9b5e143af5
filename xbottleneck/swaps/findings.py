"""What an experiment finds, and how the findings of two models differ."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from PIL import Image

from xbottleneck.base.statistics import Estimate, difference
from xbottleneck.base.text import key, printable
from xbottleneck.data.inputs import decode_picture
from xbottleneck.patterns.pattern import Pattern

RELIES, FRAGILE, UNCLEAR, NO_SIGN = "relies", "fragile", "unclear", "no sign"
_ESTIMATES = ("flips", "control_flips", "extra_flips", "share")


class Picture(NamedTuple):
    """An image as the model saw it, compressed, and the model's answer."""

    file: bytes
    answer: str
    probability: float

    @property
    def image(self) -> Image.Image:
        return decode_picture(self.file)

    def __repr__(self) -> str:
        return f"{printable(self.answer)} ({self.probability:.0%})"


class Swap(NamedTuple):
    """One image of a test. A change with no donor has no ``donor`` and no ``control``.

    Attributes:
        row: The image's, in the data.
        before: The image as it is.
        after: With the donor's cue.
        donor: The image that gave the cue.
        control: With the cue of an image of its own class.
    """

    row: int
    before: Picture
    after: Picture
    donor: Picture | None = None
    control: Picture | None = None


@dataclass(eq=False, repr=False)
class Finding:
    """The result of moving one cue towards one class, beside a control.

    Each figure is a float with the ``low`` and ``high`` ends of its 95% interval.

    Attributes:
        cue: Its name; ``"pattern"`` for any pattern.
        class_name: None for the classes that have too few images, which are tested together.
        verdict: ``"relies"``, ``"unclear"`` or ``"no sign"``. A change with no donor has
            ``"fragile"`` in place of the first.
        flips: The share of other classes' images that are given to the class, once they have its
            cue. With no donor, the share of the class's own images whose answer changes.
        control_flips: The same, with the cue of an image of their own class. None with no donor.
        extra_flips: The first less the second. The verdict rests on it.
        share: How far the cue moves the margin beyond the control, over the usual gap between the
            classes. None with no donor, or if the model has no such gap.
        images: How many were changed.
        visible: The smallest ``extra_flips`` that this test would find four times in five.
        allowed: Whether it is fair evidence: a cue in ``allow=``, or a pattern on the subject.
        examples: A few of the swaps. Their pictures are whole images, so they are not saved.
        pattern: The `Pattern`, if the cue is one.
        concept: For a test of a concept and not of a class, its name. A flip is then an image
            that is read as having the donor's value, and the control's donor has the image's own.
        shortfall: For an unclear test, about how many times as many images would settle it.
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

    @property
    def has_control(self) -> bool:
        return self.control_flips is not None

    @property
    def is_shown(self) -> bool:
        """Whether the effect is significantly over the threshold."""
        return self.verdict in (RELIES, FRAGILE)

    @property
    def is_shortcut(self) -> bool:
        return self.verdict == RELIES and not self.allowed

    @property
    def key(self) -> tuple[str, str]:
        """The same in every run, as a pattern's id is not."""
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
            return printable(f"With {self.title}, the answer changes for {count} {whose}.")
        if self.concept is not None:
            return printable(
                f"Given the {self.title} of an image with another value of {self.concept}, {count} "
                f"images are read as having that value; given that of one with their own, "
                f"{self.control_flips:.0%} are."
            )
        donor = f"an image of {name}" if name else "an image of a small class"
        what, control = f"the {self.title} of {donor}", "that of their own class"
        if self.pattern is not None:
            what, control = f"{self.title} from {donor}", "the same area from their own class"
        return printable(
            f"Given {what}, {count} other images are called {name or 'that class'}; given "
            f"{control}, {self.control_flips:.0%} are."
        )

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures, ready for JSON."""
        own = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "examples"}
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
    return sorted(findings, key=lambda one: -one.extra_flips.low)


@dataclass(frozen=True, repr=False)
class Differences:
    """How a model's shortcuts differ from an older model's, by cue and class.

    Attributes:
        new: Today's findings that are shortcuts, and on which the older model did not rely.
        gone: The older shortcuts that were tested again, and are no longer found.
        larger: Pairs of the older finding and today's, which differ by more than chance; and
        smaller: likewise.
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
