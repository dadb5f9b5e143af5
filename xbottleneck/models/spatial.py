"""Finding a model's last feature map that is aligned with the image, and reading it."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote, shape_text
from xbottleneck.models.probing import Node, Paths, hooked, probe_input
from xbottleneck.models.sources.plain import Source
from xbottleneck.models.wiring import hookable, keeps_places

MOST_PREFIX_TOKENS = 16
_USABLE_PLACES = 9
_ACTIVATIONS = nn.ReLU | nn.LeakyReLU | nn.GELU | nn.SiLU
# Each quarter of the image must affect its own quarter of a map this many times more than others.
_LEAST_LOCALITY = 1.05
# The largest log ratio between the aspect ratios of a token grid and of the image.
_MOST_DISTORTION = 0.15
_NO_GRADIENT = (
    "no gradient reaches the image. Its forward may use torch.no_grad(), inference_mode or "
    'detach(); remove that, or use a method that needs no gradient, such as "lime"'
)
_PIXEL_METHODS = 'Pixel-level methods, such as "integrated_gradients", still apply'
_SEVERAL = (
    "it runs several image models or branches, or one several times, so no single feature map "
    f"holds all of its evidence. {_PIXEL_METHODS}"
)


@dataclass(frozen=True)
class Tap:
    """The location of a feature map in a model.

    Attributes:
        module: The name of the module that outputs the map, or None for ``forward_features``.
        call: The index of that module's call, since models reuse activation modules.
        layout: ``"NCHW"``, ``"NHWC"`` or ``"NLC"`` (tokens, with the patches last).
        grid: The map's height and width.
        earlier: In a class-token model, the same module in the later half of the earlier blocks.
            The class token gathers evidence in each of them. On a pretrained ViT-B, the last
            block alone points at the object no more often than chance.
    """

    module: str | None
    call: int
    layout: str
    grid: tuple[int, int]
    earlier: tuple[str, ...] = ()

    def as_map(self, output: Tensor) -> Tensor:
        """Reshape the module's output, or its gradient, to B×C×h×w."""
        if self.layout == "NLC":
            output = output[:, -self.grid[0] * self.grid[1] :].unflatten(1, self.grid)
        return output if self.layout == "NCHW" else output.permute(0, 3, 1, 2)


