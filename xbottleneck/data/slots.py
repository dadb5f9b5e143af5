"""Arithmetic on slots, for every concept at once."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.data.schema import Concepts

# Far enough below any real logit to vanish in a softmax, and still finite in half precision.
_NEVER = -3e4


class SlotLayout(nn.Module):
    """Treats every concept as a choice between values, so that one softmax serves all.

    A B×k tensor of slots is spread into a B×n×v grid: n concepts, each padded to the v values of
    the widest. A binary concept is the choice between "no", with logit 0, and "yes".

    Attributes:
        owner: For each of the k slots, the index of its concept.
        exclusive: For each slot, whether it belongs to a categorical concept.
        real: n×v, false where the grid is padding.
    """

    owner: Tensor
    exclusive: Tensor
    real: Tensor
    _to_grid: Tensor
    _to_slots: Tensor
    _is_no: Tensor

    def __init__(self, concepts: Concepts) -> None:
        super().__init__()
        k = len(concepts.slots)
        width = max((len(concept.choices) for concept in concepts), default=2)
        no, padding = k, k + 1
        to_grid = torch.full((len(concepts), width), padding)
        to_slots: list[int] = []
        for row, concept in enumerate(concepts):
            span = concepts.span(concept.name)
            first = 0 if concept.values else 1
            sources = [no] * first + list(range(span.start, span.stop))
            to_grid[row, : len(sources)] = torch.tensor(sources)
            to_slots += range(row * width + first, row * width + len(sources))
        owner = torch.tensor(to_slots, dtype=torch.long) // width
        self._is_all_binary = all(concept.values is None for concept in concepts)
        buffers = {
            "owner": owner,
            "exclusive": (to_grid[:, 0] != no)[owner],
            "real": to_grid != padding,
            "_to_grid": to_grid,
            "_to_slots": torch.tensor(to_slots, dtype=torch.long),
            "_is_no": to_grid == no,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def _spread(self, slots: Tensor, padding: float) -> Tensor:
        padded = functional.pad(functional.pad(slots, (0, 1)), (0, 1), value=padding)
        return padded[:, self._to_grid]

    def slots(self, grid: Tensor) -> Tensor:
        """B×n×v back to B×k."""
        return grid.flatten(1)[:, self._to_slots]

    def grid(self, values: Tensor) -> Tensor:
        """B×k probabilities or labels as B×n×v distributions. NaN stays NaN."""
        grid = self._spread(values, 0.0)
        return torch.where(self._is_no, 1 - grid[..., 1:2], grid)

    def log_grid(self, logits: Tensor) -> Tensor:
        """B×k logits as B×n×v log-probabilities."""
        return self._spread(logits, _NEVER).log_softmax(-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """B×k: a sigmoid for binary concepts, a softmax within each categorical one."""
        if self._is_all_binary:
            return logits.sigmoid()
        return self.slots(self._spread(logits, _NEVER).softmax(-1))

    def harden(self, values: Tensor) -> Tensor:
        """B×k: 1 for each concept's likeliest value, 0 for the others."""
        grid = self.grid(values)
        return self.slots(functional.one_hot(grid.argmax(-1), grid.shape[-1])).to(values.dtype)

    def indices(self, values: Tensor) -> Tensor:
        """B×n: each concept's likeliest value in B×k labels; -1 if that is unknown or a tie."""
        grid = self.grid(values)
        is_decided = (grid == grid.amax(-1, keepdim=True)).sum(-1) == 1
        return torch.where(is_decided, grid.argmax(-1), -1)

    def total(self, slots: Tensor) -> Tensor:
        """B×k summed within each concept: B×n."""
        return self._spread(slots, 0.0).sum(-1)

    def correct(self, logits: Tensor, corrections: Tensor | None) -> Tensor:
        """B×k probabilities, with the given values in place wherever they are not NaN.

        Where only some slots of a categorical concept are given, the others share what is left, in
        the model's own proportions.
        """
        if corrections is None:
            return self.probabilities(logits)
        given = ~corrections.isnan()
        values = corrections.nan_to_num(0.0).to(logits.dtype)
        if self._is_all_binary:
            return torch.where(given, values, logits.sigmoid())
        left = (1 - self.total(values)).clamp(min=0)[:, self.owner]
        return torch.where(
            given, values, left * self.probabilities(logits.masked_fill(given, _NEVER))
        )
