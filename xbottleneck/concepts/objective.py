"""What each stage of `fit` makes of the loss, and how a mimic learns from its original."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.seeding import per_process_seed
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.dataset import Data
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.extraction import extract_features
from xbottleneck.training.batches import Batch
from xbottleneck.training.loop import Tally

_TEMPERATURE = 2.0

# For each schedule, its stages.
SCHEDULES = {
    "joint": ("joint",),
    "sequential": ("concepts", "classes"),
    "independent": ("concepts", "classes from true concepts"),
}


def as_classes(logits: Tensor) -> Tensor:
    """A single logit becomes that of the second of two classes."""
    logits = logits.float().cpu()
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def original_logits(
    model: ConceptNetwork,
    data: Data,
    rows: Tensor,
    features: Tensor,
    cache: CacheLike,
    progress: bool,
    exact: bool = False,
) -> Tensor:
    """N×classes, from the rows' features where its last layer reads those, and else from a pass."""
    backbone = model.backbone
    if (layer := backbone.last_layer) is None:
        found = extract_features(
            backbone, data, rows, cache=cache, progress=progress, own_logits=True, exact=exact
        )
        return as_classes(found)
    with torch.no_grad():
        parts = features[:, : layer.in_features].split(1024)
        return torch.cat([as_classes(layer(part.to(layer.weight))) for part in parts])


def distillation(model: ConceptNetwork, logits: Tensor, original: Tensor) -> Tensor:
    """Summed over the batch. The original's doubts say much more of it than its decisions do."""
    ours, theirs = (
        (model.task.by_decision(one.float()) / _TEMPERATURE).log_softmax(-1)
        for one in (logits, original)
    )
    return (theirs.exp() * (theirs - ours)).sum(-1).mean(-1).sum() * _TEMPERATURE**2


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
        loss, model, features = self.loss, self.loss.network, batch.x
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
            if self.training:
                total = total + loss.head_term(encoding, labels, concepts, own)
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
