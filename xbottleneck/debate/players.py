"""What a player must provide, and the two that need no training."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from xbottleneck.debate.move_scores import MoveScores
from xbottleneck.debate.rules import Outcome, pick
from xbottleneck.debate.view import GameView, Seat

# An opponent stands by a rival class that the argued features make at least this likely, as a
# share of the proponent's class.
_CLOSE_ENOUGH = 0.5


class Player(nn.Module, ABC):
    """Plays one seat in a batch of games. Only `move` is required."""

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self.seat = seat

    def begin(self, view: GameView) -> None:
        """Called before the first move of each batch."""

    @abstractmethod
    def move(self, view: GameView) -> Tensor:
        """B indices of free features."""

    def claim(self, view: GameView) -> Tensor:
        """B classes, after the last round.

        By default the proponent claims the surrogate's decision. The opponent claims the likeliest
        rival that it has argued for, or concedes if that rival is not close.
        """
        claim = view.pro_claim
        if claim is None:
            return view.decision
        logits, argued = view.judge(view.moves), view.claims_of(view.own_moves)
        support = pick(logits, argued).masked_fill(argued == claim[:, None], -math.inf)
        best, position = support.max(1, keepdim=True)
        is_close = best >= pick(logits, claim[:, None]) + math.log(_CLOSE_ENOUGH)
        return torch.where(is_close, pick(argued, position), claim[:, None])[:, 0]

    def loss(self, outcome: Outcome, phase: str) -> Tensor | None:
        """What `fit` should minimise for the batch just played, if this player has weights.

        Args:
            phase: ``"imitation"``, ``"supportive"`` or ``"contrastive"``.
        """
        return None


class RandomPlayer(Player):
    """Argues any free feature: the control."""

    def move(self, view: GameView) -> Tensor:
        # Padding comes last, or the control would look worse than chance is.
        chances = view.free * torch.where(view.padding, 1e-9, 1.0)
        return torch.multinomial(chances.cpu(), 1, generator=view.generator)[:, 0]


class GreedyPlayer(Player):
    """Argues the feature that does most for its side at once.

    The proponent raises the odds of the surrogate's decision. The opponent helps whichever rival
    its remaining moves could bring nearest to that.
    """

    def begin(self, view: GameView) -> None:
        self._scores = MoveScores(view)

    def move(self, view: GameView) -> Tensor:
        return self._scores.greedy_move(view)
