"""The base classes of the library's own models and saved results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xbottleneck.models.backbone import Backbone
from xbottleneck.models.declaration import Declared, PreprocessingLike, Setup
from xbottleneck.models.preprocessing import Preprocessing
from xbottleneck.models.sources import inside
from xbottleneck.models.task import Task

# Compressed crops of the user's images, by the pattern or feature that they show, the best first.
CropFiles = dict[int, list[bytes]]


class Saveable(ABC):
    """What `save` writes and `load` gives: one of our models, or a result that holds one."""

    @property
    @abstractmethod
    def network(self) -> "WrappedModel":
        """The model that has its weights, and that stands for it wherever a model is taken."""

    def extra_tensors(self) -> dict[str, Tensor]:
        """What to save beside its weights. `Saved.extra` gives them back."""
        return {}

    def crops(self, most: int | None) -> CropFiles:
        """The pictures to save with it: up to so many of each pattern or feature."""
        return {}

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]:
        """Those that a person gave to the patterns of a saved model, by id."""
        return {}


def unwrapped(given: Any) -> Any:
    """One of ours out of a compiled, parallel or averaged wrapper, and anything else as it is."""
    inner = inside(given) if isinstance(given, nn.Module) else given
    return inner if isinstance(inner, Saveable) else given


def as_model(given: Any) -> Any:
    """The `network` of one of ours, and anything else as it is."""
    given = unwrapped(given)
    return given.network if isinstance(given, Saveable) else given


def backbone_of(given: Any, input_size: int | None, changes: PreprocessingLike | None) -> Any:
    """The user's model inside one of ours, on other pixels if need be. Any other is left alone."""
    if not isinstance(given, Saveable):
        return given
    own = given.network.backbone
    return Declared(own.net, own.declaration().with_preprocessing(input_size, changes))


class WrappedModel(nn.Module, Saveable):
    """A method's model, on a backbone. `api.protocol` lists what else the library asks of it.

    Attributes:
        classes: The class names.
        task: Single-label or multi-label classification.
        trained_on: A hash of each file that `fit` or a repair has trained it on.
        fit_defaults: The settings of `fit` that were chosen when it was wrapped.
    """

    backbone: Backbone
    classes: list[str]
    task: Task
    trained_on: Tensor = torch.zeros(0, dtype=torch.long)
    fit_defaults: Mapping[str, Any] = {}

    @property
    def network(self) -> "WrappedModel":
        return self

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def setup(self) -> Setup:
        """How it runs the user's model, and where each part of that came from."""
        return self.setup_for(on_tensors=False)

    def setup_for(self, on_tensors: bool) -> Setup:
        return self.backbone.setup(self.classes, on_tensors, self.has_own_head)

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """timm's config of the user's model, with the preprocessing that this one uses."""
        own = self.backbone.preprocessing
        plain = own if isinstance(own, Preprocessing) else own.nearest
        config = dict(getattr(self.backbone.source.core, "pretrained_cfg", None) or {})
        if plain is None:
            return config
        # Larger inputs for testing were chosen for the original size.
        if tuple(config.get("input_size", ())) != plain.input_size:
            config = {n: value for n, value in config.items() if not n.startswith("test_")}
        return config | asdict(plain)

    @property
    def title(self) -> str:
        """What a table of comparisons calls it."""
        return "classifier"

    @property
    def has_own_head(self) -> bool:
        """Whether its logits come from the head of the user's own model."""
        return False

    @property
    def many_labels(self) -> bool:
        """Whether each output is a label that is present or absent, whatever the others are."""
        return self.task.many_labels

    @property
    def decider(self) -> "WrappedModel":
        """The model that makes its decisions: itself, unless it only comments on another's."""
        return self

    @property
    def originals(self) -> list[nn.Module]:
        """The classifiers that it mimics, whose audits and debates may be shown beside it."""
        return []

    @property
    def seen(self) -> Tensor:
        """The `trained_on` of whatever makes its decisions."""
        return self.trained_on

    @property
    def knows_training_images(self) -> bool:
        """Whether it is known to have been trained on no others than those."""
        return False

    @property
    def reads_map(self) -> bool:
        """Whether `classify` takes what `pool` gives, in place of the embeddings."""
        return False

    def pool(self, embedding: Tensor, maps: Tensor) -> Tensor:
        return embedding

    def classify(self, features: Tensor, /) -> Tensor:
        """Class logits, from what `pool` gives. Only a model that is its own `decider` has them."""
        raise NotImplementedError

    @abstractmethod
    def require_trained(self, verb: str) -> None:
        """Raise a `UsageError` that says that there is nothing to ``verb`` yet, if that is so."""

    def unsaved(self) -> list[str]:
        """A warning for each thing that the user will have to pass to `load` again."""
        return []

    def restore(self, config: dict[str, Any]) -> None:
        """Take the rest of the saved state, once the weights are in place."""


class Saved(NamedTuple):
    """What a method is given, beside its config, to build a saved model again.

    Attributes:
        predictor: What the user passed to `load`.
        build: Builds another method's model from its config, on the same backbone.
        extra: What its ``extra_tensors`` gave.
        crops: What its ``crops`` gave.
        legacy: Parts of an old file that today's code no longer makes, by name.
    """

    folder: Path
    backbone: Backbone
    predictor: Any
    build: Callable[[dict[str, Any]], WrappedModel]
    extra: dict[str, Tensor]
    crops: CropFiles
    legacy: Mapping[str, Any]