def run_tapped(
    source: Source, tap: Tap, x: Tensor, cut: bool = False, own_logits: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """Return the embedding, and the outputs of the tap's earlier modules and then of its own.

    With ``cut``, the graph starts at the first of those outputs. They then have gradients even in
    a frozen model, and nothing before them is kept. With ``own_logits``, the model's own logits
    are returned in place of the embedding.
    """
    tapped: list[Tensor] = []

    def keep(output: Tensor) -> Tensor:
        tapped.append(output.detach().requires_grad_() if cut and not tapped else output)
        return tapped[-1].clone()  # the next layer may work in place

    if tap.module is None:
        return source.run(x, own_logits, keep), tapped
    calls: Counter[nn.Module] = Counter()

    def hook(module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        calls[module] += 1
        return keep(output) if calls[module] == tap.call + 1 else None

    source.study(x)
    with hooked(map(source.net.get_submodule, (*tap.earlier, tap.module)), hook):
        return source.run(x, own_logits), tapped


class _Output(NamedTuple):
    """One call's output. ``name`` and ``module`` are None for timm's ``forward_features``."""

    name: str | None
    call: int
    tensor: Tensor
    module: nn.Module | None = None
    node: Node = None  # recorded at once, since a later layer may change the tensor in place

    @property
    def is_conv(self) -> bool:
        return isinstance(self.module, nn.Conv2d)

    @property
    def is_norm(self) -> bool:
        return "Norm" in type(self.module).__name__


_Candidate = tuple[Tap, _Output]


def find_tap(source: Source, x: Tensor) -> Tap | str:
    """Find the last feature map that the embedding depends on, or return why there is none.

    Maps of at least 3×3 are preferred. Class-token transformers ignore their final patch tokens,
    and a small input can end at 1×1, so candidates are tested by their gradient. Unless the library
    says that a tensor is a feature map, it must also be shown to be aligned with the image.
    """
    wiring, is_trusting = source.study(x), source.trusts_any_map
    if source.is_scripted and not source.is_known:
        return (
            "its layers are in TorchScript, whose features cannot be read. Pass the module that "
            f"it was scripted from. {_PIXEL_METHODS}"
        )
    if source.is_known and not (source.is_stock or source.is_alone(wiring)):
        return _SEVERAL
    is_checked = not (source.knows_its_maps or is_trusting)
    batch = 2 if is_checked and source.needs_two_inputs() else 1
    final: list[Any] = []

    def keep(features: Any) -> Any:
        final.append(features)
        return features

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.cat([x[:1].detach()] * batch).requires_grad_()
        grid = _last_grid(source, x) if source.knows_its_maps else None
        with _recording(source, batch) as outputs, _finding_branches(source, x) as is_bypassed:
            embedding = source.run(x, False, keep)
        if not embedding.requires_grad:
            return _NO_GRADIENT
        if not (source.is_stock or is_trusting or keeps_places(source.net, source.core, x)):
            return (
                "its forward crops, flips or moves the image, so its features are not aligned "
                f"with the pixels. Leave cropping to preprocessing=. {_PIXEL_METHODS}"
            )
        # A plain sum would be constant after a LayerNorm, and have no gradient.
        score = (embedding * probe_input(embedding.shape[1:]).to(embedding)).sum()
        made_by = {id(one.tensor): one.node for one in outputs if one.node}
        if is_checked:
            candidates = _guesses(outputs, x)
        else:
            candidates = _named_by_library(source, final[0] if final else None, outputs, grid)
        refused, has_branches = None, False
        for tap, one in sorted(candidates, key=lambda c: math.prod(c[0].grid) < _USABLE_PLACES):
            output = one.tensor
            if not output.requires_grad or math.prod(tap.grid) == 1:
                continue
            (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
            matters = gradient is not None and tap.as_map(gradient).any()
            if matters and is_bypassed(made_by.get(id(output), output.grad_fn)):
                refused, has_branches = None, True
                continue
            # Any other tensor of four dimensions may be attention's heads × tokens × channels.
            is_map = one.name in (None, *source.stages) or tap.layout == "NLC" or one.is_conv
            is_trusted = is_trusting or (not is_checked and is_map)
            if matters and (is_trusted or _follows_image(tap.as_map(output), x)):
                # An activation is elementwise, so its output is a feature map if its input is.
                is_next = refused and (refused.layout, refused.grid) == (tap.layout, tap.grid)
                return refused if refused and is_next else tap
            refused = tap if matters and isinstance(one.module, _ACTIVATIONS) else None
    if has_branches:
        return _SEVERAL
    return "none of its layers gives features that are aligned with the image"


def tap_at(source: Source, name: str, x: Tensor) -> Tap:
    """Read the output of a module that the user chose as a feature map. ``x`` is any batch."""
    found: list[Tensor] = []
    module = source.net.get_submodule(name)
    with torch.no_grad(), hooked([module], lambda *call: found.append(call[2])):
        source.run(x, False)
    last = found[-1] if found else None
    is_map = isinstance(last, Tensor) and last.ndim in (3, 4) and len(last) == len(x)
    outputs = [_Output(name, len(found) - 1, found[-1], module)] if is_map else []
    for tap, _ in _guesses(outputs, x):
        return tap
    got = f"gives {shape_text(last.shape)}" if isinstance(last, Tensor) else "gives no tensor"
    raise UsageError(f"The layer {quote(name)} {got}, which is not a feature map. Choose another.")


def module_of(source: Source, tap: Tap, x: Tensor) -> str | None:
    """Name a module that runs once and outputs the tap's map, for other libraries to hook."""
    with torch.no_grad(), _recording(source, len(x)) as outputs:
        tapped = run_tapped(source, tap, x)[1][-1]
    calls = Counter(one.name for one in outputs)
    once = [one for one in outputs if calls[one.name] == 1 and one.tensor.shape == tapped.shape]
    # Failing that, the model applies a last function, such as a ReLU, outside any module.
    once.sort(key=lambda one: (one.name == tap.module, torch.equal(one.tensor, tapped)))
    return once[-1].name if once else None


@contextmanager
def _recording(source: Source, batch: int) -> Iterator[list[_Output]]:
    """Collect every module's output that could be a map, in the order that they finish."""
    holder = (source.core, source.core_name) if source.knows_its_maps else (source.net, "")
    names = {module: name for name, module in hookable(*holder)}
    outputs: list[_Output] = []
    calls: Counter[nn.Module] = Counter()

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == batch:
            outputs.append(_Output(names[module], calls[module], output, module, output.grad_fn))
        calls[module] += 1

    with hooked(names, note):
        yield outputs


@contextmanager
def _finding_branches(source: Source, x: Tensor) -> Iterator[Callable[[Node], bool]]:
    """Yield a test of whether another branch bypasses an operation. Call it after the pass.

    An operation is bypassed if a layer with weights reaches the output, and lies neither before nor
    after it. The layers inside a known library's model are not counted.
    """
    theirs = set(source.core.modules()) if source.is_known else set()
    parts = [] if source.declared.unprobed or source.trusts_any_map else hookable(source.net)
    own = [part for _, part in parts if part not in theirs and list(part.parameters(False))]
    steps: set[Node] = set()
    outputs: list[Any] = []

    @functools.cache
    def paths() -> Paths:
        return Paths(x, source.vectors(outputs[-1], len(x)))

    with (
        hooked(own, lambda _, __, output: steps.add(getattr(output, "grad_fn", None))),
        hooked([source.net] if own else [], lambda _, __, output: outputs.append(output)),
    ):
        yield lambda step: bool(outputs and paths().beside(step) & steps)


def _last_grid(source: Source, x: Tensor) -> tuple[int, int] | None:
    """Return the grid of the last stage if the library reports it, or of the last convolution."""
    with torch.no_grad():
        if (last := source.last_stage(x)) is None:
            with _recording(source, len(x)) as outputs:
                source.run(x, False)
            last = next((o.tensor for o in reversed(outputs) if o.is_conv), None)
    return None if last is None or last.ndim != 4 else (last.shape[2], last.shape[3])


def _named_by_library(
    source: Source, features: Any, outputs: list[_Output], grid: tuple[int, int] | None
) -> Iterator[_Candidate]:
    final = [_Output(None, 0, features)] if isinstance(features, Tensor) else []
    backwards = outputs[::-1]
    # In order of execution, so that a map outranks the hidden states of an earlier state-space
    # layer, which can pass for tokens.
    norms = [one for one in backwards if one.is_norm]
    norms = [one for one in norms if one.tensor.ndim == 3 or one.tensor.shape[2:] == grid]
    any_maps = [one for one in backwards if one.tensor.ndim == 4]
    stage_maps = [one for one in any_maps if one.name in source.stages]
    earlier = stage_maps + norms if final and features.ndim == 4 else norms + stage_maps
    for one in final + (earlier if source.is_known else []) + any_maps:
        if one.tensor.ndim == 4:
            yield _map_tap(one, source.is_channels_last and not one.is_conv)
        elif grid and 0 <= one.tensor.shape[1] - math.prod(grid) <= MOST_PREFIX_TOKENS:
            yield _token_tap(one, grid, outputs)


def _guesses(outputs: list[_Output], x: Tensor) -> Iterator[_Candidate]:
    """Yield every way to read each output as a feature map, the latest output first.

    Tokens are read after a norm if the model has one: within a block they may be values or keys.
    """
    height, width = x.shape[2:]
    has_norms = any(one.tensor.ndim == 3 and one.is_norm for one in outputs)

    def distortion(grid: tuple[int, int]) -> float:
        return abs(math.log(grid[0] / grid[1] * width / height))

    for one in reversed(outputs):
        if one.tensor.ndim == 4:
            orders = [False] if one.is_conv else [False, True]
            readings = [_map_tap(one, is_channels_last) for is_channels_last in orders]
            yield min(readings, key=lambda reading: distortion(reading[0].grid))
        elif one.is_norm or not has_norms:
            tokens = one.tensor.shape[1]
            counts = range(tokens, max(1, tokens - MOST_PREFIX_TOKENS - 1), -1)
            sides = [(count, round(math.sqrt(count * height / width)) or 1) for count in counts]
            grids = [(rows, count // rows) for count, rows in sides if count % rows == 0]
            if grids and distortion(grid := min(grids, key=distortion)) < _MOST_DISTORTION:
                yield _token_tap(one, grid, outputs)


def _follows_image(features: Tensor, x: Tensor) -> bool:
    """Whether each quarter of the image matters most to the same quarter of a B×C×h×w map."""

    def quarters(tensor: Tensor) -> list[Tensor]:
        halves = [(slice(side // 2), slice(side - side // 2, side)) for side in tensor.shape[-2:]]
        return [tensor[..., rows, columns] for rows, columns in itertools.product(*halves)]

    shares = []
    for quarter in quarters(features[0]):
        weights = probe_input(quarter.shape)[0].to(quarter)
        (gradient,) = torch.autograd.grad(quarter, x, weights, retain_graph=True)
        reach = torch.stack([part.abs().float().sum() for part in quarters(gradient[0])])
        shares.append(reach / reach.sum())
    table = torch.stack(shares).nan_to_num(0.0)  # the map's quarters × the image's
    others = (table - table.diag().diag()).amax(0)
    return bool((table.diag() > _LEAST_LOCALITY * others).all())


def _map_tap(one: _Output, is_channels_last: bool) -> _Candidate:
    height, width = one.tensor.shape[1:3] if is_channels_last else one.tensor.shape[2:]
    layout = "NHWC" if is_channels_last else "NCHW"
    return Tap(one.name, one.call, layout, (height, width)), one


def _token_tap(one: _Output, grid: tuple[int, int], outputs: list[_Output]) -> _Candidate:
    like = (one.call, one.tensor.shape)
    alike = [o.name for o in outputs if o.name and (o.call, o.tensor.shape) == like]
    return Tap(one.name, one.call, "NLC", grid, _earlier_blocks(one.name, alike)), one


def _earlier_blocks(name: str | None, names: list[str]) -> tuple[str, ...]:
    if name not in names:
        return ()
    pattern = re.sub(r"[._]\d+\.", ".", name)
    alike = [n for n in names[: names.index(name)] if re.sub(r"[._]\d+\.", ".", n) == pattern]
    return tuple(alike[min((len(alike) + 1) // 2, max(len(alike) - 2, 0)) :])
