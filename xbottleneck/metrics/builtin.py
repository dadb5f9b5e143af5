"""The built-in metrics, registered as any plugin's are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from xbottleneck.hookspecs import Register, hookimpl
from xbottleneck.metrics import cas, controls, debates, maps, scores, steering

Measure = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class _Metric:
    measure: Measure
    models: tuple[str, ...] = ("concepts",)
    controlled: bool = False
    default: bool = True
    higher_wins: bool | None = None
    control: Measure | None = None

    def __call__(self, trial: Any) -> Any:
        return self.measure(trial)


_of_surrogate = functools.partial(_Metric, models=("debate",))
_of_players = functools.partial(_Metric, models=("debate",), controlled=True)
_of_maps = functools.partial(_Metric, models=("maps",))

_METRICS = (
    _Metric(scores.accuracy, ("concepts", "debate")),
    _Metric(controls.majority_accuracy),
    _Metric(controls.plain_accuracy),
    _Metric(controls.bottleneck_cost),
    _Metric(scores.intervened_accuracy),
    _Metric(controls.concept_ceiling),
    _Metric(steering.steerability),
    _Metric(steering.steerability_ceiling),
    _Metric(cas.cas, default=False, control=cas.cas_floor),
    _Metric(scores.concept_accuracy),
    _Metric(scores.concept_f1),
    _Metric(scores.concept_auc),
    _of_surrogate(debates.surrogate_agreement),
    _of_players(debates.faithfulness),
    _of_surrogate(debates.random_faithfulness),
    _of_players(debates.faithfulness_against_greedy),
    _of_players(debates.completeness),
    _of_players(debates.consensus),
    _of_players(debates.contested),
    _of_players(debates.rival_match),
    _of_players(debates.error_when_contested),
    _of_players(debates.error_when_agreed),
    _of_players(debates.strong_rounds),
    _of_surrogate(debates.pro_advantage),
    _of_surrogate(debates.con_advantage),
    _of_players(debates.split_ratio),
    _of_players(debates.code_overlap),
    _of_surrogate(debates.codebook_use),
    _of_maps(maps.deletion, higher_wins=False),
    _of_maps(maps.insertion, higher_wins=True),
    _of_maps(maps.pointing, higher_wins=True),
    _of_maps(maps.energy, higher_wins=True),
    _of_maps(maps.weight_sensitivity, higher_wins=True),
    _of_maps(maps.sparsity),
    _of_maps(maps.completeness_error, higher_wins=False),
    _of_maps(maps.seconds, higher_wins=False),
    _of_maps(maps.peak_memory, higher_wins=False),
)


@hookimpl
def register_metrics(register: Register) -> None:
    for metric in _METRICS:
        register(metric.measure.__name__, functools.partial(dataclasses.replace, metric))
