"""A pattern, and its examples."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import printable, tidy
from xbottleneck.evaluation.runs import digest
from xbottleneck.patterns.examples import Box, ImageSource, KeptCrops, Spot, shown


@dataclass(frozen=True)
class Example:
    """Where a pattern is in one image. The image is read when `box` or `image` is asked for."""

    spot: Spot
    source: ImageSource | KeptCrops = field(repr=False, compare=False)

    @property
    def row(self) -> int:
        """The image's row in the audited data."""
        return self.spot.row

    @property
    def box(self) -> Box:
        """Left, top, right and bottom, in the pixels of the original image.

        If the preprocessing rotates or warps the image, they are pixels of the model's input.
        """
        return self.source.box(self.spot)

    @property
    def image(self) -> Image.Image:
        """The crop, with a side of 96 to 256 pixels."""
        return shown(self.source.crop(self.spot))

    def to_dict(self) -> dict[str, Any]:
        return {"row": self.row, "box": list(self.box)}


@dataclass(eq=False, repr=False)
class Pattern:
    """A recurring kind of image region from which the model draws evidence for a class.

    Attributes:
        id: Its position in ``audit.patterns``.
        share: Its share of the class's evidence in the strongest 40% of each image, from 0 to 1.
        coverage: The share of the class's images that have it.
        examples: Its clearest examples, each from a different image.
        seed_overlap: How well another seed reproduces it, from 0 to 1.
        half_overlap: How well each half of the class's images reproduces it, from 0 to 1.
        effect: The mean fall in the class's logit when it is hidden; None if that was not measured.
        random_effect: The mean fall when an area of the same shape is hidden elsewhere.
        guess: The name that the image-text model gave, if it was sure enough.
        given_name: The name that the user gave.
        off_subject: The share of its evidence that lies off the subject; None if that is unknown.
        suspect: If it lies off the subject and the model relies on it, the evidence in words.
        suspicion: The lower bound of its `Finding.extra_flips`, by which suspects are ranked.
    """

    id: int
    class_name: str
    share: float
    coverage: float
    examples: list[Example]
    seed_overlap: float
    half_overlap: float
    effect: float | None = None
    random_effect: float | None = None
    guess: str | None = None
    given_name: str | None = None
    suspicion: float = 0.0
    suspect: str | None = None
    off_subject: float | None = None

    @property
    def is_off_subject(self) -> bool:
        return self.off_subject is not None and self.off_subject > 0.5

    @property
    def name(self) -> str | None:
        """Your name for it, or else the machine's guess. Set it to None to drop both."""
        return self.given_name or self.guess

    @name.setter
    def name(self, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise UsageError(f"A pattern's name must be text or None; got {name!r}.")
        self.given_name = tidy(name or "") or None
        self.guess = self.given_name and self.guess

    @property
    def name_is_guess(self) -> bool:
        return self.given_name is None and self.guess is not None

    @property
    def title(self) -> str:
        """Its id and its name, with a question mark after a guess."""
        return printable(f"#{self.id} {self.name or ''}".rstrip() + "?" * self.name_is_guess)

    def to_dict(self) -> dict[str, Any]:
        examples = [example.to_dict() for example in self.examples]
        named = {"name": self.name, "name_is_guess": self.name_is_guess}
        return {**vars(self), **named, "examples": examples}

    def __repr__(self) -> str:
        about = f"{self.title}, {self.share:.0%} of the evidence for {printable(self.class_name)}"
        return f"Pattern({about}{', suspect' if self.suspect else ''})"


def by_rank(patterns: Iterable[Pattern]) -> list[Pattern]:
    """Every class's largest pattern, then every class's second, and so on."""
    ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
    largest = sorted(patterns, key=lambda pattern: -pattern.share)
    return sorted(largest, key=lambda pattern: next(ranks[pattern.class_name]))


def listed_patterns(patterns: Iterable[Pattern]) -> list[Pattern]:
    """The order in which patterns are shown and named: suspects first, and then `by_rank`."""
    return sorted(by_rank(patterns), key=lambda one: -one.suspicion if one.suspect else 0)


def identity_of(patterns: Sequence[Pattern]) -> str:
    """A digest that identifies one search. A pattern's id is valid only within that search."""
    return digest([(p.class_name, p.examples[0].row, round(p.share, 3)) for p in patterns])
