"""Metrics of saliency maps: faithfulness, localisation, sanity checks and cost."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from xbottleneck.base.errors import NotApplicable, check_number
from xbottleneck.data.filters import blurred, interpolated
from xbottleneck.saliency.trial import MapTrial, Sample

# The shares of pixels that a curve changes. Steps are small at first, where maps differ most.
_SHARES = (0.0, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)


def _version(sample: Sample, name: str) -> tuple[Tensor, Tensor]:
    """The whole, blank or blurred inputs, and the targets' probabilities there."""
    x = blurred(sample.x) if name == "blurred" else sample.x
    x = sample.score.backbone.colour_scale(x)[0].expand_as(x) if name == "blank" else x
    return x, sample.probability(x)


def _area(trial: MapTrial, *ends: str) -> Tensor:
    (start, first), (end, last) = (trial.sample.once(_version, name) for name in ends)
    steps = (torch.where(trial.ranks[:, None] < share, end, start) for share in _SHARES[1:-1])
    curve = torch.stack([first, *map(trial.probability, steps), last], dim=1)
    return torch.trapezoid(curve, curve.new_tensor(_SHARES))


def deletion(trial: MapTrial) -> Tensor:
    """The class's mean probability, as pixels turn to the mean colour from the most important."""
    return _area(trial, "whole", "blank")


def insertion(trial: MapTrial) -> Tensor:
    """The class's mean probability, as a blurred image gets its pixels back, the best first."""
    return _area(trial, "blurred", "whole")


def road(
    trial: MapTrial, removed: Sequence[float] | float = (0.2, 0.4, 0.6, 0.8), noise: float = 0.01
) -> Tensor:
    """The class's mean probability, with the most important pixels filled from their neighbours.

    Unlike a flat fill, that hides the shape of what was removed (ROAD; Rong et al., 2022).

    Args:
        removed: The shares of the pixels to remove.
        noise: The standard deviation of the noise in the fill, in normalised units.
    """
    found, jitter = [], trial.sample.once(_noise) * check_number("noise", noise)
    for share in removed if isinstance(removed, Sequence) else [removed]:
        holes = trial.ranks[:, None] < check_number("removed", share, 0, 1)
        found.append(trial.probability(interpolated(trial.x, holes) + holes * jitter, exact=True))
    return torch.stack(found).mean(0)


def _noise(sample: Sample) -> Tensor:
    generators = map(sample.bench.generator, sample.rows.tolist())
    noise = torch.stack([torch.randn(sample.x.shape[1:], generator=one) for one in generators])
    return noise.to(sample.x) * sample.score.backbone.colour_scale(sample.x)[1]


def rank_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Spearman's correlation of each pair of rows, on the CPU. It is zero for a constant row."""
    own, other = (torch.tensor(rankdata(one.cpu(), axis=1)) for one in (first, second))
    return functional.cosine_similarity(own - own.mean(1, True), other - other.mean(1, True))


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
    return 1 - rank_correlation(*(one.abs().flatten(1) for one in both)).abs()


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
