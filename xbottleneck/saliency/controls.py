"""Maps that know nothing of the model. An explainer is worth only what it gains on these."""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.saliency.request import Request

_CELLS = 7


class RandomMap:
    """Smooth noise, as coarse as a ResNet's map: scattered pixels would wreck any decision."""

    title, description = "A random map", "a control: smooth noise"

    def __call__(self, request: Request) -> Tensor:
        generators = (torch.Generator().manual_seed(seed) for seed in request.seeds)
        grids = torch.stack([torch.rand(1, _CELLS, _CELLS, generator=one) for one in generators])
        return functional.interpolate(grids, request.x.shape[2:], mode="bilinear")[:, 0]


def centre(request: Request) -> Tensor:
    """A bump in the middle, where photographers put things."""
    down, across = (torch.linspace(-1, 1, side) for side in request.x.shape[2:])
    return torch.exp(-2 * (down[:, None] ** 2 + across**2)).repeat(len(request.x), 1, 1)
