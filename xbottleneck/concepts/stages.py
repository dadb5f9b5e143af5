"""The stages of training a concept model: their batches, parameters and objective."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base import parallel
from xbottleneck.base.devices import in_bfloat16, trains_in_bfloat16
from xbottleneck.base.errors import NotApplicable, blaming
from xbottleneck.base.seeding import per_process_seed, sample
from xbottleneck.base.statistics import mean_difference
from xbottleneck.base.text import quote
from xbottleneck.concepts.heads import Bottleneck
from xbottleneck.concepts.ignoring import HalfSwapped, Ignoring
from xbottleneck.concepts.inquiry import Questions
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.metrics.meaning import agreement, steered_share, unexplained
from xbottleneck.concepts.metrics.scores import (
    MOST_TRAINING_ROWS,
    concept_accuracy,
    concept_counts,
    concept_f1,
)
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.propagation import ANSWER_ERROR, count_rates
from xbottleneck.concepts.scaling import Scaler, noise_in
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Augment
from xbottleneck.data.interventions import with_errors
from xbottleneck.data.schema import SlotLayout
from xbottleneck.evaluation.plugin import label_f1
from xbottleneck.evaluation.trial import accuracy
from xbottleneck.labelling.calibration import calibrated
from xbottleneck.labelling.checks import check_concepts
from xbottleneck.models.probing import evaluating
from xbottleneck.models.task import UNKNOWN_CLASS, Task, as_marks, columns
from xbottleneck.training.batches import Batch, FeatureBatches, InputBatches
from xbottleneck.training.loop import Stage, Tally

_TEMPERATURE = 2.0
# Propagation is tested on about this many draws in all, with up to this many for each input.
_PROPAGATION_DRAWS, _MOST_DRAWS_EACH = 2000, 10
# How much of another row's noise is added to each row in training, and how many rows supply it.
_NOISE, _MOST_FOR_NOISE = 1.25, 20_000
# With Adam, a step moves a logit in proportion to the predictor's width. So its rate is the head's
# at this width, and is inversely proportional to the width.
_PREDICTOR_WIDTH = 512


class Run:
    """One call of `fit`: its targets, features and loss, and the stages built on them.

    Attributes:
        data: The data to train on, with any mimicked or calibrated labels in place.
        rows: The rows of the ``"train"`` and ``"val"`` splits.
    """

    def __init__(
        self, model: ConceptNetwork, data: Data, rows: dict[str, Tensor], settings: ConceptSettings
    ) -> None:
        self.model, self.data, self.rows, self.settings = model, data, rows, settings
        self._features: dict[str, Tensor] = {}
        self._original: dict[str, Tensor] = {}
        self._swapped: dict[str, tuple[Tensor, Tensor]] = {}
        if model.mimic:
            self._label_by_original()
        if data.model_labels is not None and not data.person_values.isnan().all():
            self._calibrate_labels(data.model_labels.values)
        if settings.finetune:
            self._features.clear()
        self.settings = settings.resolved_for(model, len(rows["train"]))
        self.loss = self.settings.loss_for(model, self.data, rows["train"])

    @functools.cached_property
    def ignoring(self) -> Ignoring | None:
        if not self.settings.ignore:
            return None
        return Ignoring(self.model, self.data, self.rows["train"], self.settings)

    def _label_by_original(self) -> None:
        """Replace the class labels with the predictions of the mimicked classifier."""
        model, how = self.model, (self.settings.cache, self.settings.progress)
        labels = model.task.unknown(len(self.data), model.num_classes)
        for split, rows in self.rows.items():
            self._original[split] = model.original_logits(
                self.data, rows, self.features(split), *how, exact=split != "train"
            )
            labels[rows] = model.task.decide(self._original[split])
        self.data = dataclasses.replace(self.data, labels=labels)

    def _calibrate_labels(self, guessed: Tensor) -> None:
        """Adjust the model-labelled concepts to agree with a person's training labels."""
        data, rows = self.data, torch.cat(list(self.rows.values()))
        features = torch.cat(list(map(self.features, self.rows)))
        scaler, values = Scaler(features.shape[1]), data.concept_values.clone()
        scaler.fit(features)
        layout, is_training = SlotLayout(data.concepts), torch.isin(rows, self.rows["train"])
        values[rows] = calibrated(
            layout, data.person_values[rows], guessed[rows], scaler(features), is_training
        )
        self.data = dataclasses.replace(data, concept_values=values)

    def features(self, split: str) -> Tensor:
        """The split's features. They are remembered, so the backbone must not change afterwards."""
        if split not in self._features:
            # The validation accuracy is reported, so those features are computed exactly.
            how = self.settings.cache, self.settings.progress, split != "train"
            self._features[split] = self.model.extract(self.data, self.rows[split], *how)
        return self._features[split]

    def fit_scaler(self) -> None:
        scaler = self.model.scaler
        scaler.fit(self.features("train"))
        if self.settings.denoise:
            scaler.whiten(*self._with_noise())
            parallel.sync_weights(scaler)

    def _with_noise(self) -> tuple[Tensor, Tensor]:
        """The scaled features of many training rows, with any swaps, and the noise in them."""
        batches, model = self._batches("train", 1), self.model
        chosen = sample(torch.arange(len(batches.rows)), _MOST_FOR_NOISE, 0)
        rows, features = batches.rows[chosen], batches.features[0][chosen]
        scaled = model.scaler(features.to(model.scaler.mean)).cpu()
        labels = self.data.labels[rows]
        marks = as_marks(labels, model.num_classes).float()
        marks = marks.masked_fill(columns(labels) == UNKNOWN_CLASS, torch.nan)
        scaled = scaled - scaled.mean(0)
        return scaled, noise_in(scaled, torch.cat([marks, self.data.concept_values[rows]], 1))

    def _batches(self, split: str, size: int) -> FeatureBatches:
        rows, features = self.rows[split], self.features(split)
        if self.ignoring is not None:
            if split not in self._swapped:
                self._swapped[split] = self.ignoring.features(rows)
            hosts, swapped = self._swapped[split]
            rows, features = torch.cat([rows, hosts]), torch.cat([features, swapped])
        columns = [features, *([self._original[split]] if self._original else [])]
        return FeatureBatches(self.data, rows, size, split == "train", columns)

    def _inputs(self, split: str, size: int, augment: Augment | None) -> InputBatches:
        how = size, split == "train", self.model.backbone, augment, self.settings.workers
        if self.ignoring is None:
            return InputBatches(self.data, self.rows[split], *how)
        return HalfSwapped(self.data, self.rows[split], *how, self.ignoring)

    def on_features(self, name: str) -> Stage:
        head, (train, val) = self.model.head, self.rows.values()
        plan = self.settings.for_features(len(train), self.model.backbone, head)
        objective = ConceptObjective(self.loss, name, True, plan.dropout, self.data)
        weights = head.parameters() if objective.trains_concepts else head.class_parameters()
        self.model.requires_grad_(False)
        groups = self._groups(weights, plan.learning_rate, plan.weight_decay)
        if self.settings.denoise:
            objective.noise = _NOISE * self._with_noise()[1].to(self.model.backbone.device)
            groups = _with_own_rate(groups, head.predictor, _PREDICTOR_WIDTH / head.code_width)
        return Stage(
            name,
            objective,
            head,
            groups,
            self._batches("train", plan.batch_size),
            self._batches("val", 1024) if len(val) else None,
            plan,
        )

    def on_inputs(self, name: str, augment: Augment | None) -> Stage:
        head, backbone, (train, val) = self.model.head, self.model.backbone, self.rows.values()
        plan = self.settings.for_finetuning(len(train), backbone)
        groups = self._groups(head.parameters(), plan.learning_rate, plan.weight_decay)
        groups += self._groups(
            backbone.parameters(), plan.backbone_learning_rate, plan.weight_decay
        )
        objective = ConceptObjective(self.loss, name, False, plan.dropout, self.data)
        shape, seen = self.data.inputs.shape(backbone.preprocessing), plan.epochs * len(train)
        objective.uses_bfloat16 = trains_in_bfloat16(backbone.device, shape, seen)
        return Stage(
            name,
            objective,
            self.model,
            groups,
            self._inputs("train", plan.batch_size, augment),
            self._inputs("val", plan.batch_size, None) if len(val) else None,
            plan,
        )

    def _groups(
        self, weights: Iterable[nn.Parameter], rate: float, decay: float
    ) -> list[dict[str, Any]]:
        """Optimiser groups. Biases, norms and a concept head's class predictor do not decay.

        Only the layers on the features overfit. A predictor on a few concepts needs large weights
        to be confident.
        """
        spared = set(self.model.head.predictor.parameters()) if self.model.concepts else set()
        trained = [weight.requires_grad_() for weight in weights if weight.is_floating_point()]
        by_decay: dict[float, list[Tensor]] = {}
        for weight in trained:
            amount = decay if weight.ndim > 1 and weight not in spared else 0.0
            by_decay.setdefault(amount, []).append(weight)
        return [{"params": own, "lr": rate, "weight_decay": d} for d, own in by_decay.items()]

    def calibrate(self) -> None:
        # Skip the default, which does nothing: after fine-tuning it costs a pass over the images.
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
        features = features if model.finder is None else model.finder.blocks(features)[:, 0]
        truth = self.data.labels[rows[chosen]], self.data.concept_values[rows[chosen]]
        with evaluating(model), blaming(f"The bottleneck {quote(model.kind)}"):
            model.head.refine(features, *(part.to(features.device) for part in truth))
        parallel.sync_weights(model.head)

    @functools.cached_property
    def trial(self) -> Trial:
        """The trained model on the validation split."""
        rows, settings = self.rows["val"], self.settings
        features = self.features("val") if len(rows) else None
        how = settings.cache, settings.progress
        trial = Trial(self.model, self.data, rows, features, *how)
        trial.lend("train", self.rows["train"], self._features.get("train"))
        return trial

    def summary(self) -> dict[str, Any]:
        """The validation results that the model keeps, for explanations to show."""
        if not len(self.rows["val"]):
            return {}
        model, trial = self.model, self.trial
        summary: dict[str, Any] = {"size": len(trial.labels)}
        measures: list[Any] = [agreement, unexplained] if model.mimic else [accuracy]
        measures += [concept_accuracy, concept_f1, concept_counts]
        if model.many_labels and not model.mimic:
            measures.append(label_f1)
        with suppress(NotApplicable):
            summary["steerability"] = float(steered_share(trial))
        for measure in measures:
            with suppress(NotApplicable):
                value = measure(trial)
                summary[measure.__name__] = value if isinstance(value, Mapping) else float(value)
        if model.validation.get("model_labelled"):
            checks = check_concepts(
                model.concepts, trial.concept_probs, trial.concept_values, trial.units
            )
            summary["checks"] = checks.to_dict()
        return summary


