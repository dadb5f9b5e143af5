"""The figures that a model carries, so that each explanation can say how far to trust it."""

from contextlib import suppress
from typing import Any

from xbottleneck.errors import NotApplicable
from xbottleneck.metrics import debates
from xbottleneck.metrics.debate_trial import DebateTrial
from xbottleneck.metrics.scores import accuracy, concept_accuracy
from xbottleneck.metrics.steering import steered_share
from xbottleneck.metrics.trial import Trial


def validation_summary(trial: Trial) -> dict[str, Any]:
    summary: dict[str, Any] = {"size": len(trial.labels)}
    for measure in (accuracy, concept_accuracy):
        with suppress(NotApplicable):
            summary[measure.__name__] = measure(trial)
    with suppress(NotApplicable):
        summary["steerability"] = float(steered_share(trial))
    return summary


def debate_summary(trial: DebateTrial) -> dict[str, Any]:
    measures = (debates.surrogate_agreement, debates.faithfulness, debates.random_faithfulness)
    return {"size": len(trial.labels)} | {m.__name__: float(m(trial)) for m in measures}
