"""`fit`: from a wrapped model and a data set to a trained model."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import nn

from xbottleneck import parallel
from xbottleneck.backbone.quick import may_round
from xbottleneck.bottlenecks.loss import RECIPES, ConceptLoss, Rate
from xbottleneck.bottlenecks.model import ConceptModel, require_model
from xbottleneck.checks import check_choice, check_seed
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.housekeeping import CacheLike, cache_root
from xbottleneck.data.inputs import Augment, Tensors
from xbottleneck.debate.model import Debater
from xbottleneck.errors import UsageError
from xbottleneck.results import Epoch, History
from xbottleneck.seeding import seeded
from xbottleneck.training import preparation
from xbottleneck.training.augmentation import flip_and_shift
from xbottleneck.training.checkpoints import run_name
from xbottleneck.training.debates import fit_debate
from xbottleneck.training.loop import run_stage
from xbottleneck.training.objectives import SCHEDULES
from xbottleneck.training.settings import Settings, takes_images
from xbottleneck.training.stages import Run
from xbottleneck.training.trainer import Trainer, training


def fit(
    model: ConceptModel | Debater,
    data: Data,
    *,
    seed: int = 0,
    finetune: bool = False,
    recipe: str = "default",
    schedule: str = "joint",
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    backbone_learning_rate: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    concept_weight: float | None = None,
    randint: Rate | None = None,
    swap: float | None = None,
    balance: str | None = None,
    optimizer: str | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    augment: Augment | bool | None = None,
    cache: CacheLike = True,
    resume: CacheLike | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> History:
    """Train a wrapped model in place, and keep the weights with the lowest validation loss.

    An untrained head starts afresh from ``seed``; a trained one goes on from where it is. Settings
    left at None follow the size of the data and the kind of backbone.

    A debate always starts afresh, and needs no labels. ``epochs``, ``patience``, ``batch_size``,
    ``learning_rate`` and ``weight_decay`` then hold for each of its stages.

    Args:
        model: From one of the ``wrap_`` functions, or from `load`.
        data: Trained on its ``train`` split and stopped by its ``val`` split.
        seed: Seeds the head, the batches, the augmentation and RandInt.
        finetune: Train the model's copy of the backbone too. Otherwise its features are computed
            once and cached.
        recipe: ``"published"`` trains as "Concept Embedding Models" does, wherever a setting is
            left at None: with its optimiser, its loss weights, RandInt at 0.25 and no swap term.
        schedule: ``"joint"``; ``"sequential"`` (concepts, then classes from predicted concepts);
            or ``"independent"`` (concepts, then classes from true concepts).
        epochs: The most passes over the data, in each stage.
        patience: Stop after this many epochs with no gain in the validation loss.
        batch_size: Inputs in each step.
        learning_rate: For the head.
        backbone_learning_rate: For the backbone when fine-tuning.
        weight_decay: The optimiser's.
        dropout: The share of features hidden from the head in each step.
        concept_weight: See `ConceptLoss`.
        randint: See `ConceptLoss`.
        swap: See `ConceptLoss`.
        balance: See `ConceptLoss`.
        optimizer: ``"adamw"``, ``"adam"``, or ``"sgd"`` with a momentum of 0.9.
        on_epoch: Called with each epoch's record, while the model has that epoch's weights.
        augment: When fine-tuning, a function from one input (a PIL image, or a tensor for
            `load_tensors`) to a PIL image or a preprocessed tensor; False for none. By default
            images are flipped and shifted, and tensors are left alone.
        cache: False to cache no features, or a folder to cache them in.
        resume: A folder for checkpoints, from which the same call goes on after a kill. True for
            the usual cache, and False for none. By default they go where ``cache`` does, unless
            ``augment`` or ``on_epoch`` is a function, since a change to that cannot be seen.
        log_dir: A folder for TensorBoard's logs.
        progress: Show progress bars on standard error.
    """
    started = time.monotonic()
    stages = SCHEDULES[check_choice("schedule", schedule, SCHEDULES)]
    published = check_choice("recipe", recipe, RECIPES) == "published"
    rates = learning_rate, backbone_learning_rate, weight_decay, dropout
    settings = Settings(epochs, patience, batch_size, *rates, optimizer, published)
    seed = check_seed(seed)
    if resume is None:
        resume = False if callable(augment) or on_epoch else cache
    choices = seed, settings, finetune, schedule, concept_weight, randint, swap, balance
    described = getattr(augment, "__qualname__", type(augment)) if callable(augment) else augment

    def trainer_for(
        changing: nn.Module, data: Data, *about: object
    ) -> AbstractContextManager[Trainer]:
        folder = cache_root(resume)
        if folder is not None:
            backbone = model.backbone
            behaviour = (
                backbone.probe(data.inputs.shape(backbone.preprocessing)).bfloat16().tolist()
            )
            about += choices, described, backbone.preprocessing, behaviour, may_round(backbone)
            folder = folder / "checkpoints" / run_name(changing, data, about)
        return training(folder, log_dir, progress, on_epoch)

    if isinstance(model, Debater):
        if published:
            raise UsageError("A debate's recipe is chosen in wrap_with_debate, not in fit.")
        _refuse_for_debate(
            swap=swap,
            finetune=finetune or None,
            schedule=None if schedule == "joint" else schedule,
            backbone_learning_rate=backbone_learning_rate,
            dropout=dropout,
            concept_weight=concept_weight,
            randint=randint,
            balance=None if balance == "none" else balance,
            augment=augment or None,
        )
        about = model.rounds, model.recipe, model.choices
        with trainer_for(model.classifier, require_data(data), about) as trainer:
            fit_debate(model, data, seed, settings, cache, trainer)
        trainer.history.seconds = time.monotonic() - started
        return trainer.history
    aligned = preparation.adopt(require_model(model), require_data(data))
    augmentation = _augmentation(augment, aligned, finetune)
    train, val = preparation.training_rows(aligned, seed)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeded(seed, parallel.state().device))
        fresh = not model.is_trained
        preparation.make_ready(model, aligned)
        on_images = takes_images(model.backbone)
        if published and concept_weight is None and not on_images:
            concept_weight = min(model.head.default_concept_weight, 1.0)
        loss = ConceptLoss(
            model,
            concept_weight=concept_weight,
            randint=randint,
            swap=swap,
            recipe=recipe,
            balance=balance or ("ratio" if published and on_images else "none"),
            training_labels=aligned.labels[train],
            training_concepts=aligned.concept_values[train],
        )
        untaught = preparation.check_supervision(loss, data, aligned, train, schedule)
        run = Run(model, aligned, train, val, loss, settings, cache, progress)
        if not fresh:
            untaught = [name for name in untaught if name in model.validation.get("untaught", ())]
        # Only now, since the head that it starts from is part of a run's name.
        trainer = stack.enter_context(trainer_for(model, aligned, model.kind, model.options))
        history, train_on = trainer.history, functools.partial(run_stage, trainer=trainer)
        with _borrowed(model, trainer.accelerator.device):
            # An unseeded backbone starts with other weights in each process.
            parallel.agree(model)
            try:
                if fresh and not finetune:
                    model.scaler.fit(run.features("train"))
                first = (
                    run.on_inputs(stages[0], augmentation)
                    if finetune
                    else run.on_features(stages[0])
                )
                train_on(first)
                run.calibrate()
                for name in stages[1:]:
                    train_on(run.on_features(name))
                run.refine()
            finally:
                # After an error too: an epoch of the last stage leaves a usable model.
                if fresh or history.best:
                    model.mark_trained(not fresh or stages[-1] in history.best)
                    model.classes_settled |= model.is_trained
                    model.validation = {"untaught": untaught}
            model.validation |= run.summary()
    history.seconds = time.monotonic() - started
    return history


def _refuse_for_debate(**given: object) -> None:
    for name in (name for name, value in given.items() if value is not None):
        raise UsageError(
            f"{name} does not apply to a debate, which leaves its classifier as it is."
        )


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
    home_device, home_dtype, was_training = home.device, home.dtype, model.training
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.to(device)
    if home_dtype in (torch.float16, torch.bfloat16):
        model.float()
    try:
        yield
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)
        model.to(home_device, home_dtype).train(was_training)
