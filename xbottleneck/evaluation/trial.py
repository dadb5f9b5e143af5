"""The interface of a metric, its traits, and the trial that it measures."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, ParamSpec, Protocol, Self, TypeVar, get_args

import torch
from torch import Tensor

from xbottleneck.base.errors import NotApplicable, UsageError
from xbottleneck.base.hookspecs import Register
from xbottleneck.base.registry import describe, is_plain_function
from xbottleneck.base.statistics import UNLIMITED, Estimate, Limits, mean_difference, rate
from xbottleneck.data.dataset import Data
from xbottleneck.evaluation.confusion import Confusion, LabelCounts
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.task import UNKNOWN_CLASS, Task, columns

P = ParamSpec("P")
T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)
ModelKind = Literal[
    "concepts", "debate", "maps", "classes", "labels", "mimic", "places", "model_labels"
]

_ONE_CLASS = (
    "This split has only one class, so accuracy is just that class's recall. It cannot tell a "
    "good model from one that always predicts that class."
)


class BaseTrial(ABC):
    """A model on one split of the data. A metric with ``models=("classes",)`` receives this.

    Attributes:
        kinds: A metric receives this trial if its ``models`` includes one of these.
        subject: What messages call the model.
        model: The model being measured.
        labels: N class indices, or N×C for a multi-label task. Unknown labels are -1.
        task: Single-label or multi-label classification.
        units: N group numbers. The images of one patient or lesion share a number.
        notes: Caveats for the user. A metric may append to them.
    """

    kinds: ClassVar[tuple[str, ...]]
    subject: ClassVar[str]
    model: Any
    task: Task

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
        """The same trial at chance level, such as a debate between random players, or None."""
        return None

    def known(self) -> Tensor:
        """N: true where the class is known. Raises `NotApplicable` if it never is."""
        known = self.task.is_known(self.labels)
        if not known.any():
            raise NotApplicable(self._unlabelled)
        return known

    def rate(self, hits: Tensor, among: Tensor | None = None) -> Estimate:
        """The share of N or N×D hits that are true, with its interval. ``among`` is a mask."""
        return rate(hits, among, self.units)

    def mean_difference(self, gaps: Tensor, most: float = math.inf) -> Estimate:
        """The mean of N paired differences, with its interval. ``most`` bounds their size."""
        return mean_difference(gaps, self.units, most)

    def accuracy_of(self, predicted: Tensor, chosen: Tensor | None = None) -> float:
        """The share of known labels that are predicted correctly, with its interval.

        Args:
            predicted: The predictions, in the form of ``labels``.
            chosen: An N mask of the inputs to count. By default, all count.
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
        """The positions of the inputs that have a wrong prediction."""
        wrong = (self.task.decide(self.logits) != self.labels) & (self.labels != UNKNOWN_CLASS)
        return columns(wrong).any(1).nonzero().flatten().tolist()

    def once(self, compute: Callable[[Self], T]) -> T:
        """``compute(trial)``, cached, for work that several metrics share."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]


def accuracy(trial: BaseTrial) -> float:
    """The share of correct predictions. For a multi-label task, each label counts."""
    return trial.accuracy_of(trial.task.decide(trial.logits))


class Metric(Protocol[T_contra]):
    """A callable that measures a `Trial`, a `DebateTrial` or a `MapTrial`.

    `MetricTraits` lists its optional attributes. It raises `NotApplicable` for a model or data that
    it cannot measure.
    """

    def __call__(self, trial: T_contra, /) -> float | Mapping[str, float] | Tensor:
        """A number, or one for each concept. A metric of maps gives one for each image."""
        ...


@dataclass(frozen=True, kw_only=True)
class MetricTraits:
    """When a metric runs, and how its value is reported.

    Decorate a function with it, as in ``@xb.MetricTraits(models=("maps",), higher_wins=True)``. A
    class declares the same traits as attributes.

    Attributes:
        description: What the metric measures. By default, the first line of its docstring.
        models: The kinds of model that it measures. They decide which type of trial it receives.
        default: Whether it runs when the user names no metrics. A tuple limits that to some kinds
            of model.
        control: A function of the trial that gives the metric's value by chance.
        controlled: Whether a debate is measured again with random players, if there is no
            ``control``.
        many_labels: Whether it supports multi-label models. None means that it does if ``models``
            includes ``"labels"``.
        per_label: Whether a dict that it returns is keyed by label rather than by concept.
        higher_wins: For a metric of maps, whether higher is better. None means that neither is.
        limits: For a metric of maps, its lowest and highest possible values.
        is_cost: For a metric of maps, whether it measures time or memory. Such a metric need not
            repeat, and is left out of the significance tests and of the agreement between metrics.
    """

    description: str = ""
    models: tuple[ModelKind, ...] = ("concepts",)
    default: bool | tuple[ModelKind, ...] = False
    control: Callable[[Any], float] | None = None
    controlled: bool = True
    many_labels: bool | None = None
    per_label: bool = False
    higher_wins: bool | None = None
    limits: Limits = UNLIMITED
    is_cost: bool = False

    @classmethod
    def of(cls, metric: object) -> Self:
        """Read a metric's traits from its attributes. Missing ones take their defaults."""
        declared = {f.name: getattr(metric, f.name, f.default) for f in fields(cls)}
        return cls(**declared | {"description": describe(metric)})  # type: ignore[arg-type]

    def __call__(self, measure: Callable[P, T]) -> Callable[P, T]:
        """A copy of a function, with these traits as its attributes."""
        if not is_plain_function(measure):
            raise UsageError(
                "MetricTraits decorates a function whose first parameter is the trial. In a class, "
                "set the traits as attributes."
            )
        self.check_models()

        @functools.wraps(measure)
        def metric(*arguments: P.args, **options: P.kwargs) -> T:
            return measure(*arguments, **options)

        vars(metric).update(vars(self))
        return metric

    def check_models(self) -> None:
        """Raise a `UsageError` unless ``models`` holds known kinds of model."""
        if not self.models or not set(self.models) <= set(known := get_args(ModelKind)):
            raise UsageError(f"models is {self.models!r}. Make it a tuple of some of {known}.")

    def suits(self, kinds: Collection[str]) -> bool:
        """Whether the metric can measure a trial of these ``kinds``."""
        return any(kind in kinds for kind in self.models)

    def is_default_for(self, kinds: Collection[str]) -> bool:
        """Whether the metric runs on a trial of these ``kinds`` when no metrics are named."""
        limited = self.default if isinstance(self.default, tuple) else kinds
        return bool(self.default) and self.suits(kinds) and any(kind in kinds for kind in limited)

    def supports(self, task: Task) -> bool:
        """A single-label metric would silently take a softmax over multi-label outputs."""
        is_declared = "labels" in self.models if self.many_labels is None else self.many_labels
        return is_declared or not task.many_labels


def registering(register: Register, shared: MetricTraits) -> Callable[..., None]:
    """Gives ``add(function, description, **traits)``, which registers a metric under its name."""

    def add(measure: Callable[..., Any], description: str, **traits: Any) -> None:
        register(measure.__name__, replace(shared, description=description, **traits)(measure))

    return add
