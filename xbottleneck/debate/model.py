"""A debate, as users and the rest of the library see it."""

import dataclasses
import functools
from typing import Any, Self

from xbottleneck.backbone.wrapped import Saved
from xbottleneck.base import registry
from xbottleneck.base.choices import Choice
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import UsageError
from xbottleneck.data.dataset import Data
from xbottleneck.debate.explain import explain_image, explain_images
from xbottleneck.debate.fit import fit_debate
from xbottleneck.debate.judge import MapShape
from xbottleneck.debate.network import JUDGES, DebateNetwork, Pairing
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.report import DebateSection
from xbottleneck.debate.trial import DebateTrial
from xbottleneck.evaluation.inputs import ExplainOptions, is_many
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.patterns.model import Audit
from xbottleneck.setup_check.check import check_classifier
from xbottleneck.training.history import History
from xbottleneck.training.settings import Settings
from xbottleneck.training.trainer import training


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

    def __init__(self, *arguments: Any, audit: Audit | None = None) -> None:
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
            rival, players, seed: As for `predict`.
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
        audit, classifier = self._audit, self.classifier
        classifier.names = self.classes or classifier.names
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
            judge = JUDGES[debater.recipe.surrogate].blank(config)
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
