"""The one place that decides on which device a model runs, and how much it may round."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import nn

from xbottleneck.base import parallel
from xbottleneck.base.checks import check_choice
from xbottleneck.base.errors import UsageError, first_line

DeviceLike: TypeAlias = str | torch.device
P = ParamSpec("P")
T = TypeVar("T")
CPU = torch.device("cpu")
# What a call has settled on, which the calls within it follow.
_chosen: ContextVar[torch.device | None] = ContextVar("device", default=None)
_ACCELERATORS = ("cuda", "xpu", "mps")


def device_of(model: nn.Module) -> torch.device:
    return next((w.device for w in itertools.chain(model.parameters(), model.buffers())), CPU)


def choose_device(device: DeviceLike, model: nn.Module | None = None) -> torch.device:
    """``"auto"`` leaves a model on its accelerator, or else takes the best that there is."""
    if device == "auto":
        if (chosen := _chosen.get()) is not None:
            return chosen
        if model is not None and device_of(model).type != "cpu":
            return device_of(model)
        if parallel.is_launched() or parallel.wants_cpu():
            return parallel.state().device
        device = next((k for k in _ACCELERATORS if getattr(torch, k).is_available()), "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"device={device!r} cannot be used: {first_line(error)}. "
            'Give "auto", "cpu", "mps", "cuda" or the like of "cuda:1".'
        ) from error


@contextmanager
def placed(model: nn.Module, device: DeviceLike) -> Iterator[torch.device]:
    """Move a model for the length of a block. It ends where it began, even after an error."""
    home, chosen = device_of(model), choose_device(device, model)
    token = _chosen.set(chosen)
    try:
        _move(model, home, chosen)
        yield chosen
    finally:
        _chosen.reset(token)
        _move(model, chosen, home)


def _move(model: nn.Module, start: torch.device, end: torch.device) -> None:
    if start != end:
        with torch.inference_mode(False):
            model.to(end)


def on_device(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with its ``device``, and with its ``model`` or ``models`` `placed` there."""

    @functools.wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        given: Any = inspect.signature(function).bind(*arguments, **keywords).arguments
        models = given.get("model", given.get("models"))
        each = models.values() if isinstance(models, Mapping) else [models]
        with ExitStack() as stack:
            for model in [one for one in each if isinstance(one, nn.Module)] or [nn.Module()]:
                stack.enter_context(placed(model, given.get("device", "auto")))
            return function(*arguments, **keywords)

    return run


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in checks)


def is_rounding_allowed(device: torch.device) -> bool:
    wanted = os.environ.get("XBOTTLENECK_PRECISION") or "auto"
    is_allowed = check_choice("XBOTTLENECK_PRECISION", wanted, ("auto", "full")) == "auto"
    return is_allowed and has_bfloat16(device)


def tolerance(device: torch.device) -> float:
    """How far two runs of one model may differ, as a share of their largest value.

    By default, CUDA's convolutions round to TF32, which has ten bits of mantissa.
    """
    return 1e-4 if device.type == "cpu" else 1e-2


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On a device, in a type that it has. Going to CUDA, it does not wait for the copy."""
    x = x.to(widest_float(device)) if x.dtype == torch.float64 else x
    return x.to(device, non_blocking=device.type == "cuda")
