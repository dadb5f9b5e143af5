"""What an explainer is given, and what it gives back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import NotApplicable, UsageError
from xbottleneck.base.text import quote
from xbottleneck.data.schema import Concept, HasConcepts
from xbottleneck.models.classifier import FrozenClassifier, Selection
from xbottleneck.models.task import Task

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
        return self.score.holder or self.score.wrapped

    @property
    def concept(self) -> Concept | None:
        """The concept whose values are explained, or None if the classes are."""
        return selected_concept(self.score)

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


@dataclass(frozen=True)
class ConceptValues(Selection):
    """Scores each value of a concept by its lead over the mean of the other values."""

    concept: Concept

    @classmethod
    def named(cls, name: str, classifier: FrozenClassifier) -> Self:
        if not (isinstance(model := classifier.wrapped, HasConcepts) and model.concepts):
            raise UsageError(f"concept={quote(name)} needs a model that has concepts.")
        return cls(model.concepts[name])

    def task(self, own: Task) -> Task:
        return Task()

    def logits(self, classifier: FrozenClassifier, outputs: Tensor) -> Tensor:
        model, count = cast(HasConcepts, classifier.wrapped), len(self.concept.choices)
        logits = model.concept_logits(outputs)[:, model.concepts.span(self.concept.name)]
        logits = functional.pad(logits, (count - logits.shape[1], 0))  # the logit of "no" is zero
        return logits - (logits.sum(1, keepdim=True) - logits) / (count - 1)


@dataclass(frozen=True)
class Margin(Selection):
    """Scores the target by its logit minus the rival's, the rival by 0, and rules out the rest.

    An explainer that reads the target's score gets the margin. One that takes a softmax first gets
    the target's probability, given that the answer is one of the two.
    """

    among: Selection
    target: int
    rival: int

    def task(self, own: Task) -> Task:
        return Task()

    def logits(self, classifier: FrozenClassifier, outputs: Tensor) -> Tensor:
        logits = self.among.logits(classifier, outputs)
        logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
        margin, count = logits[:, self.target] - logits[:, self.rival], logits.shape[1]
        if isinstance(self.among, ConceptValues):  # undo the scale of a lead over the mean
            margin = margin * (count - 1) / count
        place = torch.arange(count, device=logits.device)
        rest = (place != self.rival).to(logits.dtype) * _RULED_OUT
        rest[self.target] = 0
        return margin[:, None] * (place == self.target) + rest


def selected_concept(classifier: FrozenClassifier) -> Concept | None:
    """The concept whose values a classifier scores, or None if it scores classes."""
    selection = classifier.selection
    selection = selection.among if isinstance(selection, Margin) else selection
    return selection.concept if isinstance(selection, ConceptValues) else None
