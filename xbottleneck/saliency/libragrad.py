"""LibraGrad (Mehri et al., 2025): balanced gradient × activation, over all of a model's blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from xbottleneck.base.errors import warn
from xbottleneck.base.text import quote_all
from xbottleneck.models.balanced import Balanced, Function, signals_in
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import MOST_PREFIX_TOKENS, evidence
from xbottleneck.models.probing import probe_input, same_output
from xbottleneck.models.spatial import Tap
from xbottleneck.saliency.request import CheckedMaps, Request, require_python

_Layouts = dict[torch.Size, Tap]
# The most cells along a side. In a Swin's fine early stages, single cells swing widely and cancel.
_MOST_CELLS = 16
_ADVICE = "Part of the model has no rule, or is hidden from the rules, as TorchScript is."

_LEAST_SIDE = 3


class _Survey(Balanced):
    """Tests each call that has no rule for linearity: twice the input must double the output.

    Attributes:
        nonlinear: The name and the output of each call that fails.
    """

    def __init__(self) -> None:
        super().__init__()
        self.nonlinear: list[tuple[str, Tensor]] = []

    def without_rule(self, function: Function, arguments: Sequence[Any], options: Any) -> Any:
        twice, named = tree_map_only(
            Tensor, lambda t: 2 * t.detach() if t.requires_grad else t.clone(), (arguments, options)
        )
        result = function(*arguments, **options)
        if outputs := signals_in(result):
            doubled = function(*twice, **named)
            got = (doubled[0] if isinstance(doubled, tuple | list) else doubled).float()
            expected = 2 * outputs[0].detach().float()
            if got.numel() and not same_output(got.nan_to_num(), expected.nan_to_num(), 0.01):
                self.nonlinear.append((function.__name__.strip("_"), outputs[0]))
        return result


class LibraGrad:
    """Gradient × activation on the residual stream, averaged over the blocks.

    A model with no residual stream is read at its last map, and one with no map at its input.
    """

    title, description = "LibraGrad", "balanced gradient × activation, over all blocks"

    def __init__(self) -> None:
        self._layouts: dict[tuple[str, torch.Size], _Layouts] = {}

    def __call__(self, request: Request) -> CheckedMaps:
        require_python(request.score, self.title)
        score, key = request.score, (repr(request.score.model), request.x.shape[1:])
        tap = score.backbone.tap(request.x)
        if key not in self._layouts:
            self._layouts[key] = _survey(score, request.x)
        layouts = self._layouts[key] if tap else {}
        # One at a time, since the bias terms of a whole batch come as one number.
        pairs = zip(request.x.split(1), request.target.split(1), strict=True)
        found = [_explain(score, x, target, layouts, tap) for x, target in pairs]
        maps, sums, totals = map(torch.cat, zip(*found, strict=True))
        return CheckedMaps(maps, sums, totals, _ADVICE)


def _explain(
    score: FrozenClassifier, x: Tensor, target: Tensor, layouts: _Layouts, tap: Tap | None
) -> tuple[Tensor, Tensor, Tensor]:
    """One input's map, the sum of its input and bias terms, and the score it should equal."""
    x = x.detach().requires_grad_()
    with Balanced(biases=True) as balanced:
        total = score(x)[0, target]
    layers = [layer for layer in balanced.sums if layer.shape in layouts]
    slopes, of_biases, *gradients = torch.autograd.grad(
        total, [x, balanced.one, *layers], materialize_grads=True
    )
    of_pixels = (slopes.float() * x.detach()).sum(1)
    grids = [
        layouts[layer.shape].as_map(layer.detach().float() * gradient).sum(1)
        for layer, gradient in zip(layers, gradients, strict=True)
    ]
    grids = [grid for grid in grids if grid.any()]
    grids = grids or [evidence(score, x, target).evidence if tap else of_pixels]
    side = max(_MOST_CELLS, *(tap.grid if tap else (0,)))
    heat = torch.stack([_spread(grid, side, x.shape[2:]) for grid in grids]).mean(0)
    return heat, of_pixels.sum()[None] + float(of_biases), total.detach()


