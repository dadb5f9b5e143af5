"""What one pass of the user's own ``forward`` shows about how its parts are joined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.backbone.declaration import Declaration
from xbottleneck.backbone.hooks import hooked
from xbottleneck.backbone.outputs import Activation, LastActivation, as_vectors


@dataclass(frozen=True)
class Wiring:
    """The core is the model from a known library that the user's model holds, or is.

    Attributes:
        output_count: The length of the output.
        activation: What turned the logits into it.
        last_layer: The name of the layer that makes the logits from a vector, if one does.
        core_layer: Likewise for the core's own output, if the core is called.
        calls_core: Whether it is called as a whole.
        equals_core: Whether the output, or the logits behind it, is the core's output.
        follows_core: Whether that is so, give or take a scale and a shift.
        core_passes: How many times each image enters the core.
    """

    output_count: int
    activation: Activation
    last_layer: str | None
    core_layer: str | None
    calls_core: bool
    equals_core: bool
    follows_core: bool
    core_passes: float


def trace_wiring(
    net: nn.Module,
    core: nn.Module,
    run: Callable[[], Tensor],
    declared: Declaration,
    is_stock: bool,
) -> Wiring:
    """``run`` calls ``net``, and gives its output as B×n. ``is_stock`` is as in `Source`."""
    names = {module: name for name, module in hookable(net)}
    convolutions = {module for module in core.modules() if isinstance(module, nn.Conv2d)}
    layers: list[tuple[str, Tensor]] = []
    rows: dict[nn.Module, int] = {}
    of_core: list[Any] = []

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if module is core:
            of_core.append(output)
        if module in convolutions:
            rows[module] = rows.get(module, 0) + len(output)
        is_vector = inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim == 2
        if is_vector and isinstance(output, Tensor) and _has_linear(module):
            layers.append((names[module], output.clone()))

    with hooked(names, note), LastActivation() as seen:
        output = run()
    activation = Activation.of(output, seen, declared)
    logits = seen.call[1].reshape(output.shape) if seen.call and activation.is_last else output
    own = as_vectors(of_core[0], len(output)) if len(of_core) == 1 else None
    # A subclass's own forward hides what the library's would have given.
    own = (logits if is_stock else None) if core is net else own

    def maker(result: Tensor | None) -> str | None:
        found = (name for name, made in layers if result is not None and torch.equal(made, result))
        return next(found, None)

    return Wiring(
        output_count=output.shape[1],
        activation=activation,
        last_layer=maker(logits),
        core_layer=maker(own),
        calls_core=own is not None,
        equals_core=own is not None and (torch.equal(logits, own) or torch.equal(output, own)),
        follows_core=own is not None and (_follows(logits, own) or _follows(output, own)),
        core_passes=next(iter(rows.values()), len(output)) / len(output),
    )


def hookable(net: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Its modules by name, but for TorchScript's, which take no hooks."""
    modules = net.named_modules(prefix=prefix)
    return [(name, part) for name, part in modules if not isinstance(part, torch.jit.ScriptModule)]


def _has_linear(module: nn.Module) -> bool:
    """A linear layer, or one that adds to it, as LoRA's does."""
    return any(isinstance(part, nn.Linear) for part in module.modules())


def _follows(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    centred = [(one - one.mean(1, keepdim=True)).float() for one in (ours, theirs)]
    return torch.equal(ours, theirs) or bool(
        (torch.cosine_similarity(centred[0], centred[1]) > 0.9999).all()
    )
