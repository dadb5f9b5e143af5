"""The balanced backward pass of LibraGrad (Mehri et al., 2025), as rules on torch's functions.

The forward pass gives what it always does. In the backward pass, whatever only scales a signal is
held fixed: attention weights, a norm's denominator, the gate of an activation. The model is then
linear in its input and its biases, so gradient × input and gradient × bias sum to the output.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

Function = Callable[..., Any]

# Each of these is its input times a gate. ReLU needs no rule, since its gradient is that gate.
_ACTIVATIONS = frozenset(
    {"gelu", "silu", "mish", "hardswish", "elu", "selu", "celu", "relu6", "hardtanh", "square"}
)
# The output of these is held fixed where it multiplies a signal, and keeps its gradient elsewhere.
_GATES = frozenset(
    {"softmax", "sigmoid", "hardsigmoid", "tanh", "erf", "exp", "softplus", "sqrt", "rsqrt"}
    | {"reciprocal", "rdiv", "norm", "linalg_vector_norm", "linalg_norm", "std", "var"}
)
# These keep their gradient, and their tangent's intercept counts as a bias.
_TANGENTS = _GATES | {"log", "log1p", "logit", "log_softmax", "clamp", "clamp_min", "clip"}
_MIXING = frozenset({"matmul", "bmm", "mm", "einsum"})
_PRODUCTS = _MIXING | {"mul", "multiply"}
_QUOTIENTS = frozenset({"div", "truediv", "divide", "true_divide"})
_SUMS = frozenset({"add", "sub", "rsub", "cat", "concat", "concatenate", "stack"})
_LAYERS = frozenset({"linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d"})
_NORMS = frozenset({"layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm"})
_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}


def _varies(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def signals_in(values: Any) -> list[Tensor]:
    """Return the tensors that depend on the input, among nested arguments or results."""
    return list(filter(_varies, tree_leaves(values)))


def _held(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, values)


def _with_gradient(value: Tensor, linear: Tensor) -> Tensor:
    """Return the value of ``value``, with the gradient of ``linear``."""
    return value + (linear - linear.detach()).to(value.dtype)


def _named(function: Function, arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **options)
    bound.apply_defaults()
    return bound.arguments


class Attended(NamedTuple):
    """One call of fused attention, and the residual sum that its output goes into."""

    arguments: Sequence[Any]
    options: dict[str, Any]
    output: Tensor
    total: Tensor


class Balanced(TorchFunctionMode):
    """Inside ``with Balanced():``, this thread's torch calls get balanced gradients.

    Args:
        biases: Track the biases too, at a small cost.

    Attributes:
        one: A scalar 1. With ``biases``, it multiplies every constant that is added to a signal,
            so an output's gradient with respect to it is the sum of all the bias terms.
        sums: Every sum of two signals of the same shape. In most models, the residual stream.
        has_attention: Whether any attention ran.
    """

    def __init__(self, biases: bool = False) -> None:
        super().__init__()
        self.one = torch.ones((), requires_grad=biases)
        self.sums: list[Tensor] = []
        self.has_attention = False
        self.attended: list[Attended] = []
        self._attending: tuple[Any, Any, Tensor] | None = None
        self._is_gate = WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Function, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options, full = dict(options or {}), getattr(function, "__name__", "")
        signals = signals_in((arguments, options))
        if not signals or not torch.is_grad_enabled() or full in ("__get__", "__set__"):
            return function(*arguments, **options)
        if any(isinstance(one, nn.Parameter) for one in signals):  # a weight is not a signal
            arguments, options = tree_map_only(nn.Parameter, Tensor.detach, (arguments, options))
            return self.__torch_function__(function, types, arguments, options)
        if not arguments and "input" in options:
            arguments = (options.pop("input"),)
        name = full.strip("_")
        in_place = name in _AUGMENTED or full == f"{name}_" or bool(options.get("inplace"))
        name = _AUGMENTED.get(name, name)
        rule = self._rule(name, function, arguments)
        if rule is None:
            result = self.without_rule(function, arguments, options)
        elif in_place:
            options.pop("inplace", None)
            pure = getattr(functional, name, None) or getattr(torch, name)
            result = rule(name, pure, (arguments[0].clone(), *arguments[1:]), options)
            result = arguments[0].copy_(result)
        else:
            result = rule(name, function, arguments, options)
        is_gate = name in _GATES or all(map(self._is_gate.get, self._sources(name, signals)))
        if name == "add" and len(signals) == 2 and signals[0].shape == signals[1].shape:
            self.sums.append(result)
            self.attended += [Attended(*self._attending, result)] if self._attending else []
            self._attending = None
            result = result.clone()  # the next layer may work in place
        for one in signals_in(result):
            self._is_gate[one] = is_gate
        self.has_attention |= "attention" in name or (name in _MIXING and len(signals) > 1)
        return result

    @staticmethod
    def _sources(name: str, signals: list[Tensor]) -> list[Tensor]:
        """``gate.expand_as(x)`` takes only a shape or a type from ``x``."""
        return signals[:1] if name == "to" or name.endswith("_as") else signals

    def without_rule(self, function: Function, arguments: Sequence[Any], options: Any) -> Any:
        """Run a function that has no rule. It is assumed to be linear."""
        return function(*arguments, **options)

    def _rule(self, name: str, function: Function, arguments: Sequence[Any]) -> Function | None:
        if name == "pow" and not _varies(arguments[-1]):
            is_growing = torch.as_tensor(arguments[-1]).ge(1).all()
            return self._activation if is_growing else self._tangent
        if name in _NORMS:  # torch's own functions of these names take other arguments
            return self._norm if function is getattr(functional, name) else None
        families = (
            (_ACTIVATIONS, self._activation),
            (_TANGENTS, self._tangent),
            (_PRODUCTS, self._product),
            (_QUOTIENTS, self._quotient),
            (_SUMS, self._sum),
            (_LAYERS, self._layer),
        )
        own = getattr(self, f"_rule_{name}", None)
        return next((rule for names, rule in families if name in names), own)

    def _bias(self, value: Any) -> Any:
        if value is None or _varies(value) or not self.one.requires_grad:
            return value
        return value * self.one

    def _activation(self, name: str, function: Function, arguments: Any, options: Any) -> Tensor:
        x, plain = arguments[0], arguments[0].detach()
        y = function(plain, *arguments[1:], **options)
        return _with_gradient(y, x * (y / plain).nan_to_num(0, 0, 0))

    def _tangent(self, name: str, function: Function, arguments: Any, options: Any) -> Tensor:
        x, *rest = arguments
        if not self.one.requires_grad:
            return function(x, *rest, **options)
        shifted = x - x.detach().nan_to_num(0, 0, 0) * (self.one - 1)
        return function(shifted, *rest, **options) * self.one

    def _product(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        """Hold the gates fixed, and share the gradient equally among the other factors."""
        factors = signals_in((arguments, options))
        count = sum(not self._is_gate.get(one) for one in factors)
        if count:
            arguments, options = tree_map_only(
                Tensor, lambda t: t.detach() if self._is_gate.get(t) else t, (arguments, options)
            )
        y, count = function(*arguments, **options), count or len(factors)
        return y if count == 1 else _with_gradient(y.detach(), y / count)

    def _quotient(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        return function(arguments[0], *_held(arguments[1:]), **_held(options))

    def _sum(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        if arguments and isinstance(arguments[0], list | tuple):
            return function(list(map(self._bias, arguments[0])), *arguments[1:], **options)
        return function(*map(self._bias, arguments), **options)

    def _layer(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        if _varies(arguments[0]):  # a weight that was computed from the input only scales it
            arguments = (arguments[0], *_held(arguments[1:2]), *arguments[2:])
        if "bias" in options:
            options["bias"] = self._bias(options["bias"])
        return function(*arguments[:2], *map(self._bias, arguments[2:3]), *arguments[3:], **options)

    def _norm(self, name: str, function: Function, arguments: Any, options: Any) -> Tensor:
        y = function(*_held(arguments), **_held(options))
        given = _named(getattr(functional, name), arguments, options)
        x, weight, bias = given["input"], given["weight"], given.get("bias")
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        eps = torch.finfo(y.dtype).eps if given["eps"] is None else given["eps"]
        if "normalized_shape" in given:
            shape = torch.Size(given["normalized_shape"])
            groups = x.flatten(-len(shape))
        else:
            shape = torch.Size([-1] + [1] * (x.ndim - 2))
            groups = x.reshape(len(x), given.get("num_groups", x.shape[1]), -1)
        if given.get("running_mean") is not None and not given.get("use_input_stats"):
            centred = groups - self._bias(given["running_mean"][:, None])
            variance = given["running_var"][:, None]
        else:
            over = (0, 2) if name == "batch_norm" else (-1,)
            centred = groups if name == "rms_norm" else groups - groups.mean(over, keepdim=True)
            variance = centred.detach().square().mean(over, keepdim=True)
        linear = (centred * (variance + eps).rsqrt()).reshape(x.shape)
        linear = linear if weight is None else linear * weight.view(shape)
        return _with_gradient(y, linear if bias is None else linear + self._bias(bias.view(shape)))

    def _rule_normalize(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        given = _named(function, arguments, options)
        length = given["input"].detach().norm(given["p"], given["dim"], keepdim=True)
        return given["input"] / length.clamp(min=given["eps"])

    def _rule_glu(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        given = _named(function, arguments, options)
        signal, gate = given["input"].chunk(2, given["dim"])
        return signal * gate.detach().sigmoid()

    def _rule_addcmul(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        product = self._product(name, torch.mul, arguments[1:], {}) * options.get("value", 1)
        return _with_gradient(
            function(*_held(arguments), **options), self._bias(arguments[0]) + self._bias(product)
        )

    def _rule_lerp(self, name: str, function: Function, arguments: Any, options: Any) -> Any:
        start, end, weight = arguments
        if not (_varies(start) or _varies(end)):
            return self._bias(start) + weight * (end - start)
        return function(self._bias(start), self._bias(end), _held(weight))

    def _rule_scaled_dot_product_attention(
        self, name: str, function: Function, arguments: Any, options: Any
    ) -> Any:
        held = {key: one if key == "value" else _held(one) for key, one in options.items()}
        output = function(*_held(arguments[:2]), *arguments[2:3], *_held(arguments[3:]), **held)
        self._attending = _held(arguments), _held(options), output
        return output

    def _rule_multi_head_attention_forward(
        self, name: str, function: Function, arguments: Any, options: Any
    ) -> Any:
        """The rule for `nn.MultiheadAttention`, whose inner calls a function mode cannot see."""
        given = _named(function, arguments, options)
        given |= {key: _held(given[key]) for key in ("query", "key", "attn_mask")}
        given |= {key: self._bias(given[key]) for key in ("bias_v", "out_proj_bias")}
        if given["in_proj_bias"] is not None:
            *held, of_values = given["in_proj_bias"].chunk(3)
            given["in_proj_bias"] = torch.cat([*held, self._bias(of_values)])
        return function(**given)
