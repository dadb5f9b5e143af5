"""What each possible move would do, for the players that look one move ahead."""

import math

import torch
from torch import Tensor

from xbottleneck.debate.rules import pick
from xbottleneck.debate.view import GameView

_LEADERS = 8


def log_odds(logits: Tensor) -> Tensor:
    """Of the first class against all others."""
    return logits[..., 0] - logits[..., 1:].logsumexp(-1)


class MoveScores:
    """A board cut down to the leading classes, so that a move costs the same with 1,000 classes.

    The classes are in the judge's order, so that the first is its decision. If any are left out,
    one last class stands for them all.

    Attributes:
        contributions: B×L×classes, in that order.
        bias: B×1×classes.
        doubt: B×1: the judge's probability that its decision is wrong.
    """

    def __init__(self, view: GameView) -> None:
        contributions, bias = view.contributions, view.bias
        whole = bias + contributions.sum(1)
        self._rivals = min(_LEADERS, len(bias)) - 1
        leaders = whole.topk(self._rivals + 1).indices
        self.contributions, self.bias = pick(contributions.mT, leaders).mT, bias[leaders][:, None]
        if len(bias) > _LEADERS:
            others = torch.ones_like(whole).scatter_(1, leaders, 0.0)
            usual = contributions @ others[..., None] / (len(bias) - _LEADERS)
            self.contributions = torch.cat([self.contributions, usual], -1)
            self.bias = torch.cat(
                [self.bias, (bias + others.log()).logsumexp(1)[:, None, None]], -1
            )
        self.doubt = whole.softmax(1).scatter(1, leaders[:, :1], 0.0).sum(1, keepdim=True)

    def judge(self, moves: Tensor) -> Tensor:
        """B×1×classes."""
        return self.bias + pick(self.contributions, moves).sum(1, keepdim=True)

    def gaps(self, logits: Tensor) -> Tensor:
        """B×t: how far each of B×t×classes logits misses the judge's confidence."""
        return (self.doubt - logits.softmax(-1)[..., 1:].sum(-1)).abs()

    def defence(self, view: GameView) -> Tensor:
        """B×L: by how much each feature would raise the log-odds of the decision."""
        now = self.judge(view.moves)
        return log_odds(now + self.contributions) - log_odds(now)

    def attack(self, view: GameView) -> Tensor:
        """B×L: what each feature would gain on the decision, for the rival with most in reach."""
        rivals = slice(1, self._rivals + 1)
        now = self.judge(view.moves)[:, 0]
        gains = self.contributions[..., rivals] - self.contributions[..., :1]
        open_gains = gains.masked_fill(~view.free[..., None], -math.inf)
        reach = open_gains.topk(view.rules.rounds - view.round, dim=1).values.sum(1)
        return pick(gains.mT, (now[:, rivals] + reach).argmax(1, keepdim=True))[:, 0]

    def greedy_move(self, view: GameView) -> Tensor:
        gains = self.defence(view) if view.role == "pro" else self.attack(view)
        return best_free(gains, view.free)


def best_free(scores: Tensor, free: Tensor) -> Tensor:
    return scores.masked_fill(~free, -math.inf).argmax(1)
