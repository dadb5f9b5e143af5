"""What concept models train on: the loss, and what each stage makes of it.

Demanding the other sample's class is right only where the concepts determine it. So the demand is
for any class that those concepts allow, and the image is left to choose among them. Where concepts
say nothing of the class, every class is allowed and nothing is demanded.
"""

import math

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import DataError, UsageError, blaming, check_choice, check_number
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import per_process_seed
from xbottleneck.base.text import quote, shape_text
from xbottleneck.concepts.heads import Bottleneck, Encoding
from xbottleneck.concepts.network import ConceptNetwork, require_network
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import SlotLayout
from xbottleneck.data.task import UNKNOWN_CLASS, columns
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.extraction import extract_features
from xbottleneck.training.batches import Batch
from xbottleneck.training.loop import Tally

_MOST_ROWS = 20_000
# A class is allowed in full if the concepts make it at least this likely, beside the likeliest.
_LIKELY_ENOUGH = 0.1

BALANCES = ("none", "values", "ratio")
RECIPES = ("default", "published")
Rate = float | tuple[float, float]
_ALL = slice(None)

_TEMPERATURE = 2.0

# For each schedule, its stages.
SCHEDULES = {
    "joint": ("joint",),
    "sequential": ("concepts", "classes"),
    "independent": ("concepts", "classes from true concepts"),
}


class AllowedClasses:
    """Logistic regression from true concepts to classes, refitted whenever its examples double.

    It is linear because, for one image, so is a head with a linear class layer. There is one for
    each of the task's D decisions among K options.
    """

    def __init__(self, n_slots: int, decisions: int, options: int) -> None:
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._count = self._fitted_on = 0
        self._usual = torch.zeros(n_slots)
        self._weight = torch.zeros(decisions, options, n_slots)
        self._bias = torch.zeros(decisions, options)

    def learn(self, concepts: Tensor, labels: Tensor) -> None:
        if self._fitted_on >= _MOST_ROWS // 2:
            return
        labels = columns(labels)
        known = (labels != UNKNOWN_CLASS).any(1).nonzero().flatten()
        known = known[:: max(1, math.ceil(len(known) / _MOST_ROWS))]
        self._seen.append((concepts[known].float().cpu(), labels[known].cpu()))
        self._count += len(known)
        if self._count > 2 * self._fitted_on:
            concepts, labels = map(torch.cat, zip(*self._seen, strict=True))
            self._fitted_on, self._usual = len(labels), concepts.nanmean(0).nan_to_num(0.5)
            centred = self._centred(concepts)
            for at, column in enumerate(labels.T):
                self._fit(at, centred[column != UNKNOWN_CLASS], column[column != UNKNOWN_CLASS])

    def _fit(self, decision: int, centred: Tensor, labels: Tensor) -> None:
        weight, bias, classes = self._weight[decision], self._bias[decision], labels.unique()
        if len(classes) < 2:
            return
        with quiet_fitting():
            fitted = LogisticRegression(C=10, max_iter=200).fit(centred.numpy(), labels.numpy())
        # With two classes there is one row, for the second class against the first.
        rows = classes[-len(fitted.coef_) :]
        weight.zero_()[rows] = torch.from_numpy(fitted.coef_).float()
        bias.fill_(-math.inf)[classes] = 0.0
        bias[rows] = torch.from_numpy(fitted.intercept_).float()

    def _centred(self, concepts: Tensor) -> Tensor:
        return (concepts - self._usual.to(concepts)).nan_to_num(0.0)

    def __call__(self, concepts: Tensor, labels: Tensor) -> Tensor:
        """B×D×K: the log of how far each option is allowed. A sample's own always is."""
        logits = self._centred(concepts) @ self._weight.flatten(0, 1).to(concepts).T
        logits = logits.unflatten(1, self._bias.shape) + self._bias.to(concepts)
        allowed = (logits - logits.amax(2, keepdim=True) - math.log(_LIKELY_ENOUGH)).clamp(-30, 0)
        own = torch.arange(logits.shape[2], device=labels.device) == columns(labels)[..., None]
        return allowed.masked_fill(own, 0.0)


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
        loss = loss + self.head_term(encoding, labels, concepts)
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

    def head_term(
        self, encoding: Encoding, labels: Tensor, concepts: Tensor, own: slice = _ALL
    ) -> Tensor | float:
        if type(self.model.head).loss is Bottleneck.loss:
            return 0.0  # and without drawing a seed
        with per_process_seed(), blaming(f"The bottleneck {quote(self.model.kind)}"):
            total = self.model.head.loss(encoding, labels[own], concepts[own], self.model.task)
        return 0.0 if total is None else total / len(labels)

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
) -> Tensor:
    """N×classes, from the rows' features where its last layer reads those, and else from a pass."""
    backbone = model.backbone
    if (layer := backbone.last_layer) is None:
        found = extract_features(
            backbone, data, rows, cache=cache, progress=progress, own_logits=True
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
