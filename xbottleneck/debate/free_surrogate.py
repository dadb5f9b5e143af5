"""The published surrogate: features that are whatever distillation makes them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.rules import Board
from xbottleneck.debate.surrogate import Hand, Surrogate

_PENALISED_PLACES = 128


def hessian_penalty(
    function: Callable[[Tensor], Tensor], x: Tensor, directions: int = 2, step: float = 0.1
) -> Tensor:
    """Twice the summed squares of the Hessian's off-diagonal terms, for the worst output.

    After "The Hessian Penalty" (Peebles et al., 2020): the variance of the second difference along
    random ±1 directions. It is zero if the function is a sum of functions of one input each.
    """
    signs = torch.randint(2, (directions, *x.shape)).to(x) * 2 - 1
    curvature = function(x + step * signs) - 2 * function(x) + function(x - step * signs)
    return (curvature / step**2).var(0).amax(-1).mean()


class FreeSurrogate(Surrogate):
    """A 1×1 modulator, whose channels are each replaced by a codebook entry and then pooled."""

    def __init__(
        self, channels: int, places: int, n_classes: int, recipe: Recipe, rounds: int
    ) -> None:
        super().__init__(channels, places, n_classes, recipe)
        count = recipe.features or max(64, 2 * rounds)
        self.hand_size = self.favoured = self.n_features = count
        self.hessian_weight = recipe.hessian_weight
        # With a single linear layer the Hessian, and so its penalty, would be zero.
        self.modulator = nn.Sequential(
            nn.Linear(channels, count), nn.SiLU(), nn.Linear(count, count)
        )
        self.judge = nn.Linear(count, n_classes)

    def read(self, places: Tensor) -> tuple[Hand, Tensor]:
        codes = self.codebook.nearest(self.modulator(places).mT)
        maps = self.codebook.entries[codes]
        features = torch.arange(self.n_features, device=codes.device).expand_as(codes)
        return Hand(features, codes, maps.mean(-1)), maps

    def board(self, hand: Hand, prediction: Tensor) -> Board:
        contributions = hand.amounts[..., None] * self.judge.weight.detach().T
        maps = self.codebook.entries.detach()[hand.codes]
        return Board(contributions, self.judge.bias.detach(), prediction, maps)

    def distil(self, places: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        quantized, loss = self.codebook(self.modulator(places).mT)
        own = self.judge(quantized.mean(-1))
        if self.hessian_weight and self.training:
            vectors = places.flatten(0, 1)
            sample = vectors[torch.randint(len(vectors), (_PENALISED_PLACES,))]
            loss = loss + self.hessian_weight * hessian_penalty(self.modulator, sample)
        return loss + functional.cross_entropy(own, logits.argmax(1)), own
