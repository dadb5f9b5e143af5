"""What the user's ``forward`` does to an image before its first convolution sees it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.backbone.hooks import hooked
from xbottleneck.backbone.probing import same_output
from xbottleneck.backbone.wiring import hookable

_LEVELS = (0.25, 0.75)
# Two points, as shares of the height and width. No flip, turn or crop leaves both in place.
_POINTS = ((0.125, 0.875), (0.875, 0.25))
_MOST_SHIFT = 0.03


class _ArrivedError(Exception):
    """Ends a pass early."""


def entering(net: nn.Module, core: nn.Module, x: Tensor) -> Tensor | None:
    """What the first convolution of ``core`` is given when ``net`` runs; None if none runs."""
    seen: list[Tensor] = []

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        seen.append(inputs[0])
        raise _ArrivedError

    convolutions = [part for _, part in hookable(core) if isinstance(part, nn.Conv2d)]
    if convolutions:
        with hooked(convolutions, stop, before=True), suppress(_ArrivedError):
            net(x)
    return seen[0] if seen else None


def is_passed_on(net: nn.Module, core: nn.Module, x: Tensor) -> bool:
    """Whether the core begins just as it would if it were given ``x`` itself."""
    if core is net:
        return False
    with torch.no_grad(), suppress(AssertionError, RuntimeError, ValueError):
        held, bare = entering(net, core, x), entering(core, core, x)
        return held is None or (bare is not None and same_output(held, bare))
    return False


def pixel_range(net: nn.Module, like: Tensor) -> float | None:
    """1 or 255, if the model normalises pixels of that range itself; otherwise None."""
    with torch.no_grad():
        seen = [entering(net, net, torch.full_like(like, level)) for level in _LEVELS]
    if seen[0] is None or seen[1] is None:
        return None
    low, high = (
        one[0, :, one.shape[2] // 2, one.shape[3] // 2].cpu().double()
        for one in seen
        if one is not None
    )
    std = (_LEVELS[1] - _LEVELS[0]) / (high - low)
    mean = _LEVELS[0] - low * std
    for top in (1.0, 255.0):
        is_shifted = _within(mean / top, 0.1, 0.9)
        is_standardised = is_shifted and (_within(std / top, 0.02, 0.6) or _within(std, 0.98, 1.02))
        is_only_scaled = top > 1 and _within(std / top, 0.98, 1.02) and _within(mean, -0.5, 0.5)
        if is_standardised or is_only_scaled:
            return top
    return None


def _within(values: Tensor, least: float, most: float) -> bool:
    return bool(((values >= least) & (values <= most)).all())


def keeps_places(net: nn.Module, core: nn.Module, x: Tensor) -> bool:
    """Whether the core sees the whole image the right way round, at any size."""
    seen = None if is_passed_on(net, core, x) else entering(net, core, x)
    if seen is None:
        return True
    for point in _POINTS:
        row, column = (int(share * side) for share, side in zip(point, seen.shape[2:], strict=True))
        (gradient,) = torch.autograd.grad(seen[0, :, row, column].sum(), x, retain_graph=True)
        found = _centre(gradient[0].abs().sum(0).float())
        sides = [min(pair) for pair in zip(seen.shape[2:], x.shape[2:], strict=True)]
        gaps = zip(found, point, sides, strict=True)
        if not all(abs(got - wanted) <= _MOST_SHIFT + 1 / side for got, wanted, side in gaps):
            return False
    return True


def _centre(mass: Tensor) -> Sequence[float]:
    """The centre of H×W weights, as shares of the height and the width."""
    totals = mass.sum(1), mass.sum(0)
    places = [(torch.arange(len(one), device=one.device) + 0.5) / len(one) for one in totals]
    return [float(one @ at / one.sum()) for one, at in zip(totals, places, strict=True)]
