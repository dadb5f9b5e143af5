"""Maps that explain nothing. An explainer, or a metric, is only as good as its lead over them."""

import torch
from torch import Tensor

from xbottleneck.data.filters import smoothed
from xbottleneck.saliency.request import Request, enlarged_grid

_CELLS = 7


class _Control:
    is_control = True


class RandomMap(_Control):
    """Noise as coarse as a ResNet's map. Deleting scattered pixels would ruin any prediction."""

    title, description = "A random map", "a control: smooth noise"

    def __call__(self, request: Request) -> Tensor:
        generators = (torch.Generator().manual_seed(seed) for seed in request.seeds)
        grids = torch.stack([torch.rand(_CELLS, _CELLS, generator=one) for one in generators])
        return enlarged_grid(grids, request.x)


class Centre(_Control):
    """A control: a bump in the middle, where photographers put the subject."""

    def __call__(self, request: Request) -> Tensor:
        down, across = (torch.linspace(-1, 1, side) for side in request.x.shape[2:])
        return torch.exp(-2 * (down[:, None] ** 2 + across**2)).repeat(len(request.x), 1, 1)


class Edges(_Control):
    """A control: an edge detector, which sees the image but not the model."""

    default = False

    def __call__(self, request: Request) -> Tensor:
        slopes = torch.stack(torch.gradient(request.x.float(), dim=(2, 3)))
        return smoothed(slopes.norm(dim=0).sum(1), 1 / 64)


class Activation(_Control):
    """A control: the strength of the last feature map, which sees the model but not the target."""

    default = False

    def __call__(self, request: Request) -> Tensor:
        features, _ = request.score.map_and_gradient(request.x, request.target)
        strength = features.float().norm(dim=1)
        return enlarged_grid(strength - strength.amin((1, 2), keepdim=True), request.x)
