"""What an explainer is given, and what it gives back."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.backbone import Backbone, families, spatial
from xbottleneck.backbone.labels import known_classes
from xbottleneck.backbone.quick import Quick
from xbottleneck.concepts import Concept
from xbottleneck.errors import UsageError
from xbottleneck.names import quote

# A smaller input is quick anyway, and is not worth any rounding.
_LEAST_ROUNDED = 128 * 128


class _Twins(dict[tuple[int, ...], Quick]):
    def __deepcopy__(self, memo: object) -> "_Twins":
        return _Twins()  # a scorer is copied in order to be changed


class Scorer(nn.Module):
    """A private, frozen copy of the model being explained. Calling it gives B×outputs scores.

    The scores are class logits or, for a concept, the lead of each of its values over the others.

    Attributes:
        model: The copy, if the model was a wrapped one; else None.
        names: Of the outputs, if they are known.
    """

    def __init__(self, model: nn.Module, shape: Sequence[int] | None, concept: str | None) -> None:
        super().__init__()
        self.model: Any = None
        self.concept: Concept | None = None
        if isinstance(getattr(model, "backbone", None), Backbone):
            self.model = copy.deepcopy(model).requires_grad_(False)
            self.names = list(self.model.classes)
            self.own_logits = getattr(getattr(model, "classifier", None), "has_own_head", False)
            if not hasattr(model, "classifier"):  # a debate's classifier needs no fitting
                self.model.require_trained("explain")
        elif getattr(model, "num_classes", None) == 0:
            raise UsageError("This model has no classifier (num_classes=0), so it has no class.")
        else:
            self._plain, self.own_logits = Backbone(model, shape), True
            self.names = known_classes(self.backbone.net) or []
        if concept is not None:
            if not getattr(self.model, "concepts", None):
                raise UsageError(f"concept={quote(concept)} needs a model that has concepts.")
            self.concept = self.model.concepts[concept]
            self.names = list(self.concept.choices)
        self._twins, self._needs_two = _Twins(), families.needs_two_inputs(self.backbone.net)
        self.eval()

    @property
    def backbone(self) -> Backbone:
        # Not a second attribute, since Captum would then hook each of its modules twice.
        return self._plain if self.model is None else self.model.backbone

    def finish(self, outputs: Tensor) -> Tensor:
        """The scores, from the backbone's embedding or its own logits."""
        if self.concept is None:
            logits = outputs if self.model is None else self.model.classify(outputs)
            return families.for_each_class(logits)
        logits = self.model.encode(outputs).logits[:, self.model.concepts.span(self.concept.name)]
        logits = functional.pad(logits, (len(self.names) - logits.shape[1], 0))  # "no" is zero
        return logits - (logits.sum(1, keepdim=True) - logits) / (len(self.names) - 1)

    def _padded(self, x: Tensor) -> Tensor:
        is_alone = len(x) == 1 and torch.is_grad_enabled()
        return torch.cat([x, x]) if is_alone and self._needs_two else x

    def forward(self, x: Tensor) -> Tensor:
        run = self.backbone.logits if self.own_logits else self.backbone
        return self.finish(run(self._padded(x)))[: len(x)]

    def quickly(self, x: Tensor) -> Tensor:
        """The scores from a faster twin, for many passes. Without gradients it may use bfloat16."""
        shape = tuple(x.shape[1:])
        if shape not in self._twins:
            run = Backbone.logits if self.own_logits else Backbone.__call__
            is_large = shape[-2] * shape[-1] >= _LEAST_ROUNDED
            self._twins[shape] = Quick(self.backbone, run, shape, is_large)
        return self.finish(self._twins[shape](self._padded(x)))[: len(x)]

    def map_and_gradient(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The last spatial map that matters, and the target scores' gradient: each B×C×h×w."""
        tap = replace(self.backbone.require_tap(x), earlier=())
        with torch.enable_grad():
            outputs, (tapped,) = spatial.run_tapped(
                self.backbone.net, tap, self._padded(x), cut=True, own_logits=self.own_logits
            )
            scores = self.finish(outputs).gather(1, target[:, None])
            (gradient,) = torch.autograd.grad(scores.sum(), tapped)
        return tap.as_map(tapped.detach())[: len(x)], tap.as_map(gradient)[: len(x)]


@dataclass(frozen=True, eq=False)
class Request:
    """A few inputs to explain.

    Attributes:
        score: From a batch to B×outputs scores, with gradients for the input.
        x: B×C×H×W, preprocessed, on the model's device.
        target: B indices of the outputs to explain.
        baselines: B×R×C×H×W: R references for each input; None if the user gave none.
        seeds: One for each input. It depends on the input, and not on its place in a batch.
    """

    score: Scorer
    x: Tensor
    target: Tensor
    baselines: Tensor | None
    seeds: list[int]

    @property
    def model(self) -> Any:
        """A copy of the wrapped model, or None for a plain one."""
        return self.score.model


class Shares(NamedTuple):
    """An explainer's answer, if it has a value for each input element.

    Attributes:
        values: B×C×H×W.
        total: B: what each input's values should sum to, if the method promises that.
        advice: What to do if they do not.
    """

    values: Tensor
    total: Tensor | None = None
    advice: str = ""


class Explainer(Protocol):
    """What an explainer's factory returns. It raises `NotApplicable` for a model it cannot take."""

    def __call__(self, request: Request, /) -> Tensor | Shares:
        """B×H×W maps, or values for each input element."""
        ...
