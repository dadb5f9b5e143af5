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

# Compressed crops of the user's images, keyed by the id of what they show, with the best first.
CropFiles = dict[int, list[bytes]]


class Saveable(ABC):
    """An object that `save` writes and `load` returns: a model, or a result that holds one."""

    @property
    @abstractmethod
    def network(self) -> "WrappedModel":
        """The model that holds the weights. It is used wherever a model is expected."""

    def extra_tensors(self) -> dict[str, Tensor]:
        """Return the tensors to save beside the weights. They come back as `Saved.extra`."""
        return {}

    def crops(self, most: int | None) -> CropFiles:
        """Return the example images to save, with at most ``most`` for each id."""
        return {}

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]:
        """Read from a saved config the names that the user assigned, by id."""
        return {}


def unwrapped(given: Any) -> Any:
    """Take a `Saveable` out of a compiled, parallel or averaged wrapper. Leave anything else."""
    inner = inside(given) if isinstance(given, nn.Module) else given
    return inner if isinstance(inner, Saveable) else given


def as_model(given: Any) -> Any:
    """Return the `network` of a `Saveable`, or anything else unchanged."""
    given = unwrapped(given)
    return given.network if isinstance(given, Saveable) else given


def backbone_of(given: Any, input_size: int | None, changes: PreprocessingLike | None) -> Any:
    """Extract the user's model from a `Saveable`, with new preprocessing. Leave anything else."""
    if not isinstance(given, Saveable):
        return given
    own = given.network.backbone
    return Declared(own.net, own.declaration().with_preprocessing(input_size, changes))


class WrappedModel(nn.Module, Saveable):
    """A model that this library builds on a backbone. `api.protocol` lists its other methods.

    Attributes:
        classes: The class names.
        task: Single-label or multi-label classification.
        trained_on: A hash of each file that this library has trained it on.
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
        """The weights, preprocessing and class order in use, and where each came from."""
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
        """The model's name in a comparison table."""
        return "classifier"

    @property
    def has_own_head(self) -> bool:
        """Whether its logits come from the head of the user's own model."""
        return False

    @property
    def many_labels(self) -> bool:
        """Whether the task is multi-label."""
        return self.task.many_labels

    @property
    def decider(self) -> "WrappedModel":
        """The model that makes the predictions: this one, unless it only explains another."""
        return self

    @property
    def originals(self) -> list[nn.Module]:
        """The classifiers that this model mimics. Their results may be shown beside its own."""
        return []

    @property
    def seen(self) -> Tensor:
        """The `trained_on` of the model that makes the predictions."""
        return self.trained_on

    @property
    def knows_training_images(self) -> bool:
        """Whether `seen` is known to cover the whole training set."""
        return False

    @property
    def reads_map(self) -> bool:
        """Whether `classify` needs the feature map, through `pool`, and not only the embedding."""
        return False

    def pool(self, embedding: Tensor, maps: Tensor) -> Tensor:
        return embedding

    def classify(self, features: Tensor, /) -> Tensor:
        """Turn the result of `pool` into logits. Only a model that is its own `decider` can."""
        raise NotImplementedError

    @abstractmethod
    def require_trained(self, verb: str) -> None:
        """If the model is untrained, raise a `UsageError` that there is nothing to ``verb``."""

    def unsaved(self) -> list[str]:
        """Return a warning for each thing that the user will have to pass to `load` again."""
        return []

    def make_room(self, state: Mapping[str, Any], prefix: str) -> None:
        """Before weights are loaded, create or drop the buffers that only some models have."""

    def restore(self, config: dict[str, Any]) -> None:
        """Restore the rest of the saved state, after the weights are loaded."""


class Saved(NamedTuple):
    """What a method needs, apart from its config, to rebuild a saved model.

    Attributes:
        predictor: The argument of that name that the user passed to `load`.
        build: Builds another method's model from its config, on the same backbone.
        extra: The saved result of ``extra_tensors``.
        crops: The saved result of ``crops``.
        legacy: Parts of an old file that the library no longer writes, by name.
    """

    folder: Path
    backbone: Backbone
    predictor: Any
    build: Callable[[dict[str, Any]], WrappedModel]
    extra: dict[str, Tensor]
    crops: CropFiles
    legacy: Mapping[str, Any]
