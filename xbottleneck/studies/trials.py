"""Getting concept models ready to be analysed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from xbottleneck.bottlenecks.model import ConceptModel
from xbottleneck.data.alignment import align
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.housekeeping import CacheLike
from xbottleneck.errors import UsageError
from xbottleneck.metrics.trial import Trial


def require_concept_model(model: object, trained: bool = True) -> ConceptModel:
    if not isinstance(model, ConceptModel) or not model.concepts:
        raise UsageError(
            f"This needs a model with concepts, as from wrap_with_cem; got {type(model).__name__}."
        )
    if trained:
        model.require_trained("analyse")
    return model


def some_rows(data: Data, split: str, most: int, seed: int) -> Tensor:
    rows = require_data(data).rows(split)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return rows[order[:most].sort().values]


def trial_on(
    model: ConceptModel, data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> Trial:
    return Trial(model, align(data, model.concepts, model.classes), rows, None, cache, progress)


def trials_sharing_features(
    models: Mapping[str, ConceptModel], data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> dict[str, Trial]:
    """Models with the same backbone get one pass between them, with or without a cache."""
    features: dict[object, Tensor] = {}
    trials = {}
    for name, model in models.items():
        backbone, aligned = model.backbone, align(data, model.concepts, model.classes)
        behaviour = backbone.probe(data.inputs.shape(backbone.preprocessing)).numpy().tobytes()
        identity = backbone.fingerprint(), str(backbone.preprocessing), behaviour
        trials[name] = Trial(model, aligned, rows, features.get(identity), cache, progress)
        features[identity] = trials[name].features
    return trials
