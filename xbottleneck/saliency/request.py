"""What an explainer is given, and what it gives back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.errors import NotApplicable

# The share of the change in the score by which a sum rule may be missed.
MOST_ERROR = 0.05

# No softmax gives this any weight, and half precision can hold it.
_RULED_OUT = -1e4


@dataclass(frozen=True, eq=False)
class Request:
    """A few inputs to explain.

    Attributes:
        score: From a batch to B×outputs scores, with gradients for the input.
        x: B×C×H×W, preprocessed, on the model's device.
        target: B indices of the outputs to explain.
        baselines: B×R×C×H×W: R references for each input; None if the user gave none.
        seeds: One for each input. It depends on the input, and not on its place in a batch.
        rival: The index of the output that the target is set against, if any. `score` already gives
            the margin, so only an explainer that reads `model` in its place needs this.
    """

    score: FrozenClassifier
    x: Tensor
    target: Tensor
    baselines: Tensor | None
    seeds: list[int]
    rival: int | None = None

    @property
    def model(self) -> Any:
        """A copy of the wrapped model, or None for a plain one."""
        return self.score.wrapped

    @property
    def mean_colour(self) -> Tensor:
        """B×C×H×W: the usual baseline. It is zero, unless the model normalises its input itself."""
        return self.score.backbone.colour_scale(self.x)[0].expand_as(self.x).clone()


class Shares(NamedTuple):
    """An explainer's answer, if it has a value for each input element.

    Attributes:
        values: B×C×H×W.
        total: B: what each input's values should sum to, if the method promises that.
        advice: What to do if they do not.
        standard_error: B: that of their sum, if they are estimated from random samples.
    """

    values: Tensor
    total: Tensor | None = None
    advice: str = ""
    standard_error: Tensor | None = None


class CheckedMaps(NamedTuple):
    """An explainer's answer, if its sum rule is about other terms than those in its maps.

    Attributes:
        maps: B×H×W.
        sums: B: what those terms sum to, and
        total: B: what they should.
        advice: What to do if they do not.
    """

    maps: Tensor
    sums: Tensor
    total: Tensor
    advice: str


class Explainer(Protocol):
    """What an explainer's factory returns. It raises `NotApplicable` for a model it cannot take."""

    def __call__(self, request: Request, /) -> Tensor | Shares | CheckedMaps:
        """B×H×W maps, or values for each input element."""
        ...


def require_python(score: FrozenClassifier, method: str) -> None:
    """For a method that changes the backward pass, which it cannot do inside TorchScript."""
    if score.backbone.source.is_scripted:
        raise NotApplicable(
            f"{method} cannot see inside TorchScript. Pass the module that it was scripted from, "
            'or use "integrated_gradients"'
        )


class Contrast(FrozenClassifier):
    """Scores the target by its logit less the rival's, the rival by 0, and rules out the rest.

    An explainer that reads the target's score gets the margin. One that takes a softmax first gets
    the target's probability, given that the answer is one of the two.
    """

    def __init__(self, classifier: FrozenClassifier, target: int, rival: int) -> None:
        vars(self).update(vars(classifier))  # the same model, and the same faster copies
        self.target, self.rival = target, rival

    def finish(self, outputs: Tensor) -> Tensor:
        logits = super().finish(outputs)
        margin, count = logits[:, self.target] - logits[:, self.rival], logits.shape[1]
        if self.concept is not None:  # each value's score is its lead over the mean of the others
            margin = margin * (count - 1) / count
        place = torch.arange(count, device=logits.device)
        rest = (place != self.rival).to(logits.dtype) * _RULED_OUT
        rest[self.target] = 0
        return margin[:, None] * (place == self.target) + rest

    def scores(self, outputs: Tensor) -> Tensor:
        return self.finish(outputs)
