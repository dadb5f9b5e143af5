"""The built-in metrics, registered as any plugin's are."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xbottleneck.hookspecs import Register, hookimpl
from xbottleneck.metrics import controls, scores
from xbottleneck.metrics.trial import Trial

_MEASURES: tuple[Callable[[Trial], float | Mapping[str, float]], ...] = (
    scores.accuracy,
    controls.majority_accuracy,
    controls.plain_accuracy,
    controls.bottleneck_cost,
    scores.intervened_accuracy,
    controls.concept_ceiling,
    scores.concept_accuracy,
    scores.concept_f1,
    scores.concept_auc,
)


@dataclass(frozen=True)
class _DefaultMetric:
    measure: Callable[[Trial], float | Mapping[str, float]]
    default: bool = True

    def __call__(self, trial: Trial) -> float | Mapping[str, float]:
        return self.measure(trial)


@hookimpl
def register_metrics(register: Register) -> None:
    for measure in _MEASURES:
        register(measure.__name__, functools.partial(_DefaultMetric, measure))