def _with_own_rate(
    groups: list[dict[str, Any]], part: nn.Module, factor: float
) -> list[dict[str, Any]]:
    """Optimiser groups in which one part's learning rate is multiplied by a factor."""
    own, split = set(part.parameters()), []
    for group, (is_own, by) in itertools.product(groups, ((False, 1), (True, factor))):
        if weights := [weight for weight in group["params"] if (weight in own) == is_own]:
            split.append(group | {"params": weights, "lr": by * group["lr"]})
    return split


def fit_propagation(trial: Trial) -> None:
    """Count the concepts of the training split, and test propagating on the trial's own split.

    The test corrects a quarter of the groups at random, with some wrong answers. Propagation is on
    by default only if it makes significantly more predictions correct.
    """
    model, task = trial.model, trial.task
    train, layout = trial.other("train").taught, SlotLayout(model.concepts)
    rates = count_rates(layout, task, model.num_classes, train.labels, train.given_values)
    model.set_propagation(rates, False)
    if not len(trial.rows) or not (known := task.is_known(trial.taught.labels)).any():
        return
    labels, questions = trial.taught.labels, Questions.of(model.concepts, "group")
    generator, gains = torch.Generator().manual_seed(trial.seed), torch.zeros(len(labels))
    draws = min(math.ceil(_PROPAGATION_DRAWS / len(labels)), _MOST_DRAWS_EACH)
    for draw in range(draws):
        turns = torch.rand(len(labels), len(questions), generator=generator).argsort(1)
        answers = with_errors(trial.given_values, layout, ANSWER_ERROR, trial.seed + draw)
        given = answers.masked_fill(turns[:, questions.of_slot] >= len(questions) / 4, torch.nan)
        for sign, propagate in ((1, True), (-1, False)):
            is_correct = task.decide(trial.corrected_logits(given, propagate)) == labels
            gains += sign * columns(is_correct).float().mean(1) / draws
    gain = mean_difference(gains[known], trial.units[known], 1)
    model.set_propagation(rates, parallel.from_first(lambda: bool(gain.low > 0)))


