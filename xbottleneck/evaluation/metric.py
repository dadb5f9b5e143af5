"""What a metric is, and how the built-in ones register."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from torch import Tensor

from xbottleneck.base.hookspecs import Register

T_contra = TypeVar("T_contra", contravariant=True)


class Metric(Protocol[T_contra]):
    """What a metric's factory returns: a callable on a `Trial`, a `DebateTrial` or a `MapTrial`.

    Its optional attributes are ``description``, ``models``, ``default``, ``control``,
    ``controlled``, ``higher_wins`` and ``many_labels``. It raises `NotApplicable` where it has no
    meaning.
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

    def __call__(self, trial: Any) -> Any:
        return self.measure(trial)


def register_all(register: Register, *metrics: BuiltinMetric) -> None:
    for metric in metrics:
        register(metric.measure.__name__, functools.partial(replace, metric))
