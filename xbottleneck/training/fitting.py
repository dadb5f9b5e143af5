"""`fit`: from a wrapped model and a data set to a trained model."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from xbottleneck.backbone.adapter import evaluating
from xbottleneck.bottlenecks.loss import ConceptLoss
from xbottleneck.bottlenecks.model import ConceptModel, require_model
from xbottleneck.checks import check_choice, check_seed
from xbottleneck.data.cache import CacheLike
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.features import extract_features
from xbottleneck.data.inputs import Augment, Tensors
from xbottleneck.errors import UsageError
from xbottleneck.metrics.trial import Trial
from xbottleneck.metrics.validation import validation_summary
from xbottleneck.protocols import Bottleneck
from xbottleneck.results import History
from xbottleneck.training import preparation
from xbottleneck.training.augmentation import flip_and_shift
from xbottleneck.training.batches import FeatureBatches, InputBatches
from xbottleneck.training.loop import Stage, run_stage
from xbottleneck.training.objectives import SCHEDULES, ConceptObjective
from xbottleneck.training.seeding import seeded
from xbottleneck.training.settings import Settings


def fit(
    model: ConceptModel,
    data: Data,
    *,
    seed: int = 0,
    finetune: bool = False,
    schedule: str = "joint",
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    backbone_learning_rate: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    concept_weight: float | None = None,
    randint: float | None = None,
    balance: str = "none",
    augment: Augment | bool | None = None,
    cache: CacheLike = True,
    progress: bool = True,
) -> History:
    """Train a wrapped model in place, and keep the weights with the lowest validation loss.

    An untrained head starts afresh from ``seed``; a trained one goes on from where it is. Settings
    left at None follow the size of the data and the kind of backbone.

    Args:
        model: From `wrap_with_cem`, `wrap_with_bottleneck`, `wrap_classifier` or `load`.
        data: Trained on its ``train`` split and stopped by its ``val`` split.
        seed: Seeds the head, the batches, the augmentation and RandInt.
        finetune: Train the model's copy of the backbone too. Otherwise its features are computed
            once and cached.
        schedule: ``"joint"``; ``"sequential"`` (concepts, then classes from predicted concepts);
            or ``"independent"`` (concepts, then classes from true concepts).
        epochs: The most passes over the data, in each stage.
        patience: Stop after this many epochs with no gain in the validation loss.
        batch_size: Inputs in each step.
        learning_rate: AdamW's, for the head.
        backbone_learning_rate: AdamW's, for the backbone when fine-tuning.
        weight_decay: AdamW's.
        dropout: The share of features hidden from the head in each step.
        concept_weight: See `ConceptLoss`.
        randint: See `ConceptLoss`.
        balance: See `ConceptLoss`.
        augment: When fine-tuning, a function from one input (a PIL image, or a tensor for
            `load_tensors`) to a PIL image or a preprocessed tensor; False for none. By default
            images are flipped and shifted, and tensors are left alone.
        cache: False to cache no features, or a folder to cache them in.
        progress: Show progress bars on standard error.
    """
    started = time.monotonic()
    require_model(model)
    stages = SCHEDULES[check_choice("schedule", schedule, SCHEDULES)]
    settings = Settings(
        epochs, patience, batch_size, learning_rate, backbone_learning_rate, weight_decay, dropout
    )
    seed = check_seed(seed)
    aligned = preparation.adopt(model, require_data(data))
    augmentation = _augmentation(augment, aligned, finetune)
    train, val = preparation.training_rows(aligned, seed)
    accelerator, history = Accelerator(), History()

    with torch.inference_mode(False), torch.enable_grad(), seeded(seed, accelerator.device):
        fresh = not model.is_trained
        preparation.make_ready(model, aligned)
        loss = ConceptLoss(
            model,
            concept_weight=concept_weight,
            randint=randint,
            balance=balance,
            training_concepts=aligned.concept_values[train],
        )
        untaught = preparation.check_supervision(loss, data, aligned, train, schedule)
        run = _Run(model, aligned, train, val, loss, settings, cache, progress)
        with _borrowed(model, accelerator.device):
            try:
                for name in stages:
                    tunes = finetune and name == stages[0]
                    if fresh and not finetune and name == stages[0]:
                        model.scaler.fit(run.features("train"))
                    stage = run.on_inputs(name, augmentation) if tunes else run.on_features(name)
                    run_stage(stage, accelerator, history, progress)
                    model.backbone.requires_grad_(False)
                    if name == stages[0]:
                        run.calibrate()
            finally:
                # After an error too: an epoch of the last stage leaves a usable model.
                usable = not fresh or stages[-1] in history.best
                model.mark_trained(usable)
                model.classes_settled |= usable
            model.validation = {**run.summary(), "untaught": untaught}
    history.seconds = time.monotonic() - started
    return history


def _augmentation(augment: Augment | bool | None, data: Data, finetune: bool) -> Augment | None:
    if augment and not finetune:
        raise UsageError("augment needs finetune=True: a frozen backbone sees each image once.")
    if augment is None or augment is True:
        return None if isinstance(data.inputs, Tensors) else flip_and_shift
    if augment is not False and not callable(augment):
        raise UsageError(f"augment must be a function, or False; got {augment!r}.")
    return augment or None


@contextmanager
def _borrowed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move a model for training; give it back on its device, with its mode and its flags."""
    home = next(model.parameters())
    home_device, home_dtype, training = home.device, home.dtype, model.training
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.to(device)
    if home_dtype in (torch.float16, torch.bfloat16):
        model.float()
    try:
        yield
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)
        model.to(home_device, home_dtype).train(training)


class _Run:
    """One call of `fit`: its rows, their features, and the stages built on them."""

    def __init__(
        self,
        model: ConceptModel,
        data: Data,
        train: Tensor,
        val: Tensor,
        loss: ConceptLoss,
        settings: Settings,
        cache: CacheLike,
        progress: bool,
    ) -> None:
        self.model, self.data, self.loss, self.settings = model, data, loss, settings
        self.rows, self.cache, self.progress = {"train": train, "val": val}, cache, progress
        self._features: dict[str, Tensor] = {}

    def features(self, split: str) -> Tensor:
        """Asked for only once the backbone has stopped changing."""
        if split not in self._features:
            self._features[split] = extract_features(
                self.model.backbone,
                self.data,
                self.rows[split],
                cache=self.cache,
                progress=self.progress,
            )
        return self._features[split]

    def on_features(self, name: str) -> Stage:
        plan = self.settings.for_features(len(self.rows["train"]), self.model.backbone)
        head, (train, val) = self.model.head, self.rows.values()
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

    def summary(self) -> dict[str, Any]:
        if not len(self.rows["val"]):
            return {}
        return validation_summary(
            Trial(self.model, self.data, self.rows["val"], self.features("val"))
        )
