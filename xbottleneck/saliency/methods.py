"""The explainers that use gradients: Grad-CAM, DeepLIFT, and Captum's."""

import copy
import functools
import importlib
import itertools
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbottleneck.base.errors import (
    MapWarning,
    NotApplicable,
    UsageError,
    check_choice,
    check_count,
    check_number,
    first_line,
    warn,
)
from xbottleneck.base.seeding import seeded
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import hooked
from xbottleneck.saliency.deeplift import deeplift
from xbottleneck.saliency.request import (
    MOST_ERROR,
    Request,
    Shares,
    at_once,
    enlarged_grid,
    of_target,
    require_python,
)

_FLAT_COLOURS = 8
_FIRST_PIECES, _STEPS_IN_A_PIECE = 4, 4

_ACTIVATIONS = frozenset(
    {"relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"}
    | {"hardswish", "hardtanh"}
)


def captum() -> Any:
    """Import Captum on first use, because the registry loads this module for every command."""
    return importlib.import_module("captum.attr")


def one_baseline(request: Request) -> Tensor:
    """The B×C×H×W baselines. The default is the mean colour."""
    if request.baselines is None:
        return request.mean_colour
    if request.baselines.shape[1] != 1:
        raise UsageError(
            f"This method takes one baseline for each input, not {request.baselines.shape[1]}. "
            'For many, use "deepshap" or "gradientshap".'
        )
    return request.baselines[:, 0]


def many_baselines(request: Request) -> Tensor:
    """The B×R×C×H×W baselines. The default is a few flat colours, the same for every input."""
    if request.baselines is not None:
        return request.baselines
    x, generator = request.x, torch.Generator().manual_seed(0)
    colours = torch.randn(_FLAT_COLOURS, x.shape[1], 1, 1, generator=generator).to(x)
    mean, spread = request.score.backbone.colour_scale(x)
    return (mean + spread * colours).expand(len(x), -1, *x.shape[1:])


def _change(request: Request, baselines: Tensor) -> Tensor:
    """Each input's target score minus the mean target score of its R baselines."""
    with torch.no_grad():
        after, size = request.score(request.x), at_once(request.x)
        before = [torch.cat(list(map(request.score, own.split(size)))).mean(0) for own in baselines]
    return of_target(after - torch.stack(before), request.target)


class GradCam:
    """Selvaraju et al. (2017), at the last map that the score depends on.

    Args:
        relu: False also keeps negative evidence.
    """

    title, description = "Grad-CAM", "the last feature map, weighted by its mean gradient"

    def __init__(self, relu: bool = True) -> None:
        self._relu = relu

    def __call__(self, request: Request) -> Tensor:
        features, gradient = request.score.map_and_gradient(request.x, request.target)
        grid = (features * gradient.mean((2, 3), keepdim=True)).sum(1)
        grid = grid.relu() if self._relu else grid
        if self._relu and not grid.flatten(1).any(1).all():
            warn(
                "A Grad-CAM map is blank: every cell counts against the target. Try relu=False.",
                MapWarning,
            )
        return enlarged_grid(grid, request.x)


