"""Finding the last place in any model where features still have a position that matters."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.sources.plain import Source

_MOST_PREFIX_TOKENS = 16
_USABLE_PLACES = 9


@dataclass(frozen=True)
class Tap:
    """Where to read a spatial map.

    Attributes:
        module: The name of the module whose output it is; None for ``forward_features``.
        call: Which of that module's calls, since models reuse activation modules.
        layout: ``"NCHW"``, ``"NHWC"`` or ``"NLC"`` (tokens, with the patches last).
        grid: The map's height and width.
        earlier: In a class-token model, the same module in the later half of the blocks before it.
            The class token gathers evidence in each of them, and on a pretrained ViT-B the last
            block alone points at the object no more often than chance.
    """

    module: str | None
    call: int
    layout: str
    grid: tuple[int, int]
    earlier: tuple[str, ...] = ()

    def as_map(self, output: Tensor) -> Tensor:
        """The module's output, or its gradient, as B×C×H×W."""
        if self.layout == "NLC":
            output = output[:, -self.grid[0] * self.grid[1] :].unflatten(1, self.grid)
        return output if self.layout == "NCHW" else output.permute(0, 3, 1, 2)


def run_tapped(
    source: Source, tap: Tap, x: Tensor, cut: bool = False, own_logits: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """The embedding, and the outputs of the tap's earlier modules and then of its own.

    With ``cut``, the graph starts at the first of those outputs, so that they have gradients even
    in a frozen model and nothing before them is kept. With ``own_logits``, the model's own output
    comes in place of the embedding.
    """
    tapped: list[Tensor] = []

    def keep(output: Tensor) -> Tensor:
        tapped.append(output.detach().requires_grad_() if cut and not tapped else output)
        return tapped[-1].clone()  # the next layer may work in place

    if tap.module is None:
        return source.run_head(keep(source.final_features(x)), own_logits).flatten(1), tapped
    calls: Counter[nn.Module] = Counter()

    def hook(module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        calls[module] += 1
        return keep(output) if calls[module] == tap.call + 1 else None

    with ExitStack() as stack:
        for name in (*tap.earlier, tap.module):
            stack.enter_context(source.net.get_submodule(name).register_forward_hook(hook))
        return source.run(x, own_logits).flatten(1), tapped


def find_tap(source: Source, x: Tensor) -> Tap | None:
    """The last map that the embedding depends on, 3×3 or more if possible; None if there is none.

    Class-token transformers ignore their final patch tokens, and a small input can end at 1×1, so
    candidates are tried by their gradient rather than by family name.
    """
    with torch.inference_mode(False), torch.enable_grad():
        x = x[:1].detach().clone().requires_grad_()
        grid = _last_grid(source, x)
        with _recording(source.net) as outputs:
            features = source.final_features(x)
            embedding = (
                source.run(x, False) if features is None else source.run_head(features, False)
            )
        if not embedding.requires_grad:
            return None
        # A plain sum would be constant after a LayerNorm, and have no gradient.
        score = (embedding * probe_input(embedding.shape[1:]).to(embedding)).sum()
        candidates = _candidates(source, features, outputs, grid)
        for tap, output in sorted(candidates, key=lambda c: math.prod(c[0].grid) < _USABLE_PLACES):
            if output.requires_grad and math.prod(tap.grid) > 1:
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


def _last_grid(source: Source, x: Tensor) -> tuple[int, int] | None:
    """The grid of the last stage, as its library reports it, or else of the last convolution."""
    with torch.no_grad():
        if (last := source.last_stage(x)) is None:
            with _recording(source.net) as outputs:
                source.run(x, False)
            maps = (o for name, _, o in reversed(outputs) if _is(source.net, name, nn.Conv2d))
            last = next(maps, None)
    return None if last is None or last.ndim != 4 else (last.shape[2], last.shape[3])


def _is(net: nn.Module, name: str | None, kind: type) -> bool:
    return name is not None and isinstance(net.get_submodule(name), kind)


def _candidates(
    source: Source, features: Any, outputs: list[_Output], grid: tuple[int, int] | None
) -> Iterator[tuple[Tap, Tensor]]:
    net = source.net
    final: list[_Output] = [(None, 0, features)] if isinstance(features, Tensor) else []
    backwards = outputs[::-1]
    # In order of execution, so that a map outranks the hidden states of an earlier state-space
    # layer, which can pass for tokens.
    norms = [
        o for o in backwards if _is_norm(net, o[0]) and (o[2].ndim == 3 or o[2].shape[2:] == grid)
    ]
    any_maps = [o for o in backwards if o[2].ndim == 4]
    stage_maps = [o for o in any_maps if o[0] in source.stages]
    earlier = stage_maps + norms if final and features.ndim == 4 else norms + stage_maps
    if not source.is_known:
        earlier = []
    for name, call, output in final + earlier + any_maps:
        if output.ndim == 4:
            nhwc = source.is_channels_last and not _is(net, name, nn.Conv2d)
            height, width = output.shape[1:3] if nhwc else output.shape[2:]
            yield Tap(name, call, "NHWC" if nhwc else "NCHW", (height, width)), output
        elif grid and 0 <= output.shape[1] - grid[0] * grid[1] <= _MOST_PREFIX_TOKENS:
            alike = [n for n, c, o in outputs if n and c == call and o.shape == output.shape]
            yield Tap(name, call, "NLC", grid, _earlier_blocks(name, alike)), output


def _earlier_blocks(name: str | None, names: list[str]) -> tuple[str, ...]:
    if name not in names:
        return ()
    pattern = re.sub(r"\.\d+\.", ".", name)
    alike = [n for n in names[: names.index(name)] if re.sub(r"\.\d+\.", ".", n) == pattern]
    return tuple(alike[min((len(alike) + 1) // 2, max(len(alike) - 2, 0)) :])


def _is_norm(net: nn.Module, name: str | None) -> bool:
    return name is not None and "Norm" in type(net.get_submodule(name)).__name__
