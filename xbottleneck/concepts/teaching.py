"""What a concept model is taught from, where that is not simply the data's own labels."""

import dataclasses

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import quote_all, suggest
from xbottleneck.base.seeding import sample
from xbottleneck.concepts.mimicry import original_logits
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.scaler import Scaler
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.dataset import Data
from xbottleneck.data.slots import SlotLayout
from xbottleneck.features.extraction import stream_maps
from xbottleneck.labelling.calibration import calibrated

_MOST_CLICKED = 200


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
    features, logits = {n: model.extract(data, own, *how) for n, own in rows.items()}, {}
    if model.mimic:
        labels = model.task.unknown(len(data), model.num_classes)
        for name, own in rows.items():
            logits[name] = original_logits(model, data, own, features[name], *how)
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
