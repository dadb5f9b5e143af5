"""The loss that concept models train on."""

import torch
from torch import Tensor, nn

from xbottleneck.base.checks import check_choice, check_number
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import shape_text
from xbottleneck.concepts.heads.base import Encoding
from xbottleneck.concepts.network import ConceptNetwork, require_network
from xbottleneck.concepts.swapping import AllowedClasses
from xbottleneck.data.slots import SlotLayout
from xbottleneck.data.task import UNKNOWN_CLASS

BALANCES = ("none", "values", "ratio")
RECIPES = ("default", "published")
Rate = float | tuple[float, float]
_ALL = slice(None)


class ConceptLoss(nn.Module):
    """Class cross-entropy, plus ``concept_weight`` times the concepts' mean cross-entropy.

    With many labels, the first is the mean of their binary cross-entropies.

    For a CEM there is a third term, ``swap`` times the loss of each sample under the concepts of
    another in its batch, which teaches the model to follow corrections that contradict the image.

    Call it as ``loss(x, labels, concepts)``: it runs the model and gives a scalar. Labels of -1
    and concepts of NaN are unknown, and are left out of each term and of RandInt.

    Args:
        model: The model to train.
        concept_weight: By default the head's own: 5, or 0 for the no-concepts control.
        randint: While the model is in training mode, the chance that the class predictor sees a
            concept's true value in place of the prediction; or a range, from which each sample
            draws its own chance. By default (0, 1) for a CEM, else 0.
        swap: The weight of the swap term. By default 1 for a CEM, else 0.
        recipe: ``"published"`` changes those defaults to the paper's: RandInt at 0.25 for a CEM,
            and no swap term.
        balance: ``"none"``; ``"values"``, which weights a concept's rarer values up, by the
            inverse square root of their frequency; or ``"ratio"``, which scales each binary
            concept's whole loss by its negatives over its positives.
        training_concepts: The N×k training labels that ``balance`` counts.
        training_labels: Their N classes. The swap term learns from the two which classes a set of
            concepts allows; without them, it learns that from the batches as they come.
    """

    _weights: Tensor

    def __init__(
        self,
        model: ConceptNetwork,
        *,
        concept_weight: float | None = None,
        randint: Rate | None = None,
        swap: float | None = None,
        recipe: str = "default",
        balance: str = "none",
        training_concepts: Tensor | None = None,
        training_labels: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model = require_network(model)
        if not hasattr(model, "head"):
            raise UsageError(
                "This module's input shape is not known yet. Call model(x) once first."
            )
        weight = model.head.default_concept_weight if concept_weight is None else concept_weight
        self.concept_weight = check_number("concept_weight", weight)
        rate, swap_weight = model.head.default_randint, model.head.default_swap
        if check_choice("recipe", recipe, RECIPES) == "published":
            rate, swap_weight = 0.25 if rate else 0.0, 0.0
        self.randint = _checked_rate(rate if randint is None else randint)
        self.swap = check_number("swap", swap_weight if swap is None else swap)
        self.swap = self.swap if model.concepts else 0.0
        options = model.task.options(model.classes)
        self._allowed = AllowedClasses(len(model.concepts.slots), len(options), len(options[0]))
        self._learns_from_batches = training_concepts is None or training_labels is None
        if self.swap and training_concepts is not None and training_labels is not None:
            self._allowed.learn(training_concepts, training_labels)
        if check_choice("balance", balance, BALANCES) != "none" and training_concepts is None:
            raise UsageError(f"balance={balance!r} needs training_concepts, to count the values.")
        weights = _balance_weights(model.head.layout, balance, training_concepts)
        self.register_buffer("_weights", weights, persistent=False)

    def forward(self, x: Tensor, labels: Tensor, concepts: Tensor | None = None) -> Tensor:
        encoding = self.model.encode(self.model.embed(x))
        shape, device = encoding.logits.shape, encoding.logits.device
        concepts = torch.full(shape, torch.nan) if concepts is None else concepts
        wanted = self.model.task.unknown(shape[0], self.model.num_classes).shape
        if concepts.shape != shape or labels.shape != wanted:
            hint = " For many labels, call xb.fit first." if labels.ndim > len(wanted) else ""
            raise DataError(
                f"The loss needs {shape_text(wanted)} labels and {shape_text(shape)} concepts; "
                f"got {shape_text(labels.shape)} and {shape_text(concepts.shape)}.{hint}"
            )
        if labels.max() >= self.model.num_classes:
            raise DataError(
                f"There is a label {int(labels.max())}, but the model has "
                f"{self.model.num_classes} classes. Wrap with classes=data.classes."
            )
        concepts, labels = concepts.to(device, torch.float32), labels.to(device).long()
        loss = self.concept_weight * self.concept_term(encoding, concepts)
        if not self.model.training:
            return loss + self.class_term(encoding, labels, None)
        if self.swap and self._learns_from_batches:
            self._allowed.learn(concepts, labels)
        loss = loss + self.class_term(encoding, labels, self.draw_corrections(concepts))
        return loss + self.swap_term(encoding, labels, concepts)

    def draw_corrections(self, concepts: Tensor) -> Tensor | None:
        """RandInt: each sample's true concepts, whole, with the rest set to NaN."""
        if not self.randint:
            return None
        layout, rate = self.model.head.layout, self.randint
        chance = torch.empty(len(concepts), 1).uniform_(*rate) if isinstance(rate, tuple) else rate
        chosen = (torch.rand(len(concepts), len(layout.real)) < chance).to(concepts.device)
        return concepts.masked_fill(~chosen[:, layout.owner], torch.nan)

    # Each term takes a whole batch's labels and the encoding of its `own` rows, and gives those
    # rows' part of the batch's loss. So the parts of several processes sum to the loss of one.

    def swap_term(
        self, encoding: Encoding, labels: Tensor, concepts: Tensor, own: slice = _ALL
    ) -> Tensor | float:
        """Weighted: how unlikely the classes are that another sample's concepts allow."""
        if not self.swap:
            return 0.0
        donors = torch.randperm(len(labels))[own].to(labels.device)
        given = concepts[donors]
        logits = self.model.task.by_decision(self.model.head.classify(encoding, given).float())
        allowed = self._allowed(given, labels[donors])
        losses = -(logits.log_softmax(2) + allowed).logsumexp(2).mean(1)
        # Where a donor's concepts are unknown, the sample keeps its own, and with them its class.
        return self.swap * (
            (losses * (~given.isnan()).float().mean(1).square()).sum() / len(labels)
        )

    def class_term(
        self, encoding: Encoding, labels: Tensor, corrections: Tensor | None, own: slice = _ALL
    ) -> Tensor:
        given = None if corrections is None else corrections[own]
        logits = self.model.head.classify(encoding, given).float()
        known = (labels != UNKNOWN_CLASS).sum()
        return self.model.task.loss(logits, labels[own]) / known.clamp(min=1)

    def concept_term(self, encoding: Encoding, concepts: Tensor, own: slice = _ALL) -> Tensor:
        layout = self.model.head.layout
        targets = layout.grid(concepts)
        known = ~targets.isnan().any(-1, keepdim=True)
        weighted = torch.where(known, targets, 0.0)[own] * self._weights.to(targets.device)
        total = -(weighted * layout.log_grid(encoding.logits.float())).sum()
        return total / known.sum().clamp(min=1)


def _checked_rate(rate: object) -> Rate:
    if not isinstance(rate, tuple | list):
        return check_number("randint", rate, 0, 1)
    ends = sorted(check_number("randint", end, 0, 1) for end in rate)
    if len(ends) != 2:
        raise UsageError(f"randint must be a chance, or the two ends of a range; got {rate!r}.")
    return ends[0], ends[1]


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
