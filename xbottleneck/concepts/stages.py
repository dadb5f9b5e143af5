"""A concept model's stages of training, on features or on images."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.backbone.probing import evaluating
from xbottleneck.base import parallel
from xbottleneck.base.errors import NotApplicable, blaming
from xbottleneck.base.names import quote
from xbottleneck.concepts.heads.base import Bottleneck
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.metrics.controls import MOST_TRAINING_ROWS
from xbottleneck.concepts.metrics.scores import concept_accuracy
from xbottleneck.concepts.metrics.steering import steered_share
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.objective import ConceptObjective
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Augment
from xbottleneck.evaluation.label_metrics import label_f1
from xbottleneck.evaluation.trial import accuracy
from xbottleneck.features.extraction import extract_features
from xbottleneck.training.batches import FeatureBatches, InputBatches
from xbottleneck.training.loop import Stage


class Run:
    """One call of `fit`: its rows, their features, and the stages built on them."""

    def __init__(
        self,
        model: ConceptNetwork,
        data: Data,
        train: Tensor,
        val: Tensor,
        loss: ConceptLoss,
        settings: ConceptSettings,
    ) -> None:
        self.model, self.data, self.loss, self.settings = model, data, loss, settings
        self.rows = {"train": train, "val": val}
        self._features: dict[str, Tensor] = {}

    def features(self, split: str) -> Tensor:
        """Asked for only once the backbone has stopped changing."""
        if split not in self._features:
            self._features[split] = extract_features(
                self.model.backbone,
                self.data,
                self.rows[split],
                cache=self.settings.cache,
                progress=self.settings.progress,
            )
        return self._features[split]

    def on_features(self, name: str) -> Stage:
        head, (train, val) = self.model.head, self.rows.values()
        plan = self.settings.for_features(
            len(train), self.model.backbone, head.default_weight_decay
        )
        objective = ConceptObjective(self.loss, name, True, plan.dropout)
        weights = head.parameters() if objective.trains_concepts else head.class_parameters()
        self.model.requires_grad_(False)
        return Stage(
            name,
            objective,
            head,
            self._groups(weights, plan.learning_rate, plan.weight_decay),
            FeatureBatches(self.data, train, plan.batch_size, True, self.features("train")),
            FeatureBatches(self.data, val, 1024, False, self.features("val")) if len(val) else None,
            plan,
        )

    def on_inputs(self, name: str, augment: Augment | None) -> Stage:
        backbone, (train, val) = self.model.backbone, self.rows.values()
        plan = self.settings.for_finetuning(len(train), backbone)
        return Stage(
            name,
            ConceptObjective(self.loss, name, False, plan.dropout),
            self.model,
            [
                *self._groups(self.model.head.parameters(), plan.learning_rate, plan.weight_decay),
                *self._groups(
                    backbone.parameters(), plan.backbone_learning_rate, plan.weight_decay
                ),
            ],
            InputBatches(self.data, train, plan.batch_size, True, backbone, augment),
            InputBatches(self.data, val, plan.batch_size, False, backbone) if len(val) else None,
            plan,
        )

    def _groups(
        self, weights: Iterable[nn.Parameter], rate: float, decay: float
    ) -> list[dict[str, Any]]:
        """Biases and norms do not decay, nor does the class predictor of a concept head.

        It is the layers on the features that overfit. A predictor on a few concepts needs large
        weights to be sure of anything.
        """
        spared = set(self.model.head.predictor.parameters()) if self.model.concepts else set()
        trained = [weight.requires_grad_() for weight in weights if weight.is_floating_point()]
        decays = {
            weight: decay if weight.ndim > 1 and weight not in spared else 0.0 for weight in trained
        }
        return [
            {
                "params": [w for w in trained if decays[w] == amount],
                "lr": rate,
                "weight_decay": amount,
            }
            for amount in dict.fromkeys(decays.values())
        ]

    def calibrate(self) -> None:
        # Skipped where it does nothing, as after fine-tuning it costs a pass over the images.
        if type(self.model.head).calibrate is not Bottleneck.calibrate:
            with torch.no_grad(), evaluating(self.model):
                chunks = self.features("train").split(1024)
                self.model.head.calibrate(torch.cat([self.model.encode(c).logits for c in chunks]))

    def refine(self) -> None:
        model, rows = self.model, self.rows["train"]
        if type(model.head).refine is Bottleneck.refine:
            return
        chosen = torch.randperm(len(rows))[:MOST_TRAINING_ROWS].sort().values
        features = model.scaler(self.features("train")[chosen].to(model.scaler.mean))
        truth = self.data.labels[rows[chosen]], self.data.concept_values[rows[chosen]]
        with evaluating(model), blaming(f"The bottleneck {quote(model.kind)}"):
            model.head.refine(features, *(part.to(features.device) for part in truth))
        parallel.sync_weights(model.head)

    def summary(self) -> dict[str, Any]:
        """The figures that a model carries, so that an explanation can say how far to trust it."""
        if not len(self.rows["val"]):
            return {}
        trial = Trial(self.model, self.data, self.rows["val"], self.features("val"))
        summary: dict[str, Any] = {"size": len(trial.labels)}
        for name, measure in (("accuracy", accuracy), ("steerability", steered_share)):
            with suppress(NotApplicable):
                summary[name] = float(measure(trial))
        for breakdown in (concept_accuracy, *[label_f1] * self.model.many_labels):
            with suppress(NotApplicable):
                summary[breakdown.__name__] = breakdown(trial)
        return summary
