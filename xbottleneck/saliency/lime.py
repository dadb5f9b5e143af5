"""LIME (Ribeiro et al., 2016), on superpixels."""

import warnings

import torch
from torch import Tensor

from xbottleneck.base.checks import check_count
from xbottleneck.base.seeding import seeded
from xbottleneck.saliency.gradients import at_once, captum, one_baseline
from xbottleneck.saliency.request import Request


def _closeness(original: Tensor, changed: Tensor, kept: Tensor, **_: object) -> Tensor:
    """The paper's kernel, of width 0.25, on the cosine distance from keeping every superpixel."""
    return torch.exp(-(((1 - kept.float().mean().sqrt()) / 0.25) ** 2) / 2)


class Lime:
    """Ridge regression of the logit on which superpixels are kept; Lasso would depend on its scale.

    Args:
        segments: About how many superpixels.
        samples: How many forward passes for each input.
    """

    title, description = "LIME", "a linear fit to what hiding superpixels does"

    def __init__(self, segments: int = 40, samples: int = 300) -> None:
        self._segments = check_count("segments", segments, 2)
        self._samples = check_count("samples", samples, 2)

    def __call__(self, request: Request) -> Tensor:
        from captum._utils.models.linear_model import SkLearnRidge
        from skimage.segmentation import slic

        baseline, maps = one_baseline(request), []
        method = captum().Lime(request.score.quickly, SkLearnRidge(alpha=1.0), _closeness)
        for row, seed in enumerate(request.seeds):
            x = request.x[row, None]
            pixels = x[0].permute(1, 2, 0).float().cpu().numpy()
            compactness = 30 if x.shape[1] == 3 else 0.3  # only colour is turned into Lab's scale
            parts = torch.from_numpy(slic(pixels, self._segments, compactness, start_label=0))
            with seeded(seed, request.x.device), warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                weights = method.attribute(
                    x,
                    baseline[row, None],
                    int(request.target[row]),
                    feature_mask=parts.to(x.device)[None, None],
                    n_samples=self._samples,
                    perturbations_per_eval=2 * at_once(x),
                )
            maps.append(weights[0, 0])
        return torch.stack(maps)
