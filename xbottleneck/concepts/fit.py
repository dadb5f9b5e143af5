"""Training a concept model: checking that it suits the data, and then running its stages."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from xbottleneck.base import parallel
from xbottleneck.base.devices import choose_device
from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.seeding import sample, seeded
from xbottleneck.base.text import quote, quote_all, suggest
from xbottleneck.concepts.heads import Bottleneck
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.settings import SCHEDULES, ConceptSettings
from xbottleneck.concepts.stages import Run, fit_propagation
from xbottleneck.data.alignment import align, class_count_error, describe_missing
from xbottleneck.data.dataset import Data, training_rows
from xbottleneck.features.extraction import stream_maps
from xbottleneck.models.probing import evaluating
from xbottleneck.models.task import UNKNOWN_CLASS, are_unnamed, columns
from xbottleneck.training.loop import run_stage, training
from xbottleneck.training.settings import History

_MOST_CLICKED = 200


def fit_concepts(model: ConceptNetwork, data: Data, settings: ConceptSettings) -> History:
    seed, finetune, schedule = settings.seed, settings.finetune, settings.schedule
    stages = SCHEDULES[schedule]
    if finetune and (model.mimic or model.places):
        raise UsageError(
            "mimic= and places= need a frozen backbone. Fine-tune a model from xb.wrap_classifier "
            "first, and wrap that."
        )
    aligned, device = adopt(model, data), choose_device(settings.device, model)
    train, val = training_rows(aligned, seed)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeded(seed, device))
        fresh, rows = not model.is_trained, {"train": train, "val": val}
        make_ready(model, aligned)
        stack.enter_context(_borrowed(model, device))
        # An unseeded backbone starts with other weights in each process.
        parallel.sync_weights(model)
        if model.places and fresh:
            fit_places(model, aligned, torch.cat([train, val]), settings)
        run = Run(model, aligned, rows, settings)
        aligned, settings = run.data, run.settings
        absent = absent_classes(model, aligned, train)
        untaught = check_supervision(run.loss, data, aligned, train, schedule)
        if not fresh:
            untaught = [name for name in untaught if name in model.validation.get("untaught", ())]
        carried = {"untaught": untaught, "model_labelled": _model_labelled(model, aligned, train)}
        carried |= {"absent_classes": absent} if absent else {}
        carried |= {"ignored": run.ignoring.names} if run.ignoring else {}
        augment = settings.augmentation(aligned)
        augment_name = getattr(augment, "__qualname__", type(augment))
        about = model.kind, model.options, model.places, model.mimic, augment_name
        # This comes last, since the initial head is part of a checkpoint's name.
        trainer = stack.enter_context(training(settings, model, model.backbone, aligned, *about))
        history, train_on = trainer.history, functools.partial(run_stage, trainer=trainer)
        try:
            if fresh and not finetune:
                run.fit_scaler()
            train_on(run.on_inputs(stages[0], augment) if finetune else run.on_features(stages[0]))
            run.calibrate()
            for name in stages[1:]:
                train_on(run.on_features(name))
            run.refine()
        finally:
            # Even after an error, one epoch of the last stage leaves a usable model.
            if fresh or history.best:
                model.mark_trained(not fresh or stages[-1] in history.best)
                model.classes_settled |= model.is_trained
                model.validation = carried
        if model.concepts and len(untaught) < len(model.concepts):
            fit_propagation(run.trial)
        model.validation |= run.summary()
    return history


def _model_labelled(model: ConceptNetwork, data: Data, rows: Tensor) -> list[str]:
    """The concepts that were trained on model-labelled values, in this run or an earlier one."""
    record, earlier = data.model_labels, model.validation.get("model_labelled", ())
    used = torch.zeros(len(data.concepts.slots)) if record is None else record.used[rows].any(0)
    return [n for n in data.concepts.names if n in earlier or used[data.concepts.span(n)].any()]


@contextmanager
def _borrowed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move a model for training. Then restore its device, dtype and flags, in evaluation mode."""
    home = next(model.parameters())
    home_device, home_dtype = home.device, home.dtype
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.to(device).eval()
    if home_dtype in (torch.float16, torch.bfloat16):
        model.float()
    try:
        yield
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)
        model.to(home_device, home_dtype).eval()


def adopt(model: ConceptNetwork, data: Data) -> Data:
    """Align the data to the model. An untrained model takes any names it lacks from the data."""
    if model.mimic:
        is_named = not are_unnamed(model.classes) or len(data.classes) != model.num_classes
        classes = model.classes if is_named or model.is_trained else data.classes
        bare = dataclasses.replace(
            data, labels=data.task.unknown(len(data), len(data.classes)), classes=classes
        )
        is_unnamed = model.concepts.is_unnamed and not model.is_trained
        return align(bare, data.concepts if is_unnamed else model.concepts, classes, model.task)
    if not data.task.is_known(data.labels[data.rows("train")]).any():
        raise DataError(
            "No training input has a class. Put the images in class folders, give a table with a "
            "label column, or pass labels to load_tensors. With mimic=True, none is needed."
        )
    if model.is_trained:
        return align(data, model.concepts, model.classes, model.task)
    if len(data.classes) < 2:
        raise DataError(f"The data has only the class {quote_all(data.classes)}; it needs two.")
    concepts = model.concepts
    if concepts.is_unnamed and len(concepts.slots) == len(data.concepts.slots):
        concepts = data.concepts
    return align(data, concepts, _classes(model, data))