def _spread(grid: Tensor, most_cells: int, size: torch.Size) -> Tensor:
    """Enlarge a 1×h×w grid to 1×H×W, keeping about the same sum."""
    cells = functional.avg_pool2d(grid, math.ceil(max(grid.shape) / most_cells), ceil_mode=True)
    enlarged = functional.interpolate(cells[None], size, mode="bilinear")[0]
    return enlarged * (grid.numel() / size.numel())


def _survey(score: FrozenClassifier, like: Tensor) -> _Layouts:
    """Warn of calls that lack a rule, and find how to read the residual stream."""
    x = probe_input(like.shape[1:]).to(like).requires_grad_()
    with _Survey() as survey:
        scores = score(x)
    watched = [x, *(output for _, output in survey.nonlinear), *survey.sums]
    slopes = torch.autograd.grad(
        scores, watched, torch.ones_like(scores), retain_graph=True, allow_unused=True
    )
    matters = {id(one) for one, slope in zip(watched, slopes, strict=True) if slope is not None}
    if names := sorted({name for name, output in survey.nonlinear if id(output) in matters}):
        warn(
            f'"libragrad" has no rule for {quote_all(names)}, which this model calls. It takes the '
            "plain gradient there, so check the maps' completeness_error."
        )
    return find_layouts(x, [one for one in survey.sums if id(one) in matters])


def default_explainer(classifier: FrozenClassifier, x: Tensor) -> str:
    """``"libragrad"`` for a model with attention, and else ``"gradcam"``. ``x`` is any batch."""
    with torch.inference_mode(False), torch.enable_grad():
        x = classifier.backbone.accept(x[:1]).clone()
        with Balanced() as balanced:
            classifier.outputs(x.requires_grad_(x.is_floating_point()))
    return "libragrad" if balanced.has_attention else "gradcam"


def find_layouts(x: Tensor, sums: Sequence[Tensor]) -> dict[torch.Size, Tap]:
    """The spatial layout of each shape of tensor that was computed from one 1×C×H×W input.

    A shape is left out unless its positions match the image's. Those of windows and heads do not.
    """
    firsts = {one.shape: one for one in reversed(sums)}
    found = {
        shape: next((tap for tap in _readings(shape, x) if _follows(tap.as_map(one), x)), None)
        for shape, one in firsts.items()
    }
    return {shape: tap for shape, tap in found.items() if tap is not None}


def _readings(shape: torch.Size, x: Tensor) -> Iterator[Tap]:
    """The layouts whose grid has the proportions of the image."""
    height, width = x.shape[2:]
    if shape[0] != 1 or len(shape) not in (3, 4):
        return
    for rows in range(height, _LEAST_SIDE - 1, -1):
        exact = rows * width / height
        for columns in range(max(_LEAST_SIDE, math.floor(exact)), math.ceil(exact) + 1):
            grid = (rows, columns)
            if len(shape) == 3 and 0 <= shape[1] - rows * columns <= MOST_PREFIX_TOKENS:
                yield Tap(None, 0, "NLC", grid)
            if len(shape) == 4:
                sides = {"NCHW": shape[2:], "NHWC": shape[1:3]}
                yield from (Tap(None, 0, name, grid) for name in sides if sides[name] == grid)


def _follows(layer: Tensor, x: Tensor) -> bool:
    """Whether cells near the top right and the bottom left depend most on the pixels there."""
    rows, columns = layer.shape[2:]
    places = ((rows // 5, columns - 1 - columns // 5), (rows - 1 - rows // 5, columns // 5))
    # A plain sum over the channels would be constant after a LayerNorm.
    mix = probe_input(layer.shape[1:2])[0].to(layer)
    total = torch.stack([layer[0, :, row, column] @ mix for row, column in places]).sum()
    (gradient,) = torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)
    pull = functional.adaptive_avg_pool2d(gradient.float().abs().sum(1).cpu(), (rows, columns))[0]
    reach, half = max(1, min(rows, columns) // 8), rows // 2
    for (row, column), top, part in zip(places, (0, half), pull.tensor_split([half]), strict=True):
        down, across = divmod(int(part.argmax()), columns)
        if not part.any() or max(abs(top + down - row), abs(across - column)) > reach:
            return False
    return True
