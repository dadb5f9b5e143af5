"""A faster copy of a frozen backbone, for passes over many inputs.

Each optimisation is tried on fixed inputs and dropped if it changes the result, so no list of
families is needed.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.hooks import copy_of, hooked
from xbottleneck.backbone.probing import probe_input, same_output
from xbottleneck.base.devices import is_rounding_allowed

Pass = Callable[[Backbone, Tensor], Tensor]

# What bfloat16 may change: as a share of the outputs, and of how much they differ between inputs.
_MOST_OF_SIZE, _MOST_OF_SPREAD = 0.05, 0.25


def may_round(backbone: Backbone) -> bool:
    return is_rounding_allowed(backbone.device) and backbone.dtype == torch.float32


class FusedCopy:
    """``run(backbone, x)`` on a copy with batch norm folded in and channels last.

    Args:
        shape: Of one input.
        rounded: Allow bfloat16, for calls that need no gradient.

    Attributes:
        is_rounded: Whether bfloat16 is in use.
    """

    def __init__(
        self, backbone: Backbone, run: Pass, shape: Sequence[int], rounded: bool = False
    ) -> None:
        self.backbone, self._run, self.is_rounded = backbone, run, False
        if not backbone.source.is_known or len(shape) != 3:
            return
        noise = probe_input((shape[0], 8, 8), 2)
        x = backbone.arrange(functional.interpolate(noise, tuple(shape[1:]), mode="bilinear"))
        with torch.no_grad():
            exact = run(backbone, x).float()
            # An unusual model can fail anywhere under an optimisation, and then goes without it.
            with suppress(Exception):
                copied = _folded(backbone, x)
                if same_output(run(copied, x).float(), exact):
                    self.backbone = copied
            if rounded and may_round(backbone):
                self.is_rounded, error = True, math.inf
                with suppress(Exception):
                    error = float((self(x) - exact).norm())
                size, spread = float(exact.norm()), float((exact[0] - exact[1]).norm())
                self.is_rounded = error <= min(_MOST_OF_SIZE * size, _MOST_OF_SPREAD * spread)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.backbone.arrange(x)
        if not self.is_rounded or torch.is_grad_enabled():
            return self._run(self.backbone, x)
        with torch.autocast(x.device.type, torch.bfloat16):
            return self._run(self.backbone, x).float()


def _folded(backbone: Backbone, x: Tensor) -> Backbone:
    copied = copy_of(backbone).requires_grad_(False).eval()
    for convolution, name in _pairs(copied, x):
        norm: Any = copied.get_submodule(name)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, *statistics
        )
        parent, _, own = name.rpartition(".")
        setattr(copied.get_submodule(parent), own, getattr(norm, "act", nn.Identity()))
    return copied.to(memory_format=torch.channels_last)


def _pairs(backbone: Backbone, x: Tensor) -> list[tuple[Any, str]]:
    """Each convolution that feeds a batch norm directly, and that norm's name."""
    names = {module: name for name, module in backbone.named_modules()}
    calls: Counter[nn.Module] = Counter()
    last: list[Any] = [None, None]
    pairs = []

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            last[:] = module, output
        elif inputs[0] is last[1] and module.running_mean is not None:
            pairs.append((last[0], module))

    kinds = (nn.Conv2d, Conv2dSame, nn.BatchNorm2d, BatchNormAct2d)
    with hooked([module for module in names if type(module) in kinds], note):
        backbone(x[:1])
    return [(first, names[norm]) for first, norm in pairs if calls[first] == calls[norm] == 1]
