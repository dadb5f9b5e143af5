"""Running registered metrics on a trial."""

import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from xbottleneck.base import registry
from xbottleneck.base.choices import ChoiceLike, choose_all, make
from xbottleneck.base.errors import (
    NotApplicable,
    PluginError,
    blaming,
    first_line,
    warn,
)
from xbottleneck.base.names import quote
from xbottleneck.evaluation.image_history import ImageHistory
from xbottleneck.evaluation.intervals import Estimate
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.trial import BaseTrial

HELD_OUT = "held_out_accuracy"


def measure(
    trial: BaseTrial,
    metrics: Mapping[str, Any],
    split: str,
    were_named: bool,
    history: ImageHistory,
) -> Evaluation:
    """A metric that cannot be measured is an error if the user named it, and is skipped if not."""
    result = Evaluation(split, len(trial.labels))
    result.image_history, result.notes = history.counts, history.notes
    if "accuracy" in metrics and history.is_mixed:
        with suppress(NotApplicable):
            held_out = trial.accuracy_of(trial.task.decide(trial.logits), ~history.seen)
            _record(result, HELD_OUT, held_out, False)
            result.descriptions[HELD_OUT] = "accuracy without the images that it was trained on"
    for name, metric in metrics.items():
        try:
            with blaming(f"The metric {quote(name)}"):
                _require_task(metric, trial)
                _record(result, name, metric(trial), getattr(metric, "per_label", False))
        except NotApplicable as reason:
            if were_named:
                raise NotApplicable(f"{quote(name)} cannot be measured: {reason}.") from reason
            result.skipped[name] = str(reason)
            continue
        except PluginError as error:
            if were_named:
                raise
            warn(str(error))  # nobody asked for it by name, so it must not stop the others
            result.skipped[name] = "it failed"
            continue
        result.descriptions[name] = registry.describe(metric)
        if control := getattr(metric, "control", None):
            result.controls[name] = float(control(trial))
        elif trial.control is not None and getattr(metric, "controlled", True):
            with suppress(NotApplicable):
                result.controls[name] = float(metric(trial.control))
    if "accuracy" in result:
        result.confusion, result.mistakes = trial.confusion(), trial.mistakes()
    result.notes += trial.notes
    return result


def _require_task(metric: Any, trial: BaseTrial) -> None:
    """A metric that was written for one class would take a softmax over labels, in silence."""
    is_for_labels = "labels" in getattr(metric, "models", ())
    if trial.task.many_labels and not getattr(metric, "many_labels", is_for_labels):
        raise NotApplicable("it does not declare many_labels = True")


def _record(result: Evaluation, name: str, value: Any, per_label: bool) -> None:
    if isinstance(value, Mapping):
        if not value:
            raise NotApplicable("no concept has a decided label in this split")
        each = result.per_label if per_label else result.per_concept
        each[name] = {part: float(one) for part, one in value.items()}
        value = statistics.fmean(each[name].values())
    if isinstance(value, Estimate):
        result.intervals[name] = (value.low, value.high)
    result[name] = float(value)


def choose_metrics(
    names: ChoiceLike | Iterable[ChoiceLike] | None, trial_type: Any
) -> dict[str, Any]:
    """The metrics named, or else every default one that suits a type of trial."""

    def suits(metric: object) -> bool:
        return any(kind in trial_type.kinds for kind in getattr(metric, "models", ("concepts",)))

    def is_wanted(metric: Any) -> bool:
        """A ``default`` that is a tuple names the kinds of model for which it holds."""
        kinds = metric.default if isinstance(metric.default, tuple) else trial_type.kinds
        return suits(metric) and any(kind in trial_type.kinds for kind in kinds)

    if names is None:
        return {name: metric for name, metric in _default_metrics().items() if is_wanted(metric)}
    metrics = {one.label: make("metrics", one) for one in choose_all("metrics", names)}
    for name in (name for name, metric in metrics.items() if not suits(metric)):
        raise NotApplicable(
            f"{quote(name)} cannot be measured: it is not for {trial_type.subject}."
        )
    return metrics


def _default_metrics() -> dict[str, Any]:
    metrics = {}
    for name, component in registry.installed().components["metrics"].items():
        try:
            metric = component.factory()
        except Exception as error:
            # A plugin's metric that nobody asked for must not stop the others.
            warn(f"The metric {quote(name)} of {component.package} failed: {first_line(error)}.")
            continue
        if getattr(metric, "default", False):
            metrics[name] = metric
    return metrics
