"""`FrozenClassifier`: the one wrapper between a method and the model that it explains."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote
from xbottleneck.models import spatial
from xbottleneck.models.backbone import Backbone
from xbottleneck.models.declaration import STORED, PreprocessingLike, Setup
from xbottleneck.models.fused import FusedCopy
from xbottleneck.models.probing import copy_of, weights_of
from xbottleneck.models.task import Task, binary_names
from xbottleneck.models.wrapped import Saved, WrappedModel, as_model

# Roughly how many inputs LIME, or a deletion curve over a few dozen images, sends to `quickly`.
_MANY_PASSES = 1000


class _FusedCopies(dict[tuple[int, ...], FusedCopy]):
    def __deepcopy__(self, memo: object) -> "_FusedCopies":
        return _FusedCopies()  # the copy's weights may be changed, which would make these stale


class Selection:
    """Chooses what a `FrozenClassifier` scores. This base class chooses the model's classes."""

    def task(self, own: Task) -> Task:
        """Return the task of the selected scores, given the model's own task."""
        return own

    def logits(self, classifier: "FrozenClassifier", outputs: Tensor) -> Tensor:
        """Turn `FrozenClassifier.outputs` into B×K logits, or B×1 for a binary decision."""
        return outputs if classifier.wrapped is None else classifier.wrapped.classify(outputs)


@dataclass(frozen=True)
class OneLabel(Selection):
    """Selects one output of a multi-label model, as a binary decision."""

    index: int

    def task(self, own: Task) -> Task:
        return Task()

    def logits(self, classifier: "FrozenClassifier", outputs: Tensor) -> Tensor:
        return super().logits(classifier, outputs)[:, self.index, None]


