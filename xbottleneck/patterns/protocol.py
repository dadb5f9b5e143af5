"""A classifier with no concepts or debate, as a model that can be measured and shown."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import ClassifierHolder
from xbottleneck.base.names import key
from xbottleneck.data.dataset import Data
from xbottleneck.data.task import task_of
from xbottleneck.evaluation.section import AccuracySection, ReportRequest, Section
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike
from xbottleneck.patterns.labels import check_names, match_labels
from xbottleneck.patterns.places import CellReader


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
            cls(labels[rows].long(), task_of(model.many_labels)),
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
