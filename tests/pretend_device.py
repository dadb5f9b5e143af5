"""A pretend GPU that computes on the CPU and enforces a real one's rules.

    with pretend("cuda") as gpu:          # or "mps"; pretend("cuda", tf32=True) rounds convolutions
        xb.fit(model.to("cuda"), data)    # accelerate finds the device by itself
        gpu.convolutions                  # Counter: {"cuda": n, "cpu": m}: where the work was done
        gpu.syncs                         # Counter: "file:line" -> reads from the device
        gpu.sends                         # the same, for copies to the device

With ``strict=False`` a broken rule is noted in ``gpu.faults`` and the call goes on.

Tensors stay ordinary CPU tensors. A mark on their storage says that they are "on the device", and a
TorchFunctionMode (also entered in new threads) answers ``.device`` and checks each top-level call:
no mixing but for 0-dim CPU tensors, CPU indices and copies; no ``.numpy()``; no CPU generator; no
move to the device from a second thread; on "mps" no float64, no uneven adaptive pooling and no
gradient through batch norm in channels-last. The device has a random generator of its own.

It does not see: backward passes, other kernels, cuDNN, memory, speed, autocast, NCCL or a
second device. The rules come from knowledge of torch, and have not been checked against a real GPU.
"""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_SEQUENCES = (list, tuple)
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_ANY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_NO_SCALARS = {"cat", "stack", "equal", "gather", "index_select"}
_RANDOM = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
_RANDOM |= {"dropout", "bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "multinomial"}
_RANDOM |= {"gumbel_softmax", "exponential_", "random_"}


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    found = []
    for one in value if isinstance(value, _SEQUENCES) else ():
        if isinstance(one, Tensor):
            found.append(one)
        elif isinstance(one, _SEQUENCES):
            found += _tensors(one)
    return found


def _storage(tensor):
    """Within vmap, that of the whole batch."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_on(tensor):
    try:
        return getattr(_storage(tensor), "_pretend", False)
    except (NotImplementedError, RuntimeError):
        return False


def _mark(value, on=True):
    for tensor in _tensors(value):
        with suppress(NotImplementedError, RuntimeError):
            _storage(tensor)._pretend = on
    return value


def _caller():
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename == __file__ or "site-packages/torch/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def _tf32(x):
    """Ten bits of mantissa, as cuDNN's convolutions have by default since Ampere."""
    if x.dtype != torch.float32:
        return x
    rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x + (rounded - x.detach()) if x.requires_grad else rounded


class Device:
    def __init__(self, kind, strict, tf32):
        self.kind, self.strict, self.tf32 = kind, strict, tf32
        self.device, self.generator = torch.device(kind, 0), torch.Generator().manual_seed(1234)
        self.faults, self.syncs, self.convolutions = Counter(), Counter(), Counter()
        self.thread, self.sends = threading.current_thread(), Counter()

    def fault(self, kind, message):
        self.faults[f"{_caller()}: {message}"] += 1
        if self.strict:
            raise kind(message)


class _Mode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("__set__", "__delete__", "_parse_to", "device", "backward"):
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name == "grad":
            gradients = function(*args, **kwargs)
            for source, gradient in zip(_tensors(args[1]), gradients, strict=False):
                _mark(gradient, _is_on(source))
            return gradients
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._checked(self._moved(name, args[0], args[1:], kwargs))
        given = _tensors([*args, *kwargs.values()])
        places = [_is_on(tensor) for tensor in given]
        on = any(places)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            on, kwargs["device"] = torch.device(kwargs["device"]).type == gpu.kind, _CPU
            result = self._run(function, name, args, kwargs, on)
            if any(result is t and p != on for t, p in zip(given, places, strict=True)):
                result = result.clone()
            shares = name in ("as_tensor", "asarray") and on and not given
            return self._checked(_mark(result.clone() if shares else result, on))
        if name == "conv2d":
            gpu.convolutions[gpu.kind if on else "cpu"] += len(args[0])
            if on and gpu.tf32 and torch.backends.cudnn.allow_tf32:
                args = (_tf32(args[0]), _tf32(args[1]), *args[2:])
        if not on:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            gpu.fault(TypeError, f"can't convert {gpu.device} device type tensor to numpy")
        if name == "adaptive_avg_pool2d" and gpu.kind == "mps":
            sides = zip(args[0].shape[-2:], torch.nn.modules.utils._pair(args[1]), strict=True)
            if any(max(a, b or a) % min(a, b or a) for a, b in sides):
                gpu.fault(RuntimeError, "Adaptive pool MPS: input sizes must be divisible")
        is_learning = name == "batch_norm" and args[0].requires_grad
        if is_learning and gpu.kind == "mps" and not args[0].is_contiguous():
            gpu.fault(RuntimeError, "batch norm's backward pass is wrong in channels-last")
        if name in _READS:
            gpu.syncs[_caller()] += 1
        if kwargs.get("generator") is not None:
            gpu.fault(RuntimeError, f"Expected a '{gpu.kind}' device type for generator")
        if name in ("__getitem__", "__setitem__"):
            self._indexing(*args)
            on = places[0]
        elif name in _ANY_MIX or name.startswith("new_"):
            on = places[0]
        elif not all(places):
            in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
            strays = [t for t, p in zip(given, places, strict=True) if not p]
            if name in _NO_SCALARS or any(t.ndim for t in strays) or (in_place and not places[0]):
                gpu.fault(RuntimeError, f"Expected all tensors to be on the same device ({name})")
        result = self._run(function, name, args, kwargs, on)
        for tensor in _tensors(result):
            if not any(tensor is one for one in given):
                self._checked(_mark(tensor, on))
        return result

    def _run(self, function, name, args, kwargs, on):
        if not (on and name in _RANDOM):
            return function(*args, **kwargs)
        if kwargs.get("generator") is not None and "device" in kwargs:
            self.gpu.fault(RuntimeError, f"Expected a '{self.gpu.kind}' device type for generator")
        kept = torch.get_rng_state()
        torch.set_rng_state(self.gpu.generator.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            self.gpu.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(kept)

    def _checked(self, result):
        is_double = isinstance(result, Tensor) and result.dtype == torch.float64
        if is_double and self.gpu.kind == "mps" and _is_on(result):
            self.gpu.fault(TypeError, "Cannot convert a MPS Tensor to float64 dtype")
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", f"is_{self.gpu.kind}") and _is_on(tensor):
            return self.gpu.device if name == "device" else name != "is_cpu"
        value = getter(tensor)
        return _mark(value, _is_on(tensor)) if name in ("grad", "_grad") else value

    def _moved(self, name, tensor, args, kwargs):
        was = on = _is_on(tensor)
        dtype, copy = None, kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            on = name == "cuda"
        elif args and isinstance(args[0], Tensor):
            on, dtype = _is_on(args[0]), args[0].dtype
        else:
            device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
            on = was if device is None else device.type == self.gpu.kind
        if on and not was and threading.current_thread() is not self.gpu.thread:
            self.gpu.fault(RuntimeError, "a second thread moved a tensor to the device")
        if on and not was:
            self.gpu.sends[_caller()] += 1
        if was and not on:
            self.gpu.syncs[_caller()] += 1
        order = kwargs.get("memory_format") or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=copy or on != was, memory_format=order)
        return _mark(moved, on)

    def _indexing(self, tensor, index, value=None):
        indices = [i for i in _tensors(index) if i.ndim or i.dtype == torch.bool]
        parts = index if isinstance(index, tuple) else (index,)
        if not _is_on(tensor) and any(map(_is_on, indices)):
            self.gpu.fault(RuntimeError, "indices should be either on cpu or on the same device")
        is_advanced = indices or any(isinstance(part, list) for part in parts)
        is_put = is_advanced and isinstance(value, Tensor) and value.ndim
        if is_put and _is_on(value) != _is_on(tensor):
            self.gpu.fault(RuntimeError, "Expected all tensors to be on the same device (put)")


@contextmanager
def pretend(kind="cuda", strict=True, tf32=False):
    import torch._dynamo  # noqa: F401  (it asks about devices as it is imported)
    import torchvision  # noqa: F401
    from accelerate.state import AcceleratorState

    gpu, run = Device(kind, strict, tf32), threading.Thread.run

    def run_in_mode(thread):
        with _Mode(gpu):
            run(thread)

    patches = {
        "threading.Thread.run": run_in_mode,
        "torch.accelerator.current_accelerator": lambda check_available=False: None,
        f"torch.{kind}.is_available": lambda: True,
        f"torch.{kind}.device_count": lambda: 1,
        f"torch.{kind}.manual_seed": gpu.generator.manual_seed,
        f"torch.{kind}.get_rng_state": lambda device=None: gpu.generator.get_state(),
        f"torch.{kind}.set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        f"torch.{kind}.synchronize": lambda device=None: None,
        f"torch.{kind}.empty_cache": lambda: None,
    }
    if kind == "mps":
        patches["torch.backends.mps.is_available"] = lambda: True
        patches["torch.backends.mps.is_built"] = lambda: True
    else:
        patches["torch.cuda._lazy_init"] = lambda: None
        patches["torch.cuda.manual_seed_all"] = gpu.generator.manual_seed
        patches["torch.cuda.current_device"] = lambda: 0
        patches["torch.cuda.set_device"] = lambda device: None
        patches["torch.cuda.is_bf16_supported"] = lambda including_emulation=True: False
        patches["torch.cuda.is_current_stream_capturing"] = lambda: False
        patches["accelerate.state.check_cuda_p2p_ib_support"] = lambda: True
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        stack.enter_context(mock.patch.dict("os.environ", ACCELERATE_TORCH_DEVICE=kind))
        AcceleratorState._reset_state(True)
        stack.callback(AcceleratorState._reset_state, True)
        stack.enter_context(_Mode(gpu))
        yield gpu
