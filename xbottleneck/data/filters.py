"""Blur, resample and inpaint batches of images and masks."""

import torch
from torch import Tensor
from torch.nn import functional


def smoothed(maps: Tensor, share: float) -> Tensor:
    """Gaussian blur of …×H×W maps, with sigma as a share of the shorter side. Flat stays flat."""
    deviation = share * min(maps.shape[-2:])
    for _ in range(2):
        steps = torch.arange(maps.shape[-1], device=maps.device)
        kernel = (-0.5 * ((steps[:, None] - steps) / deviation).square()).softmax(0)
        # The far tails are subnormal numbers, which make a CPU many times slower.
        maps = (maps @ functional.threshold(kernel, 1e-12, 0).to(maps.dtype)).mT
    return maps


def blurred(x: Tensor) -> Tensor:
    """Blur images so that they keep their colours and lose their detail."""
    return smoothed(x, 1 / 16)


def pooled(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    """Average-pool …×H×W maps to a grid. It uses matrix products, which every device supports."""
    maps = maps.float()
    for side in grid[::-1]:
        if (count := maps.shape[-1]) != side:
            steps, cells = (torch.arange(n, device=maps.device) for n in (count, side))
            starts, ends = cells * count // side, -(-(cells + 1) * count // side)
            is_inside = (steps[:, None] >= starts) & (steps[:, None] < ends)
            maps = maps @ (is_inside / (ends - starts))
        maps = maps.mT
    return maps


def enlarged(masks: Tensor, x: Tensor) -> Tensor:
    """Upsample B×h×w masks to B×1×H×W weights at the size of the batch ``x``."""
    return functional.interpolate(masks[:, None].to(x), x.shape[-2:], mode="nearest-exact")


def filled(x: Tensor, holes: Tensor) -> Tensor:
    """Fill B×1×H×W holes with the colours around them. A flat patch would itself be a mark."""
    kept = 1 - holes.float()
    usual = (x * kept).sum((2, 3), keepdim=True) / kept.sum((2, 3), keepdim=True).clamp(min=1)
    fill = (smoothed(x * kept, 1 / 16) + 1e-3 * usual) / (smoothed(kept, 1 / 16) + 1e-3)
    return fill.lerp(x.float(), kept).to(x)


def interpolated(x: Tensor, holes: Tensor, cycles: int = 5) -> Tensor:
    """Fill B×1×H×W boolean holes, so that each of their pixels is the mean of its neighbours.

    The four nearest neighbours count twice as much as the diagonal ones (Rong et al., 2022). The
    equations of the whole batch are solved at once, by multigrid cycles on the batch's device.
    """
    whole, is_hole = x.float().contiguous(memory_format=torch.channels_last), holes.float()
    kept, weights = whole * (1 - is_hole), _neighbours(torch.ones_like(is_hole[:1]))
    # On a coarser grid, a cell is tied to zero as firmly as its holes are tied to kept pixels.
    ties, diagonals = is_hole * _neighbours(1 - is_hole), []
    while max(ties.shape[2:]) > 1:
        ties = _halved(ties)
        diagonals.append((ties + _neighbours(torch.ones_like(ties[:1]))).clamp(min=1e-6))
    usual = kept.sum((2, 3), keepdim=True) / (1 - is_hole).sum((2, 3), keepdim=True).clamp(min=1)
    is_hole, weights = (torch.zeros_like(whole).add_(one) for one in (is_hole, weights))

    def imbalance(values: Tensor) -> Tensor:
        return _neighbours(values).addcmul_(weights, values, value=-1).mul_(is_hole)

    found = torch.addcmul(kept, is_hole, usual)
    for _ in range(cycles):
        found.addcdiv_(imbalance(found), weights)
        residual = imbalance(found)
        step = is_hole * _correction(residual, diagonals)
        # The step's best length is measured, so that no shape of hole can make the cycles diverge.
        change = imbalance(step)
        gain, cost = ((step * one).sum((1, 2, 3), keepdim=True) for one in (residual, change))
        length = gain / (-cost).clamp(min=1e-12)
        found.addcmul_(length, step).addcdiv_(residual.addcmul_(length, change), weights)
    return found.to(x)


def _neighbours(x: Tensor) -> Tensor:
    kernel = x.new_tensor([[1, 2, 1], [2, 0, 2], [1, 2, 1]]).expand(x.shape[1], 1, 3, 3)
    return functional.conv2d(x, kernel, padding=1, groups=x.shape[1])


def _halved(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 2, ceil_mode=True, divisor_override=1)


def _correction(residual: Tensor, diagonals: list[Tensor]) -> Tensor:
    """The smooth part of the error that leaves this residual, found on the coarser grids."""
    (diagonal, *coarser), wanted = diagonals, _halved(residual)
    error = wanted / diagonal
    if coarser:
        error = error + _correction(_neighbours(error), coarser)
        error = (wanted + _neighbours(error)) / diagonal
    enlarged = functional.interpolate(error, scale_factor=2, mode="bilinear")
    return enlarged[..., : residual.shape[2], : residual.shape[3]]


def unit_range(maps: Tensor) -> Tensor:
    """Each of …×H×W maps, scaled to 0..1. A flat one becomes zero."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)
