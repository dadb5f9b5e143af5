"""Reading a model's output: the tensor in it, and the logits behind its probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xbottleneck.backbone.declaration import Declaration
from xbottleneck.base.errors import UsageError

_ACTIVATIONS = {"sigmoid": "sigmoid", "expit": "sigmoid", "softmax": "softmax"}
_ACTIVATIONS |= {"log_softmax": "log_softmax", "log_sigmoid": "log_sigmoid"}
SIGMOIDS = ("sigmoid", "log_sigmoid")
# Where transformers, and modules that follow it, put a classifier's or an encoder's result.
_KEYS = ("logits", "pooler_output")


def as_vectors(output: Any, batch: int) -> Tensor | None:
    """The one vector for each input that an output holds, as B×n; None if there is not just one."""
    if isinstance(output, Tensor):
        if output.ndim < 2:  # a single output, squeezed
            return output.reshape(batch, 1) if output.numel() == batch else None
        is_flat = output.shape[0] == batch and all(side == 1 for side in output.shape[2:])
        return output.flatten(1) if is_flat else None
    for key in _KEYS:
        named = output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
        if named is not None:
            return as_vectors(named, batch)
    parts = list(output.values()) if isinstance(output, Mapping) else output
    if not isinstance(parts, list | tuple):
        return None
    found = [one for part in parts if (one := as_vectors(part, batch)) is not None]
    return found[0] if len(found) == 1 else None


class LastActivation(TorchFunctionMode):
    """Keeps the name, the input and the result of the last sigmoid or softmax that runs."""

    call: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (name := _ACTIVATIONS.get(getattr(func, "__name__", ""))):
            self.call = name, args[0], result
        return result


@dataclass(frozen=True)
class Activation:
    """What turned a model's logits into its output.

    Attributes:
        name: ``"sigmoid"`` or ``"softmax"``, or either after ``log_``; None for logits.
        is_last: Whether nothing follows it. Its input is then read directly, which is exact even
            where a probability has been rounded to 0 or 1.
    """

    name: str | None = None
    is_last: bool = False

    @classmethod
    def of(cls, output: Tensor, seen: LastActivation, declared: Declaration) -> "Activation":
        """From the B×n output of one pass, and what was seen during it."""
        if declared.output == "logits":
            return cls()
        if seen.call and output.max() <= 0 and seen.call[2].numel() == output.numel():
            name, result = seen.call[0], seen.call[2].reshape(output.shape)
            logs = result if name.startswith("log_") else result.log()
            if torch.allclose(logs, output, atol=1e-4):
                return cls("log_" + name.removeprefix("log_"), is_last=True)
        if output.min() < 0 or output.max() > 1:
            if declared.output == "probabilities":
                raise UsageError(
                    f'The model was declared with output="probabilities", but it gives values from '
                    f"{float(output.min()):.3g} to {float(output.max()):.3g}."
                )
            return cls()
        is_like = seen.call is not None and seen.call[2].numel() == output.numel()
        if seen.call and is_like and torch.equal(seen.call[2].reshape(output.shape), output):
            return cls(seen.call[0], is_last=True)
        if output.shape[1] > 1 and ((output.float().sum(1) - 1).abs() < _rounding(output)).all():
            return cls("softmax")
        return cls("sigmoid" if is_like or declared.output else None)

    def undo(self, run: Callable[[], Tensor]) -> Tensor:
        """The B×n logits behind what ``run`` gives."""
        if self.name is None:
            return run()
        if self.is_last:
            with LastActivation() as seen:
                output = run()
            assert seen.call is not None
            return seen.call[1].reshape(output.shape)
        output = run()
        limits = torch.finfo(output.dtype)
        logs = output.clamp(min=limits.tiny).log()
        return logs if self.name == "softmax" else logs - (1 - output).clamp(min=limits.eps).log()


def _rounding(output: Tensor) -> float:
    return max(1e-5, 4 * torch.finfo(output.dtype).eps) if output.is_floating_point() else 0.0
