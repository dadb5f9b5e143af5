"""The explainers that hide parts of the image: occlusion, LIME and KernelSHAP, all by Captum."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from xbottleneck.base.errors import check_count, check_number
from xbottleneck.base.seeding import seeded
from xbottleneck.saliency.methods import captum, one_baseline
from xbottleneck.saliency.request import Request, at_once


class Occlusion:
    """Zeiler and Fergus (2014): the fall in the score when a sliding window is hidden.

    Args:
        window: The window's side, as a share of the image's.
        stride: Its step, as a share of the window's side.
    """

    title, description = "Occlusion", "the fall in the score when a sliding window is hidden"

    def __init__(self, window: float = 0.2, stride: float = 0.5) -> None:
        self._window = check_number("window", window, 0.001, 1)
        self._stride = check_number("stride", stride, 0.001, 1)

    def __call__(self, request: Request) -> Tensor:
        channels, *sides = request.x.shape[1:]
        window = [max(1, round(self._window * side)) for side in sides]
        strides = [max(1, round(self._stride * side)) for side in window]
        method = captum().Occlusion(functools.partial(request.score.quickly, exact=True))
        found = method.attribute(
            request.x,
            (channels, *window),
            (channels, *strides),
            one_baseline(request),
            request.target,
            perturbations_per_eval=max(1, 2 * at_once(request.x) // len(request.x)),
        )
        return found[:, 0]


def superpixels(x: Tensor, count: int) -> Tensor:
    """H×W: about so many SLIC superpixels of a C×H×W input, numbered from 0."""
    from skimage.segmentation import slic

    compactness = 30 if len(x) == 3 else 0.3  # only colour is turned into Lab's scale
    pixels = x.permute(1, 2, 0).float().cpu().numpy()
    # In a fine texture, the segments shatter and are then merged into a few. Squarer ones do not.
    for factor in (1, 10, 1000):
        labels = slic(pixels, count, compactness * factor, start_label=0)
        if labels.max() >= count / 4:
            break
    return torch.from_numpy(labels).to(x.device)


def _closeness(original: Tensor, changed: Tensor, kept: Tensor, **_: object) -> Tensor:
    """The paper's kernel, of width 0.25, on the cosine distance from keeping every superpixel."""
    return torch.exp(-(((1 - kept.float().mean().sqrt()) / 0.25) ** 2) / 2)


class Lime:
    """Ribeiro et al. (2016): a regression of the logit on which superpixels are kept.

    It uses ridge regression, because Lasso would depend on the logit's scale.

    Args:
        segments: The approximate number of superpixels.
        samples: The number of forward passes for each input.
    """

    title, description = "LIME", "a linear fit to the effect of hiding superpixels"
    default = False

    def __init__(self, segments: int = 40, samples: int = 300) -> None:
        self._segments = check_count("segments", segments, 2)
        self._samples = check_count("samples", samples, 2)

    def _method(self, request: Request) -> Any:
        from captum._utils.models.linear_model import SkLearnRidge

        return captum().Lime(request.score.quickly, SkLearnRidge(alpha=1.0), _closeness)

    def __call__(self, request: Request) -> Tensor:
        baseline, method, maps = one_baseline(request), self._method(request), []
        for row, seed in enumerate(request.seeds):
            x = request.x[row, None]
            with seeded(seed, x.device), warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                weights = method.attribute(
                    x,
                    baseline[row, None],
                    int(request.target[row]),
                    feature_mask=superpixels(x[0], self._segments)[None, None],
                    n_samples=self._samples,
                    perturbations_per_eval=2 * at_once(x),
                )
            maps.append(weights[0, 0])
        return torch.stack(maps)


class KernelShap(Lime):
    """Lundberg and Lee (2017): the Shapley values of superpixels, by weighted regression."""

    title, description = "KernelSHAP", "the Shapley values of superpixels, from a sample"

    def _method(self, request: Request) -> Any:
        return captum().KernelShap(functools.partial(request.score.quickly, exact=True))
