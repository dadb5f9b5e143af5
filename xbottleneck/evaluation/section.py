"""What a method contributes to a report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import percent
from xbottleneck.data.dataset import Data, some_rows
from xbottleneck.display.page import Headline
from xbottleneck.evaluation.confusion import LabelCounts
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.features.cache import CacheLike


@dataclass(frozen=True)
class ReportRequest:
    """What `report` was asked for.

    Attributes:
        classifier: The model whose answers the page shows.
        evaluate: `evaluate`, with the report's seed, cache and progress.
    """

    classifier: FrozenClassifier
    data: Data
    split: str
    seed: int
    cache: CacheLike
    progress: bool
    evaluate: Callable[..., Evaluation]


class Section(ABC):
    """One method's part of the page. It takes its measurements when it is made.

    Attributes:
        overview: Variables for the page's template.
        payload: Data for the page's scripts.
        warnings: What the reader must know. `cases` may add to any of the three.
        pointers: What to look at first: a sentence, and the address within the page.
        wanted: Lists of rows that are worth showing, each with the best first.
    """

    def __init__(self, request: ReportRequest) -> None:
        self.request = request
        self.overview: dict[str, Any] = {}
        self.payload: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.pointers: list[tuple[str, str]] = []
        self.wanted: list[list[int]] = []

    def measure(self, model: Any, most: int | None = None) -> Evaluation:
        """Evaluate a model, and take note of its warnings and its mistakes."""
        data, split, seed = self.request.data, self.request.split, self.request.seed
        rows = some_rows(data, split, most or len(data), seed)
        own = data if len(rows) == len(data.rows(split)) else replace(data, splits={"test": rows})
        scores = self.request.evaluate(model, own, split=split if own is data else "test")
        self.warnings += scores.notes
        self.wanted.append(sample(rows[scores.mistakes], None, seed).tolist())
        return scores

    @abstractmethod
    def cases(self, rows: list[int], items: list[Any]) -> Iterable[dict[str, Any]]:
        """What the scripts show of each of a few images, given by row and as loaded."""


def beside(scores: Evaluation, name: str, words: str) -> str:
    """``words`` with a metric's value put in, or nothing if it was not measured."""
    return words.format(percent(scores[name])) if name in scores else ""


def accuracy_headline(scores: Evaluation) -> list[Headline]:
    if "accuracy" not in scores:
        return []
    low, high = map(percent, scores.intervals["accuracy"])
    title, commonest = "of images get the right class", "naming the commonest class"
    if isinstance(scores.confusion, LabelCounts):
        title, commonest = "of all labels are right", "giving each label's commonest answer"
    remark = f"Between {low} and {high}, with 95% confidence."
    remark += beside(scores, "majority_accuracy", f" Always {commonest} would get {{}}.")
    figures = [Headline(percent(scores["accuracy"]), title, remark)]
    if "exact_match" in scores:
        remark = beside(scores, "label_f1", "The labels' mean F1 is {}.")
        value = percent(scores["exact_match"])
        figures.append(Headline(value, "of images get every label right", remark))
    return figures


def label_rows(scores: Evaluation) -> list[tuple[str, ...]]:
    """For each of many labels, weakest first: how often it is found, its false alarms, its F1."""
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
    """For a model that has nothing to show but how often it is right."""

    def __init__(self, request: ReportRequest, model: Any) -> None:
        super().__init__(request)
        # Its classes may not be the data's.
        with suppress(DataError, UsageError):
            scores = (
                self.measure(model) if request.data.is_labelled(request.split) else Evaluation()
            )
            self.overview = {"figures": accuracy_headline(scores), "label_rows": label_rows(scores)}

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        return [{} for _ in rows]