class DeepLift:
    """Shrikumar et al. (2017), against one baseline.

    Args:
        rules: ``"full"``, or ``"captum"`` for Captum's own, which miss much of most timm models.
    """

    title, description = "DeepLIFT", "each pixel's share of the change from one baseline"
    default = False

    def __init__(self, rules: str = "full") -> None:
        self._is_stock = check_choice("rules", rules, ("full", "captum")) == "captum"

    def _baselines(self, request: Request) -> Tensor:
        return one_baseline(request)[:, None]

    def __call__(self, request: Request) -> Shares:
        require_python(request.score, self.title)
        x, target, baselines = request.x, request.target, self._baselines(request)
        score = _out_of_place(request.score) if self._is_stock else request.score
        values = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        total = values.new_zeros(len(x))
        count = baselines.shape[1]
        # A few pairs at a time, so that memory does not grow with the number of baselines.
        for pairs in torch.arange(len(x) * count, device=x.device).split(at_once(x) // 2):
            rows = pairs // count
            method = _stock_deeplift if self._is_stock else deeplift
            own, change = method(score, x[rows], baselines[rows, pairs % count], target[rows])
            values.index_add_(0, rows, own.to(values))
            total.index_add_(0, rows, change.to(total))
        return Shares(values / count, total / count, 'Use rules="full".' * self._is_stock)


class DeepShap(DeepLift):
    """Lundberg and Lee (2017): the mean of DeepLIFT over many baselines."""

    title, description = "DeepSHAP", "DeepLIFT, averaged over many baselines"

    takes_many_baselines = True

    def _baselines(self, request: Request) -> Tensor:
        return many_baselines(request)


def _out_of_place(score: nn.Module) -> nn.Module:
    copied = copy.deepcopy(score)
    for part in (part for part in copied.modules() if getattr(part, "inplace", False)):
        part.inplace = False  # type: ignore[assignment]
    return copied


def _stock_deeplift(
    score: nn.Module, x: Tensor, baseline: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # it announces its hooks on every call
        try:
            values = captum().DeepLift(score).attribute(x.requires_grad_(), baseline, target)
        except RuntimeError as error:
            raise NotApplicable(
                f'Captum\'s rules fail on this model ({first_line(error)}); use rules="full"'
            ) from error
    with torch.no_grad():
        return values.detach(), of_target(score(x) - score(baseline), target)


class IntegratedGradients:
    """Sundararajan et al. (2017), along the straight path from the baseline.

    Args:
        steps: A fixed number of points on the path. By default, as many as the sum rule needs.
        most_steps: The limit on that default, for each input.
    """

    title, description = "Integrated Gradients", "gradients along the path from a baseline"
    default = False

    def __init__(self, steps: int | None = None, most_steps: int = 1024) -> None:
        self._steps = None if steps is None else check_count("steps", steps, 2)
        self._most = check_count("most_steps", most_steps, _FIRST_PIECES * _STEPS_IN_A_PIECE)

    def __call__(self, request: Request) -> Shares:
        x, baseline = request.x, one_baseline(request)
        if self._steps is None:
            each = zip(x, baseline, request.target.tolist(), strict=True)
            values = torch.stack([self._refined(request.score, *one) for one in each])
        else:
            values = _integrated(request.score, x, baseline, request.target, self._steps)
        advice = f"Raise {'most_steps' if self._steps is None else 'steps'}."
        return Shares(values, _change(request, baseline[:, None]), advice)

    def _refined(self, score: FrozenClassifier, x: Tensor, baseline: Tensor, target: int) -> Tensor:
        """Cut the path into pieces, and keep halving the piece with the largest completeness error.

        The errors can cancel by luck, so their root sum of squares must be small as well as their
        sum.
        """

        def point(share: float) -> Tensor:
            return baseline.lerp(x, share)

        @functools.cache
        def score_at(share: float) -> float:
            with torch.no_grad():
                return float(score(point(share)[None])[0, target])

        pieces: dict[tuple[float, float], tuple[Tensor, float]] = {}
        new = list(itertools.pairwise(torch.linspace(0, 1, _FIRST_PIECES + 1).tolist()))
        allowed, left = MOST_ERROR * abs(score_at(1) - score_at(0)), self._most
        while new:
            starts, ends = (torch.stack(list(map(point, side))) for side in zip(*new, strict=True))
            found = _integrated(score, ends, starts, target, _STEPS_IN_A_PIECE)
            for (start, end), values in zip(new, found, strict=True):
                miss = float(values.float().sum()) - (score_at(end) - score_at(start))
                pieces[start, end] = values, miss
            left -= len(new) * _STEPS_IN_A_PIECE
            misses, new = [miss for _, miss in pieces.values()], []
            is_off = max(abs(sum(misses)), math.hypot(*misses)) > allowed
            if is_off and left >= 2 * _STEPS_IN_A_PIECE:
                start, end = max(pieces, key=lambda piece: abs(pieces[piece][1]))
                del pieces[start, end]
                new = [(start, (start + end) / 2), ((start + end) / 2, end)]
        return torch.stack([values for values, _ in pieces.values()]).sum(0)


def _integrated(
    score: FrozenClassifier, x: Tensor, baseline: Tensor, target: Tensor | int, steps: int
) -> Tensor:
    method, size = captum().IntegratedGradients(score.quickly), max(len(x), at_once(x))
    found = method.attribute(x, baseline, target, n_steps=steps, internal_batch_size=size)
    return found.detach().to(x)


class GradientShap:
    """Expected gradients, at ``samples`` random points between the baselines and the input.

    Args:
        noise: The standard deviation of noise added to the input at each point.
    """

    title = "GradientSHAP"
    description = "gradients at random points between baselines and the input"

    takes_many_baselines, default = True, False

    def __init__(self, samples: int = 32, noise: float = 0.0) -> None:
        self._samples, self._noise = check_count("samples", samples), check_number("noise", noise)

    def __call__(self, request: Request) -> Shares:
        method, baselines = captum().GradientShap(request.score.quickly), many_baselines(request)
        values = torch.zeros_like(request.x, dtype=torch.float32)
        counts = [len(part) for part in torch.arange(self._samples).split(at_once(request.x))]
        errors = values.new_zeros(len(values))
        for row, seed in enumerate(request.seeds):
            x, target, sums = request.x[row, None], int(request.target[row]), []
            with seeded(seed, request.x.device):  # Captum draws from the global generators
                for count in counts:
                    # One sample for each copy, since Captum gives only the mean of an input's.
                    copies = x.repeat(count, 1, 1, 1)
                    drawn = method.attribute(
                        copies, baselines[row], 1, self._noise, target
                    ).detach()
                    values[row] += drawn.float().sum(0) / self._samples
                    sums.append(drawn.float().sum((1, 2, 3)))
            errors[row] = torch.cat(sums).std(correction=int(self._samples > 1))
        advice = 'Raise samples, or use "integrated_gradients".'
        return Shares(values, _change(request, baselines), advice, errors / self._samples**0.5)


def _quietly(method: Any, x: Tensor, **options: Any) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it announces its hooks
        return method.attribute(x.detach().requires_grad_(), **options).detach()


class Saliency:
    """Simonyan et al. (2014)."""

    title, description, default = "Saliency", "the size of the gradient at each pixel", False

    def __call__(self, request: Request) -> Shares:
        return Shares(_quietly(captum().Saliency(request.score), request.x, target=request.target))


class InputXGradient:
    """Shrikumar et al. (2016)."""

    title, description = "Input × gradient", "each pixel times its gradient"

    def __call__(self, request: Request) -> Shares:
        method = captum().InputXGradient(request.score)
        return Shares(_quietly(method, request.x, target=request.target))


class SmoothGrad:
    """Smilkov et al. (2017): the mean of `Saliency` over noisy copies of the input.

    Args:
        noise: The noise's standard deviation, as a share of the input's range.
    """

    title, description = "SmoothGrad", "the gradient's size, averaged over noisy copies"

    def __init__(self, samples: int = 25, noise: float = 0.15) -> None:
        self._samples, self._noise = check_count("samples", samples), check_number("noise", noise)

    def __call__(self, request: Request) -> Shares:
        method, found = captum().NoiseTunnel(captum().Saliency(request.score.quickly)), []
        counts = {"nt_samples": self._samples, "nt_samples_batch_size": at_once(request.x)}
        for x, target, seed in zip(request.x, request.target.tolist(), request.seeds, strict=True):
            deviation = self._noise * float(x.max() - x.min())
            with seeded(seed, x.device):
                found.append(_quietly(method, x[None], stdevs=deviation, target=target, **counts))
        return Shares(torch.cat(found))


class _Activations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_function__(
        self, function: Any, _: Any, given: Any = (), options: Any = None
    ) -> Any:
        self.count += getattr(function, "__name__", "").strip("_") in _ACTIVATIONS
        return function(*given, **(options or {}))


class GuidedBackprop:
    """Springenberg et al. (2015)."""

    title, description = "Guided backpropagation", "the gradient, kept positive at each ReLU"
    default = False

    def __call__(self, request: Request) -> Shares:
        require_python(request.score, self.title)
        backbone, calls = request.score.backbone, []
        relus = [part for part in backbone.modules() if isinstance(part, nn.ReLU)]
        with (
            torch.no_grad(),
            hooked(relus, lambda *_: calls.append(1)),
            _Activations() as activations,
        ):
            request.score.outputs(request.x[:1])
        # Captum passes over any other activation in silence, and then gives the plain gradient.
        if not calls or activations.count > len(calls):
            raise NotApplicable("it is defined for nn.ReLU, and this model has other activations")
        method = captum().GuidedBackprop(_out_of_place(request.score))
        return Shares(_quietly(method, request.x, target=request.target))
