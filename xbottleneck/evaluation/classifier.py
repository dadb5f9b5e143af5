"""A classifier with no explanation of its own, as `evaluate` and `report` take it."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from xbottleneck.base.text import key
from xbottleneck.data.alignment import check_names, match_labels
from xbottleneck.data.dataset import Data
from xbottleneck.evaluation.section import AccuracySection, ReportRequest, Section
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import ClassifierHolder
from xbottleneck.models.task import as_marks


class ClassifierTrial(BaseTrial):
    """The trial of a classifier with no concepts or debate."""

    kinds: ClassVar[tuple[str, ...]] = ("classes",)
    subject = "a classifier with no concepts or debate"
    _logits: Tensor

    @classmethod
    def of(
        cls, model: Any, data: Data, rows: Tensor, seed: int, cache: CacheLike, progress: bool
    ) -> Self:
        labels, notes = match_labels(data, model.classes, model.task)
        trial = cls(labels[rows].long(), model.task, data.units[rows])
        trial.model, trial.notes = model, notes
        trial._logits = model.scores_of(data, rows)
        if data.classes and not set(map(key, data.classes)) & set(map(key, model.classes)):
            check_names(model.classes, trial.labels, trial.task.decide(trial.logits))
        return trial

    @property
    def logits(self) -> Tensor:
        return self._logits


class LabelsTrial(ClassifierTrial):
    kinds = ("classes", "labels")


class BareClassifier(ClassifierHolder):
    """A plain classifier: the user's own, an audited one or a repaired one."""

    @property
    def trial_type(self) -> type[ClassifierTrial]:
        return LabelsTrial if self.many_labels else ClassifierTrial

    def require_trained(self, verb: str) -> None:
        """A bare classifier needs no training."""

    def scores_of(self, data: Data, rows: Tensor) -> Tensor:
        score = torch.no_grad()(lambda _, x: self.classifier(x).float().cpu())
        return torch.cat(list(Runner(self.backbone, data.inputs).each(rows, score)))

    def section(self, request: ReportRequest) -> Section:
        return AccuracySection(request, self)


class RecordedClassifier(BareClassifier):
    """Replays a model's predictions for some data, so that accuracy takes no second pass.

    Its scores are only +1 and -1, so metrics that rank images mean nothing for it.
    """

    def __init__(self, model: BareClassifier, decisions: Tensor) -> None:
        super().__init__(model.classifier, model.classes)
        self._decisions = decisions

    def scores_of(self, data: Data, rows: Tensor) -> Tensor:
        return 2.0 * as_marks(self._decisions[rows], len(self.classes)) - 1
