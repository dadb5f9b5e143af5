"""Hiding regions with the colours around them, to test a one-pass judge and to measure `sway`."""

from collections.abc import Callable

import torch
from torch import Tensor

from xbottleneck.base.devices import batch_size
from xbottleneck.data.filters import unit_range
from xbottleneck.debate.results import Debates
from xbottleneck.debate.transcript import LEAST_WEIGHT
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.patterns.cells import hidden, moved_apart
from xbottleneck.patterns.search import region_of

# An argument is confirmed if its effect exceeds this quantile of `chance_effects`.
BEYOND_CHANCE = 0.75

Hide = Callable[[Tensor, Tensor], Tensor]


def regions(games: Debates) -> Tensor:
    """B×2n×h×w: the mask of each argument. It is empty if the argument has no weight."""
    masks = region_of(unit_range(games.grids).flatten(2)).view_as(games.grids)
    return masks & (games.weights.abs() >= LEAST_WEIGHT)[..., None, None]


@torch.no_grad()
def margins_without(
    classifier: FrozenClassifier, x: Tensor, games: Debates, masks: Tensor, hide: Hide = hidden
) -> Tensor:
    """B×t: the model's margins with each of B×t×h×w regions hidden. Empty ones are skipped."""
    found = games.margin[:, None].repeat(1, masks.shape[1])
    sides = torch.stack([games.rival, games.prediction], 1)
    pairs = masks.flatten(2).any(2).nonzero()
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
    """The absolute change in the margin when each region is moved elsewhere and then hidden."""
    masks = regions(games)
    moved, is_argued = torch.zeros_like(masks), masks.flatten(2).any(2)
    if is_argued.any():
        # A large region may overlap itself wherever it goes.
        moved[is_argued] = moved_apart(masks[is_argued], seed) & ~masks[is_argued]
    changes = margins_without(classifier, x, games, moved) - games.margin[:, None]
    return changes.abs()[moved.flatten(2).any(2)]


def sways(classifier: FrozenClassifier, x: Tensor, games: Debates) -> Tensor:
    """B×n: the margin from only the proponent's regions so far, minus that from the opponent's."""
    so_far = regions(games).unflatten(1, (-1, 2)).cumsum(1).flatten(1, 2) > 0
    margins = margins_without(classifier, x, games, ~so_far)
    return margins[:, ::2] - margins[:, 1::2]
