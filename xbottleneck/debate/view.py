"""What a player is told: once about its seat, and at every turn about the game."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xbottleneck.debate import rules
from xbottleneck.debate.rules import ROLES, Board, Rules


@dataclass(frozen=True)
class Seat:
    """What a player's factory receives.

    Attributes:
        role: ``"pro"`` or ``"con"``.
        rounds: How many arguments it will make.
        n_features: L, the features in each image's hand.
        n_classes: The number of classes.
        n_places: P, the cells in a feature's map.
        recipe: ``"default"`` or ``"published"``, for a player whose defaults follow it.
    """

    role: str
    rounds: int
    n_features: int
    n_classes: int
    n_places: int
    recipe: str = "default"


class GameView:
    """A batch of games, as one player sees it. Every tensor is a copy, so none can be changed.

    The classifier's own decision is not here. A player that was told the answer could bring the
    verdict round to it where the features say otherwise, and faithfulness would mean nothing.
    """

    def __init__(
        self,
        board: Board,
        terms: Rules,
        role: str,
        moves: Tensor,
        generator: torch.Generator,
        pro_claim: Tensor | None = None,
    ) -> None:
        self._board, self._terms, self._role = board, terms, role
        self._moves, self._generator, self._pro_claim = moves, generator, pro_claim

    @property
    def role(self) -> str:
        """``"pro"`` or ``"con"``."""
        return self._role

    @property
    def rules(self) -> Rules:
        """The game's ``rounds``, ``threshold`` and whether it is ``committed``."""
        return self._terms

    @property
    def round(self) -> int:
        """From 0. It equals ``rules.rounds`` when the claims are made."""
        return self._moves.shape[1] // 2

    @property
    def generator(self) -> torch.Generator:
        """A seeded source of chance, on the CPU."""
        return self._generator

    @property
    def contributions(self) -> Tensor:
        """B×L×classes: what each feature adds to each of the judge's logits."""
        return self._board.contributions.clone()

    @property
    def bias(self) -> Tensor:
        """The judge's logits with no feature at all."""
        return self._board.bias.clone()

    @property
    def maps(self) -> Tensor:
        """B×L×P: each feature's quantized map, flattened."""
        return self._board.maps.clone()

    @property
    def decision(self) -> Tensor:
        """B: the judge's class with every feature, which the proponent defends."""
        return self._board.whole().argmax(-1)

    @property
    def moves(self) -> Tensor:
        """B×t: the features argued so far, in order of play."""
        return self._moves.clone()

    @property
    def own_moves(self) -> Tensor:
        """Those of `moves` that this player made."""
        return self._moves[:, ROLES.index(self._role) :: 2].clone()

    @property
    def free(self) -> Tensor:
        """B×L: true for the features that may still be argued."""
        return rules.free_features(self._moves, self._board.contributions.shape[1])

    @property
    def padding(self) -> Tensor:
        """B×L: true for features that only fill the hand up, where a class has few patterns."""
        padding = self._board.padding
        return torch.zeros_like(self.free) if padding is None else padding.clone()

    @property
    def pro_claim(self) -> Tensor | None:
        """B: the proponent's final claim, once it has been made."""
        return None if self._pro_claim is None else self._pro_claim.clone()

    def judge(self, moves: Tensor) -> Tensor:
        """B×classes: the judge's logits for any B×t features."""
        return self._board.judge(moves)

    def claims_of(self, moves: Tensor) -> Tensor:
        """B×t: the class of each of those features by itself."""
        return rules.argument_claims(self._board, moves)
