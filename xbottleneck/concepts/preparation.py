"""Before training: checking that a model and its data suit each other, and what it learns from."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote, quote_all, suggest
from xbottleneck.concepts.heads import Bottleneck
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.network import ConceptNetwork, Scaler
from xbottleneck.concepts.objective import original_logits
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.alignment import align, class_count_error, describe_missing
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import SlotLayout
from xbottleneck.features.extraction import stream_maps
from xbottleneck.labelling.calibration import calibrated
from xbottleneck.models.probing import evaluating
from xbottleneck.models.task import UNKNOWN_CLASS, are_unnamed, columns

_MOST_CLICKED = 200


def adopt(model: ConceptNetwork, data: Data) -> Data:
    """The data in the model's order. An untrained model takes the names that it lacks from it."""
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
    """`Bottleneck.refine` is handed the labels, and most would take them for N classes."""
    refines = type(model.head).refine is not Bottleneck.refine
    if model.many_labels and refines and not getattr(model.head, "many_labels", False):
        raise UsageError(
            f"The {quote(model.kind)} head fits its class layer itself, and does not declare "
            "many_labels = True. For many labels, use another, such as cem."
        )


def absent_classes(model: ConceptNetwork, data: Data, train: Tensor) -> list[str]:
    """Those that no training input has. Refused, if more training would make the model lose one."""
    if model.mimic:
        return []
    absent, each = [], columns(data.labels[train]).T
    for options, column in zip(data.task.options(data.classes), each, strict=True):
        present = set(column.tolist()) - {UNKNOWN_CLASS}
        lacking = [name for index, name in enumerate(options) if index not in present]
        lost = [name for name in lacking if name not in model.validation.get("absent_classes", ())]
        # A label that is unknown throughout is left out of the loss, and so is not trained away.
        if model.is_trained and present and lost:
            raise DataError(
                f"No training input has {quote_all(lost)}, so more training would teach this model "
                "never to name that. Add some of the images that it learnt it from, or wrap anew."
            )
        absent += lacking
    if absent:
        known = "is known to have" if data.task.many_labels else "has the class"
        warn(f"No training input {known} {quote_all(absent)}, so it will not be learned.")
    return absent


def check_supervision(
    loss: ConceptLoss, original: Data, data: Data, train: Tensor, schedule: str
) -> list[str]:
    """Refuse or report gaps in the labels. Returns the concepts that training cannot teach."""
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
    """From the points in some rows."""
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


def taught(
    model: ConceptNetwork, data: Data, rows: dict[str, Tensor], settings: ConceptSettings
) -> tuple[Data, dict[str, Tensor], dict[str, Tensor]]:
    """The data to train on; and by split, any features and original logits that this took."""
    needs_calibration = data.model_labels is not None and not data.person_values.isnan().all()
    if not (model.mimic or needs_calibration):
        return data, {}, {}
    how = settings.cache, settings.progress
    features = {n: model.extract(data, own, *how, exact=n != "train") for n, own in rows.items()}
    logits = {}
    if model.mimic:
        labels = model.task.unknown(len(data), model.num_classes)
        for name, own in rows.items():
            logits[name] = original_logits(
                model, data, own, features[name], *how, exact=name != "train"
            )
            labels[own] = model.task.decide(logits[name])
        data = dataclasses.replace(data, labels=labels)
    if data.model_labels is not None and needs_calibration:
        every, embeddings = torch.cat(list(rows.values())), torch.cat(list(features.values()))
        scaler, values = Scaler(embeddings.shape[1]), data.concept_values.clone()
        scaler.fit(embeddings)
        labelled = data.person_values[every], data.model_labels.values[every]
        is_teacher = torch.isin(every, rows["train"])
        values[every] = calibrated(
            SlotLayout(data.concepts), *labelled, scaler(embeddings), is_teacher
        )
        data = dataclasses.replace(data, concept_values=values)
    return data, {} if settings.finetune else features, logits
