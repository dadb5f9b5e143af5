"""Whether a saliency map says something true of the model that it explains."""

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
from xbottleneck.data.inputs import blurred
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.methods import at_once
from xbottleneck.saliency.results import Maps

# Closer at first, where good and bad maps differ most.
SHARES = (0.0, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
# A probability that leaves no room to tell two maps apart.
_SATURATED = 0.99


class MapTrial:
    """Tensors are on the model's device. A metric returns B values, NaN where it has none.

    Attributes:
        score: The model being explained: from a batch to its class logits.
        x: B×C×H×W inputs.
        target: B: the classes that the model predicts.
        maps: B×H×W.
        completeness_error: B, or None.
        seconds: What the maps took, in all.
        is_first: Whether these are the first images, for a metric too slow to run on all.
    """

    kinds, subject = ("maps",), "saliency maps"

    def __init__(
        self,
        explain: Callable[[FrozenClassifier, Tensor, Tensor], Maps],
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
        with torch.no_grad():
            parts = x.split(2 * at_once(x))
            return torch.cat([self.score(self.score.backbone.arrange(p)) for p in parts]).float()

    def probability(self, x: Tensor) -> Tensor:
        """B: of each target, for B altered inputs."""
        if self._is_like_regression:
            raise UsageError(
                "it needs class probabilities, but the model seems to be a regression model: it "
                "never changes its answer, even for a blank image. If its outputs are logits, pass "
                'xb.declare(model, output="logits")'
            )
        with torch.no_grad():
            logits = torch.cat([self.score.quickly(part) for part in x.split(2 * at_once(x))])
        return self.score.probabilities(logits).gather(1, self.target[:, None])[:, 0]

    def explain(
        self,
        score: FrozenClassifier | None = None,
        count: int | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        """The maps again: for another model, of the first ``count`` inputs, or of altered ones."""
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
        """B×H×W: each pixel's place from 0, the most important, to 1. Ties fall at random."""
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
    """Whether nothing says that the outputs are logits, and they never behave as logits do.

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
    steps = (torch.where(trial.ranks[:, None] < share, end, start) for share in SHARES)
    curve = torch.stack([trial.probability(x) for x in steps], dim=1)
    return torch.trapezoid(curve, curve.new_tensor(SHARES))


def deletion(trial: MapTrial) -> Tensor:
    """The class's mean probability, as pixels turn to the mean colour from the most important."""
    return _area(trial, trial.x, trial.score.backbone.colour_scale(trial.x)[0])


def insertion(trial: MapTrial) -> Tensor:
    """Its mean probability, as they come back into a blurred image in that order."""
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
    """1 less the rank correlation of its size with that of a model with shuffled weights.

    Near 0, the map shows the image and not the model (Adebayo et al., 2018).
    """
    if not trial.is_first:
        return torch.full((len(trial.x),), torch.nan)
    both = (trial.maps, trial.explain(trial.scrambled()))
    own, other = (torch.tensor(rankdata(m.abs().flatten(1).cpu(), axis=1)) for m in both)
    own, other = (ranks - ranks.mean(1, keepdim=True) for ranks in (own, other))
    return 1 - functional.cosine_similarity(own, other).abs()


def sparsity(trial: MapTrial) -> Tensor:
    """The Gini index of the map's size: 0 if it is even, and near 1 if it is all in one pixel."""
    sizes = trial.maps.flatten(1).abs().cpu().double().sort(1).values
    count = sizes.shape[1]
    weights = 2 * torch.arange(1, count + 1).to(sizes) - count - 1
    return (sizes @ weights / (count * sizes.sum(1))).nan_to_num(0)


def completeness_error(trial: MapTrial) -> Tensor:
    if trial.completeness_error is None:
        raise NotApplicable("the method has no sum rule")
    return trial.completeness_error


def seconds(trial: MapTrial) -> Tensor:
    """For each image."""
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
