"""After "RISE: Randomized Input Sampling for Explanation of Black-box Models" (Petsiuk et al.)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

import xbottleneck as xb

_PIXELS_AT_ONCE = 8 * 224 * 224


class Rise:
    """For each pixel, the target's mean probability over the random masks that keep it.

    Args:
        masks: How many forward passes for each input.
        cells: The side of each mask's grid, before it is enlarged and shifted.
        keep: The chance that a cell is kept.
    """

    default = False  # too slow for a comparison's standard set

    def __init__(self, masks: int = 2000, cells: int = 7, keep: float = 0.5) -> None:
        for name, value in (("masks", masks), ("cells", cells)):
            if not isinstance(value, int) or value < 2:
                raise xb.UsageError(f"{name} must be a whole number of at least 2; got {value!r}.")
        if not isinstance(keep, float) or not 0 < keep < 1:
            raise xb.UsageError(f"keep must be a number between 0 and 1; got {keep!r}.")
        self.masks, self.cells, self.keep = masks, cells, keep

    @torch.no_grad()
    def __call__(self, request: xb.Request) -> Tensor:
        if request.baselines is not None and request.baselines.shape[1] != 1:
            raise xb.UsageError("RISE takes one baseline for each input.")
        return torch.stack([self._map(request, row) for row in range(len(request.x))])

    def _map(self, request: xb.Request, row: int) -> Tensor:
        x, generator = request.x[row], torch.Generator().manual_seed(request.seeds[row])
        ground = (request.mean_colour if request.baselines is None else request.baselines[:, 0])[
            row
        ]
        weighted, coverage = torch.zeros(2, *x.shape[1:], device=x.device)
        total = 0.0
        size = max(1, min(256, _PIXELS_AT_ONCE * (1 if x.is_cpu else 16) // x[0].numel()))
        for part in torch.arange(self.masks).split(size):
            masks = self._draw(len(part), x, generator)
            scores = request.score.quickly(torch.lerp(ground, x, masks[:, None].to(x.dtype)))
            chances = scores.float().softmax(1)[:, request.target[row]]
            weighted += torch.einsum("n,nhw->hw", chances, masks)
            coverage += masks.sum(0)
            total += float(chances.sum())
        # The paper divides by the expected coverage; the real one removes much of the noise. Less
        # the mean, so that a positive value speaks for the target.
        return (weighted - coverage * (total / self.masks)) / coverage.clamp(min=1e-6)

    def _draw(self, count: int, x: Tensor, generator: torch.Generator) -> Tensor:
        height, width = x.shape[1:]
        steps = [math.ceil(side / self.cells) for side in (height, width)]
        grids = torch.rand(count, 1, self.cells, self.cells, generator=generator) < self.keep
        size = [step * (self.cells + 1) for step in steps]
        large = functional.interpolate(grids.float().to(x.device), size, mode="bilinear")[:, 0]
        tops, lefts = (torch.randint(step, (count,), generator=generator) for step in steps)
        crops = zip(large, tops.tolist(), lefts.tolist(), strict=True)
        return torch.stack([one[y : y + height, at : at + width] for one, y, at in crops])


@xb.hookimpl
def register_explainers(register: xb.Register) -> None:
    register("rise", Rise)
