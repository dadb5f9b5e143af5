"""One class's patterns, and what its images show of each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.patterns.clues import Clues, measure_clues
from xbottleneck.patterns.dictionary import Dictionary, find_patterns, overlap, strong
from xbottleneck.patterns.places import Cells

EXAMPLES = 6
# An image has a pattern if it holds this much of the evidence that the pattern usually brings.
_PRESENT = 0.25
_REGION = 0.25


class Spot(NamedTuple):
    """A point of one image, as shares of the model's input from its left and its top."""

    row: int
    x: float
    y: float


@dataclass(frozen=True)
class Search:
    """What every class's search shares.

    Attributes:
        most: Patterns for each class, before near-duplicates merge.
        trials: On how many images each pattern's effect will be measured.
        mean: The features of an average place.
    """

    most: int
    trials: int
    seed: int
    grid: tuple[int, int]
    mean: Tensor


def shares_of(cells: Cells, dictionary: Dictionary, class_index: int) -> tuple[Tensor, Tensor]:
    """The ids of a class's k patterns, and B×places×k: the `strong` evidence that each takes."""
    (ids,) = (dictionary.class_indices.cpu() == class_index).nonzero(as_tuple=True)
    if not len(ids):
        return ids, torch.zeros(*cells.evidence.shape, 0)
    nearest, is_near = dictionary.nearest(cells.unit_features, class_index)
    return ids, (nearest[..., None] == ids) * (strong(cells.evidence) * is_near)[..., None]


def region_of(weights: Tensor) -> Tensor:
    """Where a pattern is, from its evidence at …×places. A faint fringe is left out."""
    return weights >= _REGION * weights.amax(-1, keepdim=True)


def best_cells(cells: Cells, weights: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """The images that show a pattern best, as positions in ``cells``, and the place in each."""
    score, at = (weights * (cells.unit_features @ centre).square()).max(1)
    images = score.topk(min(EXAMPLES, int((score > 0).sum()))).indices
    return images, at[images]


def spots_of(cells: Cells, weights: Tensor, centre: Tensor, grid: tuple[int, int]) -> list[Spot]:
    """`best_cells`, each moved to the centre of the evidence around it."""
    images, at = best_cells(cells, weights, centre)
    peaks = functional.one_hot(at, weights.shape[1]).float().unflatten(1, grid)
    spots = []
    for image, peak in zip(images, peaks, strict=True):
        near = functional.max_pool2d(peak[None], 3, 1, 1)[0] * weights[image].view(grid).square()
        x, y = (
            float(profile @ (torch.arange(len(profile)) + 0.5) / profile.sum() / len(profile))
            for profile in (near.sum(0), near.sum(1))
        )
        spots.append(Spot(int(cells.rows[image]), x, y))
    return spots


class ClassPatterns:
    """A class's k patterns, found in a sample of its images. `add` counts them in any others.

    Args:
        others: The places of images of other classes.

    Attributes:
        dictionary: Of this class alone.
        least: k: the evidence at which an image counts as having the pattern.
        spots: For each pattern, its best examples.
        regions: For each pattern, some rows that have it, and where: h×w masks.
        seeds: k: each pattern's `overlap` with those found from another seed, and
        halves: with those found in each half of the sample.
    """

    def __init__(self, class_index: int, sample: Cells, others: Cells, search: Search) -> None:
        unit_features, evidence = sample.unit_features, strong(sample.evidence)
        centres, min_cosine = find_patterns(unit_features, evidence, search.most, search.seed)
        self.class_index, class_indices = class_index, torch.full((len(centres),), class_index)
        self.dictionary = Dictionary(search.mean, centres, class_indices, min_cosine)
        self._rows: list[Tensor] = []
        self._amounts: list[Tensor] = []
        self.total = 0.0
        weights = self.add(sample)
        amounts = weights.sum(1)
        self.least = _PRESENT * amounts.square().sum(0) / amounts.sum(0).clamp(min=1e-12)
        self.spots: list[list[Spot]] = []
        self.regions: list[list[tuple[int, Tensor]]] = []
        self.clues: list[Clues] = []
        for at, centre in enumerate(centres):
            own = weights[..., at]
            self.spots.append(spots_of(sample, own, centre, search.grid))
            rows_with_pattern = (amounts[:, at] >= self.least[at]).nonzero()[: search.trials, 0]
            self.regions.append(
                [
                    (int(sample.rows[i]), region_of(own[i]).view(search.grid))
                    for i in rows_with_pattern
                ]
            )
            best = unit_features[best_cells(sample, own, centre)]
            rest = torch.cat([weights[..., :at], weights[..., at + 1 :]], -1).sum(-1)
            self.clues.append(measure_clues(sample, own, rest, best, others, search.grid))

        def again(part: slice, seed: int) -> Tensor:
            if not len(centres):
                return torch.zeros(0)
            found, _ = find_patterns(unit_features[part], evidence[part], search.most, seed)
            return overlap(unit_features, evidence, centres, found)

        self.seeds = again(slice(None), (search.seed + 1) % 2**32)
        halves = [again(slice(start, None, 2), search.seed) for start in (0, 1)]
        self.halves = torch.stack(halves).mean(0)

    def add(self, cells: Cells) -> Tensor:
        _, weights = shares_of(cells, self.dictionary, self.class_index)
        self._rows.append(cells.rows)
        self._amounts.append(weights.sum(1))
        self.total += float(strong(cells.evidence).sum())
        return weights

    @property
    def rows(self) -> Tensor:
        """N: all the class's images."""
        return torch.cat(self._rows)

    @property
    def amounts(self) -> Tensor:
        """N×k: the evidence that each pattern brings in each of them."""
        return torch.cat(self._amounts)
