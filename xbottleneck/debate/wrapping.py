"""Grafting a debate onto a user's classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xbottleneck.backbone.families import probe_input
from xbottleneck.backbone.labels import known_classes
from xbottleneck.checks import check_count
from xbottleneck.data.classes import ClassesLike, class_names
from xbottleneck.debate import seating
from xbottleneck.debate.model import Debater
from xbottleneck.debate.recipe import choose_recipe
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.debate.subject import Subject
from xbottleneck.errors import UsageError
from xbottleneck.limits import MAX_FEATURES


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
    with torch.inference_mode(False):
        subject = Subject.copying(timm_model, input_size, preprocessing)
        return Debater(subject, _classes(subject, classes), int(rounds), choices, settings)


def _classes(subject: Subject, classes: ClassesLike | None) -> list[str]:
    backbone, given = subject.backbone, None if classes is None else class_names(classes)
    if backbone.input_shape is None:
        return given or []  # a plain module of unknown input: `fit` will count its outputs
    with torch.no_grad():
        count = subject.survey(probe_input(backbone.input_shape).to(backbone.device))[0].shape[1]
    if given is None:
        own = known_classes(backbone.net) if subject.has_own_head else subject.model.classes
        return own or class_names(count)
    check_class_count(given, count)
    return given


def check_class_count(classes: Sequence[str], count: int) -> None:
    if len(classes) != count:
        raise UsageError(
            f"The classifier has {count:,} outputs, but classes has {len(classes):,}. A debate "
            "explains the classifier as it is. For other classes, first fit a head with "
            "xb.wrap_classifier."
        )
