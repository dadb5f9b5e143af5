"""What a method contributes to a report."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import as_truth, percent
from xbottleneck.data.dataset import Data, some_rows
from xbottleneck.data.pictures import decode_picture, encode_picture, reduced
from xbottleneck.data.schema import Concept
from xbottleneck.data.splits import split_named
from xbottleneck.evaluation.confusion import LabelCounts
from xbottleneck.evaluation.results import HELD_OUT, Evaluation, describe_history
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.wrapped import WrappedModel

_MAP_SIDE = 112

# Guessing is this many standard deviations above chance once in a hundred times. A model below it
# is called no better than guessing only if a perfect model would have reached twice this.
_BEYOND_CHANCE = 2.33
_ENOUGH = 2 * _BEYOND_CHANCE


class Headline(NamedTuple):
    """A large figure at the top of the overview. ``images`` says what it was measured on."""

    value: str
    title: str
    remark: str
    images: str = ""


class Level(IntEnum):
    """How much a piece of advice weighs against shipping. The highest is the page's verdict."""

    NOTE, PASS, CARE, UNKNOWN, STOP = range(5)


class Advice(NamedTuple):
    """``reason`` is a clause, such as "it is weak". ``address`` is where to see more."""

    level: Level
    reason: str
    address: str = ""


_NO_SKILL = Advice(Level.STOP, "on these images it is statistically no better than guessing")
_TOO_FEW = Advice(
    Level.UNKNOWN, "there are too few images of each class to show that it beats guessing"
)


class Command(NamedTuple):
    """A command to copy. ``marked`` replaces ``plain`` once the reader has marked findings."""

    plain: str
    marked: str = ""


def map_uri(heat: Tensor | np.ndarray, side: int = _MAP_SIDE) -> str:
    """An H×W map in 0..1, as the data URI of a grey picture."""
    return picture_uri(Image.fromarray(np.rint(255 * np.asarray(heat)).astype(np.uint8)), side)


def picture_uri(picture: Image.Image, side: int = 384) -> str:
    """A picture as a data URI, reduced so that no side exceeds ``side``."""
    content = encode_picture(reduced(picture, side), 80)
    return f"data:{decode_picture(content).get_format_mimetype()};base64,{packed(content)}"


def packed(content: bytes) -> str:
    return base64.b64encode(content).decode()


def describe(concept: Concept) -> dict[str, Any]:
    """A concept, as the pages' scripts take it."""
    yes = next((at for at, v in enumerate(concept.choices) if as_truth(v) == 1), None)
    about = {"name": concept.name, "group": concept.group, "values": concept.choices}
    return about | {"yes": yes if concept.is_yes_no else None}


@dataclass(frozen=True)
class ReportRequest:
    """What `report` was asked for.

    Attributes:
        model: The model whose predictions the page shows.
        classifier: A frozen copy of that model.
        evaluate: `evaluate`, with the report's seed, cache and progress.
        follows: The concepts that the page's audit shows to follow a cue, with those cues.
        commands: How to ``"repair"`` the audited model, ``"gate"`` the next, and ``"recheck"`` a
            repaired one.
    """

    model: WrappedModel
    classifier: FrozenClassifier
    data: Data
    split: str
    seed: int
    cache: CacheLike
    progress: bool
    evaluate: Callable[..., Evaluation]
    follows: dict[str, list[str]]
    commands: Mapping[str, Command]


