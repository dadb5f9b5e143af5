"""The classifier that is being explained: the user's own model, or one of our wrapped ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.backbone import spatial
from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.declaration import STORED, Declared, PreprocessingLike, Setup
from xbottleneck.backbone.fused import FusedCopy
from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.probing import copy_of, weights_of
from xbottleneck.backbone.sources import inside
from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote

# Compressed crops of the user's images, by the pattern or feature that they show, the best first.
CropFiles = dict[int, list[bytes]]

# About what LIME, or a deletion curve over a few dozen images, asks of `quickly`.
_MANY_PASSES = 1000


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
        trained_on: A hash of each file that `fit` or a repair has trained it on.
        fit_defaults: The settings of `fit` that were chosen when it was wrapped.
    """

    backbone: Backbone
    classes: list[str]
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
        return False

    @property
    def label(self) -> int | None:
        """The index of the one of its decider's many labels that it is about, if it is."""
        return None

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

    def concept_logits(self, features: Tensor) -> Tensor:
        """B×k, from what `classify` takes. A model with no concepts has none."""
        return features[:, :0]

    @abstractmethod
    def classify(self, features: Tensor, /) -> Tensor:
        """Class logits, from the backbone's embeddings or, if `has_own_head`, from its logits."""

    @abstractmethod
    def require_trained(self, verb: str) -> None:
        """Raise a `UsageError` that says that there is nothing to ``verb`` yet, if that is so."""

    def unsaved(self) -> list[str]:
        """A warning for each thing that the user will have to pass to `load` again."""
        return []

    def restore(self, config: dict[str, Any]) -> None:
        """Take the rest of the saved state, once the weights are in place."""

    def find_concept(self, name: str) -> Any:
        raise UsageError(f"concept={quote(name)} needs a model that has concepts.")

    def value_scores(self, features: Tensor, concept: Any) -> Tensor:
        """B×values: how far each value of a concept from `find_concept` leads the others."""
        raise NotImplementedError


class Saved(NamedTuple):
    """What a method is given, beside its config, to build a saved model again.

    Attributes:
        predictor: What the user passed to `load`.
        build: Builds another method's model from its config, on the same backbone.
        extra: What its ``extra_tensors`` gave, and
        crops: what its ``crops`` did.
    """

    folder: Path
    backbone: Backbone
    predictor: Any
    build: Callable[[dict[str, Any]], WrappedModel]
    extra: dict[str, Tensor]
    crops: CropFiles


class _FusedCopies(dict[tuple[int, ...], FusedCopy]):
    def __deepcopy__(self, memo: object) -> "_FusedCopies":
        return _FusedCopies()  # a classifier is copied in order to be changed


