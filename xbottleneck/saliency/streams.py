"""Which of a model's residual sums are maps of the image, and how to read them."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.spatial import Tap

MOST_PREFIX_TOKENS = 16
_LEAST_SIDE = 3


def find_layouts(x: Tensor, sums: Sequence[Tensor]) -> dict[torch.Size, Tap]:
    """How to read each shape of tensor that was computed from one 1×C×H×W input.

    A shape is left out unless its places follow the image's, which windows and heads do not.
    """
    firsts = {one.shape: one for one in reversed(sums)}
    found = {
        shape: next((tap for tap in _readings(shape, x) if _follows(tap.as_map(one), x)), None)
        for shape, one in firsts.items()
    }
    return {shape: tap for shape, tap in found.items() if tap is not None}


def _readings(shape: torch.Size, x: Tensor) -> Iterator[Tap]:
    """The layouts whose grid has the proportions of the image."""
    height, width = x.shape[2:]
    if shape[0] != 1 or len(shape) not in (3, 4):
        return
    for rows in range(height, _LEAST_SIDE - 1, -1):
        exact = rows * width / height
        for columns in range(max(_LEAST_SIDE, math.floor(exact)), math.ceil(exact) + 1):
            grid = (rows, columns)
            if len(shape) == 3 and 0 <= shape[1] - rows * columns <= MOST_PREFIX_TOKENS:
                yield Tap(None, 0, "NLC", grid)
            if len(shape) == 4:
                sides = {"NCHW": shape[2:], "NHWC": shape[1:3]}
                yield from (Tap(None, 0, name, grid) for name in sides if sides[name] == grid)


def _follows(layer: Tensor, x: Tensor) -> bool:
    """Whether a place near the top right, and one near the bottom left, depend most on there."""
    rows, columns = layer.shape[2:]
    places = ((rows // 5, columns - 1 - columns // 5), (rows - 1 - rows // 5, columns // 5))
    # A plain sum over the channels would be constant after a LayerNorm.
    mix = probe_input(layer.shape[1:2])[0].to(layer)
    total = torch.stack([layer[0, :, row, column] @ mix for row, column in places]).sum()
    (gradient,) = torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)
    pull = functional.adaptive_avg_pool2d(gradient.float().abs().sum(1).cpu(), (rows, columns))[0]
    reach, half = max(1, min(rows, columns) // 8), rows // 2
    for (row, column), top, part in zip(places, (0, half), pull.tensor_split([half]), strict=True):
        down, across = divmod(int(part.argmax()), columns)
        if not part.any() or max(abs(top + down - row), abs(across - column)) > reach:
            return False
    return True