class FrozenClassifier(nn.Module):
    """A frozen copy of a classifier, with the same interface for every kind of model.

    Calling it on a preprocessed batch gives B×K scores, one for each class. The scores are the
    logits, even if the model ends in a softmax or a sigmoid. A model with a single logit z has two
    scores: -z for no and z for yes. Gradients reach the input, but not the weights.

    Make one with `copying`. The constructor freezes ``model`` in place, and does not copy it.

    Attributes:
        model: A `Backbone` if the user's own head gives the logits, or else a `WrappedModel`.
        selection: What is scored. By default, that is the model's classes.
        names: The names of the K scores. The list is empty if they are unknown.
        holder: The copy of the `ClassifierHolder` that it came from, if `copying` kept one.
        has_one_logit: Whether the scores are -z and z. Every call brings it up to date.
        layer: The name of the user's own choice of layer for `tap`, or None.
        has_read_layer: Whether anything has used that choice.
    """

    def __init__(self, model: Backbone | WrappedModel) -> None:
        super().__init__()
        self.model, self.selection = model.requires_grad_(False).eval(), Selection()
        known = self.backbone.source.class_names() if self.wrapped is None else self.wrapped.classes
        self.names = binary_names(known[0]) if known and len(known) == 1 else list(known or [])
        self.holder: WrappedModel | None = None
        self.layer: str | None = None
        self.has_read_layer = False
        wiring = self.backbone.source.wiring if self.wrapped is None else None
        self.has_one_logit = (wiring.output_count if wiring else len(known or ())) == 1
        self._fused, self._needs_two = _FusedCopies(), self.backbone.source.needs_two_inputs()
        self.eval()

    @classmethod
    def copying(
        cls,
        model: Any,
        input_size: int | Sequence[int] | None = None,
        preprocessing: PreprocessingLike | None = None,
        keep_holder: bool = False,
    ) -> "FrozenClassifier":
        """Copy a model into a new classifier. The original is left unchanged.

        Args:
            model: The user's module, or a model or result of this library.
            input_size: As for `Backbone`. A model of this library keeps its own size.
            preprocessing: As for `Backbone`. A model of this library keeps its own.
            keep_holder: If ``model`` is a `ClassifierHolder`, copy all of it into `holder`.
        """
        model = as_model(model)
        if isinstance(model, WrappedModel) and not model.has_own_head:
            model.decider.require_trained("explain")
        if isinstance(model, ClassifierHolder):
            holder = copy_of(model).requires_grad_(False).eval() if keep_holder else None
            held = copy_of(model.classifier) if holder is None else holder.classifier
            copied = held.selecting(held.selection, model.classes or held.names)
            copied.holder = holder
            return copied
        if isinstance(model, WrappedModel):
            return cls(copy_of(model))
        backbone = Backbone(model, input_size, preprocessing)
        if backbone.source.class_count() == 0:
            raise UsageError(
                "This model has no classifier (num_classes=0), so it makes no decision to explain. "
                "Fit one with xb.wrap_classifier, and explain that."
            )
        return cls(backbone)

    def selecting(self, selection: Selection, names: Sequence[str]) -> Self:
        """Return a classifier that shares these weights, but scores ``selection``.

        ``names`` are the names of the new scores. This classifier is left unchanged.
        """
        other = copy.copy(self)
        other._modules = dict(self._modules)
        other.selection, other.names = selection, list(names)
        return other

    def for_label(self, index: int) -> Self:
        """Return a binary classifier for one multi-label output. This one is left unchanged."""
        name = self.names[index] if self.names else str(index)
        other = self.selecting(OneLabel(index), binary_names(name))
        other.has_one_logit = True
        return other

    @property
    def label(self) -> int | None:
        """The index of the selected multi-label output, or None."""
        return self.selection.index if isinstance(self.selection, OneLabel) else None

    @property
    def task(self) -> Task:
        """The task, which turns logits into probabilities and predictions."""
        return self.selection.task(self.model.task)

    @property
    def has_own_head(self) -> bool:
        """Whether the logits come from the head of the user's own model."""
        return self.wrapped is None

    @property
    def wrapped(self) -> WrappedModel | None:
        """The `WrappedModel` that gives the logits, or None if the user's own head does."""
        return None if isinstance(self.model, Backbone) else self.model

    @property
    def backbone(self) -> Backbone:
        """The copy of the user's model, with its preprocessing."""
        return self.model if isinstance(self.model, Backbone) else self.model.backbone

    @property
    def trained_on(self) -> Tensor:
        """A hash of each file that this library has trained the model on."""
        return getattr(self.model, "trained_on", WrappedModel.trained_on)

    @trained_on.setter
    def trained_on(self, ids: Tensor) -> None:
        self.model.trained_on = ids

    def has_weights_of(self, other: nn.Module) -> bool:
        """Whether ``other`` has exactly the same weights, in the same order."""
        ours, theirs = (list(weights_of(one).values()) for one in (self.model, other))
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        before = self.backbone.device, self.backbone.dtype
        super()._apply(fn, recurse)
        if before != (self.backbone.device, self.backbone.dtype):
            self.forget_quick_copies()
        return self

    def setup(self, on_tensors: bool) -> Setup:
        """Describe the weights, preprocessing and class order, for images or for tensors."""
        return self.backbone.setup(self.names, on_tensors, self.has_own_head)

    def take_tensors(self, shape: Sequence[int] | None, transform: Any) -> None:
        """Record that the data are tensors of this shape, which ``transform`` made, if given.

        A ``shape`` of None means image files. See `Backbone.take_tensors`.
        """
        backbone = self.backbone
        if shape is None or not self.has_own_head or backbone.origins.is_settled:
            return
        is_stored = backbone.origins["mean"] == backbone.origins["input_size"] == STORED
        if transform or not (is_stored and shape == backbone.source.preprocessing().input_size):
            backbone.take_tensors(shape, transform)

    def _decide(self, outputs: Tensor) -> Tensor:
        logits = self.selection.logits(self, outputs)
        self.has_one_logit = logits.shape[1] == 1
        return logits

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn `outputs` into B×K logits. A single logit z becomes (0, z), to suit a softmax."""
        logits = self._decide(outputs)
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def scores(self, outputs: Tensor) -> Tensor:
        """Turn `outputs` into B×K scores. A single logit z becomes (-z, z)."""
        logits = self._decide(outputs)
        return torch.cat([-logits, logits], 1) if logits.shape[1] == 1 else logits

    def as_logits(self, scores: Tensor) -> Tensor:
        """Turn B×K scores into B×K logits. The two differ only if `has_one_logit`."""
        return functional.pad(scores[:, 1:], (1, 0)) if self.has_one_logit else scores

    def probabilities(self, scores: Tensor) -> Tensor:
        """Turn B×K scores into B×K probabilities, in float32."""
        scores = scores.float()
        return scores.sigmoid() if self.has_one_logit else self.task.probabilities(scores)

    @property
    def reads_map(self) -> bool:
        """Whether the model's head reads the feature map, and not only the embedding."""
        return self.wrapped is not None and self.wrapped.reads_map

    def pool(self, outputs: Tensor, maps: Tensor) -> Tensor:
        """Turn the pair that `Backbone.outputs_and_map` returns into `outputs`."""
        return outputs if self.wrapped is None else self.wrapped.pool(outputs, maps)

    def _padded(self, x: Tensor) -> Tensor:
        is_alone = len(x) == 1 and torch.is_grad_enabled()
        return torch.cat([x, x]) if is_alone and self._needs_two else x

    def outputs(self, x: Tensor) -> Tensor:
        """Run the backbone, which is the costly part of a call.

        It gives the model's own logits if `has_own_head`, or else the B×D input of our head.
        """
        if self.reads_map:
            return self.pool(*self.backbone.outputs_and_map(self._padded(x)))[: len(x)]
        run = self.backbone.logits if self.has_own_head else self.backbone
        return run(self._padded(x))[: len(x)]

    def forward(self, x: Tensor) -> Tensor:
        """Return the B×K scores of a preprocessed batch, usually B×C×H×W."""
        return self.scores(self.outputs(x))

    def logits(self, x: Tensor) -> Tensor:
        """Return the B×K logits of a preprocessed batch, in float32. See `finish`."""
        return self.finish(self.outputs(x)).float()

    def quickly(self, x: Tensor, exact: bool = False) -> Tensor:
        """Return the B×K scores from a faster copy, which may use bfloat16 without gradients.

        Use it for methods that make many passes. ``exact`` keeps the model's own precision, for a
        method that reads small differences between scores.
        """
        if self.reads_map:
            return self(x)
        shape = tuple(x.shape[1:])
        if shape not in self._fused:
            run = Backbone.logits if self.has_own_head else Backbone.__call__
            self._fused[shape] = FusedCopy(self.backbone, run, shape, _MANY_PASSES)
        return self.scores(self._fused[shape](self._padded(x), exact))[: len(x)]

    def forget_quick_copies(self) -> None:
        """Drop the copies that `quickly` made. Call it after changing the weights."""
        self._fused.clear()

    def tap(self, x: Tensor) -> spatial.Tap:
        """Locate the output of `layer`, or else the last feature map. There must be one."""
        if self.layer is None:
            return replace(self.backbone.require_tap(x), earlier=())
        self.has_read_layer = True
        return spatial.tap_at(self.backbone.source, self.layer, x[:1])

    def logits_and_map(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the B×K `logits` and the B×C×h×w feature map, from one pass."""
        outputs, maps = self.backbone.outputs_and_map(x, self.has_own_head)
        return self.finish(self.pool(outputs, maps)).float(), maps

    def map_and_gradient(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the feature map at `tap`, and the gradient of the target scores there.

        ``target`` holds B indices of scores. Any -1 in it is replaced, in place, by the predicted
        class. Both results are B×C×h×w. It raises a `UsageError` if the model has no feature map.
        """
        if self.layer is not None and self.reads_map:
            raise UsageError("A model with places reads its last map, so leave layer= out.")
        tap, source = self.tap(x), self.backbone.source
        with torch.enable_grad():
            given = self._padded(self.backbone.arrange(x))
            outputs, (tapped,) = spatial.run_tapped(source, tap, given, True, self.has_own_head)
            scores = self.scores(self.pool(outputs, tap.as_map(tapped)))[: len(x)]
            target.copy_(target.where(target >= 0, scores.argmax(1)))
            chosen = scores.gather(1, target[:, None]).sum()
            (gradient,) = torch.autograd.grad(chosen, tapped, materialize_grads=True)
        gradient = tap.as_map(gradient)[: len(x)]
        if self.layer is not None and not gradient.any():
            raise UsageError(
                f"The score does not depend on the feature map of {quote(self.layer)}. In a "
                "class-token transformer, choose a layer before the last attention."
            )
        return tap.as_map(tapped.detach())[: len(x)], gradient


class ClassifierHolder(WrappedModel):
    """A model whose predictions come from a `FrozenClassifier` that it holds."""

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
    def task(self) -> Task:  # type: ignore[override]
        return self.classifier.task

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

    @property
    def _inner(self) -> Any:
        """The held `WrappedModel`, if there is one. It is saved inside this model."""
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
            return classifier.for_label(int(config["label"]))
        return classifier

    def restore(self, config: dict[str, Any]) -> None:
        if not self.has_own_head:
            self._inner.restore(config["classifier"])
