"""`Debater`, and `wrap_with_debate`, which adds a debate to a classifier."""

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
from xbottleneck.debate.explain import DebateExplainer
from xbottleneck.debate.fit import fit_debate
from xbottleneck.debate.judge import Judge, MapShape
from xbottleneck.debate.metrics import DebateTrial
from xbottleneck.debate.network import DebateNetwork, Pairing, check_class_count
from xbottleneck.debate.pattern_judge import PatternJudge
from xbottleneck.debate.players import PlayerLike, choose, require_pair
from xbottleneck.debate.precedents import Calibration
from xbottleneck.debate.published.surrogate import FreeSurrogate
from xbottleneck.debate.recipe import Recipe, choose_recipe, recipe_type
from xbottleneck.debate.region_judge import RegionJudge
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

# By the recipe's ``surrogate``.
_JUDGES: dict[str, type[Judge]] = {
    "regions": RegionJudge,
    "patterns": PatternJudge,
    "free": FreeSurrogate,
}


class Debater(DebateNetwork):
    """A classifier that explains itself by a debate. Make one with `wrap_with_debate` or `load`.

    Calling it gives the classifier's own output.

    Attributes:
        classes: The class names. For a multi-label output, they are its absence and its presence.
        label: The selected multi-label output, or None.
        rounds: How many arguments each player makes.
        threshold: A round is strong if its two features give the judge's confidence within this.
        validation: The debate's metrics on the held-out images of the last `fit`.
    """

    settings_type, trial_type = Settings, DebateTrial
    saved_as = "debate"

    def __init__(self, *arguments: Any, judge: type[Judge], audit: AuditLike | None = None) -> None:
        super().__init__(*arguments)
        self._judge_type, self._audit = judge, audit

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
        """Debate one image and return a `Debate`, or many images and return `Explanations`.

        Args:
            image: A path, a PIL image or one preprocessed tensor; a list of these; or a folder.
            rival: As for `predict`. A file in a folder that is named after a class has that class
                as its label. If the model gets the image wrong, the label is the default rival.
            players, seed: As for `predict`.
            trace: For a distilled judge, trace each argument back to the pixels that cause it.
                With False, its feature map is only upsampled, which can misplace the evidence.
            batch_size: How many images of a folder or a list are debated at once.
            device: The device for a folder or a list. One image runs on the model's own device.
            progress: Show a progress bar on standard error, for a folder or a list.
        """
        self.require_trained("explain")
        explainer = DebateExplainer(self, rival, players, seed, trace)
        if not is_many(image):
            return explainer.one(image)
        with placed(self, device):
            return explainer.many(image, batch_size, progress)

    def name_region(self, code: int, name: str | None) -> None:
        """Name the regions with this number, in every debate from now on. None removes a name."""
        self.require_trained("name")
        if not (names := list(self.surrogate.names)):
            raise UsageError("This debate has no regions or patterns to name.")
        if check_count("code", code, 0) >= len(names):
            raise UsageError(f"There is no region #{code}; they run from 0 to {len(names) - 1}.")
        names[code] = None if name is None else str(name), False
        self.surrogate.names = names

    def explain_with(self, image: Any, asked: ExplainOptions) -> Any:
        if asked.corrections:
            raise UsageError("This model is a debate, which has no concepts to correct.")
        if asked.label is not None:
            raise UsageError("A debate's label is chosen when it is fitted. Leave it out here.")
        return self.explain(
            image, asked.rival, trace=asked.maps, batch_size=asked.batch_size, device=asked.device
        )

    def train_on(self, data: Data, settings: Settings) -> History:
        audit, classifier = self._audit, self.classifier
        classifier.names = self.classes or classifier.names
        classifier.take_tensors(data.inputs.tensor_shape, data.inputs.transform)
        data = check_classifier(classifier, data, settings.device, settings.progress)
        self.classes = list(classifier.names)
        about = self.rounds, self.recipe, self.choices, self.label, audit and audit.identity
        with training(settings, self.classifier, self.backbone, data, about) as trainer:
            fit_debate(self, self._judge_type, data, settings, trainer, audit)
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
            "calibration": self.calibration and self.calibration._asdict(),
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
        surrogate, legacy = config["recipe"]["surrogate"], saved.legacy.get("judge")
        # An old judge is refitted as the current judge of its recipe, if there still is one.
        judge_type = _JUDGES.get(surrogate) or saved.legacy["judge"]
        debater = cls(
            cls.saved_classifier(config, saved),
            [str(name) for name in config["classes"]],
            int(config["rounds"]),
            [Choice(player["name"], dict(player["options"])) for player in config["players"]],
            recipe_type(surrogate)(**config["recipe"]),
            judge=judge_type,
        )
        if config["map_shape"] is not None:
            judge = (legacy or judge_type).blank(config)
            judge.gallery = saved.crops
            debater.build(MapShape(*config["map_shape"]), judge)
        return debater

    def restore(self, config: dict[str, Any]) -> None:
        self.threshold, self.is_trained = float(config["threshold"]), bool(config["trained"])
        self.validation = dict(config["validation"])
        self.calibration = config["calibration"] and Calibration(**config["calibration"])
        super().restore(config)


