"""The loss that concept models train on."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.backbone.adapter import shape_text
from xbottleneck.bottlenecks.model import ConceptModel, require_model
from xbottleneck.checks import check_choice, check_number
from xbottleneck.concepts import SlotLayout
from xbottleneck.data.dataset import UNKNOWN_CLASS
from xbottleneck.errors import DataError, UsageError
from xbottleneck.protocols import Encoding

BALANCES = ("none", "values", "ratio")


class ConceptLoss(nn.Module):
    """Class cross-entropy, plus ``concept_weight`` times the concepts' mean cross-entropy.

    Call it as ``loss(x, labels, concepts)``: it runs the model and gives a scalar. Labels of -1
    and concepts of NaN are unknown, and are left out of both terms and of RandInt.

    Args:
        model: The model to train.
        concept_weight: By default the head's own: 5, or 0 for the no-concepts control.
        randint: While the model is in training mode, the chance that the class predictor sees a
            concept's true value in place of the prediction. By default 0.5 for a CEM, else 0.
        balance: ``"none"``; ``"values"``, which weights a concept's rarer values up, by the
            inverse square root of their frequency; or ``"ratio"``, which scales each binary
            concept's whole loss by its negatives over its positives.
        training_concepts: The N×k training labels that ``balance`` counts.
    """

    _weights: Tensor

    def __init__(
        self,
        model: ConceptModel,
        *,
        concept_weight: float | None = None,
        randint: float | None = None,
        balance: str = "none",
        training_concepts: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model = require_model(model)
        if not hasattr(model, "head"):
            raise UsageError(
                "This module's input shape is not known yet. Call model(x) once first."
            )
        weight = model.head.default_concept_weight if concept_weight is None else concept_weight
        self.concept_weight = check_number("concept_weight", weight)
        rate = model.head.default_randint if randint is None else randint
        self.randint = check_number("randint", rate, 0, 1)
        if check_choice("balance", balance, BALANCES) != "none" and training_concepts is None:
            raise UsageError(f"balance={balance!r} needs training_concepts, to count the values.")
        weights = _balance_weights(model.head.layout, balance, training_concepts)
        self.register_buffer("_weights", weights, persistent=False)

    def forward(self, x: Tensor, labels: Tensor, concepts: Tensor | None = None) -> Tensor:
        encoding = self.model.encode(self.model.embed(x))
        shape, device = encoding.logits.shape, encoding.logits.device
        concepts = torch.full(shape, torch.nan) if concepts is None else concepts
        if concepts.shape != shape or labels.shape != shape[:1]:
            raise DataError(
                f"The loss needs {shape[0]} labels and {shape_text(shape)} concepts; "
                f"got {shape_text(labels.shape)} and {shape_text(concepts.shape)}."
            )
        if labels.max() >= self.model.num_classes:
            raise DataError(
                f"There is a label {int(labels.max())}, but the model has "
                f"{self.model.num_classes} classes. Wrap with classes=data.classes."
            )
        concepts = concepts.to(device, torch.float32)
        corrections = self.draw_corrections(concepts) if self.model.training else None
        class_term = self.class_term(encoding, labels.to(device).long(), corrections)
        return class_term + self.concept_weight * self.concept_term(encoding, concepts)

    def draw_corrections(self, concepts: Tensor) -> Tensor | None:
        """RandInt: each sample's true concepts, whole, with the rest set to NaN."""
        if self.randint == 0:
            return None
        layout = self.model.head.layout
        chosen = torch.rand(len(concepts), len(layout.real)).to(concepts.device) < self.randint
        return concepts.masked_fill(~chosen[:, layout.owner], torch.nan)

    def class_term(self, encoding: Encoding, labels: Tensor, corrections: Tensor | None) -> Tensor:
        logits = self.model.head.classify(encoding, corrections).float()
        total = functional.cross_entropy(
            logits, labels, ignore_index=UNKNOWN_CLASS, reduction="sum"
        )
        return total / (labels != UNKNOWN_CLASS).sum().clamp(min=1)

    def concept_term(self, encoding: Encoding, concepts: Tensor) -> Tensor:
        layout = self.model.head.layout
        targets = layout.grid(concepts)
        known = ~targets.isnan().any(-1, keepdim=True)
        weighted = torch.where(known, targets, 0.0) * self._weights.to(targets.device)
        return -(weighted * layout.log_grid(encoding.logits.float())).sum() / known.sum().clamp(
            min=1
        )


def _balance_weights(layout: SlotLayout, balance: str, concepts: Tensor | None) -> Tensor:
    """A weight for each value of each concept, n×v."""
    if balance == "none" or concepts is None:
        return layout.real.float()
    counts = layout.grid(concepts.to(layout.real.device).float()).nansum(0)
    if balance == "values":
        weights = counts.clamp(min=1).rsqrt()
        scale = counts.sum(1, keepdim=True) / (counts * weights).sum(1, keepdim=True)
        return weights * scale.nan_to_num(1.0) * layout.real
    # A constant concept would get a weight of zero or infinity.
    is_binary = layout.total(layout.exclusive.float()[None])[0] == 0
    varies = is_binary & (counts[:, 0] > 0) & (counts[:, 1] > 0)
    return torch.where(varies, counts[:, 0] / counts[:, 1], 1.0)[:, None] * layout.real
