"""Tracing what the user's ``forward`` does to the input and output of a library's model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xbottleneck.base.errors import UsageError
from xbottleneck.models.declaration import Declaration
from xbottleneck.models.probing import hooked, same_output

SIGMOIDS = ("sigmoid", "log_sigmoid")
_ACTIVATIONS = {name: name for name in (*SIGMOIDS, "softmax", "log_softmax")} | {"expit": "sigmoid"}
# The keys under which transformers, and modules in its style, return logits or an embedding.
_KEYS = ("logits", "pooler_output")

_LEVELS = (0.25, 0.75)
# Two points, as fractions of the height and width. Any flip, rotation or crop moves one of them.
_POINTS = ((0.125, 0.875), (0.875, 0.25))
_MOST_SHIFT = 0.03


def as_vectors(output: Any, batch: int) -> Tensor | None:
    """Extract one vector for each input, as B×n. Return None if there are none or several."""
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
    """Records the name, the input and the result of the last sigmoid or softmax that runs."""

    call: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (name := _ACTIVATIONS.get(getattr(func, "__name__", ""))):
            self.call = name, args[0], result
        return result


@dataclass(frozen=True)
class Activation:
    """The function that turns a model's logits into its output.

    Attributes:
        name: ``"sigmoid"``, ``"softmax"``, ``"log_sigmoid"``, ``"log_softmax"`` or None.
        is_last: Whether it is the last operation. Its input is then read directly, which is exact
            even where a probability has been rounded to 0 or 1.
    """

    name: str | None = None
    is_last: bool = False

    @classmethod
    def of(cls, output: Tensor, seen: LastActivation, declared: Declaration) -> "Activation":
        """Identify the activation from one pass's B×n output and the calls that were seen."""
        if declared.output in ("logits", "features"):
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
        """Call ``run``, and return the B×n logits behind its output."""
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


class _ArrivedError(Exception):
    """Ends a pass early."""


def entering(net: nn.Module, core: nn.Module, x: Tensor) -> Tensor | None:
    """Run ``net``, and return the input of the first convolution of ``core``, if one runs."""
    seen: list[Tensor] = []

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        seen.append(inputs[0])
        raise _ArrivedError

    convolutions = [part for _, part in hookable(core) if isinstance(part, nn.Conv2d)]
    if convolutions:
        with hooked(convolutions, stop, before=True), suppress(_ArrivedError):
            net(x)
    return seen[0] if seen else None


def is_passed_on(net: nn.Module, core: nn.Module, x: Tensor) -> bool:
    """Whether ``net`` passes ``x`` to its core unchanged."""
    if core is net:
        return False
    with torch.no_grad(), suppress(AssertionError, RuntimeError, ValueError):
        held, bare = entering(net, core, x), entering(core, core, x)
        return held is None or (bare is not None and same_output(held, bare))
    return False


def pixel_range(net: nn.Module, like: Tensor) -> float | None:
    """Return 1 or 255 if the model itself normalises pixels of that range, or else None."""
    centres = []
    for level in _LEVELS:
        with torch.no_grad():
            if (seen := entering(net, net, torch.full_like(like, level))) is None:
                return None
        centres.append(_central_pixels(seen)[0])
    low, high = centres
    std = (_LEVELS[1] - _LEVELS[0]) / (high - low)
    mean = _LEVELS[0] - low * std
    for top in (1.0, 255.0):
        is_shifted = _within(mean / top, 0.1, 0.9)
        is_standardised = is_shifted and (_within(std / top, 0.02, 0.6) or _within(std, 0.98, 1.02))
        is_only_scaled = top > 1 and _within(std / top, 0.98, 1.02) and _within(mean, -0.5, 0.5)
        if is_standardised or is_only_scaled:
            return top
    return None


class _FirstConvolution(TorchDispatchMode):
    """Records the input of the first convolution. Unlike a hook, it sees inside TorchScript."""

    given: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.given is None and "convolution" in func.__name__:
            self.given = args[0].clone()
        return func(*args, **(kwargs or {}))


def inner_statistics(net: nn.Module, like: Tensor) -> tuple[Tensor, Tensor] | None:
    """Measure the mean and standard deviation with which a model normalises its own input.

    They are inferred from what reaches the first convolution for a few flat colours. The result is
    None unless the model applies the same scale and shift to all of those colours.
    """
    channels, (low, high) = like.shape[1], _LEVELS
    steps = torch.cat([torch.zeros(1, channels), torch.eye(channels), torch.ones(1, channels) / 2])
    x = (low + (high - low) * steps).to(like)[..., None, None].repeat(1, 1, *like.shape[2:])
    with torch.no_grad(), _FirstConvolution() as first:
        net(x)
    if (given := first.given) is None or given.ndim != 4 or len(given) != len(x):
        return None
    seen = _central_pixels(given)
    changes, halfway = seen[1:-1] - seen[0], seen[-1] - seen[0]
    if not (changes.abs().amax(1) > 0).all() or not same_output(halfway, changes.sum(0) / 2, 0.05):
        return None
    slopes = changes.T / (high - low)
    offset = seen[0] - low * slopes.sum(1)
    return -(slopes.pinverse() @ offset).float(), 1 / slopes.abs().amax(0).float()


