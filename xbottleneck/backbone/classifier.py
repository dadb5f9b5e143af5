"""The classifier that is being explained: the user's own model, or one of our wrapped ones."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.backbone import spatial
from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.fused import FusedCopy
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import quote

# A smaller input is quick anyway, and is not worth any rounding.
_LEAST_ROUNDED = 128 * 128


class _FusedCopies(dict[tuple[int, ...], FusedCopy]):
    def __deepcopy__(self, memo: object) -> "_FusedCopies":
        return _FusedCopies()  # a classifier is copied in order to be changed


class FrozenClassifier(nn.Module):
    """A private, frozen classifier. Calling it gives B×outputs scores.

    The scores are class logits or, after `select_concept`, those of that concept's values.

    Attributes:
        model: A `Backbone`, whose own head decides, or a wrapped model.
        has_own_head: Whether the logits come from the head of the user's own model.
        names: Of the outputs, if they are known.
    """

    def __init__(self, model: Backbone | WrappedModel) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()
        self.has_own_head = self.wrapped is None or self.wrapped.has_own_head
        known = self.backbone.source.class_names() if self.wrapped is None else self.wrapped.classes
        self.names = list(known or [])
        self.concept: Any = None
        self._fused, self._needs_two = _FusedCopies(), self.backbone.source.needs_two_inputs()
        self.eval()

    @classmethod
    def copying(
        cls,
        model: nn.Module,
        input_size: int | Sequence[int] | None = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> Self:
        """From a copy of any classifier. A wrapped one keeps its own size and preprocessing."""
        if isinstance(model, WrappedModel):
            if not model.has_own_head:
                model.decider.require_trained("explain")
            return cls(copy.deepcopy(model))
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

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def select_concept(self, name: str) -> None:
        """Score one concept's values from now on, in place of the classes."""
        if self.wrapped is None:
            raise UsageError(f"concept={quote(name)} needs a model that has concepts.")
        self.concept = self.wrapped.find_concept(name)
        self.names = list(self.concept.choices)

    def finish(self, outputs: Tensor) -> Tensor:
        """The scores, from the backbone's embeddings or, if `has_own_head`, from its logits."""
        if self.wrapped is not None and self.concept is not None:
            return self.wrapped.value_scores(outputs, self.concept)
        logits = (
            outputs
            if self.wrapped is None or self.has_own_head
            else self.wrapped.decider.classify(outputs)
        )
        # A model's single logit is that of the second of two classes.
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def _padded(self, x: Tensor) -> Tensor:
        is_alone = len(x) == 1 and torch.is_grad_enabled()
        return torch.cat([x, x]) if is_alone and self._needs_two else x

    def forward(self, x: Tensor) -> Tensor:
        run = self.backbone.logits if self.has_own_head else self.backbone
        return self.finish(run(self._padded(x)))[: len(x)]

    def logits(self, x: Tensor) -> Tensor:
        """The scores in single precision."""
        return self(x).float()

    def quickly(self, x: Tensor) -> Tensor:
        """The scores from a faster copy, for many passes. Without gradients it may use bfloat16."""
        shape = tuple(x.shape[1:])
        if shape not in self._fused:
            run = Backbone.logits if self.has_own_head else Backbone.__call__
            is_large = shape[-2] * shape[-1] >= _LEAST_ROUNDED
            self._fused[shape] = FusedCopy(self.backbone, run, shape, is_large)
        return self.finish(self._fused[shape](self._padded(x)))[: len(x)]

    def logits_and_map(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scores in single precision, and the B×C×H×W feature map, in one pass."""
        outputs, maps = self.backbone.outputs_and_map(x, self.has_own_head)
        return self.finish(outputs).float(), maps

    def map_and_gradient(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The last spatial map that matters, and the target scores' gradient: each B×C×h×w."""
        tap = replace(self.backbone.require_tap(x), earlier=())
        with torch.enable_grad():
            outputs, (tapped,) = spatial.run_tapped(
                self.backbone.source, tap, self._padded(x), cut=True, own_logits=self.has_own_head
            )
            scores = self.finish(outputs).gather(1, target[:, None])
            (gradient,) = torch.autograd.grad(scores.sum(), tapped)
        return tap.as_map(tapped.detach())[: len(x)], tap.as_map(gradient)[: len(x)]
