"""A bare classifier as one of our models, and a data set's labels in its order of classes."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from xbottleneck.backbone.classifier import ClassifierHolder
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import key, quote, quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.data.task import UNKNOWN_CLASS, are_unnamed, class_names, find_class, task_of
from xbottleneck.evaluation.section import AccuracySection, ReportRequest, Section
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike
from xbottleneck.patterns.cells import CellReader

ClassLike = str | int

_FEWEST_TO_TELL = 10


def name_and_choose(
    own: Sequence[str], count: int, given: ClassLike | Iterable[ClassLike] | None
) -> tuple[list[str], list[int]]:
    """The names of a model's outputs, and which of them to audit."""
    listed = [given] if isinstance(given, str | int) else None if given is None else list(given)
    names = list(own) or class_names(count)
    if listed == []:
        raise UsageError("classes is empty. Name at least one, or leave it out to audit them all.")
    try:
        chosen = range(count) if listed is None else {find_class(one, names) for one in listed}
    except UsageError as error:
        fix = " To name its outputs, use xb.declare(model, classes=...)." * are_unnamed(names)
        raise UsageError(f"{error}{fix}") from error
    return list(names), sorted(chosen)


def match_labels(data: Data, names: Sequence[str], many_labels: bool) -> tuple[Tensor, list[str]]:
    """The labels, with -1 for any class that the model lacks; and what to tell the user of that.

    They are N class indices or, with ``many_labels``, N×classes.
    """
    labels, classes, notes = data.labels, data.classes, []
    if labels.ndim == 2 and labels.shape[1] == 1 and not many_labels:
        labels, classes = labels[:, 0], [f"no {classes[0]}", classes[0]]
    position = {key(name): index for index, name in enumerate(names)}
    cells = [position.get(key(name), UNKNOWN_CLASS) for name in classes]
    absent = [name for name in classes if key(name) not in position]
    if len(absent) == len(classes) == len(names):
        cells = list(range(len(names)))
        if not (are_unnamed(names) or are_unnamed(classes)):
            notes.append("The data's classes have other names, so they were matched by position.")
    elif absent:
        notes.append(
            f"The model has no class called {quote_all(absent, 5)}, so those labels were not used. "
            "To name its outputs, use xb.declare(model, classes=...)."
        )
    # The last entry, or column, is where -1 lands.
    moves = torch.tensor([*cells, UNKNOWN_CLASS])
    if not many_labels:
        if labels.ndim == 2:
            raise UsageError("The data has many labels for each image, but the model gives one.")
        return moves[labels], notes
    matched = torch.full((len(labels), len(names) + 1), UNKNOWN_CLASS, dtype=torch.int8)
    if labels.ndim == 2:
        matched[:, moves[:-1]] = labels.to(torch.int8)
    else:
        matched[torch.arange(len(labels)), moves[labels]] = 1
    return matched[:, :-1], notes


def check_names(names: Sequence[str], labels: Tensor, decisions: Tensor) -> None:
    """Refuse labels under which the model's decisions show that classes have changed places."""
    truth, given = (as_marks(one, len(names)).float() for one in (labels, decisions))
    shares = (truth.T @ given / truth.sum(0).clamp(min=1)[:, None]).numpy()
    _, order = linear_sum_assignment(shares, maximize=True)
    moved = [at for at, other in enumerate(order) if other != at and truth[:, at].any()]
    # One class that is often taken for another is only a weak model.
    swapped = [at for at in moved if shares[at, order[at]] > max(0.5, 2 * shares[at, at])]
    if len(swapped) > 1 and truth[:, swapped].sum() >= _FEWEST_TO_TELL:
        first = swapped[0]
        raise DataError(
            f"The model calls most images that stand for {quote(names[first])} "
            f"{quote(names[order[first]])}, so the data's classes seem to be named or ordered "
            f"otherwise. Name them as the model does: {quote_all(names, 5)}."
        )


def as_marks(labels: Tensor, count: int) -> Tensor:
    """`has_class` for every class: N×count."""
    return labels[:, None] == torch.arange(count) if labels.ndim == 1 else labels == 1


class ClassifierTrial(BaseTrial):
    """A held classifier's own answers."""

    kinds: ClassVar[tuple[str, ...]] = ("classes",)
    subject = "a classifier with no concepts or debate"
    _logits: Tensor

    @classmethod
    def of(
        cls, model: Any, data: Data, rows: Tensor, seed: int, cache: CacheLike, progress: bool
    ) -> Self:
        labels, notes = match_labels(data, model.classes, model.many_labels)
        trial, reader = (
            cls(labels[rows].long(), task_of(model.many_labels), data.units[rows]),
            CellReader(model.classifier, data.inputs, 0),  # never rounded
        )
        trial.model, trial.notes = model, notes
        trial._logits = torch.cat(list(reader.each(rows, lambda _, x: reader.scores(x))))
        if data.classes and not set(map(key, data.classes)) & set(map(key, model.classes)):
            check_names(model.classes, trial.labels, trial.task.decide(trial.logits))
        return trial

    @property
    def logits(self) -> Tensor:
        return self._logits


class LabelsTrial(ClassifierTrial):
    kinds = ("classes", "labels")


class BareClassifier(ClassifierHolder):
    """A classifier as it is: the user's own, an audited one or a repaired one."""

    @property
    def trial_type(self) -> type[ClassifierTrial]:
        return LabelsTrial if self.many_labels else ClassifierTrial

    def require_trained(self, verb: str) -> None:
        """It is finished when it is made."""

    def section(self, request: ReportRequest) -> Section:
        return AccuracySection(request, self)
