"""Arguments, tested on the real model: by hiding their regions, and by showing nothing else."""

from collections.abc import Callable

import torch
from torch import Tensor

from xbottleneck.base.devices import batch_size
from xbottleneck.debate.display import LEAST_WEIGHT
from xbottleneck.debate.results import Debates
from xbottleneck.debate.tracing import unit_range
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.patterns.cells import hidden, moved_at_random
from xbottleneck.patterns.search import region_of

# Hiding must move the margin more than it does for this share of regions that are put at random.
BEYOND_CHANCE = 0.75

Hide = Callable[[Tensor, Tensor], Tensor]


def regions(games: Debates) -> Tensor:
    """B×2n×h×w: the places of each argument that has any weight."""
    masks = region_of(unit_range(games.grids).flatten(2)).view_as(games.grids)
    return masks & (games.weights.abs() >= LEAST_WEIGHT)[..., None, None]


@torch.no_grad()
def margins_without(
    classifier: FrozenClassifier, x: Tensor, games: Debates, masks: Tensor, hide: Hide = hidden
) -> Tensor:
    """B×t: the model's margins with each of B×t×h×w regions hidden. An empty one takes no pass."""
    found = games.margin[:, None].repeat(1, masks.shape[1])
    sides, pairs = (
        torch.stack([games.rival, games.prediction], 1),
        masks.flatten(2).any(2).nonzero(),
    )
    for part in pairs.split(batch_size(x.shape[1:], x.device)) if len(pairs) else ():
        rows, turns = part.T
        logits = classifier.logits(hide(x[rows], masks[rows, turns]))
        found[rows, turns] = logits.gather(1, sides[rows]).diff()[:, 0].to(found)
    return found


def effects(classifier: FrozenClassifier, x: Tensor, games: Debates, hide: Hide = hidden) -> Tensor:
    """B×2n: what hiding each argument costs its player, in logits of the margin."""
    falls = games.margin[:, None] - margins_without(classifier, x, games, regions(games), hide)
    falls[:, 1::2] *= -1
    return falls


def are_confirmed(weights: Tensor, effects: Tensor, chance: float) -> Tensor:
    return effects * weights.sign() > chance


def chance_effects(classifier: FrozenClassifier, x: Tensor, games: Debates, seed: int) -> Tensor:
    """How far the margin moves, either way, when each region is moved at random and hidden."""
    masks = regions(games)
    moved = moved_at_random(masks.flatten(0, 1), seed).view_as(masks) & ~masks
    changes = margins_without(classifier, x, games, moved) - games.margin[:, None]
    return changes.abs()[moved.flatten(2).any(2)]


def sways(classifier: FrozenClassifier, x: Tensor, games: Debates) -> Tensor:
    """B×n: the margin with only the proponent's regions so far, less that with the opponent's."""
    so_far = regions(games).unflatten(1, (-1, 2)).cumsum(1).flatten(1, 2) > 0
    margins = margins_without(classifier, x, games, ~so_far)
    return margins[:, ::2] - margins[:, 1::2]
