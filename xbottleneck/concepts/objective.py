"""What each stage of a concept model's training minimises."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.seeding import per_process_seed
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.mimicry import distillation
from xbottleneck.data.dataset import Data
from xbottleneck.training.batches import Batch
from xbottleneck.training.loop import Tally

# For each schedule, its stages.
SCHEDULES = {
    "joint": ("joint",),
    "sequential": ("concepts", "classes"),
    "independent": ("concepts", "classes from true concepts"),
}


class ConceptObjective(nn.Module):
    """One stage's loss on a batch of features or inputs, with figures for validation."""

    def __init__(
        self, loss: ConceptLoss, stage: str, on_features: bool, dropout: float, data: Data
    ) -> None:
        super().__init__()
        self.loss, self.on_features, self.dropout = loss, on_features, dropout
        self.trains_concepts = stage in ("joint", "concepts")
        # Agreement with a model's labels must not pass for accuracy.
        self.scores_concepts = data.model_labels is None
        self.trains_classes = stage != "concepts"
        self.given_truth = stage == "classes from true concepts"

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        loss, model, features = self.loss, self.loss.model, batch.x
        labels, concepts, own = batch.labels, batch.concepts, batch.own
        if model.mimic:
            features, original = features.tensor_split([-model.num_classes], 1)
        if not self.on_features:
            with per_process_seed():
                features = model.embed(features)
        scaled = model.scaler(features.to(model.scaler.mean))
        if self.training and self.dropout:
            kept = functional.dropout(scaled.new_ones(len(labels), scaled.shape[1]), self.dropout)
            scaled = scaled * kept[own]
        encoding = model.encode_scaled(scaled)
        total = torch.zeros((), device=scaled.device)
        if self.trains_concepts and loss.concept_weight:
            total = total + loss.concept_weight * loss.concept_term(encoding, concepts, own)
        if self.trains_classes:
            # Validation draws corrections too, so that the weights kept are ones that heed them.
            corrections = concepts if self.given_truth else loss.draw_corrections(concepts)
            total = total + loss.class_term(encoding, labels, corrections, own)
            total = total + loss.swap_term(encoding, labels, concepts, own)
            if model.mimic and not self.given_truth:
                total = total + distillation(model, model.head.classify(encoding), original) / len(
                    labels
                )
        if self.training:
            return total, {}

        layout, prediction = model.head.layout, model.finish(encoding)
        truth, labels = layout.grid(concepts[own]), labels[own]
        known = ~truth.isnan().any(-1)
        right = known & (layout.grid(prediction.concepts).argmax(-1) == truth.argmax(-1))
        tally = {"concept_accuracy": (right.sum(), known.sum())} if self.scores_concepts else {}
        if self.trains_classes:
            tally["accuracy"] = model.task.count_right(model.task.decide(prediction.logits), labels)
        return total, tally
