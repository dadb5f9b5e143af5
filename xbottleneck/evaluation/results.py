"""Running metrics on a trial, and the result of `evaluate`."""

import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping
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
from xbottleneck.evaluation.trial import BaseTrial, MetricTraits
from xbottleneck.models.declaration import Setup
from xbottleneck.models.wrapped import WrappedModel

HELD_OUT = "held_out_accuracy"


class ImageHistory(NamedTuple):
    """Which images were in the training set.

    Files are recognised by their content. Any other input may have been in the training set.

    Attributes:
        seen: Whether the model is known to have been trained on each image.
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
        """The numbers of unseen images, possibly seen (unknown) images, and seen images."""
        seen, others = int(self.seen.sum()), int((~self.seen).sum())
        unseen = others * self.is_complete
        return {"unseen": unseen, "unknown": others - unseen, "seen": seen}

    @property
    def is_mixed(self) -> bool:
        return bool(self.seen.any() and not self.seen.all())

    @property
    def notes(self) -> list[str]:
        seen, size = self.counts["seen"], len(self.seen)
        note = f"The model was trained on {seen:,} of these {size:,} images, so it scores too high."
        return [note] if seen else []


def describe_history(counts: dict[str, int]) -> str:
    """As in "62 unseen and 170 seen in training", or "all possibly in the training set"."""
    words = {
        "unseen": "unseen",
        "unknown": "possibly in the training set",
        "seen": "seen in training",
    }
    kinds = [kind for kind in words if counts.get(kind)]
    return " and ".join(
        f"{f'{counts[kind]:,}' if len(kinds) > 1 else 'all'} {words[kind]}" for kind in kinds
    )


def are_among(ids: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    """Whether each row's file has one of these content ids."""
    if not (isinstance(inputs, ImageFiles) and len(ids)):
        return torch.zeros(len(rows), dtype=torch.bool)
    return torch.isin(inputs.content_ids(rows.tolist()), ids)


def with_rows(ids: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    """A model's ``trained_on``, with the content ids of these rows added."""
    if not isinstance(inputs, ImageFiles):
        return ids
    return torch.cat([ids, inputs.content_ids(rows.tolist())]).unique()


class Evaluation(dict[str, float]):
    """A dict of metric name to value. Rates are fractions.

    Attributes:
        per_concept: For each metric that is a mean over concepts, its value by concept name.
        per_label: For each metric that is a mean over multi-label outputs, its value by label.
        confusion: A `Confusion`, or `LabelCounts` for a multi-label model. None unless accuracy
            was measured.
        controls: Each metric's value by chance, such as with random players or shuffled labels.
        intervals: The 95% interval of each metric that has one.
        descriptions: What each metric measures.
        notes: Caveats about these values.
        skipped: For each default metric that does not apply, the reason.
        mistakes: The positions in the split of the wrong predictions, if accuracy was measured.
        setup: How the model was run.
        split: The split that was measured.
        size: The number of inputs that were measured.
        image_history: How many inputs were ``unseen`` or ``seen`` in training, and how many may
            have been in the training set (``unknown``).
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
        where = "all splits" if self.split == "all" else f"the {self.split} split"
        return f"On {where} ({self.size:,} inputs, {history})"

    def to_dict(self) -> dict[str, Any]:
        """The metrics and the attributes together, ready for JSON."""
        parts = {"confusion": self.confusion, "setup": self.setup}
        return {**self, **vars(self), **{n: part and part.to_dict() for n, part in parts.items()}}

    def __str__(self) -> str:
        blocks = [
            f"{self.heading}:",
            metric_table(self, list(self), 4),
            *map(printable, self.notes),
            *([str(self.setup)] if self.setup else []),
        ]
        if self.confusion is not None:
            blocks.append(str(self.confusion))
        for title, each in (("label", self.per_label), ("concept", self.per_concept)):
            blocks += [_breakdown(title, each)] if each else []
        for reason in dict.fromkeys(self.skipped.values()):
            names_skipped = ", ".join(n for n, why in self.skipped.items() if why == reason)
            blocks.append(printable(f"Not measured, because {reason}: {names_skipped}."))
        return "\n\n".join(blocks)


def metric_table(evaluation: Evaluation, names: list[str], digits: int) -> str:
    spans = {n: f"{low:.3f} to {high:.3f}" for n, (low, high) in evaluation.intervals.items()}
    controls = {name: f"{value:.{digits}f}" for name, value in evaluation.controls.items()}
    extras = {t: own for t, own in (("95% CI", spans), ("random", controls)) if own.keys() & names}
    rows = [["", "", *extras, ""]] if extras else []
    for name in names:
        beside = [cells.get(name, "") for cells in extras.values()]
        meaning = printable(evaluation.descriptions.get(name, ""))
        rows.append([printable(name), f"{evaluation[name]:.{digits}f}", *beside, meaning])
    return table_text(rows, range(1, len(extras) + 2))


def _breakdown(title: str, each: dict[str, dict[str, float]]) -> str:
    rows = [[title, *map(printable, each)]]
    for name in dict.fromkeys(name for values in each.values() for name in values):
        cells = [f"{values[name]:.4f}" if name in values else "" for values in each.values()]
        rows.append([printable(name), *cells])
    return table_text(rows, range(1, len(each) + 1))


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
        traits = MetricTraits.of(metric)
        try:
            if not traits.supports(trial.task):
                raise NotApplicable("it does not declare many_labels = True")
            with blaming(f"The metric {quote(name)}"):
                _record(result, name, metric(trial), traits.per_label)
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
        result.descriptions[name] = traits.description
        if traits.control:
            result.controls[name] = float(traits.control(trial))
        elif trial.control is not None and traits.controlled:
            with suppress(NotApplicable):
                result.controls[name] = float(metric(trial.control))
    if "accuracy" in result:
        result.confusion, result.mistakes = trial.confusion(), trial.mistakes()
    result.notes += trial.notes
    return result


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
    """The metrics named, or else every default metric that suits a type of trial."""
    if names is None:
        return dict(_default_metrics(trial_type.kinds))
    metrics = {one.label: make("metrics", one) for one in choose_all("metrics", names)}
    for name, metric in metrics.items():
        if not MetricTraits.of(metric).suits(trial_type.kinds):
            raise NotApplicable(
                f"{quote(name)} cannot be measured: it is not for {trial_type.subject}."
            )
    return metrics


def _default_metrics(kinds: Collection[str]) -> Iterator[tuple[str, Any]]:
    for name, component in registry.installed().components["metrics"].items():
        try:
            metric = component.factory_for()()
        except Exception as error:
            # A plugin's metric that nobody asked for must not stop the others.
            warn(f"The metric {quote(name)} of {component.package} failed: {first_line(error)}.")
            continue
        if MetricTraits.of(metric).is_default_for(kinds):
            yield name, metric
