"""A debate, as users and the rest of the library see it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.wrapped import Saved
from xbottleneck.base import registry
from xbottleneck.base.choices import Choice, ChoiceLike
from xbottleneck.base.errors import UsageError
from xbottleneck.data.dataset import Data
from xbottleneck.debate.explain import explain_image, explain_images
from xbottleneck.debate.fit import DebateSettings, fit_debate
from xbottleneck.debate.network import DebateNetwork, MapShape, Pairing
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.report import DebateSection
from xbottleneck.debate.trial import DebateTrial
from xbottleneck.evaluation.inputs import is_many
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.training.history import History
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

    settings_type, trial_type = DebateSettings, DebateTrial
    saved_as = "debate"

    def explain(
        self,
        image: Any,
        *,
        players: Pairing | None = None,
        seed: int = 0,
        trace: bool = True,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Any:
        """An image's `Debate`, to read or to draw; or `Explanations`, for a folder or a list.

        Args:
            image: A path, a PIL image, or one preprocessed tensor; a list of them; or a folder.
            players: As for `predict`.
            seed: As for `predict`.
            trace: Follow each argument back to the pixels that cause it, at the cost of eight
                backward passes for each class argued. With False its map is the feature's own,
                enlarged, which shows where the network keeps the evidence: not always where the
                evidence is.
            batch_size: How many images of a folder or a list are debated at once.
            progress: Show a progress bar for those, on standard error.
        """
        self.require_trained("explain")
        if is_many(image):
            return explain_images(self, image, players, seed, trace, batch_size, progress)
        return explain_image(self, image, players, seed, trace)

    def explain_with(
        self,
        image: Any,
        corrections: Sequence[str],
        policy: ChoiceLike,
        maps: bool,
        label: str | None = None,
        batch_size: int = 32,
    ) -> Any:
        if corrections:
            raise UsageError("This model is a debate, which has no concepts to correct.")
        if label is not None:
            raise UsageError("A debate's label is chosen when it is fitted. Leave it out here.")
        return self.explain(image, trace=maps, batch_size=batch_size)

    def train_on(self, data: Data, settings: DebateSettings) -> History:
        about = self.rounds, self.recipe, self.choices, self.label
        with training(settings, self.classifier, self.backbone, data, about) as trainer:
            fit_debate(self, data, settings, trainer)
        return trainer.history

    def section(self, request: ReportRequest) -> Section:
        return DebateSection(request, self)

    def to_onnx(self, corrections: bool) -> bytes:
        raise UsageError("A debate cannot be exported. Export the model that it was made from.")

    @property
    def _wrapped(self) -> Any:
        """The classifier, if it is another method's model. That is saved within this one."""
        return self.classifier.wrapped

    def config(self) -> dict[str, Any]:
        packages = functools.partial(registry.installed().get, "players")
        return {
            "model": self.saved_as,
            "classes": self.classes,
            "label": self.label,
            "rounds": self.rounds,
            "recipe": dataclasses.asdict(self.recipe),
            "threshold": self.threshold,
            "players": [
                {"name": name, "package": packages(name).package, "options": options}
                for name, options in self.choices
            ],
            "map_shape": self.map_shape,
            "crops": 0 if self.map_shape is None else len(self.gallery.crops),
            "trained": self.is_trained,
            "validation": self.validation,
            "classifier": None if self.has_own_head else self._wrapped.config(),
        }

    def unsaved(self) -> list[str]:
        return [] if self.has_own_head else self._wrapped.unsaved()

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        inner = (
            saved.backbone if config["classifier"] is None else saved.build(config["classifier"])
        )
        for player in config["players"]:
            holder = f"The debate in {saved.folder} has the player"
            registry.require_saved("players", player["name"], player["package"], holder)
        classifier = FrozenClassifier(inner)
        if config.get("label") is not None:
            classifier.select_label(int(config["label"]))
        debater = cls(
            classifier,
            [str(name) for name in config["classes"]],
            int(config["rounds"]),
            [Choice(player["name"], dict(player["options"])) for player in config["players"]],
            Recipe(**config["recipe"]),
        )
        if config["map_shape"] is not None:
            debater.build(MapShape(*config["map_shape"]), config["crops"])
        return debater

    def restore(self, config: dict[str, Any]) -> None:
        self.threshold, self.is_trained = float(config["threshold"]), bool(config["trained"])
        self.validation = dict(config["validation"])
        if not self.has_own_head:
            self._wrapped.restore(config["classifier"])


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
