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
        score = torch.no_grad()(lambda _, x: model.classifier(x).float().cpu())
        trial._logits = torch.cat(list(Runner(model.backbone, data.inputs).each(rows, score)))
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

    def section(self, request: ReportRequest) -> Section:
        return AccuracySection(request, self)
