"""What an audit finds, and what it remembers of each image."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import printable, tidy
from xbottleneck.data.task import UNKNOWN_CLASS
from xbottleneck.evaluation.runs import digest
from xbottleneck.patterns.examples import Box, Crops, shown
from xbottleneck.patterns.search import Spot


class Record(NamedTuple):
    """All is on the CPU.

    Attributes:
        rows: Those that were audited.
        labels: Of every row of the data, in the model's order of classes, and
        decisions: the model's own, in the same form.
        rows_with_pattern: One pattern's after another's, the strongest first;
        amounts: the pattern's evidence in each of them; and
        ends: where each pattern's rows end.
        trained: Those of ``rows`` that the model is known to have been trained on.
        held_out: The others, or only those in the data's own test split if it has one. It is empty
            if that would be all of ``rows``.
    """

    rows: Tensor
    labels: Tensor
    decisions: Tensor
    rows_with_pattern: Tensor
    amounts: Tensor
    ends: Tensor
    trained: Tensor
    held_out: Tensor

    @classmethod
    def of(
        cls, rows: Tensor, labels: Tensor, decisions: Tensor, each: Sequence[tuple[Tensor, Tensor]]
    ) -> Self:
        rows_with_pattern, amounts = map(
            torch.cat, zip((rows[:0], torch.zeros(0)), *each, strict=True)
        )
        ends = torch.tensor([len(own) for own, _ in each], dtype=torch.long).cumsum(0)
        return cls(rows, labels, decisions, rows_with_pattern, amounts, ends, rows[:0], rows[:0])

    def without(self, trained: Tensor, tested: Tensor) -> Self:
        """Given the rows that the model was trained on, and those that were set aside for tests."""
        left = self.rows[torch.isin(self.rows, tested) & ~torch.isin(self.rows, trained)]
        is_part = len(left) < len(self.rows)
        return self._replace(trained=trained, held_out=left if is_part else left[:0])

    def with_pattern(self, index: int) -> tuple[Tensor, Tensor]:
        span = slice(int(self.ends[index - 1]) if index else 0, int(self.ends[index]))
        return self.rows_with_pattern[span], self.amounts[span]

    @property
    def classes(self) -> Tensor:
        """The labels, with the model's decisions where they are unknown."""
        return self.labels.where(self.labels != UNKNOWN_CLASS, self.decisions)

    def mistakes(self) -> Tensor:
        """The rows that the model gives to another class than their label. None for many labels."""
        if self.labels.ndim == 2:
            return self.rows[:0]
        labels = self.labels[self.rows]
        return self.rows[(labels != UNKNOWN_CLASS) & (labels != self.decisions[self.rows])]


@dataclass(frozen=True)
class Example:
    """Where a pattern is in one image. The image is read when `box` or `image` is asked for."""

    spot: Spot
    source: Crops = field(repr=False, compare=False)

    @property
    def row(self) -> int:
        """In the data that was audited."""
        return self.spot.row

    @property
    def box(self) -> Box:
        """Left, top, right and bottom, in the pixels of the original image.

        If the model's transform turns or warps the image, they are in those of the model's input.
        """
        return self.source.box(self.spot)

    @property
    def image(self) -> Image.Image:
        """What is in the box, with a side of 96 to 256 pixels."""
        return shown(self.source.crop(self.spot))

    def to_dict(self) -> dict[str, Any]:
        return {"row": self.row, "box": list(self.box)}


@dataclass(eq=False, repr=False)
class Pattern:
    """One kind of place from which the model draws evidence for a class.

    Attributes:
        id: Its position in ``audit.patterns``.
        share: Of the class's evidence in the strongest 40% of each image's places, from 0 to 1.
        coverage: The share of the class's images that have it.
        examples: Its best, each from another image.
        seed_overlap: How well it comes back from another seed, from 0 to 1, and
        half_overlap: from each half of the class's images.
        effect: The mean fall in the class's logit when it is hidden; None if that was not measured.
        random_effect: The same, when an area of the same shape is hidden elsewhere.
        guess: The name that the image-text model gave, if it was sure enough.
        given_name: The name that the user gave.
        off_subject: The share of its evidence that lies off the subject; None if that is unknown.
        suspect: If it lies off the subject and is shown to push its class, that proof in words.
        suspicion: What suspects are ranked by: the least that their `Finding.extra_flips` may be.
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
    """Every class's largest, then every class's second, and so on."""
    ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
    largest = sorted(patterns, key=lambda pattern: -pattern.share)
    return sorted(largest, key=lambda pattern: next(ranks[pattern.class_name]))


class ConfusedPair(NamedTuple):
    """Images of one class that the model calls another.

    Attributes:
        mistakes: How many.
        rate: Their share of the true class's images.
        rows: Which.
        behind: The predicted class's pattern that brings most evidence in them, if any does.
    """

    true_class: str
    predicted_class: str
    mistakes: int
    rate: float
    rows: list[int]
    behind: Pattern | None

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "behind": self.behind and self.behind.id}


class Reason(NamedTuple):
    """A pattern, and its mean weight in the margin between two classes, in logits."""

    pattern: Pattern
    weight: float


@dataclass(frozen=True, repr=False)
class Contrast:
    """What sets two classes apart, in the model's view.

    Attributes:
        classes: The two names.
        telling: By class: its patterns that speak for it, and against the other, in its images.
        mistakes: By true class: the rows that were called the other.
        behind: By true class: the other's patterns that speak in those rows.
    """

    classes: tuple[str, str]
    telling: dict[str, list[Reason]]
    mistakes: dict[str, list[int]]
    behind: dict[str, list[Reason]]

    def to_dict(self) -> dict[str, Any]:
        def plain(reasons: dict[str, list[Reason]]) -> dict[str, Any]:
            return {
                name: [{"pattern": one.pattern.id, "weight": one.weight} for one in own]
                for name, own in reasons.items()
            }

        parts = {"telling": plain(self.telling), "behind": plain(self.behind)}
        return {"classes": list(self.classes), "mistakes": self.mistakes, **parts}

    def __repr__(self) -> str:
        def listed(reasons: list[Reason]) -> str:
            return ", ".join(f"{p.title} ({weight:+.1f})" for p, weight in reasons[:3]) or "nothing"

        lines = []
        for own, other in (self.classes, self.classes[::-1]):
            lines.append(f"{own} rather than {other} rests on {listed(self.telling[own])}.")
            if rows := self.mistakes[own]:
                lines.append(
                    f"  {len(rows):,} of {own}'s images are called {other}, because of "
                    f"{listed(self.behind[own])}."
                )
        return "\n".join(map(printable, [*lines, "Weights are in logits, for an average image."]))


def identity_of(patterns: Sequence[Pattern]) -> str:
    """That of an audit, within which alone a pattern's id means something."""
    return digest([(p.class_name, p.examples[0].row, round(p.share, 3)) for p in patterns])
