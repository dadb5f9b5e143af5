"""What a method contributes to a report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.data.dataset import Data
from xbottleneck.display.page import Headline
from xbottleneck.display.text import percent
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.features.cache import CacheLike


@dataclass(frozen=True)
class ReportRequest:
    """What `report` was asked for.

    Attributes:
        classifier: The model whose answers the page shows.
        evaluate: Measures a wrapped model on the split.
    """

    classifier: FrozenClassifier
    data: Data
    split: str
    seed: int
    cache: CacheLike
    progress: bool
    evaluate: Callable[[Any], Evaluation]


class Section(ABC):
    """One method's part of the page. It takes its measurements when it is made.

    Attributes:
        overview: Variables for the page's template.
        payload: Data for the page's scripts.
        warnings: What the reader must know. `cases` may add to any of the three.
    """

    def __init__(self, request: ReportRequest) -> None:
        self.request = request
        self.overview: dict[str, Any] = {}
        self.payload: dict[str, Any] = {}
        self.warnings: list[str] = []

    @abstractmethod
    def cases(self, rows: list[int], items: list[Any]) -> Iterable[dict[str, Any]]:
        """What the scripts show of each of a few images, given by row and as loaded."""


def beside(scores: Evaluation, name: str, words: str) -> str:
    """``words`` with a metric's value put in, or nothing if it was not measured."""
    return words.format(percent(scores[name])) if name in scores else ""


def accuracy_headline(scores: Evaluation) -> list[Headline]:
    if "accuracy" not in scores:
        return []
    remark = beside(scores, "majority_accuracy", "Always naming the commonest class would get {}.")
    return [Headline(percent(scores["accuracy"]), "of images get the right class", remark)]
