"""Reading a model's spatial map while it runs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from xbottleneck.backbone.hooks import hooked
from xbottleneck.backbone.sources.plain import Source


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
        return source.run(x, own_logits, keep), tapped
    calls: Counter[nn.Module] = Counter()

    def hook(module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        calls[module] += 1
        return keep(output) if calls[module] == tap.call + 1 else None

    source.study(x)
    with hooked(map(source.net.get_submodule, (*tap.earlier, tap.module)), hook):
        return source.run(x, own_logits), tapped
