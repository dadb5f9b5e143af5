"""The classifier under debate: a timm model, a plain module, or one of our own wrapped models."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.backbone import Backbone, families, spatial
from xbottleneck.errors import UsageError

_GRADIENT_VALUES_AT_ONCE = 2**23


class Subject(nn.Module):
    """A private, frozen copy of a classifier.

    Attributes:
        model: A `Backbone`, whose own head decides, or a wrapped model with a head on a backbone.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model.requires_grad_(False).eval()
        self.has_own_head = isinstance(model, Backbone)

    @classmethod
    def copying(
        cls,
        model: nn.Module,
        input_size: int | Sequence[int] | None,
        preprocessing: Mapping[str, Any] | None,
    ) -> "Subject":
        if not isinstance(getattr(model, "backbone", None), Backbone):
            if getattr(model, "num_classes", None) == 0:
                raise UsageError(
                    "This model has no classifier (num_classes=0), so it makes no decision to "
                    "debate. Fit one with xb.wrap_classifier, and debate that."
                )
            return cls(Backbone(model, input_size, preprocessing))
        wrapped: Any = model
        if isinstance(getattr(wrapped, "classifier", None), Subject):
            raise UsageError("This is a debate already. Wrap the classifier that it was made from.")
        if input_size is not None or preprocessing:
            raise UsageError("A wrapped model keeps its own input_size and preprocessing.")
        wrapped.require_trained("debate")
        return cls(copy.deepcopy(model))

    @property
    def backbone(self) -> Backbone:
        return self.model if self.has_own_head else self.model.backbone

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model.logits(x) if self.has_own_head else self.model(x)

    def finish(self, outputs: Tensor) -> Tensor:
        """B×classes logits, from the outputs that `Backbone.survey` gives."""
        logits = outputs if self.has_own_head else self.model.classify(outputs)
        return families.for_each_class(logits.float())

    def logits(self, x: Tensor) -> Tensor:
        """B×classes, in single precision."""
        return self.finish(self.model.logits(x) if self.has_own_head else self.backbone(x))

    def survey(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the B×C×H×W feature map, in one pass."""
        outputs, maps = self.backbone.survey(x, self.has_own_head)
        return self.finish(outputs), maps

    def class_directions(self, x: Tensor) -> Tensor | None:
        """classes×C: how each logit follows the mean of the map, on average over some inputs.

        None if the classifier does not pool its map evenly, as a class-token transformer does not.
        """
        x = self.backbone.accept(x)
        tap = self.backbone.require_tap(x)
        with torch.enable_grad():
            outputs, tapped = spatial.run_tapped(
                self.backbone.net, tap, x, cut=True, own_logits=self.has_own_head
            )
            logits = self.finish(outputs).sum(0)

        def slopes(weights: Tensor) -> Tensor:
            (gradient,) = torch.autograd.grad(
                logits, tapped[-1], weights, retain_graph=True, is_grads_batched=True
            )
            return tap.as_map(gradient.flatten(0, 1)).unflatten(0, (-1, len(x))).flatten(3).float()

        (trial,) = slopes(families.probe_input(logits.shape).to(logits))
        if (trial - trial.mean(-1, keepdim=True)).norm() > 0.01 * trial.norm():
            return None
        size = max(1, _GRADIENT_VALUES_AT_ONCE // trial.numel())
        chunks = torch.arange(len(logits)).split(size)
        picks = (functional.one_hot(chunk, len(logits)).to(logits) for chunk in chunks)
        return torch.cat([slopes(chosen).sum(-1).mean(1) for chosen in picks])
