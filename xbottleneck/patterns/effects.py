"""What hiding a pattern does to the real model, beside hiding as much at random."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.data.pictures import smoothed
from xbottleneck.patterns.places import CellReader


def enlarged(masks: Tensor, x: Tensor) -> Tensor:
    """B×h×w masks of places, as B×1×H×W weights from 0 to 1 for a batch."""
    return functional.interpolate(masks[:, None].to(x), x.shape[-2:], mode="nearest-exact")


def hidden(x: Tensor, masks: Tensor) -> Tensor:
    """Fill each h×w mask with the colours around it. A flat patch would itself be a mark."""
    kept = 1 - enlarged(masks, x).float()
    usual = (x * kept).sum((2, 3), keepdim=True) / kept.sum((2, 3), keepdim=True).clamp(min=1)
    fill = (smoothed(x * kept, 1 / 16) + 1e-3 * usual) / (smoothed(kept, 1 / 16) + 1e-3)
    return fill.lerp(x.float(), kept).to(x)


def drops(
    reader: CellReader,
    class_index: int,
    regions: Sequence[tuple[int, Tensor]],
    seed: int,
) -> tuple[Tensor, Tensor]:
    """The fall in a class's score when each region is hidden, and when it is first moved at random.

    Args:
        regions: Each is a row and a mask over it.
    """
    rows, positions = torch.tensor([row for row, _ in regions]).unique(return_inverse=True)
    x, generator = reader.load(rows), torch.Generator().manual_seed(seed)
    masks = torch.stack([mask for _, mask in regions])
    height, width = masks.shape[1:]
    shifts = torch.randint(1, height * width, (len(masks),), generator=generator).tolist()
    moved = [mask.roll(divmod(by, width), (0, 1)) for mask, by in zip(masks, shifts, strict=True)]
    whole, found = reader.scores(x)[positions, class_index], []
    for each in (masks, torch.stack(moved)):
        scores = [
            reader.scores(hidden(x[positions[at]], each[at]))
            for at in torch.arange(len(each)).split(reader.batch_size)
        ]
        found.append(whole - torch.cat(scores)[:, class_index])
    return found[0], found[1]
