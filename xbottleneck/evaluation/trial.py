"""What a metric is, and the trial that it is given: a model on one split."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.hookspecs import Register
from xbottleneck.base.statistics import UNLIMITED, Estimate, Limits, mean_difference, rate
from xbottleneck.data.dataset import Data
from xbottleneck.evaluation.confusion import Confusion, LabelCounts
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.task import UNKNOWN_CLASS, Task, columns

T = TypeVar("T")
_ONE_CLASS = (
    "This split has only one class, so accuracy is just that class's recall. It cannot tell a "
    "good model from one that always names that class."
)

T_contra = TypeVar("T_contra", contravariant=True)


class BaseTrial(ABC):
    """Each method derives its own.

    Attributes:
        kinds: A metric is offered this trial if its ``models`` holds one of these.
        subject: What messages call the model.
        units: N numbers. The images of one patient or lesion share one, and count together.
        notes: A metric may append what the user should know.
    """

    kinds: ClassVar[tuple[str, ...]]
    subject: ClassVar[str]
    model: Any

    def __init__(self, labels: Tensor, task: Task, units: Tensor | None = None) -> None:
        self.labels, self.task = labels, task
        self.units = torch.arange(len(labels)) if units is None else units
        self.notes: list[str] = []
        self._shared: dict[Any, Any] = {}
        self._unlabelled = "no input in this split has a class"

    @classmethod
    @abstractmethod
    def of(
        cls, model: Any, data: Data, rows: Tensor, seed: int, cache: CacheLike, progress: bool
    ) -> Self:
        """The trial that `evaluate` measures. A method may add keywords of its own."""

    @property
    @abstractmethod
    def logits(self) -> Tensor:
        """N×classes."""

    @property
    def control(self) -> Self | None:
        """The same trial with chance in place of skill, if the method has such a thing."""
        return None

    def known(self) -> Tensor:
        """N: true where the class is known. Raises `NotApplicable` if it never is."""
        known = self.task.is_known(self.labels)
        if not known.any():
            raise NotApplicable(self._unlabelled)
        return known

    def rate(self, hits: Tensor, among: Tensor | None = None) -> Estimate:
        """The share of N or N×D true values, with its interval. Only those ``among`` count."""
        return rate(hits, among, self.units)

    def mean_difference(self, gaps: Tensor, most: float = math.inf) -> Estimate:
        """The mean of N paired differences, with its interval. None is larger than ``most``."""
        return mean_difference(gaps, self.units, most)

    def accuracy_of(self, predicted: Tensor, chosen: Tensor | None = None) -> float:
        """The share of the known labels that are predicted rightly, with its interval.

        Args:
            chosen: N: the inputs to count, if not all.
        """
        self.known()
        counted = self.labels != UNKNOWN_CLASS
        if self.task.many_labels:
            counted &= (self.labels == 0).any(0) & (self.labels == 1).any(0)
            if not counted.any():
                raise NotApplicable("no label is both present and absent in this split")
        elif len(self.labels[counted].unique()) == 1 and _ONE_CLASS not in self.notes:
            self.notes.append(_ONE_CLASS)
        if chosen is not None:
            counted[~chosen] = False
            if not counted.any():
                raise NotApplicable("none of those inputs has a class")
        return self.rate(predicted == self.labels, counted)

    def confusion(self) -> Confusion | LabelCounts:
        kind = LabelCounts if self.task.many_labels else Confusion
        return kind.of(self.task.decide(self.logits), self.labels, self.model.classes, self.units)

    def mistakes(self) -> list[int]:
        wrong = (self.task.decide(self.logits) != self.labels) & (self.labels != UNKNOWN_CLASS)
        return columns(wrong).any(1).nonzero().flatten().tolist()

    def once(self, compute: Callable[[Self], T]) -> T:
        """``compute(trial)``, remembered, for work that several metrics share."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]


def accuracy(trial: BaseTrial) -> float:
    """The share of inputs whose class is predicted rightly; with many labels, of all labels."""
    return trial.accuracy_of(trial.task.decide(trial.logits))


class Metric(Protocol[T_contra]):
    """What a metric's factory returns: a callable on a `Trial`, a `DebateTrial` or a `MapTrial`.

    Its optional attributes are ``description``, ``models``, ``default``, ``control``,
    ``controlled``, ``higher_wins``, ``limits`` and ``many_labels``. It raises `NotApplicable` where
    it has no meaning.
    """

    def __call__(self, trial: T_contra, /) -> float | Mapping[str, float] | Tensor:
        """A number, or one for each concept; for maps, one for each image."""
        ...


@dataclass(frozen=True)
class BuiltinMetric:
    """A function with the attributes of a `Metric`. It registers under the function's name."""

    measure: Callable[[Any], Any]
    description: str
    models: tuple[str, ...] = ("concepts",)
    controlled: bool = False
    default: bool = True
    higher_wins: bool | None = None
    control: Callable[[Any], float] | None = None
    many_labels: bool = True
    per_label: bool = False
    limits: Limits = UNLIMITED

    def __call__(self, trial: Any) -> Any:
        return self.measure(trial)


def register_all(register: Register, *metrics: BuiltinMetric) -> None:
    for metric in metrics:
        register(metric.measure.__name__, functools.partial(replace, metric))
