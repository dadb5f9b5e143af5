"""Training a concept model: its stages, in order."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from xbottleneck.base import parallel
from xbottleneck.base.devices import choose_device
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import seeded
from xbottleneck.concepts import preparation, teaching
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.objective import SCHEDULES
from xbottleneck.concepts.settings import ConceptSettings, takes_images
from xbottleneck.concepts.stages import Run
from xbottleneck.data.dataset import Data, training_rows
from xbottleneck.training.history import History
from xbottleneck.training.loop import run_stage
from xbottleneck.training.trainer import training


def fit_concepts(model: ConceptNetwork, data: Data, settings: ConceptSettings) -> History:
    seed, finetune, schedule = settings.seed, settings.finetune, settings.schedule
    stages, published = SCHEDULES[schedule], settings.recipe == "published"
    if finetune and (model.mimic or model.places):
        raise UsageError(
            "mimic= and places= need a frozen backbone. Fine-tune a model from xb.wrap_classifier "
            "first, and wrap that."
        )
    aligned, device = preparation.adopt(model, data), choose_device(settings.device, model)
    train, val = training_rows(aligned, seed)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeded(seed, device))
        fresh, rows = not model.is_trained, {"train": train, "val": val}
        preparation.make_ready(model, aligned)
        stack.enter_context(_borrowed(model, device))
        # An unseeded backbone starts with other weights in each process.
        parallel.sync_weights(model)
        if model.places and fresh:
            teaching.fit_places(model, aligned, torch.cat([train, val]), settings)
        aligned, features, original = teaching.taught(model, aligned, rows, settings)
        on_images, concept_weight = takes_images(model.backbone), settings.concept_weight
        if published and concept_weight is None and not on_images:
            concept_weight = min(model.head.default_concept_weight, 1.0)
        loss = ConceptLoss(
            model,
            concept_weight=concept_weight,
            randint=settings.randint,
            swap=settings.swap,
            recipe=settings.recipe,
            balance=settings.balance or ("ratio" if published and on_images else "none"),
            training_labels=aligned.labels[train],
            training_concepts=aligned.concept_values[train],
        )
        absent = preparation.absent_classes(model, aligned, train)
        untaught = preparation.check_supervision(loss, data, aligned, train, schedule)
        run = Run(model, aligned, rows, loss, settings, features, original)
        if not fresh:
            untaught = [name for name in untaught if name in model.validation.get("untaught", ())]
        # Only now, since the head that it starts from is part of a run's name.
        augment = settings.augmentation(aligned)
        about = (
            model.kind,
            model.options,
            model.places,
            model.mimic,
            getattr(augment, "__qualname__", type(augment)),
        )
        trainer = stack.enter_context(training(settings, model, model.backbone, aligned, *about))
        history, train_on = trainer.history, functools.partial(run_stage, trainer=trainer)
        carried = {"untaught": untaught, "model_labelled": _model_labelled(model, aligned, train)}
        carried |= {"absent_classes": absent} if absent else {}
        try:
            if fresh and not finetune:
                model.scaler.fit(run.features("train"))
            train_on(run.on_inputs(stages[0], augment) if finetune else run.on_features(stages[0]))
            run.calibrate()
            for name in stages[1:]:
                train_on(run.on_features(name))
            run.refine()
        finally:
            # After an error too: an epoch of the last stage leaves a usable model.
            if fresh or history.best:
                model.mark_trained(not fresh or stages[-1] in history.best)
                model.classes_settled |= model.is_trained
                model.validation = carried
        model.validation |= run.summary()
    return history


def _model_labelled(model: ConceptNetwork, data: Data, rows: Tensor) -> list[str]:
    """The concepts that a model's labels have taught, in this run or an earlier one."""
    record, earlier = data.model_labels, model.validation.get("model_labelled", ())
    used = torch.zeros(len(data.concepts.slots)) if record is None else record.used[rows].any(0)
    return [n for n in data.concepts.names if n in earlier or used[data.concepts.span(n)].any()]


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
