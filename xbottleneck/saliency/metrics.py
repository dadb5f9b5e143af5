"""Metrics of saliency maps: faithfulness, localisation, sanity checks and cost."""

import copy
import time
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from xbottleneck.base.errors import NotApplicable, UsageError
from xbottleneck.data.filters import blurred
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.request import in_batches, of_target
from xbottleneck.saliency.results import Maps

# Runs the explainer that is being measured, given a classifier, inputs and targets.
Explain = Callable[[FrozenClassifier, Tensor, Tensor], Maps]

# The shares of pixels that a curve changes. Steps are small at first, where maps differ most.
_SHARES = (0.0, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
# A probability that leaves no room to tell two maps apart.
_SATURATED = 0.99


class MapTrial:
    """What a metric of saliency maps receives. Tensors are on the model's device.

    The metric returns B values, with NaN for an image that it cannot measure.

    Attributes:
        score: The model being explained. It maps a batch to class logits.
        x: The B×C×H×W inputs.
        target: The B predicted classes.
        maps: The B×H×W maps.
        completeness_error: The B relative errors, or None for a method with no sum rule.
        seconds: The time taken to make all B maps.
        seed: The seed for a metric that draws at random.
        is_first: Whether these are the first images, for a metric too slow to run on all.
    """

    kinds, subject = ("maps",), "saliency maps"
    score: FrozenClassifier

    def __init__(
        self,
        explain: Explain,
        score: FrozenClassifier,
        x: Tensor,
        masks: Tensor,
        seed: int,
        is_first: bool,
        is_like_regression: bool = False,
    ) -> None:
        self.score, self.x, self.seed, self.is_first = score, x, seed, is_first
        self._explain, self._masks, self._is_like_regression = explain, masks, is_like_regression
        self.target = self.logits(x).argmax(1)
        started = time.perf_counter()
        found = explain(score, x, self.target)
        self.maps, self.completeness_error = found.maps, found.completeness_error
        self.misses = found.misses
        float(self.maps.sum())  # waits for an accelerator to finish
        self.seconds = time.perf_counter() - started

    def logits(self, x: Tensor) -> Tensor:
        """The B×classes logits of any inputs."""
        return in_batches(lambda part: self.score(self.score.backbone.arrange(part)), x).float()

    def probability(self, x: Tensor) -> Tensor:
        """Each target's probability, for B altered inputs."""
        if self._is_like_regression:
            raise UsageError(
                "it needs class probabilities, but the model seems to be a regression model: it "
                "never changes its answer, even for a blank image. If its outputs are logits, pass "
                'xb.declare(model, output="logits")'
            )
        return of_target(self.score.probabilities(in_batches(self.score.quickly, x)), self.target)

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
        if not self._masks.any():
            raise NotApplicable("the data has no boxes or masks")
        return self._masks

    @cached_property
    def ranks(self) -> Tensor:
        """B×H×W: each pixel's rank, from 0 (most important) to 1. Ties are broken at random."""
        flat = self.maps.flatten(1)
        generator = torch.Generator().manual_seed(self.seed)
        shuffle = torch.randperm(flat.shape[1], generator=generator).to(flat.device)
        order = shuffle[flat[:, shuffle].argsort(dim=1, descending=True, stable=True)]
        return order.argsort(1).view(self.maps.shape) / flat.shape[1]

    def scrambled(self) -> FrozenClassifier:
        """The same model with the weights of each of its backbone's layers shuffled."""
        scrambled, generator = copy.deepcopy(self.score), torch.Generator().manual_seed(self.seed)
        for weight in (weight for weight in scrambled.backbone.parameters() if weight.ndim > 1):
            order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
            weight.copy_(weight.flatten()[order].view(weight.shape))
        return scrambled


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


def _area(trial: MapTrial, start: Tensor, end: Tensor) -> Tensor:
    steps = (torch.where(trial.ranks[:, None] < share, end, start) for share in _SHARES)
    curve = torch.stack([trial.probability(x) for x in steps], dim=1)
    return torch.trapezoid(curve, curve.new_tensor(_SHARES))


def deletion(trial: MapTrial) -> Tensor:
    """The class's mean probability, as pixels turn to the mean colour from the most important."""
    return _area(trial, trial.x, trial.score.backbone.colour_scale(trial.x)[0])


def insertion(trial: MapTrial) -> Tensor:
    """The class's mean probability, as a blurred image gets its pixels back, the best first."""
    return _area(trial, blurred(trial.x), trial.x)


def _where_known(trial: MapTrial, values: Tensor) -> Tensor:
    return values.float().masked_fill(~trial.masks.flatten(1).any(1), torch.nan)


def pointing(trial: MapTrial) -> Tensor:
    """Whether the map's peak is on the object. A tie counts by the share of it that is."""
    peaks = trial.maps == trial.maps.amax((1, 2), keepdim=True)
    return _where_known(trial, (peaks & trial.masks).sum((1, 2)) / peaks.sum((1, 2)))


def energy(trial: MapTrial) -> Tensor:
    """The share of the map's positive part that is on the object."""
    positive = trial.maps.relu()
    inside = (positive * trial.masks).sum((1, 2))
    return _where_known(trial, (inside / positive.sum((1, 2))).nan_to_num(0))


def weight_sensitivity(trial: MapTrial) -> Tensor:
    """1 minus the absolute rank correlation with the map of a model with shuffled weights.

    Near 0, the map shows the image and not the model (Adebayo et al., 2018).
    """
    if not trial.is_first:
        return torch.full((len(trial.x),), torch.nan)
    both = (trial.maps, trial.explain(trial.scrambled()))
    own, other = (torch.tensor(rankdata(m.abs().flatten(1).cpu(), axis=1)) for m in both)
    own, other = (ranks - ranks.mean(1, keepdim=True) for ranks in (own, other))
    return 1 - functional.cosine_similarity(own, other).abs()


def sparsity(trial: MapTrial) -> Tensor:
    """The Gini index of the absolute map: 0 if it is flat, and near 1 if it is all in one pixel."""
    sizes = trial.maps.flatten(1).abs().cpu().double().sort(1).values
    count = sizes.shape[1]
    weights = 2 * torch.arange(1, count + 1).to(sizes) - count - 1
    return (sizes @ weights / (count * sizes.sum(1))).nan_to_num(0)


def completeness_error(trial: MapTrial) -> Tensor:
    if trial.completeness_error is None:
        raise NotApplicable("the method has no sum rule")
    return trial.completeness_error


def seconds(trial: MapTrial) -> Tensor:
    """The time taken for each image."""
    return torch.full((len(trial.x),), trial.seconds / len(trial.x))


class _Allocations(TorchDispatchMode):
    """Counts the bytes of new tensors while they live. A process's own size hides reused memory."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._total = 0

    def _free(self, size: int) -> None:
        self._total -= size

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        seen = {id(one.untyped_storage()) for one in args if isinstance(one, Tensor)}
        for one in result if isinstance(result, tuple | list) else (result,):
            if isinstance(one, Tensor) and id(storage := one.untyped_storage()) not in seen:
                seen.add(id(storage))
                self._total += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._total)
        return result


def peak_memory(trial: MapTrial) -> Tensor:
    """Megabytes of tensors alive at once, beyond the model, while one image is explained."""
    values = torch.full((len(trial.x),), torch.nan)
    if trial.is_first:
        with _Allocations() as allocations:
            trial.explain(count=1)
        values[0] = allocations.peak / 1e6
    return values