def _classes(model: ConceptNetwork, data: Data) -> Sequence[str]:
    if not model.classes_settled:
        return data.classes
    if are_unnamed(model.classes):
        if len(model.classes) != len(data.classes):
            raise class_count_error(len(model.classes), data)
        return data.classes
    return model.classes


def make_ready(model: ConceptNetwork, data: Data) -> None:
    """Check that the inputs fit the backbone, and give an untrained model a new head for them."""
    backbone = model.backbone
    shape = data.inputs.shape(backbone.preprocessing)
    if model.is_trained:
        backbone.probe(shape)
    else:
        backbone.measure(shape)
        model.concepts, model.classes = data.concepts, list(data.classes)
        model.task = data.task
        model.reset_head()
    if data.inputs.tensor_shape is not None:
        backbone.take_tensors(shape, data.inputs.transform)
    _check_head(model)
    with torch.no_grad(), evaluating(backbone):
        backbone(backbone.arrange(data.inputs.batch([0], backbone.preprocessing)))


def _check_head(model: ConceptNetwork) -> None:
    """Refuse multi-label data if `Bottleneck.refine` may take the labels for N classes."""
    refines = type(model.head).refine is not Bottleneck.refine
    if model.many_labels and refines and not getattr(model.head, "many_labels", False):
        raise UsageError(
            f"The {quote(model.kind)} head fits its class layer itself, and does not declare "
            "many_labels = True. For multi-label data, use another head, such as cem."
        )


def absent_classes(model: ConceptNetwork, data: Data, train: Tensor) -> list[str]:
    """The classes that no training input has. It raises if a trained model would forget one."""
    if model.mimic:
        return []
    absent, each = [], columns(data.labels[train]).T
    for options, column in zip(data.task.options(data.classes), each, strict=True):
        present = set(column.tolist()) - {UNKNOWN_CLASS}
        lacking = [name for index, name in enumerate(options) if index not in present]
        lost = [name for name in lacking if name not in model.validation.get("absent_classes", ())]
        # A label that is unknown throughout is left out of the loss, so it is not forgotten.
        if model.is_trained and present and lost:
            raise DataError(
                f"No training input has {quote_all(lost)}, so more training would teach this model "
                "never to predict that. Add some images that have it, or wrap a new model."
            )
        absent += lacking
    if absent:
        known = "is known to have" if data.task.many_labels else "has the class"
        warn(f"No training input {known} {quote_all(absent)}, so it will not be learned.")
    return absent


def check_supervision(
    loss: ConceptLoss, original: Data, data: Data, train: Tensor, schedule: str
) -> list[str]:
    """Refuse or report missing concept labels. Returns the concepts that cannot be learned."""
    if not (loss.concept_weight and data.concepts):
        if schedule != "joint":
            raise UsageError(
                f"The {schedule} schedule trains concepts first, but this model trains none. "
                'Use schedule="joint".'
            )
        return list(data.concepts.names)
    if missing := describe_missing(original, data.concepts):
        raise DataError(f"{missing} Wrap with data.concepts, or add the columns.")
    blank = data.concept_values[train].isnan().all(0)
    untaught = [c.name for c in data.concepts if blank[data.concepts.span(c.name)].all()]
    if untaught:
        warn(f"No training input has a label for {quote_all(untaught)}, so it will not be learned.")
    return untaught


def fit_places(model: ConceptNetwork, data: Data, rows: Tensor, settings: ConceptSettings) -> None:
    """Fit the place finder to the clicked points of some rows."""
    assert model.finder is not None
    names, points, backbone = list(model.places), data.points, model.backbone
    if points is None:
        raise DataError(
            "places= needs a few points for each place. Click them with "
            "`xbottleneck label --place`, or pass points= to load_images."
        )
    clicked = sample(points.within(rows).rows.unique(), _MOST_CLICKED, settings.seed).sort().values
    points = points.within(clicked)
    xy, places = points.on_inputs(data.inputs, backbone.preprocessing), points.indices_among(names)
    xy[((xy < 0) | (xy > 1)).any(1)] = torch.nan
    if lacking := [name for at, name in enumerate(names) if xy[places == at].isnan().all()]:
        raise DataError(
            f"No training image has a point for {quote_all(lacking)} within the model's crop."
            f"{suggest(lacking[0], points.places)} The points are of {quote_all(points.places)}."
        )
    shards = stream_maps(
        backbone, data, clicked, False, cache=settings.cache, progress=settings.progress
    )
    order, _, maps = map(torch.cat, zip(*shards, strict=True))
    model.finder.fit(maps[order.argsort()], torch.searchsorted(clicked, points.rows), places, xy)
    parallel.sync_weights(model.finder)