def distillation(task: Task, logits: Tensor, original: Tensor) -> Tensor:
    """The summed KL divergence from the original, whose soft outputs say more than its labels."""
    ours, theirs = (
        (task.by_decision(one.float()) / _TEMPERATURE).log_softmax(-1) for one in (logits, original)
    )
    return (theirs.exp() * (theirs - ours)).sum(-1).mean(-1).sum() * _TEMPERATURE**2


class ConceptObjective(nn.Module):
    """One stage's loss on a batch of features or inputs, with accuracies for validation."""

    def __init__(
        self, loss: ConceptLoss, stage: str, on_features: bool, dropout: float, data: Data
    ) -> None:
        super().__init__()
        self.loss, self.on_features, self.dropout = loss, on_features, dropout
        self.trains_concepts = stage in ("joint", "concepts")
        # Agreement with model-labelled concepts must not be reported as accuracy.
        self.scores_concepts = data.model_labels is None
        self.trains_classes = stage != "concepts"
        self.given_truth = stage == "classes from true concepts"
        self.noise: Tensor | None = None
        self.uses_bfloat16 = False

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        loss, model, features = self.loss, self.loss.network, batch.x
        labels, concepts, own = batch.labels, batch.concepts, batch.own
        if model.mimic:
            features, original = features.tensor_split([-model.num_classes], 1)
        if not self.on_features:
            # Validation keeps full precision, since its accuracy is reported.
            with (
                per_process_seed(),
                in_bfloat16(features.device, self.uses_bfloat16 and self.training),
            ):
                features = model.embed(features)
        scaled = model.scaler(features.to(model.scaler.mean))
        if self.training and self.dropout:
            kept = functional.dropout(scaled.new_ones(len(labels), scaled.shape[1]), self.dropout)
            scaled = scaled * kept[own]
        if self.training and self.noise is not None:
            scaled = scaled + self.noise[torch.randint(len(self.noise), (len(labels),))[own]]
        encoding = model.encode_scaled(scaled)
        total = torch.zeros((), device=scaled.device)
        if self.trains_concepts and loss.concept_weight:
            total = total + loss.concept_weight * loss.concept_term(encoding, concepts, own)
        if self.trains_classes:
            # Validation draws corrections too, so that the best weights also follow them.
            corrections = concepts if self.given_truth else loss.draw_corrections(concepts)
            total = total + loss.class_term(encoding, labels, corrections, own)
            total = total + loss.swap_term(encoding, labels, concepts, own)
            if self.training:
                total = total + loss.head_term(encoding, labels, concepts, own)
            if model.mimic and not self.given_truth:
                logits = model.head.classify(encoding)
                total = total + distillation(model.task, logits, original) / len(labels)
        if self.training:
            return total, {}

        layout, prediction = model.head.layout, model.finish(encoding)
        truth, labels = layout.grid(concepts[own]), labels[own]
        known = ~truth.isnan().any(-1)
        correct = known & (layout.grid(prediction.concepts).argmax(-1) == truth.argmax(-1))
        tally = {"concept_accuracy": (correct.sum(), known.sum())} if self.scores_concepts else {}
        if self.trains_classes:
            tally["accuracy"] = model.task.count_right(model.task.decide(prediction.logits), labels)
        return total, tally
