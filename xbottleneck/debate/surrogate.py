"""What the distilled surrogates share: from a classifier's map to features that can be argued."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xbottleneck.debate.codebook import Codebook
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.rules import Board


class Hand(NamedTuple):
    """The L features of each of B images.

    Attributes:
        features: B×L: each one's number among all of the surrogate's.
        codes: B×L: its codebook entry.
        amounts: B×L: the mean of its quantized map, which is all that the judge sees.
    """

    features: Tensor
    codes: Tensor
    amounts: Tensor

    def rows(self, rows: Tensor, device: torch.device) -> "Hand":
        return Hand(*(part[rows].to(device) for part in self))


class Surrogate(nn.Module, ABC):
    """A modulator, a codebook and a linear judge.

    Attributes:
        hand_size: L.
        favoured: How many of a hand's first features make the best examples of themselves.
        n_features: How many features there are in all.
    """

    mean: Tensor
    spread: Tensor
    hand_size: int
    favoured: int
    n_features: int

    def __init__(self, channels: int, places: int, n_classes: int, recipe: Recipe) -> None:
        super().__init__()
        self.n_classes, self.n_places, self.n_codes = n_classes, places, recipe.codebook_size or 256
        self.codebook = Codebook(self.n_codes, places, recipe.distance)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(()))

    def places(self, maps: Tensor) -> Tensor:
        """A classifier's B×C×H×W map as standardised B×P×C vectors."""
        return (maps.flatten(2).mT.to(self.mean) - self.mean) / self.spread

    def standardise(self, maps: Tensor) -> None:
        """Learn the scale of some training maps."""
        vectors = maps.flatten(2).mT.flatten(0, 1).to(self.mean)
        self.mean.copy_(vectors.mean(0))
        self.spread.copy_((vectors - self.mean).std(correction=0).clamp(min=1e-12))

    @abstractmethod
    def read(self, places: Tensor) -> tuple[Hand, Tensor]:
        """Each image's hand, and the B×L×P maps that show where its features fire."""

    @abstractmethod
    def board(self, hand: Hand, prediction: Tensor) -> Board: ...

    @abstractmethod
    def distil(self, places: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The loss against the classifier's logits, and the surrogate's own logits."""
