"""A debate as users see it, and grafting one onto their classifier."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from xbottleneck.base import registry
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import MAX_FEATURES, UsageError, check_count
from xbottleneck.base.registry import Choice
from xbottleneck.base.text import quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.debate.explain import explain_image, explain_images
from xbottleneck.debate.fit import fit_debate
from xbottleneck.debate.judge import MapShape
from xbottleneck.debate.metrics import DebateTrial
from xbottleneck.debate.network import JUDGES, DebateNetwork, Pairing, check_class_count
from xbottleneck.debate.players import PlayerLike, choose, require_pair
from xbottleneck.debate.recipe import RETIRED, Recipe, choose_recipe
from xbottleneck.debate.report import DebateSection
from xbottleneck.evaluation.explanations import ExplainOptions, is_many
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.declaration import PreprocessingLike
from xbottleneck.models.probing import probe_input
from xbottleneck.models.task import ClassesLike, binary_names, class_names, find_label
from xbottleneck.models.wrapped import Saved, WrappedModel, as_model
from xbottleneck.setup_check.check import check_classifier, take_setup
from xbottleneck.swaps.audited import AuditLike, require_audit
from xbottleneck.training.loop import training
from xbottleneck.training.settings import History, Settings


class Debater(DebateNetwork):
    """A classifier that can be asked for a debate. Make one with `wrap_with_debate` or `load`.

    Calling it gives the classifier's own output.

    Attributes:
        classes: The class names. For one of many labels, its absence and its presence.
        label: The index of that label among the classifier's outputs, or None.
        rounds: How many arguments each player makes.
        threshold: The most by which a round may miss the surrogate's confidence and be strong.
        validation: The debate's figures on the held-out images of the last `fit`.
    """

    settings_type, trial_type = Settings, DebateTrial
    saved_as = "debate"

    def __init__(self, *arguments: Any, audit: AuditLike | None = None) -> None:
        super().__init__(*arguments)
        self._audit = audit

    def explain(
        self,
        image: Any,
        rival: str | int | None = None,
        *,
        players: Pairing | None = None,
        seed: int = 0,
        trace: bool = True,
        batch_size: int = 32,
        device: DeviceLike = "auto",
        progress: bool = True,
    ) -> Any:
        """An image's `Debate`, to read or to draw; or `Explanations`, for a folder or a list.

        Args:
            image: A path, a PIL image, or one preprocessed tensor; a list of them; or a folder.
            rival: As for `predict`. A file in a folder that has a class's name is taken to be of
                that class, which is then the rival wherever the model is wrong.
            players, seed: As for `predict`.
            trace: Follow each argument back to the pixels that cause it, with a few backward
                passes. With False its map is only enlarged, which shows where the network keeps
                the evidence: not always where the evidence is.
            batch_size: How many images of a folder or a list are debated at once.
            device: Where those run. One image runs wherever the model is.
            progress: Show a progress bar for those, on standard error.
        """
        self.require_trained("explain")
        if not is_many(image):
            return explain_image(self, image, players, seed, trace, rival)
        with placed(self, device):
            return explain_images(self, image, players, seed, trace, batch_size, progress, rival)

    def explain_with(self, image: Any, asked: ExplainOptions) -> Any:
        if asked.corrections:
            raise UsageError("This model is a debate, which has no concepts to correct.")
        if asked.label is not None:
            raise UsageError("A debate's label is chosen when it is fitted. Leave it out here.")
        return self.explain(
            image, asked.rival, trace=asked.maps, batch_size=asked.batch_size, device=asked.device
        )

    def train_on(self, data: Data, settings: Settings) -> History:
        if self.recipe.surrogate not in JUDGES:
            raise UsageError(RETIRED)
        audit, classifier = self._audit, self.classifier
        classifier.names = self.classes or classifier.names
        classifier.take_tensors(data.inputs.tensor_shape, data.inputs.transform)
        data = check_classifier(classifier, data, settings.device, settings.progress)
        self.classes = list(classifier.names)
        about = self.rounds, self.recipe, self.choices, self.label, audit and audit.identity
        with training(settings, self.classifier, self.backbone, data, about) as trainer:
            fit_debate(self, data, settings, trainer, audit)
        return trainer.history

    def section(self, request: ReportRequest) -> Section:
        return DebateSection(request, self)

    def config(self) -> dict[str, Any]:
        packages = functools.partial(registry.installed().get, "players")
        return {
            "model": self.saved_as,
            **super().config(),
            "rounds": self.rounds,
            "recipe": dataclasses.asdict(self.recipe),
            "threshold": self.threshold,
            "players": [
                {"name": name, "package": packages(name).package, "options": options}
                for name, options in self.choices
            ],
            "map_shape": self.map_shape,
            "trained": self.is_trained,
            "validation": self.validation,
            **(self.surrogate.config() if self.map_shape else {}),
        }

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]:
        names = enumerate(config["pattern_names"])
        return {at: name for at, (name, is_guess) in names if name and not is_guess}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        for player in config["players"]:
            holder = f"The debate in {saved.folder} has the player"
            registry.require_saved("players", player["name"], player["package"], holder)
        debater = cls(
            cls.saved_classifier(config, saved),
            [str(name) for name in config["classes"]],
            int(config["rounds"]),
            [Choice(player["name"], dict(player["options"])) for player in config["players"]],
            Recipe(**config["recipe"]),
        )
        if config["map_shape"] is not None:
            judge = (saved.legacy.get("judge") or JUDGES[debater.recipe.surrogate]).blank(config)
            judge.gallery = saved.crops
            debater.build(MapShape(*config["map_shape"]), judge)
        return debater

    def restore(self, config: dict[str, Any]) -> None:
        self.threshold, self.is_trained = float(config["threshold"]), bool(config["trained"])
        self.validation = dict(config["validation"])
        super().restore(config)


def check_beside(model: object, debate: object) -> None:
    """Refuse a ``debate=`` that cannot be shown beside a model."""
    if debate not in (None, model) and (
        isinstance(model, Debater) or not isinstance(debate, Debater)
    ):
        raise UsageError("debate= takes a debate, to show beside a model that is not one.")


def require_debate(model: object, name: object) -> Debater:
    if not isinstance(model, Debater):
        raise UsageError(
            f"{name} is not a saved debate. Fit one first: "
            "xbottleneck debate MODEL FOLDER --out DEBATE."
        )
    return model


def wrap_with_debate(
    timm_model: nn.Module | AuditLike,
    *,
    classes: ClassesLike | None = None,
    label: str | int | None = None,
    rounds: int = 4,
    players: Sequence[PlayerLike | None] | None = None,
    recipe: str = "default",
    audit: AuditLike | None = None,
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
            ``names``: Whether `fit` guesses names for its own patterns. By default it does not.
            ``subject``: Whether `fit` learns where the subject is, as `audit` does. By default it
            does, unless the audit found none.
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
    seats = (None, None) if players is None else require_pair(players)
    choices = [choose(one or usual) for one in seats]
    if (
        players is None
        and usual == "greedy"
        and (unused := [n for n in options if n.endswith("_epochs") and options[n]])
    ):
        raise UsageError(
            f'{unused[0]} is for players that learn. Add players=("learned", "learned").'
        )
    audit = timm_model if audit is None and isinstance(timm_model, AuditLike) else audit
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
        if classifier.task.many_labels or label is not None:
            classifier = _for_label(classifier, given, label)
            names = classifier.names
        else:
            names = _classes(classifier, given)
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
        names = binary_names(names[0])  # a single output is a label against its absence
    if count is None:
        return names if given else []
    if given is not None:
        check_class_count(names, count)
    return names or class_names(count)


def _for_label(
    classifier: FrozenClassifier, given: list[str] | None, label: str | int | None
) -> FrozenClassifier:
    names = _classes(classifier, given) or classifier.names
    if label is None:
        raise UsageError(
            "This classifier gives each image many labels, and a debate is about one of them "
            f"against its absence. Choose it with label= (--about), from {quote_all(names)}."
        )
    if classifier.task.many_labels and not names:
        raise UsageError("The classifier's labels are not known. Pass classes=, or input_size=.")
    classifier.names = names
    return classifier.for_label(find_label(label, names, classifier.task))
