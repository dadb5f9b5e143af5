"""Grafting a debate onto a user's classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.checks import check_count
from xbottleneck.base.errors import UsageError
from xbottleneck.base.limits import MAX_FEATURES
from xbottleneck.data.classes import ClassesLike, class_names
from xbottleneck.debate import seating
from xbottleneck.debate.model import Debater
from xbottleneck.debate.network import check_class_count
from xbottleneck.debate.recipe import choose_recipe
from xbottleneck.debate.seating import PlayerLike


def wrap_with_debate(
    timm_model: nn.Module,
    *,
    classes: ClassesLike | None = None,
    rounds: int = 4,
    players: Sequence[PlayerLike] = ("learned", "learned"),
    recipe: str = "default",
    input_size: int | Sequence[int] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    **options: Any,
) -> Debater:
    """Put a debate on a frozen copy of a classifier. The classifier itself is left as it was.

    Args:
        timm_model: A trained timm model, any module that gives class logits, or a trained model
            from `wrap_classifier`, `wrap_with_cem` or `load`.
        classes: The names of its outputs, in order. By default a wrapped model's own, ImageNet's
            for a timm model with that head, or else those of the data in `fit`.
        rounds: How many arguments each player makes.
        players: The proponent and the opponent, from ``xb.available("players")``. Each is a name,
            or a name and a dict of its options.
        recipe: ``"default"``, or ``"published"`` for the method as its paper has it. It sets
            whichever of the options below are not given.
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: As for `wrap_with_bottleneck`.
        options:
            ``surrogate``: ``"evidence"``, whose features each belong to a class, or ``"free"``.
            ``features``: How many each class has (8), or for a free surrogate how many in all (64).
            ``codebook_size``, ``distance``: 256 entries; ``"euclidean"`` or ``"cosine"``.
            ``hessian_weight``: Of the modulator's Hessian penalty.
            ``threshold``: For a strong round; None sets it from the data.
            ``committed``: Whether the players' claims count in the reward.
            ``imitation_epochs``, ``supportive_epochs``, ``contrastive_epochs``: The phases of the
            players' training.
            ``examples``: How many training crops to keep for each feature.
    """
    if check_count("rounds", rounds) > MAX_FEATURES // 2:
        raise UsageError(f"rounds must be at most {MAX_FEATURES // 2:,}; got {rounds:,}.")
    settings = choose_recipe(recipe, options)
    choices = [seating.choose(player) for player in seating.require_pair(players)]
    if isinstance(timm_model, Debater):
        raise UsageError("This is a debate already. Wrap the classifier that it was made from.")
    if isinstance(timm_model, WrappedModel):
        timm_model.require_trained("debate")
        if input_size is not None or preprocessing:
            raise UsageError("A wrapped model keeps its own input_size and preprocessing.")
    with torch.inference_mode(False):
        classifier = FrozenClassifier.copying(timm_model, input_size, preprocessing)
        return Debater(classifier, _classes(classifier, classes), int(rounds), choices, settings)


def _classes(classifier: FrozenClassifier, classes: ClassesLike | None) -> list[str]:
    backbone, given = classifier.backbone, None if classes is None else class_names(classes)
    if backbone.input_shape is None:
        return given or []  # a plain module of unknown input: `fit` will count its outputs
    with torch.no_grad():
        count = classifier.logits_and_map(probe_input(backbone.input_shape).to(backbone.device))[
            0
        ].shape[1]
    if given is None:
        return classifier.names or class_names(count)
    check_class_count(given, count)
    return given