class Section(ABC):
    """One method's part of the page. It takes its measurements when it is made.

    Attributes:
        package: The package whose ``templates/`` holds ``section.html`` and any ``section.js``, or
            None. The template has a block for each part of the page that it fills.
        priority: A higher priority comes first, on the page and among the advice.
        overview: Variables for the page's templates.
        payload: Data for the page's scripts.
        warnings: Warnings for the reader. `cases` may add to these, `overview` and `payload`.
        advice: Reasons that affect the page's verdict.
        ruling: The method's own verdict. A page about that method uses it as the page's verdict.
        is_test: Whether this section tested the model for shortcuts.
        unaudited: The advice to give if no section tested for shortcuts.
        wanted: Lists of rows that are worth showing, each with the best first.
    """

    package: str | None = None
    ruling: Advice | None = None
    priority, is_test = 0, False
    unaudited = "it was not tested for shortcuts (spurious correlations)"

    def __init__(self, request: ReportRequest) -> None:
        self.request = request
        self.overview: dict[str, Any] = {}
        self.payload: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.advice: list[Advice] = []
        self.wanted: list[list[int]] = []

    def measure(self, model: Any, most: int | None = None, metrics: Any = None) -> Evaluation:
        """Evaluate a model, and take note of its warnings and its mistakes."""
        data, split, seed = self.request.data, self.request.split, self.request.seed
        rows = some_rows(data, split, most or len(data), seed)
        if len(rows) < len(data.rows(split)):
            split = split_named(split) or "train"  # any name that leaves no image out
            data = replace(data, splits={split: rows})
        scores = self.request.evaluate(model, data, metrics, split=split)
        self.warnings += scores.notes
        self.wanted.append(sample(rows[scores.mistakes], None, seed).tolist())
        return scores

    def show_accuracy(self, scores: Evaluation, more: Iterable[Headline] = ()) -> None:
        """Put the model's scores at the top of the page."""
        history = describe_history(scores.image_history)
        self.overview |= {
            "figures": [*_accuracy_headlines(scores), *more],
            "label_rows": _label_rows(scores),
            "measured": (scores.size, history),
        }
        if scores.confusion is not None:
            own, best = (scores.confusion.beyond_chance(perfect) for perfect in (False, True))
            if own < _BEYOND_CHANCE:
                self.advice.append(_NO_SKILL if best >= _ENOUGH else _TOO_FEW)
        if scores.get("accuracy", 1) < scores.get("majority_accuracy", 0):
            reason = "always predicting the most common class would be more accurate"
            self.advice.append(Advice(Level.CARE, reason))

    @abstractmethod
    def cases(self, rows: list[int], items: list[Any]) -> Iterable[dict[str, Any]]:
        """What the scripts show of each of a few images, given by row and as loaded."""


def beside(scores: Evaluation, name: str, words: str) -> str:
    """``words`` with a metric's value put in, or nothing if it was not measured."""
    return words.format(percent(scores[name])) if name in scores else ""


def _accuracy_headlines(scores: Evaluation) -> list[Headline]:
    if "accuracy" not in scores:
        return []
    title, commonest = "of images are classified correctly", "predicting the most common class"
    if isinstance(scores.confusion, LabelCounts):
        title, commonest = "of all labels are correct", "predicting each label's usual value"

    def headline(metric: str, counts: dict[str, int], more: str = "") -> Headline:
        low, high = map(percent, scores.intervals[metric])
        remark = f"95% CI {low} to {high}.{more}"
        images = f"Measured on {sum(counts.values()):,} images, {describe_history(counts)}."
        return Headline(percent(scores[metric]), title, remark, images)

    guessing = beside(scores, "majority_accuracy", f" Always {commonest} would get {{}}.")
    counts = scores.image_history
    figures = [headline(HELD_OUT, counts | {"seen": 0})] if HELD_OUT in scores else []
    figures.append(headline("accuracy", counts, guessing))
    if "exact_match" in scores:
        remark = beside(scores, "label_f1", "The labels' mean F1 is {}.")
        value = percent(scores["exact_match"])
        figures.append(Headline(value, "of images have every label correct", remark))
    return figures


def _label_rows(scores: Evaluation) -> list[tuple[str, ...]]:
    """Each multi-label output's true positives, false positives and F1, weakest first."""
    if not isinstance(scores.confusion, LabelCounts):
        return []
    counts, f1 = scores.confusion.counts, scores.per_label.get("label_f1", {})
    rows: list[tuple[str, ...]] = []
    for name in sorted(counts, key=lambda name: f1.get(name, 2)):
        found, missed, alarms, _ = counts[name].values()
        rows.append(
            (name, f"{found:,} of {found + missed:,}", f"{alarms:,}", percent(f1.get(name)))
        )
    return rows


class AccuracySection(Section):
    """The section of a model that has only its accuracy to show."""

    def __init__(self, request: ReportRequest, model: Any, most: int | None = None) -> None:
        super().__init__(request)
        if model is request.model and request.data.is_labelled(request.split):
            try:
                self.show_accuracy(self.measure(model, most))
            except (DataError, UsageError) as error:  # its classes may not be the data's
                self.warnings.append(f"Its accuracy was not measured. {error}")

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        return [{} for _ in rows]
