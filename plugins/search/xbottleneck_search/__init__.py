"""A player that looks ahead by minimax, and a measure of how far it can exploit other players."""

import math

import torch
from torch import Tensor

import xbottleneck as xb

# Of the judge's margin, which only decides between moves of equal utility.
_TIE_BREAK = 0.01


class Search(xb.Player):
    """Plays for the game's utility: the rounds won and the verdict.

    Args:
        depth: How many moves to look ahead, its own next one included.
        width: How many of the best-looking moves to follow at each turn. The last tries them all.
    """

    def __init__(self, seat: xb.Seat, depth: int = 4, width: int = 4) -> None:
        super().__init__(seat)
        for name, value in (("depth", depth), ("width", width)):
            if not isinstance(value, int) or value < 1:
                raise xb.UsageError(f"{name} must be a whole number of at least 1; got {value!r}.")
        self.depth, self.width = depth, width

    def move(self, view: xb.GameView) -> Tensor:
        return _Tree(view, self.width).best(view.moves, self.depth)[1]

    def claim(self, view: xb.GameView) -> Tensor:
        """The opponent can do no better than to claim the verdict, which may be to concede."""
        return view.decision if view.role == "pro" else view.judge(view.moves).argmax(1)


class _Tree:
    def __init__(self, view: xb.GameView, width: int) -> None:
        self.parts, self.bias, self.rules = view.contributions, view.opening[:, None], view.rules
        self.width, self.rows = width, torch.arange(len(self.parts), device=self.bias.device)
        classes = torch.arange(self.parts.shape[2], device=self.bias.device)
        self.others = (classes != view.decision[:, None])[:, None]
        self.doubt = self._doubt(self.bias + self.parts.sum(1, keepdim=True))

    def _doubt(self, logits: Tensor) -> Tensor:
        return (logits.softmax(2) * self.others).sum(2)

    def _strengths(self, pairs: Tensor) -> Tensor:
        gaps = (self._doubt(self.bias + pairs) - self.doubt).abs()
        return torch.where(gaps <= self.rules.threshold, 1.0, -1.0)

    def values(self, moves: Tensor) -> Tensor:
        """B×L: the proponent's utility, if the game ended with each feature as the next move."""
        played, turn = self.parts[self.rows[:, None], moves], moves.shape[1]
        whole = turn - turn % 2
        value = self._strengths(played[:, 0:whole:2] + played[:, 1:whole:2]).sum(1, keepdim=True)
        if turn % 2:
            value = value + self._strengths(played[:, -1:] + self.parts)
        logits = self.bias + played.sum(1, keepdim=True) + self.parts
        margin = (logits * ~self.others).sum(2) - logits.masked_fill(~self.others, -math.inf).amax(
            2
        )
        reward = torch.where(margin > 0, 0.0 if self.rules.committed else 1.0, -1.0)
        return value + reward + _TIE_BREAK * margin / (1 + margin.abs())

    def best(self, moves: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The proponent's value under best play from here, and the move that leads to it."""
        turn = moves.shape[1]
        sign = -1 if turn % 2 else 1
        own = (sign * self.values(moves)).scatter(1, moves, -math.inf)
        if depth == 1 or turn + 1 == 2 * self.rules.rounds:
            value, move = own.max(1)
            return sign * value, move
        tried = own.topk(min(self.width, own.shape[1] - turn)).indices
        after = (torch.cat([moves, move[:, None]], 1) for move in tried.T)
        value, at = torch.stack([sign * self.best(one, depth - 1)[0] for one in after], 1).max(1)
        return sign * value, tried[self.rows, at]


class Exploitability:
    """What a search player gains in each seat over the player who has it, summed over both seats.

    It is zero if neither could do better, and a lower bound, since the search is not complete.
    """

    models = ("debate",)
    controlled = False

    def __init__(self, depth: int = 4, width: int = 4) -> None:
        self.player = ("search", {"depth": depth, "width": width})

    def __call__(self, trial: xb.metrics.DebateTrial) -> float:
        # The utilities sum to zero, so the debate's own cancel.
        as_pro = trial.with_players(self.player, None).games.utilities[:, 0]
        as_con = trial.with_players(None, self.player).games.utilities[:, 1]
        most = 2 * (trial.games.moves.shape[1] + 1)
        return trial.mean_difference(as_pro + as_con, most)


@xb.hookimpl
def register_players(register: xb.Register) -> None:
    register("search", Search)


@xb.hookimpl
def register_metrics(register: xb.Register) -> None:
    register("exploitability", Exploitability)
