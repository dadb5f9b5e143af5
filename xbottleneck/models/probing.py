"""Looking into a model: fixed inputs, and hooks that are safe while other threads run it."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from xbottleneck.base.devices import tolerance

_Module = TypeVar("_Module", bound=nn.Module)
# Held while a model's hooks change or it is copied, and never while it runs.
_changing = threading.RLock()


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


def _ignore(*_: Any) -> None:
    return None


class _InThisThread:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook, self._thread = hook, threading.get_ident()

    def __call__(self, *arguments: Any) -> Any:
        return self._hook(*arguments) if threading.get_ident() == self._thread else None

    def __deepcopy__(self, memo: object) -> Callable[..., None]:
        return _ignore


@contextmanager
def hooked(
    modules: Iterable[nn.Module], hook: Callable[..., Any], before: bool = False
) -> Iterator[None]:
    """Call ``hook(module, inputs, output)`` after each module, in the calling thread only.

    With ``before``, it is ``hook(module, inputs)``. As in torch, it may return a replacement.
    """
    own = _InThisThread(hook)
    with _changing:
        handles = [
            module.register_forward_pre_hook(own) if before else module.register_forward_hook(own)
            for module in modules
        ]
    try:
        yield
    finally:
        with _changing:
            for handle in handles:
                handle.remove()


def copy_of(module: _Module) -> _Module:
    """A deep copy, which is safe to take while another thread has the module `hooked`."""
    # With gradients on, a copy of TorchScript's weights stays tied to the originals.
    with _changing, torch.no_grad():
        return copy.deepcopy(module)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Its ``state_dict``, less the entries that its parts list as ``not_weights``.

    Those are what one of our models records about itself, which a saved model keeps in its config.
    """
    left_out = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name in getattr(type(part), "not_weights", ())
    }
    return {name: value for name, value in module.state_dict().items() if name not in left_out}