def check_beside(model: object, debate: object) -> None:
    """Refuse a ``debate=`` that cannot be shown beside a model."""
    if debate not in (None, model) and (
        isinstance(model, Debater) or not isinstance(debate, Debater)
    ):
        raise UsageError(
            "debate= takes a debate, to show beside a model that is not itself a debate."
        )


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
    """Add a debate to a frozen copy of a classifier. The classifier itself is not changed.

    Args:
        timm_model: A trained timm model, any module that gives class logits, or a trained model
            from `wrap_classifier`, `wrap_with_cem` or `load`.
        classes: The names of its outputs, in order. By default they are a wrapped model's own,
            ImageNet's for a timm model with that head, or else those of the data in `fit`.
        label: For a multi-label classifier, the name or index of the label to debate.
        rounds: How many arguments each player makes.
        players: The proponent and the opponent, from ``xb.available("players")``. Each is a name,
            or a name and a dict of its options. The default is ``"greedy"``, or
            ``"learned"`` for a distilled judge.
        recipe: ``"default"``, or ``"published"`` for the paper's method. It sets the defaults of
            the options below.
        audit: An audit of this classifier. The arguments reuse its subject masks and its
            patterns' names, and say if they are its shortcuts.
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: As for `wrap_with_bottleneck`.
        options:
            ``surrogate``: The judge: ``"regions"``; ``"patterns"``, which takes one pass and is
            less faithful; or ``"free"`` for the paper's distilled one.
            ``features``: The most regions in an image (6), the most patterns for each class (8), or
            a distilled judge's number of features (64).
            ``codebook_size``: The kinds of region (48), the most patterns in all, or a distilled
            judge's entries (256).
            ``donors``: For regions only. How many images replace each region, to weigh it (6).
            ``precedents``: For regions only. The most labelled images to keep as precedents. The
            default is 1,000, or three for each class if that is more.
            ``distance``: ``"cosine"``. A distilled judge defaults to ``"euclidean"``.
            ``threshold``: The threshold for a strong round. None sets it from the data.
            ``committed``: Whether the players' claims count in the reward.
            ``imitation_epochs``, ``supportive_epochs``, ``contrastive_epochs``: The length of each
            phase of the players' training. The default recipe has 2, 0 and 8.
            ``examples``: How many training crops to keep for each feature. With 0, no picture is
            shown or saved. That is the default for an audit that holds no crops.
            ``names``: Whether `fit` guesses names for the regions or patterns. By default it does
            not.
            ``subject``: Whether `fit` downloads DINOv2, which finds the regions, the precedents and
            the subject. With False, it uses the classifier's own features.
            ``hessian_weight``: For a distilled judge only. The weight of its Hessian penalty, 0.1.
    """
    if check_count("rounds", rounds) > MAX_FEATURES // 2:
        raise UsageError(f"rounds must be at most {MAX_FEATURES // 2:,}; got {rounds:,}.")
    settings = choose_recipe(recipe, options)
    usual = "learned" if settings.surrogate == "free" else "greedy"
    seats = (None, None) if players is None else require_pair(players)
    choices = [choose(one or usual) for one in seats]
    unused = [name for name in options if name.endswith("_epochs") and options[name]]
    if unused and players is None and usual == "greedy":
        raise UsageError(
            f'{unused[0]} is for players that learn. Add players=("learned", "learned").'
        )
    audit = timm_model if audit is None and isinstance(timm_model, AuditLike) else audit
    if isinstance(audit, AuditLike) and "examples" not in options and _has_no_crops(audit):
        settings = dataclasses.replace(settings, examples=0)
    timm_model = as_model(timm_model)
    if isinstance(timm_model, Debater):
        raise UsageError("This is a debate already. Wrap the classifier that it was made from.")
    if isinstance(timm_model, WrappedModel):
        timm_model.require_trained("debate")
        if input_size is not None or preprocessing:
            raise UsageError("A wrapped model keeps its own input_size and preprocessing.")
    with torch.inference_mode(False):
        classifier = FrozenClassifier.copying(timm_model, input_size, preprocessing)
        if classifier.reads_map and settings.surrogate == "free":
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
        judge = _JUDGES[settings.surrogate]
        return Debater(classifier, names, int(rounds), choices, settings, judge=judge, audit=audit)


def _has_no_crops(audit: AuditLike) -> bool:
    return bool(audit.patterns) and not any(one.examples for one in audit.patterns)


def _check_audit(audit: object, classifier: FrozenClassifier, recipe: Recipe) -> None:
    audit = require_audit(audit)
    if recipe.surrogate == "free":
        raise UsageError("audit= needs the default recipe. A distilled judge has no patterns.")
    if not classifier.has_weights_of(audit.classifier):
        raise UsageError(
            "audit= is of another model than this one. Audit this one, or leave it out."
        )


def _count(classifier: FrozenClassifier) -> int | None:
    """The number of classes. It is None if the input size is unknown until `fit`."""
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
            "This is a multi-label classifier, and a debate argues one label against its "
            f"absence. Choose it with label= (--about), from {quote_all(names)}."
        )
    if classifier.task.many_labels and not names:
        raise UsageError("The classifier's labels are not known. Pass classes=, or input_size=.")
    classifier.names = names
    return classifier.for_label(find_label(label, names, classifier.task))
