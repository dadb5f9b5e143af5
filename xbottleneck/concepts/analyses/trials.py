"""Getting concept models ready to be analysed."""

from collections.abc import Mapping

from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.alignment import align
from xbottleneck.data.dataset import Data
from xbottleneck.features.cache import CacheLike


def require_concept_model(model: object, trained: bool = True) -> ConceptNetwork:
    if not isinstance(model, ConceptNetwork) or not model.concepts:
        raise UsageError(
            f"This needs a model with concepts, as from wrap_with_cem; got {type(model).__name__}."
        )
    if trained:
        model.require_trained("analyse")
    return model


def trial_on(
    model: ConceptNetwork, data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> Trial:
    return Trial(
        model,
        align(data.read_by(model.backbone), model.concepts, model.classes, model.task),
        rows,
        None,
        cache,
        progress,
    )


def trials_sharing_features(
    models: Mapping[str, ConceptNetwork], data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> dict[str, Trial]:
    """Models with the same backbone get one pass between them, with or without a cache."""
    features: dict[object, Tensor] = {}
    trials = {}
    for name, model in models.items():
        backbone, aligned = (
            model.backbone,
            align(data.read_by(model.backbone), model.concepts, model.classes),
        )
        behaviour = backbone.probe(data.inputs.shape(backbone.preprocessing)).numpy().tobytes()
        identity = (
            backbone.fingerprint(),
            str(backbone.preprocessing),
            backbone.decoding,
            behaviour,
            model.finder,
        )
        trials[name] = Trial(model, aligned, rows, features.get(identity), cache, progress)
        features[identity] = trials[name].features
    return trials
