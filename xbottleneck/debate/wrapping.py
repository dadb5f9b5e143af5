"""Grafting a debate onto a user's classifier."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.declaration import PreprocessingLike
from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.wrapped import WrappedModel, as_model
from xbottleneck.base.checks import check_count
from xbottleneck.base.errors import UsageError
from xbottleneck.base.limits import MAX_FEATURES
from xbottleneck.base.names import quote_all
from xbottleneck.data.classes import ClassesLike, class_names
from xbottleneck.data.task import ManyLabels, find_label
from xbottleneck.debate import seating
from xbottleneck.debate.model import Debater
from xbottleneck.debate.network import check_class_count
from xbottleneck.debate.recipe import Recipe, choose_recipe
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.patterns.model import Audit, require_audit
from xbottleneck.setup_check.check import take_setup


def wrap_with_debate(
    timm_model: nn.Module | Audit,
    *,
    classes: ClassesLike | None = None,
    label: str | int | None = None,
    rounds: int = 4,
    players: Sequence[PlayerLike | None] | None = None,
    recipe: str = "default",
    audit: Audit | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
    **options: Any,
) -> Debater:
    """Put a debate on a frozen copy of a classifier. The classifier itself is left as it was.

    Args:
        timm_model: A trained timm model, any module that gives class logits, or a trained model
            from `wrap_classifier`, `wrap_with_cem` or `load`.
        classes: The names of its outputs, in order. By default a wrapped model's own, ImageNet's
            for a timm model with that head, or else those of the data in `fit`.
        label: For a classifier with many labels, the one to debate against its absence, by name or
            index.
        rounds: How many arguments each player makes.
        players: The proponent and the opponent, from ``xb.available("players")``. Each is a name,
            or a name and a dict of its options. By default ``"greedy"`` for patterns, and
            ``"learned"`` for the paper's surrogate.
        recipe: ``"default"``, or ``"published"`` for the method as its paper has it. It sets
            whichever of the options below are not given.
        audit: An audit of this classifier, whose patterns and names the arguments take. Without
            one, `fit` finds its own.
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: As for `wrap_with_bottleneck`.
        options:
            ``surrogate``: ``"patterns"``, or the paper's ``"free"``, which is distilled.
            ``names``: Whether `fit` guesses names for its own patterns. By default it does if the
            extra ``text`` is installed and the input has 96 pixels a side.
            ``features``: The most for each class (8), or for a free surrogate how many in all (64).
            ``codebook_size``: The most patterns in all; or a distilled surrogate's entries (256).
            ``distance``, ``hessian_weight``: A distilled surrogate's: ``"euclidean"`` or
            ``"cosine"``, and the weight of its Hessian penalty.
            ``threshold``: For a strong round; None sets it from the data.
            ``committed``: Whether the players' claims count in the reward.
            ``imitation_epochs``, ``supportive_epochs``, ``contrastive_epochs``: The phases of the
            players' training.
            ``examples``: How many training crops to keep for each feature.
    """
    if check_count("rounds", rounds) > MAX_FEATURES // 2:
        raise UsageError(f"rounds must be at most {MAX_FEATURES // 2:,}; got {rounds:,}.")
    settings = choose_recipe(recipe, options)
    usual = "greedy" if settings.surrogate == "patterns" else "learned"
    seats = (None, None) if players is None else seating.require_pair(players)
    choices = [seating.choose(one or usual) for one in seats]
    if (
        players is None
        and usual == "greedy"
        and (unused := [n for n in options if n.endswith("_epochs") and options[n]])
    ):
        raise UsageError(
            f'{unused[0]} is for players that learn. Add players=("learned", "learned").'
        )
    audit = timm_model if audit is None and isinstance(timm_model, Audit) else audit
    timm_model = as_model(timm_model)
    if isinstance(timm_model, Debater):
        raise UsageError("This is a debate already. Wrap the classifier that it was made from.")
    if isinstance(timm_model, WrappedModel):
        timm_model.require_trained("debate")
        if input_size is not None or preprocessing:
            raise UsageError("A wrapped model keeps its own input_size and preprocessing.")
    with torch.inference_mode(False):
        classifier = FrozenClassifier.copying(timm_model, input_size, preprocessing)
        if classifier.reads_map and settings.surrogate != "patterns":
            raise UsageError("A model with places can be debated only by the default recipe.")
        if audit is not None:
            _check_audit(audit, classifier, settings)
            take_setup(classifier, audit.network)
        given = None if classes is None else class_names(classes)
        is_about_label = classifier.many_labels or label is not None
        names = (
            _choose_label(classifier, given, label)
            if is_about_label
            else _classes(classifier, given)
        )
        return Debater(classifier, names, int(rounds), choices, settings, audit=audit)


def _check_audit(audit: object, classifier: FrozenClassifier, recipe: Recipe) -> None:
    audit = require_audit(audit)
    if recipe.surrogate != "patterns":
        raise UsageError("audit= needs the default recipe, whose arguments are patterns.")
    if not classifier.has_weights_of(audit.classifier):
        raise UsageError(
            "audit= is of another model than this one. Audit this one, or leave it out."
        )


def _count(classifier: FrozenClassifier) -> int | None:
    """Of the classes; None for a plain module of unknown input, whose outputs `fit` will count."""
    backbone = classifier.backbone
    if backbone.input_shape is None:
        return None
    with torch.no_grad():
        logits, _ = classifier.logits_and_map(probe_input(backbone.input_shape).to(backbone.device))
    return logits.shape[1]


def _classes(classifier: FrozenClassifier, given: list[str] | None) -> list[str]:
    count = _count(classifier)
    names = given or classifier.names
    if len(names) == 1:
        names = ManyLabels().options(names)[0]  # a single output is a label against its absence
    if count is None:
        return names if given else []
    if given is not None:
        check_class_count(names, count)
    return names or class_names(count)


def _choose_label(
    classifier: FrozenClassifier, given: list[str] | None, label: str | int | None
) -> list[str]:
    names = _classes(classifier, given) or classifier.names
    if label is None:
        raise UsageError(
            "This classifier gives each image many labels, and a debate is about one of them "
            f"against its absence. Choose it with label= (--about), from {quote_all(names)}."
        )
    if classifier.many_labels and not names:
        raise UsageError("The classifier's labels are not known. Pass classes=, or input_size=.")
    classifier.names = names
    classifier.select_label(find_label(label, names, classifier.many_labels))
    return classifier.names
