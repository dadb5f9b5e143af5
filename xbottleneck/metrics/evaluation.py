"""`evaluate`: running registered metrics on one split."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from xbottleneck import registry
from xbottleneck.bottlenecks.model import ConceptModel, require_model
from xbottleneck.data.alignment import align, describe_missing
from xbottleneck.data.cache import CacheLike
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.errors import DataError, NotApplicable, first_line, warn
from xbottleneck.metrics.trial import Trial
from xbottleneck.names import quote
from xbottleneck.results import Evaluation


def evaluate(
    model: ConceptModel,
    data: Data,
    metrics: str | Iterable[str] | None = None,
    *,
    split: str = "test",
    cache: CacheLike = True,
    progress: bool = True,
) -> Evaluation:
    """Measure a trained model. The result is a dict of metric name to value, and prints as a table.

    Args:
        model: A trained model.
        data: Its classes and concepts are matched to the model's by name.
        metrics: Names from ``xb.available("metrics")``. By default, every default metric that
            applies; the others are listed, with the reason, in the result's ``skipped``.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        cache: False to cache no features, or a folder to cache them in.
        progress: Show progress bars on standard error.
    """
    require_model(model).require_trained("evaluate")
    rows = require_data(data).rows(split)
    chosen = _default_metrics() if metrics is None else _named_metrics(metrics)
    trial = Trial(model, align(data, model.concepts, model.classes), rows, None, cache, progress)
    if data.concepts and (missing := describe_missing(data, model.concepts)):
        warn(f"{missing} The concept metrics leave those out.")

    result = Evaluation(split, len(rows))
    for name, metric in chosen.items():
        try:
            value = metric(trial)
            if isinstance(value, Mapping) and not value:
                raise NotApplicable("no concept has a decided label in this split")
        except NotApplicable as reason:
            if metrics is not None:
                raise NotApplicable(f"{quote(name)} cannot be measured: {reason}.") from reason
            result.skipped[name] = str(reason)
            continue
        if isinstance(value, Mapping):
            result.per_concept[name] = {concept: float(one) for concept, one in value.items()}
            value = statistics.fmean(result.per_concept[name].values())
        result[name] = float(value)
    if metrics is None and not result:
        raise DataError(f"The {split} split has no class or concept labels to measure against.")
    return result


def _named_metrics(names: str | Iterable[str]) -> dict[str, Any]:
    listed = [names] if isinstance(names, str) else names
    return {name: registry.installed().get("metrics", name).factory() for name in listed}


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
