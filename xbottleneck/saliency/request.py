"""The interface of an explainer: its request, its results, and helpers for writing one."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.devices import batch_size
from xbottleneck.base.errors import NotApplicable, UsageError
from xbottleneck.base.text import quote
from xbottleneck.data.schema import Concept, HasConcepts
from xbottleneck.models.classifier import FrozenClassifier, Selection
from xbottleneck.models.probing import hooked
from xbottleneck.models.spatial import Tap, module_of
from xbottleneck.models.task import Task

# The largest completeness error that is accepted, as a share of the change in the score.
MOST_ERROR = 0.05

# A logit that gets no weight from a softmax, and still fits in half precision.
_RULED_OUT = -1e4


@dataclass(frozen=True, eq=False)
class Request:
    """A few inputs to explain.

    Attributes:
        score: The classifier. It maps a batch to B×outputs scores, with gradients for the input.
        x: The B×C×H×W preprocessed inputs, on the model's device.
        target: B indices of the outputs to explain.
        baselines: B×R×C×H×W, with R references for each input. None if the user gave none.
        seeds: A seed for each input. It depends on the pixels, not on the position in the batch.
        rival: The index of the output that the target is contrasted with, or None. `score` already
            gives the margin, so only an explainer that uses `model` instead needs this.
    """

    score: FrozenClassifier
    x: Tensor
    target: Tensor
    baselines: Tensor | None
    seeds: list[int]
    rival: int | None = None
    _hooks: ExitStack = field(default_factory=ExitStack, repr=False)

    @cached_property
    def _tap(self) -> Tap:
        return self.score.tap(self.x)

    @cached_property
    def layer(self) -> nn.Module:
        """The module of `score` whose output is the spatial map, for another library to hook.

        It is the user's ``layer``, or else the last map that the score depends on. Its output takes
        gradients, although the weights are frozen. `to_grid` reshapes that output.
        """
        source, tap = self.score.backbone.source, self._tap
        if (name := self.score.layer or module_of(source, tap, self.x[:1].detach())) is None:
            raise NotApplicable("no single module gives the feature map. Choose one with layer=")
        module = source.net.get_submodule(name)
        self._hooks.enter_context(hooked([module], _with_gradient))
        return module

    def to_grid(self, output: Tensor) -> Tensor:
        """Reshape the output of `layer`, or its gradient or attribution, to B×C×h×w."""
        return self._tap.as_map(output)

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


def _with_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
    if output.requires_grad or not torch.is_grad_enabled():
        return None
    return output.detach().requires_grad_().clone()  # the next layer may work in place


class Shares(NamedTuple):
    """The result of an explainer that attributes a value to each input element.

    Attributes:
        values: The B×C×H×W attributions.
        total: The B sums that the attributions should have, if the method promises completeness.
        advice: What the user should do if the sums are wrong.
        standard_error: The B standard errors of the sums, if the method draws random samples.
    """

    values: Tensor
    total: Tensor | None = None
    advice: str = ""
    standard_error: Tensor | None = None


class CheckedMaps(NamedTuple):
    """The result of an explainer whose sum rule covers terms that are not in its maps.

    Attributes:
        maps: The B×H×W maps.
        sums: The B sums of all terms.
        total: The B values that those sums should have.
        advice: What the user should do if the sums are wrong.
    """

    maps: Tensor
    sums: Tensor
    total: Tensor
    advice: str


class Explainer(Protocol):
    """A callable that makes saliency maps. It raises `NotApplicable` for an unsupported model.

    It may have these attributes, each of which is true or false. ``is_control`` says that it is not
    meant to explain the model. ``ignores_target`` says that its method gives one map for all
    classes. With ``default = False``, `compare` runs it only when asked to. With
    ``takes_many_baselines``, a stack of baselines is always a set, and never one for each input.
    """

    def __call__(self, request: Request, /) -> Tensor | Shares | CheckedMaps:
        """B×H×W maps, or values for each input element. Arrays are taken as tensors."""
        ...


def at_once(x: Tensor) -> int:
    """The batch size for a backward pass on inputs like these."""
    return batch_size(x.shape[1:], x.device, backward=True)


def in_batches(score: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``score(x)`` without gradients, in batches that fit in memory."""
    with torch.no_grad():
        return torch.cat([score(part) for part in x.split(2 * at_once(x))])


def enlarged_grid(grids: Tensor, x: Tensor) -> Tensor:
    """B×h×w maps at the size of the inputs. Every method with a coarse map is enlarged this way."""
    return functional.interpolate(grids[:, None].float(), x.shape[2:], mode="bilinear")[:, 0]


def of_target(scores: Tensor, target: Tensor) -> Tensor:
    """The B target scores, from B×outputs scores."""
    return scores.gather(1, target[:, None])[:, 0]


def is_rounded(x: Tensor) -> bool:
    """Whether a model runs on this input in less than single precision."""
    return x.dtype.itemsize < 4 or torch.is_autocast_enabled(x.device.type)


def require_python(score: FrozenClassifier, method: str) -> None:
    """Refuse a TorchScript model, because its backward pass cannot be changed."""
    if score.backbone.source.is_scripted:
        raise NotApplicable(
            f"{method} cannot see inside TorchScript. Pass the module that it was scripted from, "
            'or use "integrated_gradients"'
        )


@dataclass(frozen=True)
class ConceptValues(Selection):
    """Scores each value of a concept by its logit minus the mean logit of the other values."""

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
    the target's probability, given that the prediction is one of the two.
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
        if isinstance(self.among, ConceptValues):  # undo the scaling by ConceptValues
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