def _central_pixels(x: Tensor) -> Tensor:
    return x[:, :, x.shape[2] // 2, x.shape[3] // 2].cpu().double()


def _within(values: Tensor, least: float, most: float) -> bool:
    return bool(((values >= least) & (values <= most)).all())


def keeps_places(net: nn.Module, core: nn.Module, x: Tensor) -> bool:
    """Whether the core sees the whole image, possibly resized, but not flipped or rotated."""
    seen = None if is_passed_on(net, core, x) else entering(net, core, x)
    if seen is None:
        return True
    for point in _POINTS:
        row, column = (int(share * side) for share, side in zip(point, seen.shape[2:], strict=True))
        (gradient,) = torch.autograd.grad(seen[0, :, row, column].sum(), x, retain_graph=True)
        found = _centre(gradient[0].abs().sum(0).float())
        sides = [min(pair) for pair in zip(seen.shape[2:], x.shape[2:], strict=True)]
        gaps = zip(found, point, sides, strict=True)
        if not all(abs(got - wanted) <= _MOST_SHIFT + 1 / side for got, wanted, side in gaps):
            return False
    return True


def _centre(mass: Tensor) -> Sequence[float]:
    """Return the centre of mass of H×W weights, as fractions of the height and the width."""
    totals = mass.sum(1), mass.sum(0)
    places = [(torch.arange(len(one), device=one.device) + 0.5) / len(one) for one in totals]
    return [float(one @ at / one.sum()) for one, at in zip(totals, places, strict=True)]


@dataclass(frozen=True, eq=False)
class Wiring:
    """What one traced pass shows about a model. Its core is as in `Source`.

    Attributes:
        output: The B×n output of the pass.
        activation: The function that turned the logits into the output.
        last_layer: The name of the layer that turns a vector into the logits, if there is one.
        features: The name of the last layer with weights, if ``has_last_layer`` is true and the
            layer has fewer outputs than inputs.
        has_last_layer: Whether the logits are that layer's output, perhaps pooled or scaled.
        core_layer: The name of the layer that gives the core's own output, if the core is called.
        calls_core: Whether the core is called as a whole.
        equals_core: Whether the output or the logits equal the core's output.
        follows_core: Whether they equal it up to a scale and a shift.
        core_passes: How many times each image enters the core.
    """

    output: Tensor
    activation: Activation
    last_layer: str | None
    features: str | None
    has_last_layer: bool
    core_layer: str | None
    calls_core: bool
    equals_core: bool
    follows_core: bool
    core_passes: float

    @property
    def output_count(self) -> int:
        return self.output.shape[1]


def trace_wiring(
    net: nn.Module,
    core: nn.Module,
    run: Callable[[], Tensor],
    declared: Declaration,
    is_stock: bool,
) -> Wiring:
    """Trace ``run``, which calls ``net`` and returns B×n. ``is_stock`` is as in `Source`."""
    names = {module: name for name, module in hookable(net)}
    convolutions = {module for module in core.modules() if isinstance(module, nn.Conv2d)}
    layers: list[tuple[str, Tensor]] = []
    weighted: list[tuple[str, Tensor, Tensor]] = []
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
        if inputs and isinstance(module, nn.Linear | nn.Conv2d):
            weighted.append((names[module], pooled(inputs[0]), pooled(output).clone()))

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

    last, given, made = weighted[-1] if weighted else (None, output, output)
    has_last_layer = last is not None and made.ndim == 2 and _is_rescaled(logits, made)
    # A model that is one layer has no features before it.
    narrows = has_last_layer and len(weighted) > 1 and given.shape[1] > made.shape[1]
    return Wiring(
        output=output,
        activation=activation,
        last_layer=maker(logits),
        features=last if narrows else None,
        has_last_layer=has_last_layer,
        core_layer=maker(own),
        calls_core=own is not None,
        equals_core=own is not None and (torch.equal(logits, own) or torch.equal(output, own)),
        follows_core=own is not None and (_follows(logits, own) or _follows(output, own)),
        core_passes=next(iter(rows.values()), len(output)) / len(output),
    )


def hookable(net: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """List the named submodules, except those in TorchScript, which take no hooks."""
    modules = net.named_modules(prefix=prefix)
    return [(name, part) for name, part in modules if not isinstance(part, torch.jit.ScriptModule)]


def _has_linear(module: nn.Module) -> bool:
    """Whether a module is a linear layer or contains one, as a LoRA layer does."""
    return any(isinstance(part, nn.Linear) for part in module.modules())


def pooled(features: Tensor) -> Tensor:
    """Average a B×C×H×W map to B×C. Any other tensor is returned unchanged."""
    return features.mean((2, 3)) if features.ndim == 4 else features


def _is_rescaled(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool((torch.cosine_similarity(ours.float(), theirs.float()) > 0.9999).all())


def _follows(ours: Tensor, theirs: Tensor) -> bool:
    centred = (one - one.mean(1, keepdim=True) for one in (ours, theirs))
    return torch.equal(ours, theirs) or _is_rescaled(*centred)
