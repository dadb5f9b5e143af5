"""Choosing a model's device, batch size and precision."""

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import nn

from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError, check_choice, first_line

DeviceLike: TypeAlias = str | torch.device
P = ParamSpec("P")
T = TypeVar("T")
CPU = torch.device("cpu")
# The device that an outer call chose. The calls inside it use the same one.
_chosen: ContextVar[torch.device | None] = ContextVar("device", default=None)
_ACCELERATORS = ("cuda", "xpu", "mps")
# Batch sizes for 224 px images, without and with a backward pass. A CPU is fastest with batches
# that fit in its caches. MPS shares its memory with the rest of the system.
_IMAGES_IN_A_BATCH = {"cpu": (8, 4), "mps": (32, 16)}
_IMAGES_ON_OTHERS, _MOST_IN_A_BATCH = (128, 32), (1024, 64)
# About 1,000 images of 224 px. A smaller job is quick anyway, so it keeps full precision.
_LARGE_JOB = 150_000_000


def device_of(model: nn.Module) -> torch.device:
    return next((w.device for w in itertools.chain(model.parameters(), model.buffers())), CPU)


def choose_device(device: DeviceLike, model: nn.Module | None = None) -> torch.device:
    """Resolve a device. ``"auto"`` keeps a model's accelerator, or picks the best available."""
    if device == "auto":
        if (chosen := _chosen.get()) is not None:
            return chosen
        if model is not None and device_of(model).type != "cpu":
            return device_of(model)
        if parallel.is_launched() or parallel.wants_cpu():
            return parallel.state().device
        device = next((k for k in _ACCELERATORS if getattr(torch, k).is_available()), "cpu")
    try:
        named = torch.device(device)
        if named.type in _ACCELERATORS and named.index is None and parallel.count() > 1:
            own = parallel.state().device  # "cuda" means this process's own, and not the first
            named = own if own.type == named.type else named
        return torch.empty(0, device=named).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"device={device!r} cannot be used: {first_line(error)}. "
            'Pass "auto", "cpu", "mps", "cuda" or a numbered device such as "cuda:1".'
        ) from error


@contextmanager
def placed(model: nn.Module, device: DeviceLike) -> Iterator[torch.device]:
    """Move a model to a device inside the block, and move it back even after an error."""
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
    """Decorate a function so that its ``model`` or ``models`` are `placed` on its ``device``."""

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
    """Whether the hardware supports bfloat16. Emulation is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in checks)


def is_large(shape: Sequence[int], count: int) -> bool:
    """Whether ``count`` inputs of this shape justify a faster copy of the model."""
    return count * math.prod(shape) >= _LARGE_JOB


def may_use_bfloat16(device: torch.device) -> bool:
    wanted = os.environ.get("XBOTTLENECK_PRECISION") or "auto"
    is_allowed = check_choice("XBOTTLENECK_PRECISION", wanted, ("auto", "full")) == "auto"
    return is_allowed and has_bfloat16(device)


def trains_in_bfloat16(device: torch.device, shape: Sequence[int], count: int) -> bool:
    """Whether a training run that sees ``count`` inputs in all should use mixed precision."""
    return is_large(shape, count) and may_use_bfloat16(device)


def in_bfloat16(device: torch.device, is_on: bool) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16) if is_on else nullcontext()


def batch_size(shape: Sequence[int], device: torch.device, backward: bool = False) -> int:
    images = _IMAGES_IN_A_BATCH.get(device.type, _IMAGES_ON_OTHERS)[backward]
    return max(2, min(images * 3 * 224 * 224 // math.prod(shape), _MOST_IN_A_BATCH[backward]))


def fastest_layout(device: torch.device) -> torch.memory_format:
    """Channels-last, except on MPS, where it broke batch norm's gradient until a 2026 fix."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def tolerance(device: torch.device) -> float:
    """Return how far two runs of one model may differ, relative to their largest value.

    By default, CUDA's convolutions round to TF32, which has ten bits of mantissa.
    """
    return 1e-4 if device.type == "cpu" else 1e-2


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to a device, in a type that it supports. A copy to CUDA is asynchronous."""
    x = x.to(widest_float(device)) if x.dtype == torch.float64 else x
    return x.to(device, non_blocking=device.type == "cuda")


def pinned(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Put a batch in pinned memory, so that CUDA can copy it while it computes."""
    return x.pin_memory() if device.type == "cuda" and x.is_cpu else x
