"""Channel-wise quantization: a feature's whole map is replaced by one entry."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_COMMITMENT = 0.25


class Codebook(nn.Module):
    """``size`` entries, each a flattened map of ``places`` cells. They start uniform in ±1/size."""

    def __init__(self, size: int, places: int, distance: str) -> None:
        super().__init__()
        self.entries = nn.Parameter(torch.empty(size, places).uniform_(-1 / size, 1 / size))
        self.is_cosine = distance == "cosine"

    def nearest(self, maps: Tensor) -> Tensor:
        """The code of each of …×P maps."""
        maps, entries = maps.detach(), self.entries.detach()
        if self.is_cosine:
            return (maps @ functional.normalize(entries, dim=1).T).argmax(-1)
        return functional.linear(maps, 2 * entries, -entries.square().sum(1)).argmax(-1)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """The quantized maps, with straight-through gradients, and the quantization loss."""
        chosen = functional.embedding(self.nearest(maps), self.entries)
        loss = functional.mse_loss(chosen, maps.detach())
        loss = loss + _COMMITMENT * functional.mse_loss(maps, chosen.detach())
        return maps + (chosen - maps).detach(), loss
