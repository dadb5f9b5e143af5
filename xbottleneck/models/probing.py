"""Tools for inspecting a model: fixed inputs, thread-safe hooks and autograd's graph."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from xbottleneck.base.devices import tolerance

Node = Any  # an operation in autograd's graph
_Module = TypeVar("_Module", bound=nn.Module)
# This lock is held while a model is copied or its hooks change, but never while it runs.
_changing = threading.RLock()


def probe_input(shape: tuple[int, ...], batch: int = 1) -> Tensor:
    """Return the same noise on every call. numpy keeps this generator stable across versions."""
    return torch.from_numpy(np.random.RandomState(0).randn(batch, *shape)).float()


def same_output(got: Tensor, expected: Tensor, allowance: float | None = None) -> bool:
    """Whether two tensors are equal up to rounding, relative to the largest expected value.

    ``allowance`` defaults to the tolerance of their device.
    """
    allowance = tolerance(got.device) if allowance is None else allowance
    if got.shape != expected.shape:
        return False
    return bool((got - expected).abs().max() <= allowance * expected.abs().max())


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and restore each submodule's mode afterwards."""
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
    """Return a deep copy. It is safe even while another thread has `hooked` the module."""
    # With gradients on, a copy of TorchScript's weights stays tied to the originals.
    with _changing, torch.no_grad():
        return copy.deepcopy(module)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the ``state_dict`` without the entries that submodules list in ``not_weights``.

    Those entries are metadata, which a saved model keeps in its config.
    """
    left_out = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name in getattr(type(part), "not_weights", ())
    }
    return {name: value for name, value in module.state_dict().items() if name not in left_out}


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _reached(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, waiting = set(), [] if start is None else [start]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def leaves(output: Tensor) -> set[Tensor]:
    """Return the weights and inputs that would get a gradient from an output."""
    nodes = _reached(output.grad_fn, _sources)
    return {node.variable for node in nodes if hasattr(node, "variable")}


class Paths:
    """The operations of one forward pass that lead from its input to its output."""

    def __init__(self, x: Tensor, output: Tensor) -> None:
        self._users: dict[Node, list[Node]] = defaultdict(list)
        start = None
        for node in _reached(output.grad_fn, _sources):
            start = node if getattr(node, "variable", None) is x else start
            for source in _sources(node):
                self._users[source].append(node)
        self._steps = _reached(start, self._users.__getitem__)

    def beside(self, node: Node) -> set[Node]:
        """Return the operations on other branches: those neither before nor after a node."""
        return self._steps - _reached(node, _sources) - _reached(node, self._users.__getitem__)
