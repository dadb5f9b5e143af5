"""What every check shares."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from xbottleneck.api.storage import load, save
from xbottleneck.base import registry
from xbottleneck.base.errors import PluginError, XBottleneckWarning, first_line
from xbottleneck.base.seeding import seeded

Candidate: TypeAlias = str | Callable[..., Any]


class ConformanceError(PluginError, AssertionError):
    """A component breaks its contract. The message says what to fix."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise ConformanceError(message)


@contextmanager
def step(doing: str) -> Iterator[None]:
    """Turn any exception into a `ConformanceError` that says what was being done."""
    try:
        yield
    except ConformanceError:
        raise
    except Exception as error:
        cause = first_line(error)
        cause = cause if isinstance(error, PluginError) else f"{type(error).__name__}: {cause}"
        raise ConformanceError(f"While {doing}: {cause}.") from error


@contextmanager
def examining(kind: str, candidate: Any) -> Iterator[str]:
    """Yield the candidate's name, under which it is registered for as long as the block lasts."""
    with ExitStack() as stack:
        name = candidate
        if not isinstance(name, str):
            name = f"{getattr(candidate, '__name__', 'candidate')} (under test)"
            stack.enter_context(registry.register(kind, name, candidate))
        registry.installed().get(kind, name)
        stack.enter_context(seeded(0))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", XBottleneckWarning)  # about the tiny models used here
        yield name


def close(first: Tensor, second: Tensor, tolerance: float = 1e-4) -> bool:
    reach = tolerance * float(second.detach().nan_to_num(0, 0, 0).abs().max())
    return first.shape == second.shape and torch.allclose(first, second, 0, reach, equal_nan=True)


def repeated(compute: Callable[[], Tensor], source: str) -> Tensor:
    """The result of ``compute``, which must not depend on the global random generators."""
    results = []
    for seed in (1, 2):
        with seeded(seed):
            results.append(compute().detach().double())
    require(close(results[0], results[1]), f"The same call gave two results. {source}")
    return results[0]


@contextmanager
def untouched(model: nn.Module, **tensors: Tensor) -> Iterator[None]:
    """Check that the block changes neither the model nor the named tensors."""

    def traits() -> dict[str, list[Any]]:
        parts, weights = list(model.modules()), list(model.parameters())
        hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
        return {
            "train mode": [part.training for part in parts],
            "hooks": [len(getattr(part, name)) for part in parts for name in hooks],
            "requires_grad flags": [weight.requires_grad for weight in weights],
            "gradients": [weight.grad is None for weight in weights],
            "weights": [
                value.double().nan_to_num().tolist() for value in model.state_dict().values()
            ],
        }

    before, copies = traits(), {name: tensor.clone() for name, tensor in tensors.items()}
    yield
    for name, now in traits().items():
        require(now == before[name], f"It changed the model's {name}. Undo that, or use a copy.")
    for name, tensor in tensors.items():
        is_same = close(tensor.double(), copies[name].double(), 0)
        require(is_same, f"It changed {name} in place. Work on a clone.")


def reloaded(model: Any) -> Any:
    with step("saving and loading"), tempfile.TemporaryDirectory() as folder:
        return load(save(model, f"{folder}/model"), backbone=model.backbone.net)


UNSAVED = (
    "A saved and loaded model behaves differently. Keep whatever is learned or drawn at random in "
    "parameters or in buffers (register_buffer), not in plain attributes."
)
