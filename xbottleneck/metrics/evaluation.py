"""`evaluate`: running registered metrics on one split."""

import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from xbottleneck import registry
from xbottleneck.bottlenecks.model import ConceptModel, require_model
from xbottleneck.checks import check_seed
from xbottleneck.choices import ChoiceLike, choose_all, make
from xbottleneck.data.alignment import align, describe_missing
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.housekeeping import CacheLike
from xbottleneck.debate.model import Debater, Pairing
from xbottleneck.debate.trust import doubt_about_surrogate
from xbottleneck.errors import (
    DataError,
    NotApplicable,
    PluginError,
    UsageError,
    blaming,
    first_line,
    warn,
)
from xbottleneck.metrics.debate_trial import DebateTrial
from xbottleneck.metrics.debates import surrogate_agreement
from xbottleneck.metrics.intervals import Estimate
from xbottleneck.metrics.trial import Trial
from xbottleneck.names import quote
from xbottleneck.results import Evaluation

_KINDS = {"concepts": "a concept model or a plain classifier", "debate": "a debate", "maps": "maps"}


def evaluate(
    model: ConceptModel | Debater,
    data: Data,
    metrics: ChoiceLike | Iterable[ChoiceLike] | None = None,
    *,
    split: str = "test",
    players: Pairing | None = None,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Evaluation:
    """Measure a trained model. The result is a dict of metric name to value, and prints as a table.

    Args:
        model: A trained concept model, plain classifier or debate.
        data: Its classes and concepts are matched to the model's by name.
        metrics: Names from ``xb.available("metrics")``, or pairs of a name and its options. By
            default, every default metric that applies; the others are listed, with the reason, in
            the result's ``skipped``.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        players: For a debate, another pairing, such as ``(None, "greedy")``. None keeps a seat.
        seed: For whatever a metric draws at random.
        cache: False to cache no features, or a folder to cache them in.
        progress: Show progress bars on standard error.
    """
    if not isinstance(model, Debater):
        require_model(model)
        if players is not None:
            raise UsageError("players is for a debate, and this model is not one.")
    model.require_trained("evaluate")
    rows = require_data(data).rows(split)
    kind = "debate" if isinstance(model, Debater) else "concepts"
    chosen = choose_metrics(metrics, kind)
    result = Evaluation(split, len(rows))
    trial: Trial | DebateTrial
    if isinstance(model, Debater):
        model.seated(players)  # a wrong name must not wait for the features
        trial = DebateTrial.reading(model, data, rows, check_seed(seed), cache, progress)
        trial = trial if players is None else trial.with_players(*players)
        if doubt := doubt_about_surrogate(surrogate_agreement(trial), len(rows)):
            result.notes.append(doubt)
    else:
        aligned = align(data, model.concepts, model.classes)
        trial = Trial(model, aligned, rows, None, cache, progress, check_seed(seed))
        if data.concepts and (missing := describe_missing(data, model.concepts)):
            warn(f"{missing} The concept metrics leave those out.")

    for name, metric in chosen.items():
        try:
            with blaming(f"The metric {quote(name)}"):
                _record(result, name, metric(trial))
        except NotApplicable as reason:
            if metrics is not None:
                raise NotApplicable(f"{quote(name)} cannot be measured: {reason}.") from reason
            result.skipped[name] = str(reason)
            continue
        except PluginError as error:
            if metrics is not None:
                raise
            warn(str(error))  # nobody asked for it by name, so it must not stop the others
            result.skipped[name] = "it failed"
            continue
        if control := getattr(metric, "control", None):
            result.controls[name] = float(control(trial))
        elif isinstance(trial, DebateTrial) and getattr(metric, "controlled", True):
            with suppress(NotApplicable):
                result.controls[name] = float(metric(trial.control))
    result.notes += trial.notes
    if metrics is None and not result:
        raise DataError(f"The {split} split has no class or concept labels to measure against.")
    return result


def _record(result: Evaluation, name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        if not value:
            raise NotApplicable("no concept has a decided label in this split")
        result.per_concept[name] = {concept: float(one) for concept, one in value.items()}
        value = statistics.fmean(result.per_concept[name].values())
    if isinstance(value, Estimate):
        result.intervals[name] = (value.low, value.high)
    result[name] = float(value)


def choose_metrics(names: ChoiceLike | Iterable[ChoiceLike] | None, kind: str) -> dict[str, Any]:
    return _default_metrics(kind) if names is None else _named_metrics(names, kind)


def _measures(metric: object, kind: str) -> bool:
    return kind in getattr(metric, "models", ("concepts",))


def _named_metrics(names: ChoiceLike | Iterable[ChoiceLike], kind: str) -> dict[str, Any]:
    metrics = {one.label: make("metrics", one) for one in choose_all("metrics", names)}
    for name in (name for name, metric in metrics.items() if not _measures(metric, kind)):
        raise NotApplicable(f"{quote(name)} cannot be measured: it is not for {_KINDS[kind]}.")
    return metrics


def _default_metrics(kind: str) -> dict[str, Any]:
    metrics = {}
    for name, component in registry.installed().components["metrics"].items():
        try:
            metric = component.factory()
        except Exception as error:
            # A plugin's metric that nobody asked for must not stop the others.
            warn(f"The metric {quote(name)} of {component.package} failed: {first_line(error)}.")
            continue
        if getattr(metric, "default", False) and _measures(metric, kind):
            metrics[name] = metric
    return metrics
