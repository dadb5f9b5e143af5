"""Finding the last place in any model where features still have a position that matters."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.backbone import families

_MOST_PREFIX_TOKENS = 16


@dataclass(frozen=True)
class Tap:
    """Where to read a spatial map.

    Attributes:
        module: The name of the module whose output it is; None for ``forward_features``.
        call: Which of that module's calls, since models reuse activation modules.
        layout: ``"NCHW"``, ``"NHWC"`` or ``"NLC"`` (tokens, with the patches last).
        grid: The map's height and width.
    """

    module: str | None
    call: int
    layout: str
    grid: tuple[int, int]

    def as_map(self, output: Tensor) -> Tensor:
        """The module's output, or its gradient, as B×C×H×W."""
        if self.layout == "NLC":
            output = output[:, -self.grid[0] * self.grid[1] :].unflatten(1, self.grid)
        return output if self.layout == "NCHW" else output.permute(0, 3, 1, 2)


def run_tapped(
    net: Any, tap: Tap, x: Tensor, swap: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Run the model with the tapped output passed through ``swap``.

    Returns the embedding, and what ``swap`` gave.
    """
    if tap.module is None:
        tapped = swap(families.final_features(net, x))
        return net.forward_head(tapped.clone(), pre_logits=True), tapped
    outputs: list[Any] = []

    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        outputs.append(swap(output) if len(outputs) == tap.call else None)
        # The next layer may work in place.
        return None if outputs[-1] is None else outputs[-1].clone()

    with net.get_submodule(tap.module).register_forward_hook(hook):
        return families.embedding(net, x).flatten(1), outputs[tap.call]


def find_tap(net: nn.Module, x: Tensor) -> Tap | None:
    """The last map, larger than 1×1, that the embedding depends on; None if there is none.

    Class-token transformers ignore their final patch tokens, and a small input can end at 1×1, so
    candidates are tried by their gradient rather than by family name.
    """
    with torch.inference_mode(False), torch.enable_grad():
        x = x[:1].detach().clone().requires_grad_()
        grid = _last_grid(net, x)
        with _recording(net) as outputs:
            if families.is_timm(net):
                features = families.final_features(net, x)
                embedding = net.forward_head(features, pre_logits=True)  # type: ignore[operator]
            else:
                features, embedding = None, net(x)
        if not embedding.requires_grad:
            return None
        # A plain sum would be constant after a LayerNorm, and have no gradient.
        score = (embedding * families.probe_input(embedding.shape[1:]).to(embedding)).sum()
        for tap, output in _candidates(net, features, outputs, grid):
            if output.requires_grad and tap.grid[0] * tap.grid[1] > 1:
                (gradient,) = torch.autograd.grad(
                    score, output, retain_graph=True, allow_unused=True
                )
                if gradient is not None and tap.as_map(gradient).any():
                    return tap
    return None


_Output = tuple[str | None, int, Tensor]


@contextmanager
def _recording(net: nn.Module) -> Iterator[list[_Output]]:
    """Collect every module's output that could be a map, in the order that they finish."""
    outputs: list[_Output] = []
    calls: Counter[str] = Counter()

    def recorder(name: str) -> Callable[..., None]:
        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == 1:
                outputs.append((name, calls[name], output))
            calls[name] += 1

        return hook

    with ExitStack() as stack:
        for name, module in net.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(recorder(name)))
        yield outputs


def _last_grid(net: Any, x: Tensor) -> tuple[int, int] | None:
    """The grid of the last stage, as timm reports it, or else of the last convolution."""
    with torch.no_grad():
        try:
            last = net.forward_intermediates(x, indices=1, intermediates_only=True)[-1]
        except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError):
            with _recording(net) as outputs:
                families.embedding(net, x)
            maps = (o for name, _, o in reversed(outputs) if _is(net, name, nn.Conv2d))
            last = next(maps, None)
    return None if last is None or last.ndim != 4 else (last.shape[2], last.shape[3])


def _is(net: nn.Module, name: str | None, kind: type) -> bool:
    return name is not None and isinstance(net.get_submodule(name), kind)


def _candidates(
    net: nn.Module, features: Any, outputs: list[_Output], grid: tuple[int, int] | None
) -> Iterator[tuple[Tap, Tensor]]:
    channels_last = str(getattr(net, "output_fmt", "")).endswith("NHWC")
    stages = {stage["module"] for stage in getattr(net, "feature_info", [])}
    final: list[_Output] = [(None, 0, features)] if isinstance(features, Tensor) else []
    backwards = outputs[::-1]
    tokens = [o for o in backwards if o[2].ndim == 3 and _is_norm(net, o[0])]
    stage_maps = [o for o in backwards if o[2].ndim == 4 and o[0] in stages]
    any_maps = [o for o in backwards if o[2].ndim == 4]
    ends_in_map = bool(final) and features.ndim == 4
    # The last stage outranks token-shaped norms, which may be a state-space model's hidden states.
    earlier = stage_maps + tokens if ends_in_map else stage_maps[:1] + tokens + stage_maps[1:]
    for name, call, output in final + earlier + any_maps:
        if output.ndim == 4:
            nhwc = channels_last and not _is(net, name, nn.Conv2d)
            height, width = output.shape[1:3] if nhwc else output.shape[2:]
            yield Tap(name, call, "NHWC" if nhwc else "NCHW", (height, width)), output
        elif grid and 0 <= output.shape[1] - grid[0] * grid[1] <= _MOST_PREFIX_TOKENS:
            yield Tap(name, call, "NLC", grid), output


def _is_norm(net: nn.Module, name: str | None) -> bool:
    return name is not None and "Norm" in type(net.get_submodule(name)).__name__
