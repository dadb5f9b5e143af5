"""Grafting a head onto a user's model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.declaration import Declared, PreprocessingLike
from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.wrapped import Saveable, WrappedModel, as_model
from xbottleneck.base.errors import UsageError
from xbottleneck.concepts.heads.predictors import PredictorLike
from xbottleneck.concepts.model import Classifier, ConceptModel
from xbottleneck.concepts.places import PlacesLike
from xbottleneck.data.classes import ClassesLike, class_names
from xbottleneck.data.schema import Concepts, ConceptsLike


def wrap_with_bottleneck(
    timm_model: nn.Module,
    concepts: ConceptsLike,
    kind: str,
    *,
    classes: ClassesLike | None = None,
    predictor: PredictorLike | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
    places: PlacesLike | None = None,
    mimic: bool = False,
    **options: Any,
) -> ConceptModel:
    """Put a concept head on a copy of a model. The model itself is left as it was.

    Args:
        timm_model: A model from timm, torchvision or transformers, bare or inside a module of your
            own; or any module that gives one vector for each input.
        concepts: A list of names (binary), a dict of name to values (categorical), a count, or
            ``data.concepts``.
        kind: One of ``xb.available("bottlenecks")``.
        classes: The class names, or their count. Without them the model starts with the wrapped
            model's count, and the first `fit` takes them from the data.
        predictor: In place of the linear class layer: a list of hidden sizes, a module, or a
            function ``(in_features, n_classes) -> nn.Module``.
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: Your transform, or a dict of changes, as for `declare`.
        places: A dict of place to concepts or groups, such as ``{"beak": ["bill_shape"]}``. Those
            are read only where the place is found, which `fit` learns from the data's points.
        mimic: Learn the wrapped classifier's own decisions, in place of class labels.
        options: For the head, such as ``embedding_size``.
    """
    schema = Concepts(concepts)
    if not schema:
        raise UsageError(
            "There are no concepts to predict through. Give load_images a table with concept "
            "columns, or use xb.wrap_classifier for a plain head."
        )
    with torch.inference_mode(False):
        backbone = _backbone(timm_model, input_size, preprocessing, mimic)
        names = (
            _own_classes(timm_model, backbone, classes) if mimic else _classes(backbone, classes)
        )
        is_settled = classes is not None or mimic
        return ConceptModel(
            backbone, schema, names, kind, options, predictor, is_settled, places, bool(mimic)
        )


def wrap_with_cem(
    timm_model: nn.Module,
    concepts: ConceptsLike,
    *,
    classes: ClassesLike | None = None,
    embedding_size: int = 16,
    places: PlacesLike | None = None,
    mimic: bool = False,
    **options: Any,
) -> ConceptModel:
    """Put a concept embedding head on a copy of a model: `wrap_with_bottleneck` with ``"cem"``.

    Args:
        embedding_size: m, the length of each concept's embedding.
    """
    options |= {"places": places, "mimic": mimic}
    return wrap_with_bottleneck(
        timm_model, concepts, "cem", classes=classes, embedding_size=embedding_size, **options
    )


def wrap_classifier(
    timm_model: nn.Module,
    *,
    classes: ClassesLike | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
) -> Classifier:
    """Put a plain linear head on a copy of a model. The arguments are `wrap_with_bottleneck`'s."""
    with torch.inference_mode(False):
        backbone = _backbone(timm_model, input_size, preprocessing, False)
        return Classifier(backbone, _classes(backbone, classes), classes is not None)


def _backbone(net: nn.Module, size: Any, preprocessing: Any, mimic: bool) -> Backbone:
    """A wrapped model brings its own backbone; and, to be mimicked, its head as well."""
    if not isinstance(net := as_model(net), WrappedModel):
        return Backbone(net, size, preprocessing)
    inner, declared = net.backbone.net, net.backbone.declaration()
    if mimic and not net.has_own_head:
        net.decider.require_trained("mimic")
        facts: dict[str, Any] = {
            "output": "logits",
            "many_labels": net.many_labels,
            "legacy": False,
        }
        inner, declared = net.decider, replace(declared, classes=None, checkpoint=None, **facts)
    return Backbone(Declared(inner, declared), size, preprocessing)


def _own_classes(net: nn.Module, backbone: Backbone, classes: ClassesLike | None) -> list[str]:
    if backbone.input_shape is None or backbone.source.class_count() == 0:
        raise UsageError(
            "mimic=True needs a classifier with a head, and of a known input_size. This model has "
            "no decisions to learn."
        )
    with torch.no_grad():
        count = backbone.logits(probe_input(backbone.input_shape).to(backbone.device)).shape[1]
    known = net.network.classes if isinstance(net, Saveable) else backbone.source.class_names()
    names = class_names(classes if classes is not None else known or max(count, 2))
    names = [f"no {names[0]}", *names] if len(names) == 1 else names
    if len(names) != max(count, 2):
        raise UsageError(f"The classifier has {count:,} outputs, but classes has {len(names):,}.")
    return names


def _classes(backbone: Backbone, classes: ClassesLike | None) -> list[str]:
    names = class_names(max(backbone.source.class_count() or 0, 2) if classes is None else classes)
    if len(names) < 2:
        raise UsageError(f"A classifier needs two or more classes; got {len(names)}.")
    return names
