"""Trying a model on a fixed input, to see what it does."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from xbottleneck.base.devices import tolerance


def probe_input(shape: tuple[int, ...], batch: int = 1) -> Tensor:
    """The same noise on every call. numpy freezes this generator's stream across its versions."""
    return torch.from_numpy(np.random.RandomState(0).randn(batch, *shape)).float()


def same_output(got: torch.Tensor, expected: torch.Tensor, allowance: float | None = None) -> bool:
    """Equal but for rounding, on the scale of the largest value. By default, their device's."""
    allowance = tolerance(got.device) if allowance is None else allowance
    if got.shape != expected.shape:
        return False
    return bool((got - expected).abs().max() <= allowance * expected.abs().max())


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and give each part its own mode back afterwards."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def has_batch_norm(net: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in net.modules())