class FrozenClassifier(nn.Module):
    """A private, frozen classifier. Calling it gives B×outputs scores.

    The scores are class logits or, after `select_concept`, those of that concept's values. A model
    with a single logit z, or a label chosen with `select_label`, scores -z for no and z for yes.

    Attributes:
        model: A `Backbone`, whose own head decides, or a wrapped model.
        has_own_head: Whether the logits come from the head of the user's own model.
        names: Of the outputs, if they are known.
        many_labels: Whether each output is a label that is present or absent on its own.
        has_one_logit: Whether it scores -z and z. That is known once it has run.
    """

    def __init__(self, model: Backbone | WrappedModel) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()
        self.has_own_head = self.wrapped is None or self.wrapped.has_own_head
        known = self.backbone.source.class_names() if self.wrapped is None else self.wrapped.classes
        self.names = list(known or [])
        if len(self.names) == 1:
            self.names.insert(0, f"no {self.names[0]}")
        self.many_labels = model.many_labels
        self.concept: Any = None
        self.label = None if self.wrapped is None else self.wrapped.label
        self.has_one_logit = False
        self._fused, self._needs_two = _FusedCopies(), self.backbone.source.needs_two_inputs()
        self.eval()

    @classmethod
    def copying(
        cls,
        model: Any,
        input_size: int | Sequence[int] | None = None,
        preprocessing: PreprocessingLike | None = None,
        keep_holder: bool = False,
    ) -> Self:
        """From a copy of any classifier. A wrapped one keeps its own size and preprocessing.

        Args:
            keep_holder: Let `wrapped` be a debate or the like, for an explainer that reads it.
        """
        model = as_model(model)
        if isinstance(model, ClassifierHolder) and not keep_holder:
            held = copy_of(model.classifier)
            held.names = list(model.classes) or held.names
            return cast(Self, held)
        if isinstance(model, WrappedModel):
            if not model.has_own_head:
                model.decider.require_trained("explain")
            return cls(copy_of(model))
        backbone = Backbone(model, input_size, preprocessing)
        if backbone.source.class_count() == 0:
            raise UsageError(
                "This model has no classifier (num_classes=0), so it makes no decision to explain. "
                "Fit one with xb.wrap_classifier, and explain that."
            )
        return cls(backbone)

    @property
    def wrapped(self) -> WrappedModel | None:
        return None if isinstance(self.model, Backbone) else self.model

    @property
    def backbone(self) -> Backbone:
        return self.model if isinstance(self.model, Backbone) else self.model.backbone

    @property
    def trained_on(self) -> Tensor:
        """As a wrapped model's. The user's own has some once it is repaired."""
        return getattr(self.model, "trained_on", WrappedModel.trained_on)

    @trained_on.setter
    def trained_on(self, ids: Tensor) -> None:
        self.model.trained_on = ids

    def has_weights_of(self, other: nn.Module) -> bool:
        ours, theirs = (list(weights_of(one).values()) for one in (self, other))
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def setup(self, on_tensors: bool) -> Setup:
        return self.backbone.setup(self.names, on_tensors, self.has_own_head)

    def take_tensors(self, shape: Sequence[int] | None, transform: Any) -> None:
        """Before a result that can read images later is fitted on tensors of this shape, if any."""
        backbone = self.backbone
        if shape is None or not self.has_own_head or backbone.origins.is_settled:
            return
        is_stored = backbone.origins["mean"] == backbone.origins["input_size"] == STORED
        if transform or not (is_stored and shape == backbone.source.preprocessing().input_size):
            backbone.take_tensors(shape, transform)

    def select_concept(self, name: str) -> None:
        """Score one concept's values from now on, in place of the classes."""
        if self.wrapped is None:
            raise UsageError(f"concept={quote(name)} needs a model that has concepts.")
        self.concept = self.wrapped.find_concept(name)
        self.names = list(self.concept.choices)

    def select_label(self, index: int) -> None:
        """From now on, decide between one of many labels and its absence."""
        name = self.names[index] if self.names else str(index)
        self.label, self.many_labels, self.names = index, False, [f"no {name}", name]

    def _decide(self, outputs: Tensor) -> Tensor:
        if self.wrapped is not None and self.concept is not None:
            return self.wrapped.value_scores(outputs, self.concept)
        if self.wrapped is not None and not self.has_own_head:
            outputs = self.wrapped.decider.classify(outputs)
        logits = outputs if self.label is None else outputs[:, self.label, None]
        self.has_one_logit = logits.shape[1] == 1
        return logits

    def finish(self, outputs: Tensor) -> Tensor:
        """Logits, from the backbone's embeddings or, if `has_own_head`, from its logits.

        A single logit becomes that of the second of two classes, so that a softmax applies.
        """
        logits = self._decide(outputs)
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def scores(self, outputs: Tensor) -> Tensor:
        """The scores, from what `finish` takes."""
        logits = self._decide(outputs)
        return torch.cat([-logits, logits], 1) if logits.shape[1] == 1 else logits

    def as_logits(self, scores: Tensor) -> Tensor:
        """What `finish` would have given, from what `scores` gave."""
        return functional.pad(scores[:, 1:], (1, 0)) if self.has_one_logit else scores

    def probabilities(self, scores: Tensor) -> Tensor:
        """From what calling this classifier gave."""
        is_each_alone = self.many_labels or self.has_one_logit
        return scores.float().sigmoid() if is_each_alone else scores.float().softmax(-1)

    @property
    def reads_map(self) -> bool:
        return self.wrapped is not None and self.wrapped.decider.reads_map

    def pool(self, outputs: Tensor, maps: Tensor) -> Tensor:
        """`outputs`, from what `Backbone.outputs_and_map` gives."""
        return outputs if self.wrapped is None else self.wrapped.decider.pool(outputs, maps)

    def _padded(self, x: Tensor) -> Tensor:
        is_alone = len(x) == 1 and torch.is_grad_enabled()
        return torch.cat([x, x]) if is_alone and self._needs_two else x

    def outputs(self, x: Tensor) -> Tensor:
        """What `finish` and `scores` take."""
        if self.reads_map:
            return self.pool(*self.backbone.outputs_and_map(self._padded(x)))[: len(x)]
        run = self.backbone.logits if self.has_own_head else self.backbone
        return run(self._padded(x))[: len(x)]

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.outputs(x))

    def logits(self, x: Tensor) -> Tensor:
        """What `finish` gives, in single precision."""
        return self.finish(self.outputs(x)).float()

    def quickly(self, x: Tensor) -> Tensor:
        """The scores from a faster copy, for many passes. Without gradients it may use bfloat16."""
        if self.reads_map:
            return self(x)
        shape = tuple(x.shape[1:])
        if shape not in self._fused:
            run = Backbone.logits if self.has_own_head else Backbone.__call__
            self._fused[shape] = FusedCopy(self.backbone, run, shape, _MANY_PASSES)
        return self.scores(self._fused[shape](self._padded(x)))[: len(x)]

    def logits_and_map(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`logits`, and the B×C×H×W feature map, in one pass."""
        outputs, maps = self.backbone.outputs_and_map(x, self.has_own_head)
        return self.finish(self.pool(outputs, maps)).float(), maps

    def map_and_gradient(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The last spatial map that matters, and the target scores' gradient: each B×C×h×w."""
        tap = replace(self.backbone.require_tap(x), earlier=())
        with torch.enable_grad():
            outputs, (tapped,) = spatial.run_tapped(
                self.backbone.source, tap, self._padded(x), cut=True, own_logits=self.has_own_head
            )
            scores = self.scores(self.pool(outputs, tap.as_map(tapped))).gather(1, target[:, None])
            (gradient,) = torch.autograd.grad(scores.sum(), tapped)
        return tap.as_map(tapped.detach())[: len(x)], tap.as_map(gradient)[: len(x)]


class ClassifierHolder(WrappedModel):
    """A model that leaves the deciding to a classifier that it holds, as a debate does."""

    def __init__(self, classifier: FrozenClassifier, classes: Sequence[str]) -> None:
        super().__init__()
        self.classifier, self.classes = classifier, list(classes)

    @property
    def backbone(self) -> Backbone:  # type: ignore[override]
        return self.classifier.backbone

    @property
    def has_own_head(self) -> bool:
        return self.classifier.has_own_head

    @property
    def many_labels(self) -> bool:
        return self.classifier.many_labels

    @property
    def decider(self) -> WrappedModel:
        return self.classifier.wrapped or self

    @property
    def label(self) -> int | None:
        return self.classifier.label

    @property
    def seen(self) -> Tensor:
        return self.classifier.trained_on

    @property
    def knows_training_images(self) -> bool:
        return self._inner is not None and self._inner.knows_training_images

    def extra_tensors(self) -> dict[str, Tensor]:
        return {"seen": self.seen}

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone.logits(x) if self.has_own_head else self.classifier.model(x)

    def classify(self, outputs: Tensor) -> Tensor:
        """Class logits, from what `Backbone.outputs_and_map` gives for this classifier."""
        return self.classifier.finish(outputs).float()

    @property
    def _inner(self) -> Any:
        """The classifier, if it is another method's model. That is saved within this one."""
        return self.classifier.wrapped

    def config(self) -> dict[str, Any]:
        inner = None if self.has_own_head else self._inner.config()
        return {"classes": self.classes, "label": self.label, "classifier": inner}

    def unsaved(self) -> list[str]:
        return [] if self.has_own_head else self._inner.unsaved()

    @staticmethod
    def saved_classifier(config: dict[str, Any], saved: Saved) -> FrozenClassifier:
        inner = config["classifier"]
        classifier = FrozenClassifier(saved.backbone if inner is None else saved.build(inner))
        classifier.trained_on = saved.extra.get("seen", classifier.trained_on)
        if config["label"] is not None:
            classifier.select_label(int(config["label"]))
        return classifier

    def restore(self, config: dict[str, Any]) -> None:
        if not self.has_own_head:
            self._inner.restore(config["classifier"])
            self.classifier.many_labels = self._inner.many_labels and self.label is None
