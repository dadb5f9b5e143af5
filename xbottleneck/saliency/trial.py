"""What a metric of saliency maps receives, and the work that all explainers share."""

import copy
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from xbottleneck.base.errors import NotApplicable, UsageError, XBottleneckError
from xbottleneck.data.dataset import Data
from xbottleneck.data.filters import blurred
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.request import in_batches, of_target
from xbottleneck.saliency.results import Maps

T = TypeVar("T")
# Runs the explainer that is being measured, given a classifier, inputs and targets.
Explain = Callable[[FrozenClassifier, Tensor, Tensor], Maps]

# A probability that leaves no room to tell two maps apart.
_SATURATED = 0.99


@dataclass(eq=False)
class _Sharing:
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def once(self, compute: Callable[..., T], *options: Hashable) -> T:
        """``compute(self, *options)``, cached. An error is cached too, and raised each time."""
        if (key := (compute, *options)) not in self._shared:
            try:
                self._shared[key] = compute(self, *options)
            except XBottleneckError as error:
                self._shared[key] = error
        if isinstance(found := self._shared[key], XBottleneckError):
            raise found
        return found


@dataclass(eq=False)
class Bench(_Sharing):
    """One model, its data and a seed. It keeps what serves all images, such as a trained copy.

    Attributes:
        pool: The rows of the split that is explained, in a random order.
        is_like_regression: See the function of that name.
    """

    score: FrozenClassifier
    data: Data
    pool: Tensor
    seed: int
    is_like_regression: bool = False

    def batch(self, rows: Tensor) -> Tensor:
        """Some rows of the data, as the model's input."""
        backbone = self.score.backbone
        x = self.data.inputs.batch(rows.tolist(), backbone.preprocessing)
        return backbone.accept(x.to(backbone.device))

    def generator(self, row: int = 0) -> torch.Generator:
        """Random numbers that depend only on the seed and on a row of the data."""
        return torch.Generator().manual_seed((self.seed * 1_000_003 + row) % 2**32)


@dataclass(eq=False)
class Sample(_Sharing):
    """A few inputs that every explainer gets. It keeps the passes that they would all repeat.

    Attributes:
        score: The bench's model, or a copy that was trained for a test.
        rows: The rows of the data that the inputs were made from.
        masks: B×H×W: true where the right answer lies, if that is known.
    """

    bench: Bench
    score: FrozenClassifier
    rows: Tensor
    x: Tensor
    masks: Tensor
    is_first: bool = False
    given_target: Tensor | None = None

    @cached_property
    def target(self) -> Tensor:
        """The B classes to explain. By default, they are the predicted ones."""
        is_given = self.given_target is not None
        return self.given_target if is_given else self.logits(self.x).argmax(1)  # type: ignore[return-value]

    def logits(self, x: Tensor) -> Tensor:
        return in_batches(lambda part: self.score(self.score.backbone.arrange(part)), x).float()

    def probability(self, x: Tensor, exact: bool = False) -> Tensor:
        if self.bench.is_like_regression:
            raise UsageError(
                "it needs class probabilities, but the model seems to be a regression model: it "
                "never changes its answer, even for a blank image. If its outputs are logits, pass "
                'xb.declare(model, output="logits")'
            )
        scores = in_batches(lambda part: self.score.quickly(part, exact), x)
        return of_target(self.score.probabilities(scores), self.target)


class MapTrial:
    """What a metric of saliency maps receives. Tensors are on the model's device.

    The metric returns B values, with NaN for an image that it cannot measure.

    Attributes:
        score: The model being explained. It maps a batch to class logits.
        x: The B×C×H×W inputs.
        target: The B classes that are explained, which are usually the predicted ones.
        maps: The B×H×W maps.
        completeness_error: The B relative errors, or None for a method with no sum rule.
        seconds: The time taken to make all B maps.
        seed: The seed for a metric that draws at random.
        is_first: Whether these are the first images, for a metric too slow to run on all.
        sample: The same for every explainer. ``sample.once(compute)`` caches ``compute(sample)``,
            for work that does not depend on the maps.
    """

    kinds, subject = ("maps",), "saliency maps"

    def __init__(self, explain: Explain, sample: Sample) -> None:
        self.score, self.x, self.target = sample.score, sample.x, sample.target
        self.sample, self.seed, self.is_first = sample, sample.bench.seed, sample.is_first
        self._explain = explain
        started = time.perf_counter()
        found = explain(self.score, self.x, self.target)
        self.maps, self.completeness_error = found.maps, found.completeness_error
        self.misses = found.misses
        float(self.maps.sum())  # waits for an accelerator to finish
        self.seconds = time.perf_counter() - started

    def logits(self, x: Tensor) -> Tensor:
        """The B×classes logits of any inputs."""
        return self.sample.logits(x)

    def probability(self, x: Tensor, exact: bool = False) -> Tensor:
        """Each target's probability, for B altered inputs. ``exact`` rules out bfloat16."""
        return self.sample.probability(x, exact)

    def explain(
        self,
        score: FrozenClassifier | None = None,
        count: int | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        """Run the explainer again, on another model, the first ``count`` inputs or altered ones."""
        x = self.x if x is None else x
        return self._explain(score or self.score, x[:count], self.target[:count])[0]

    @property
    def masks(self) -> Tensor:
        """B×H×W: true on the object; all false for an image with no box or mask."""
        if not self.sample.masks.any():
            raise NotApplicable("the data has no boxes or masks")
        return self.sample.masks

    @cached_property
    def ranks(self) -> Tensor:
        """B×H×W: each pixel's rank, from 0 (most important) to 1. Ties are broken at random."""
        flat = self.maps.flatten(1)
        generator = torch.Generator().manual_seed(self.seed)
        shuffle = torch.randperm(flat.shape[1], generator=generator).to(flat.device)
        order = shuffle[flat[:, shuffle].argsort(dim=1, descending=True, stable=True)]
        steps = torch.arange(flat.shape[1], device=flat.device) / flat.shape[1]
        ranks = steps.new_empty(flat.shape).scatter_(1, order, steps.expand_as(flat))
        return ranks.view(self.maps.shape)

    def scrambled(self) -> FrozenClassifier:
        """The same model with the weights of each of its backbone's layers shuffled."""
        return self.sample.once(scrambled)


def scrambled(sample: Sample) -> FrozenClassifier:
    copied, generator = copy.deepcopy(sample.score), sample.bench.generator()
    for weight in (weight for weight in copied.backbone.parameters() if weight.ndim > 1):
        order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
        weight.copy_(weight.flatten()[order].view(weight.shape))
    return copied


def is_like_regression(score: FrozenClassifier, batches: Iterable[Tensor]) -> bool:
    """Whether the outputs are not declared to be logits, and never behave as logits do.

    An age, taken for a logit, means "yes" for every image, so no map can change its probability.
    """
    source = score.backbone.source
    has_activation = source.wiring is not None and source.wiring.activation.name is not None
    if score.names or has_activation or source.declared.output:
        return False
    answers = set()
    with torch.no_grad():
        for x in batches:
            blank = score.backbone.colour_scale(x)[0].expand_as(x[:1])
            scores = score(torch.cat([x, blank, blurred(x[:1])]))
            chances, classes = score.probabilities(scores).max(1)
            answers |= set(classes.tolist())
            if len(answers) > 1 or not (score.has_one_logit or chances.min() > _SATURATED):
                return False
    return True


def trial_on(trial: MapTrial, sample: Sample) -> MapTrial:
    """The same explainer's trial on other inputs, or on another model."""
    return trial if sample is trial.sample else MapTrial(trial._explain, sample)
