"""Forward hooks on a model that several threads may be running or copying."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

_Module = TypeVar("_Module", bound=nn.Module)
# Held while a model's hooks change or it is copied, and never while it runs.
_changing = threading.RLock()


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
