"""DeepLIFT's rules, applied to torch's functions rather than to modules.

Module hooks miss whatever a model does by a function call, such as a squeeze-and-excite product,
and go wrong when one module is used twice. Here the model first runs on the baseline, and the input
of each nonlinear call is recorded. It then runs on the input, and each such call's gradient is
replaced by a multiplier that carries the whole difference. Linear calls need no rule.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from xbottleneck.base.devices import widest_float
from xbottleneck.base.errors import NotApplicable
from xbottleneck.saliency.request import MOST_ERROR, is_rounded, of_target

_ELEMENTWISE = frozenset(
    {"relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"}
    | {"hardswish", "hardsigmoid", "hardtanh", "sigmoid", "tanh", "softplus", "exp", "abs"}
    | {"clamp", "clamp_min", "clamp_max", "clip", "square"}
)
_PRODUCTS = frozenset({"mul", "multiply", "rmul", "imul"})
_POOLS = frozenset({"max_pool2d", "adaptive_max_pool2d"})
_NO_RULE = frozenset(
    {"layer_norm", "group_norm", "rms_norm", "instance_norm"}
    | {"scaled_dot_product_attention", "multi_head_attention_forward"}
)
_INSTEAD = 'Use "libragrad", "integrated_gradients" or "lime"'
_SMALLEST = 1e-7


class _Multiplied(torch.autograd.Function):
    """Gives a value, with a gradient of ``multiplier`` for ``source``."""

    @staticmethod
    def forward(context: Any, source: Tensor, value: Tensor, multiplier: Tensor) -> Tensor:
        context.multiplier, context.shape = multiplier, source.shape
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (gradient * context.multiplier).sum_to_size(context.shape), None, None


def _varies(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _log_mean(a: Tensor, b: Tensor) -> Tensor:
    """log((eᵃ − eᵇ) / (a − b)), without overflow."""
    gap = (a - b).abs().clamp(min=torch.finfo(a.dtype).tiny)
    return torch.maximum(a, b) + (-torch.expm1(-gap) / gap).log()


class _Rules(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_recording = True
        self._recorded: deque[Tensor] = deque()

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options, full = dict(options or {}), getattr(function, "__name__", "")
        name, first = full.strip("_"), arguments[0] if arguments else None
        if not _varies(first) and name != "lerp":
            return function(*arguments, **options)
        assert isinstance(first, Tensor)
        if name in _NO_RULE:
            raise NotApplicable(f"DeepLIFT has no rule for this model's {name}. {_INSTEAD}")
        rest, in_place = arguments[1:], name == "imul" or full == f"{name}_"
        if name in _ELEMENTWISE and not any(map(_varies, rest)):
            in_place = in_place or bool(options.get("inplace"))
            result = self._rescale(lambda t: function(t.clone(), *rest, **options), first)
        elif name in _PRODUCTS and _varies(rest[0]):
            result = self._product(first, rest[0])
        elif name == "lerp" and len(rest) == 2:
            result = first + self._product(rest[0] - first, rest[1])
        elif name == "softmax":
            result = self._softmax(first, rest[0] if rest else options["dim"])
        elif name in _POOLS and not options.pop("return_indices", False):
            pool = getattr(functional, f"{name}_with_indices")
            result = self._max_pool(lambda t: pool(t, *rest, **options), first)
        else:
            return function(*arguments, **options)
        return first.copy_(result) if in_place else result

    def _at_baseline(self, tensor: Tensor) -> Tensor | None:
        """This tensor's value in the baseline's pass, or None during that pass."""
        if self.is_recording:
            self._recorded.append(tensor.detach().clone())
            return None
        if not self._recorded or self._recorded[0].shape != tensor.shape:
            raise NotApplicable("the model takes another path for the baseline than for the input")
        return self._recorded.popleft()

    def _rescale(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        base, plain = self._at_baseline(x), x.detach().requires_grad_()
        y = function(plain)
        if base is None:
            return _Multiplied.apply(x, y.detach(), 1)
        (slope,) = torch.autograd.grad(y, plain, torch.ones_like(y))
        y, run = y.detach(), x.detach() - base
        # Across a tiny run the quotient is rounding noise, and the slope is as good.
        is_long = run.abs() > (2 * torch.finfo(x.dtype).eps * base.abs()).clamp(min=_SMALLEST)
        return _Multiplied.apply(x, y, ((y - function(base)) / run).where(is_long, slope))

    def _product(self, a: Any, b: Any) -> Tensor:
        """Each factor's change counts at the other's midpoint, which is its Shapley value."""
        if not (_varies(a) and _varies(b)):
            return a * b
        base_a, base_b = self._at_baseline(a), self._at_baseline(b)
        if base_a is None or base_b is None:
            return a.detach() * b
        y = a.detach() * b.detach()
        through_a = _Multiplied.apply(a, y, (b.detach() + base_b) / 2)
        return through_a + _Multiplied.apply(b, torch.zeros_like(y), (a.detach() + base_a) / 2)

    def _softmax(self, x: Tensor, dim: int) -> Tensor:
        """The rule for a softmax, written as exp(x − logsumexp x)."""
        base, y = self._at_baseline(x), x.detach().to(widest_float(x.device))
        total = y.logsumexp(dim, keepdim=True)
        slopes = y.softmax(dim)
        if base is not None:
            # With L the logarithmic mean, Δ log Σ eˣ = Σ L(eˣ, eˣ′) Δx / L(Σ eˣ, Σ eˣ′), exactly.
            base = base.to(y)
            whole = _log_mean(total, base.logsumexp(dim, keepdim=True))
            slopes = (_log_mean(y, base) - whole).exp()
        spread = (x * slopes.to(x.dtype)).sum(dim, keepdim=True)
        return self._rescale(torch.exp, x - _Multiplied.apply(spread, total.to(x.dtype), 1))

    def _max_pool(self, pool: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        """A window's change goes to the cell that holds the higher of its two maxima."""
        base, (y, places) = self._at_baseline(x), pool(x.detach())
        if base is None:
            return _Multiplied.apply(
                x.flatten(-2).gather(-1, places.flatten(-2)).view(y.shape), y, 1
            )
        base_y, base_places = pool(base)
        chosen = places.where(y >= base_y, base_places).flatten(-2)
        cell, base_cell = (t.flatten(-2).gather(-1, chosen).view(y.shape) for t in (x, base))
        run = cell.detach() - base_cell
        return _Multiplied.apply(cell, y, ((y - base_y) / run).where(run != 0, 1.0))


def deeplift(
    score: Callable[[Tensor], Tensor], x: Tensor, baseline: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    """B×C×H×W attributions, and the B changes in the score that they should sum to."""
    rules, inputs = _Rules(), x.detach().requires_grad_()
    with torch.enable_grad():
        with rules:
            before = score(baseline.detach().requires_grad_()).detach()
            rules.is_recording = False
            after = score(inputs)
        (multipliers,) = torch.autograd.grad(of_target(after, target).sum(), inputs)
    values = multipliers * (x - baseline)
    after, before = of_target(after.detach(), target), of_target(before, target)
    # The rules are exact, so in full precision an error means a nonlinear call without a rule.
    misses = (values.flatten(1).sum(1) - (after - before)).abs()
    if not is_rounded(x) and (misses > MOST_ERROR * (after.abs() + before.abs())).any():
        raise NotApplicable(f"DeepLIFT has no rule for some step of this model. {_INSTEAD}")
    return values, after - before
