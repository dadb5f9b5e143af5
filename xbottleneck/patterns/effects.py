"""What hiding a pattern does to the real model, beside hiding as much at random."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.patterns.places import Reader


def enlarged(masks: Tensor, x: Tensor) -> Tensor:
    """B×h×w masks of places, as B×1×H×W weights from 0 to 1 for a batch."""
    return functional.interpolate(masks[:, None].to(x), x.shape[-2:], mode="nearest-exact")


def drops(
    reader: Reader,
    owner: int,
    regions: Sequence[tuple[int, Tensor]],
    fill: Tensor,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """The fall in a class's score when each region is hidden, and when it is first moved at random.

    Args:
        regions: Each is a row and a mask over it.
        fill: The colour that hides them: one value for each channel.
    """
    rows, positions = torch.tensor([row for row, _ in regions]).unique(return_inverse=True)
    x, generator = reader.load(rows), torch.Generator().manual_seed(seed)
    masks = torch.stack([mask for _, mask in regions])
    height, width = masks.shape[1:]
    shifts = torch.randint(1, height * width, (len(masks),), generator=generator).tolist()
    moved = [mask.roll(divmod(by, width), (0, 1)) for mask, by in zip(masks, shifts, strict=True)]
    whole, found = reader.scores(x)[positions, owner], []
    for each in (masks, torch.stack(moved)):
        scores = [
            reader.scores(x[positions[at]].lerp(fill.to(x)[:, None, None], enlarged(each[at], x)))
            for at in torch.arange(len(each)).split(reader.batch_size)
        ]
        found.append(whole - torch.cat(scores)[:, owner])
    return found[0], found[1]
