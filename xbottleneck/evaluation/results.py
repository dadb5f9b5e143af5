"""Running metrics on a trial, and what `evaluate` hands back."""

import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from xbottleneck.base import registry
from xbottleneck.base.errors import NotApplicable, PluginError, blaming, first_line, warn
from xbottleneck.base.registry import ChoiceLike, choose_all, make
from xbottleneck.base.statistics import Estimate
from xbottleneck.base.text import printable, quote, table_text
from xbottleneck.data.inputs import ImageFiles, Inputs
from xbottleneck.evaluation.confusion import Confusion, LabelCounts
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.models.declaration import Setup
from xbottleneck.models.wrapped import WrappedModel

HELD_OUT = "held_out_accuracy"


class ImageHistory(NamedTuple):
    """Files are recognised by their content. Any other input is of unknown history.

    Attributes:
        seen: N: whether the model is known to have been trained on each image.
        is_complete: Whether it is known not to have been trained on the others.
    """

    seen: Tensor
    is_complete: bool

    @classmethod
    def of(cls, model: WrappedModel, inputs: Inputs, rows: Tensor) -> Self:
        is_complete = model.knows_training_images and isinstance(inputs, ImageFiles)
        return cls(are_among(model.seen, inputs, rows), is_complete)

    def only(self, chosen: Tensor) -> Self:
        return self._replace(seen=self.seen[chosen])

    @property
    def counts(self) -> dict[str, int]:
        """Of the unseen images, those of unknown history, and the seen ones."""
        seen, others = int(self.seen.sum()), int((~self.seen).sum())
        unseen = others * self.is_complete
        return {"unseen": unseen, "unknown": others - unseen, "seen": seen}

    @property
    def is_mixed(self) -> bool:
        return bool(self.seen.any() and not self.seen.all())

    @property
    def notes(self) -> list[str]:
        seen, size = self.counts["seen"], len(self.seen)
        note = f"The model was trained on {seen:,} of these {size:,} images, which flatters it."
        return [note] if seen else []


def describe_history(counts: dict[str, int]) -> str:
    """As in "62 unseen and 170 seen in training", or "all of unknown history"."""
    words = {"unseen": "unseen", "unknown": "of unknown history", "seen": "seen in training"}
    kinds = [kind for kind in words if counts.get(kind)]
    return " and ".join(
        f"{f'{counts[kind]:,}' if len(kinds) > 1 else 'all'} {words[kind]}" for kind in kinds
    )


def are_among(ids: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    if not (isinstance(inputs, ImageFiles) and len(ids)):
        return torch.zeros(len(rows), dtype=torch.bool)
    return torch.isin(inputs.content_ids(rows.tolist()), ids)


def with_rows(ids: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    """A model's ``trained_on``, once it has been trained on these too."""
    if not isinstance(inputs, ImageFiles):
        return ids
    return torch.cat([ids, inputs.content_ids(rows.tolist())]).unique()


class Evaluation(dict[str, float]):
    """A dict of metric name to value. Rates are fractions.

    Attributes:
        per_concept: For each metric that is a mean over concepts, its value by concept name.
        per_label: Likewise, for each metric that is a mean over many labels.
        confusion: If accuracy was measured, a `Confusion`; or with many labels, `LabelCounts`.
        controls: What a metric is by chance: with random players, or with shuffled labels.
        intervals: The 95% interval of each metric that has one.
        descriptions: What each metric measures, in its own words.
        notes: What to know before believing these.
        skipped: For each default metric that does not apply, the reason.
        mistakes: If accuracy was measured, the positions within the split that it got wrong.
        setup: How the model was run.
        split: The split that was measured.
        size: How many of its inputs were.
        image_history: How many of those were ``unseen``, of ``unknown`` history, and ``seen``.
    """

    def __init__(self, split: str = "test", size: int = 0) -> None:
        super().__init__()
        self.split, self.size = split, size
        self.per_concept: dict[str, dict[str, float]] = {}
        self.per_label: dict[str, dict[str, float]] = {}
        self.confusion: Confusion | LabelCounts | None = None
        self.controls: dict[str, float] = {}
        self.intervals: dict[str, tuple[float, float]] = {}
        self.descriptions: dict[str, str] = {}
        self.notes: list[str] = []
        self.mistakes: list[int] = []
        self.skipped: dict[str, str] = {}
        self.setup: Setup | None = None
        self.image_history = {"unseen": 0, "unknown": size, "seen": 0}

    @property
    def heading(self) -> str:
        history = describe_history(self.image_history)
        return f"On the {self.split} split ({self.size:,} inputs, {history})"

    def to_dict(self) -> dict[str, Any]:
        """The metrics and the attributes together, ready for JSON."""
        parts = {"confusion": self.confusion, "setup": self.setup}
        return {**self, **vars(self), **{n: part and part.to_dict() for n, part in parts.items()}}

    def __str__(self) -> str:
        return _text(self)


def _metric_table(evaluation: Evaluation) -> str:
    spans = {n: f"{low:.3f} to {high:.3f}" for n, (low, high) in evaluation.intervals.items()}
    controls = {name: f"{value:.4f}" for name, value in evaluation.controls.items()}
    extras = {t: cells for t, cells in (("95% interval", spans), ("random", controls)) if cells}
    rows = [["", "", *extras, ""]] if extras else []
    for name, value in evaluation.items():
        beside = [cells.get(name, "") for cells in extras.values()]
        meaning = printable(evaluation.descriptions.get(name, ""))
        rows.append([printable(name), f"{value:.4f}", *beside, meaning])
    return table_text(rows, range(1, len(extras) + 2))


def _breakdown(title: str, each: dict[str, dict[str, float]]) -> str:
    rows = [[title, *map(printable, each)]]
    for name in dict.fromkeys(name for values in each.values() for name in values):
        cells = [f"{values[name]:.4f}" if name in values else "" for values in each.values()]
        rows.append([printable(name), *cells])
    return table_text(rows, range(1, len(each) + 1))


def _text(evaluation: Evaluation) -> str:
    blocks = [
        f"{evaluation.heading}:",
        _metric_table(evaluation),
        *map(printable, evaluation.notes),
        *([str(evaluation.setup)] if evaluation.setup else []),
    ]
    if evaluation.confusion is not None:
        blocks.append(str(evaluation.confusion))
    for title, each in (("label", evaluation.per_label), ("concept", evaluation.per_concept)):
        blocks += [_breakdown(title, each)] if each else []
    for reason in dict.fromkeys(evaluation.skipped.values()):
        names_skipped = ", ".join(n for n, why in evaluation.skipped.items() if why == reason)
        blocks.append(printable(f"Not measured, because {reason}: {names_skipped}."))
    return "\n\n".join(blocks)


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
