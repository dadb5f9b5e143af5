"""The one wrapper through which a method scores images with the model that it explains."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import UsageError
from xbottleneck.models import spatial
from xbottleneck.models.backbone import Backbone
from xbottleneck.models.declaration import STORED, PreprocessingLike, Setup
from xbottleneck.models.fused import FusedCopy
from xbottleneck.models.probing import copy_of, weights_of
from xbottleneck.models.task import Task, binary_names
from xbottleneck.models.wrapped import (
    Saved,
    WrappedModel,
    as_model,
)

# About what LIME, or a deletion curve over a few dozen images, asks of `quickly`.
_MANY_PASSES = 1000


class _FusedCopies(dict[tuple[int, ...], FusedCopy]):
    def __deepcopy__(self, memo: object) -> "_FusedCopies":
        return _FusedCopies()  # a classifier is copied in order to be changed


class Selection:
    """Which of a model's decisions to score. This base class selects its own classes."""

    def task(self, own: Task) -> Task:
        """The task of the selected scores, given the model's own."""
        return own

    def logits(self, classifier: "FrozenClassifier", outputs: Tensor) -> Tensor:
        """B×options, or B×1 for a yes-or-no decision, from `FrozenClassifier.outputs`."""
        return outputs if classifier.wrapped is None else classifier.wrapped.classify(outputs)


@dataclass(frozen=True)
class OneLabel(Selection):
    """One output of a multi-label model, against its absence."""

    index: int

    def task(self, own: Task) -> Task:
        return Task()

    def logits(self, classifier: "FrozenClassifier", outputs: Tensor) -> Tensor:
        return super().logits(classifier, outputs)[:, self.index, None]


class FrozenClassifier(nn.Module):
    """A private, frozen copy of a classifier. Calling it on a batch gives B×outputs scores.

    The scores are class logits. A model with a single logit z scores -z for no and z for yes.
    `selecting` gives a second classifier that scores something else with the same weights.

    Attributes:
        model: A `Backbone` if the user's own head decides, and otherwise a wrapped model.
        selection: Which of the model's decisions is scored.
        names: The names of the scores, if they are known.
        holder: The copy of the result that the model was taken from, if `copying` kept one.
        has_one_logit: Whether it scores -z and z. That is known once it has run.
    """

    def __init__(self, model: Backbone | WrappedModel) -> None:
        super().__init__()
        self.model, self.selection = model.requires_grad_(False).eval(), Selection()
        known = self.backbone.source.class_names() if self.wrapped is None else self.wrapped.classes
        self.names = binary_names(known[0]) if known and len(known) == 1 else list(known or [])
        self.holder: WrappedModel | None = None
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
    ) -> "FrozenClassifier":
        """Copy any classifier. A wrapped one keeps its own input size and preprocessing.

        Args:
            keep_holder: If ``model`` only holds a classifier, copy all of it as `holder`.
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
        """A classifier with other scores. It shares this one's weights and faster copies."""
        other = copy.copy(self)
        other._modules = dict(self._modules)
        other.selection, other.names = selection, list(names)
        return other

    def for_label(self, index: int) -> Self:
        """A binary classifier for one output of this multi-label one."""
        name = self.names[index] if self.names else str(index)
        return self.selecting(OneLabel(index), binary_names(name))

    @property
    def label(self) -> int | None:
        """The selected multi-label output, or None."""
        return self.selection.index if isinstance(self.selection, OneLabel) else None

    @property
    def task(self) -> Task:
        """How its scores become probabilities and predictions."""
        return self.selection.task(self.model.task)

    @property
    def has_own_head(self) -> bool:
        """Whether the logits come from the head of the user's own model."""
        return self.wrapped is None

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
        ours, theirs = (list(weights_of(one).values()) for one in (self.model, other))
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

    def _decide(self, outputs: Tensor) -> Tensor:
        logits = self.selection.logits(self, outputs)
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
        scores = scores.float()
        return scores.sigmoid() if self.has_one_logit else self.task.probabilities(scores)

    @property
    def reads_map(self) -> bool:
        return self.wrapped is not None and self.wrapped.reads_map

    def pool(self, outputs: Tensor, maps: Tensor) -> Tensor:
        """`outputs`, from what `Backbone.outputs_and_map` gives."""
        return outputs if self.wrapped is None else self.wrapped.pool(outputs, maps)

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
    """A model that leaves the deciding to a classifier that it holds."""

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
            return classifier.for_label(int(config["label"]))
        return classifier

    def restore(self, config: dict[str, Any]) -> None:
        if not self.has_own_head:
            self._inner.restore(config["classifier"])
