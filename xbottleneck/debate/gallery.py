"""The training crops that fire each feature most, so that a feature's number means something."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

# Of a crop, in pixels: for patterns, and for the distilled surrogates.
PATTERN_SIDE, SIDE = 96, 64


class Gallery(nn.Module):
    """Crops, and for each feature the indices of its own; -1 where it has too few."""

    crops: Tensor
    index: Tensor

    def __init__(self, n_features: int, examples: int, count: int, side: int) -> None:
        super().__init__()
        self.register_buffer("crops", torch.zeros(count, side, side, 3, dtype=torch.uint8))
        self.register_buffer("index", torch.full((n_features, examples), -1))

    def examples(self, feature: int) -> list[Image.Image]:
        chosen = self.index[feature]
        return [Image.fromarray(crop) for crop in self.crops[chosen[chosen >= 0]].cpu().numpy()]


def cut(picture: Image.Image, place: int, grid: tuple[int, int], share: float) -> Tensor:
    """The part of a picture around one cell of a grid, ``share`` of each side across."""
    row, column = divmod(place, grid[1])
    centre = np.array([(column + 0.5) / grid[1], (row + 0.5) / grid[0]])
    corner = (centre - share / 2).clip(0, 1 - share)
    left, top, right, bottom = np.concatenate([corner, corner + share]) * (picture.size * 2)
    box = (left, top, min(right, picture.width), min(bottom, picture.height))
    return torch.from_numpy(np.array(picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box)))
