"""A faster copy of a frozen backbone, for passes over many inputs.

Each optimisation is tried on fixed inputs and dropped if it changes the result, so no list of
families is needed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from xbottleneck.base.devices import fastest_layout, is_large, may_use_bfloat16
from xbottleneck.models.backbone import Backbone
from xbottleneck.models.probing import copy_of, evaluating, hooked, probe_input, same_output

Pass = Callable[[Backbone, Tensor], Tensor]

# The largest error of bfloat16, relative to the outputs and to their difference between inputs.
_MOST_OF_SIZE, _MOST_OF_SPREAD = 0.05, 0.25


class FusedCopy:
    """Calls ``run(backbone, x)`` on a copy with batch norm folded in and the fastest layout.

    Args:
        shape: The shape of one input.
        count: The approximate number of inputs in the job.

    Attributes:
        uses_bfloat16: Whether calls without gradients use bfloat16. They do if the job is large,
            the hardware supports it, and the model's outputs stay accurate.
    """

    def __init__(self, backbone: Backbone, run: Pass, shape: Sequence[int], count: int) -> None:
        self.backbone, self._run, self.uses_bfloat16 = backbone, run, False
        if not backbone.source.is_known or len(shape) != 3:
            return
        noise = probe_input((shape[0], 8, 8), 2)
        x = backbone.arrange(functional.interpolate(noise, tuple(shape[1:]), mode="bilinear"))
        with torch.no_grad(), evaluating(backbone):
            exact = run(backbone, x).float()
            with suppress(RuntimeError):  # the model may call .view() on a channels-last tensor
                copied = _folded(backbone, x)
                if same_output(run(copied, x).float(), exact):
                    self.backbone = copied
            is_allowed = backbone.dtype == torch.float32 and may_use_bfloat16(backbone.device)
            if is_allowed and is_large(shape, count):
                # torch lacks some operations in bfloat16.
                with suppress(RuntimeError), torch.autocast(x.device.type, torch.bfloat16):
                    error = float((run(self.backbone, x).float() - exact).norm())
                    size, spread = float(exact.norm()), float((exact[0] - exact[1]).norm())
                    most = min(_MOST_OF_SIZE * size, _MOST_OF_SPREAD * spread)
                    self.uses_bfloat16 = error <= most

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Turn bfloat16 off inside the block, for all threads."""
        before, self.uses_bfloat16 = self.uses_bfloat16, False
        try:
            yield
        finally:
            self.uses_bfloat16 = before

    def __call__(self, x: Tensor, exact: bool = False) -> Tensor:
        x = self.backbone.arrange(x)
        if exact or not self.uses_bfloat16 or torch.is_grad_enabled():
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
    return copied.to(memory_format=fastest_layout(x.device))


def _pairs(backbone: Backbone, x: Tensor) -> list[tuple[Any, str]]:
    """Find each convolution that feeds a batch norm directly, with that norm's name."""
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
