"""The `Player` interface, the two players that need no training, and the loop of a game."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from xbottleneck.base import registry
from xbottleneck.base.errors import PluginError, UsageError, blaming
from xbottleneck.base.registry import Choice
from xbottleneck.base.text import quote
from xbottleneck.debate import rules
from xbottleneck.debate.rules import ROLES, Board, GameView, Outcome, Rules, Seat, pick

_LEADERS = 8

# An opponent concedes unless its class is at least this likely, relative to the proponent's.
_CLOSE_ENOUGH = 0.5

PlayerLike: TypeAlias = registry.ChoiceLike
M = TypeVar("M", bound=nn.Module)

_TITLES = ("proponent", "opponent")


def log_odds(logits: Tensor) -> Tensor:
    """The log-odds of the first class against all others."""
    return logits[..., 0] - logits[..., 1:].logsumexp(-1)


class MoveScores:
    """A board cut down to the leading classes, so that a move costs the same with 1,000 classes.

    The classes are sorted by the judge's logits, so the first is its decision. Any that are left
    out are merged into one last class.

    Attributes:
        contributions: B×L×classes: what each feature adds to each logit.
        bias: B×1×classes: the judge's logits before any argument.
        doubt: B×1: the judge's probability that its decision is wrong.
    """

    def __init__(self, view: GameView) -> None:
        contributions, bias = view.contributions, view.opening
        whole, count = bias + contributions.sum(1), bias.shape[1]
        self._rivals = min(_LEADERS, count) - 1
        leaders = whole.topk(self._rivals + 1).indices
        self.contributions = pick(contributions.mT, leaders).mT
        self.bias = pick(bias, leaders)[:, None]
        if count > _LEADERS:
            others = torch.ones_like(whole).scatter_(1, leaders, 0.0)
            usual = contributions @ others[..., None] / (count - _LEADERS)
            self.contributions = torch.cat([self.contributions, usual], -1)
            self.bias = torch.cat(
                [self.bias, (bias + others.log()).logsumexp(1)[:, None, None]], -1
            )
        self.doubt = whole.softmax(1).scatter(1, leaders[:, :1], 0.0).sum(1, keepdim=True)

    def judge(self, moves: Tensor) -> Tensor:
        """B×1×classes: the judge's logits from these moves alone."""
        return self.bias + pick(self.contributions, moves).sum(1, keepdim=True)

    def gaps(self, logits: Tensor) -> Tensor:
        """B×t: how far each of B×t×classes logits misses the judge's confidence."""
        return (self.doubt - logits.softmax(-1)[..., 1:].sum(-1)).abs()

    def defence(self, view: GameView) -> Tensor:
        """B×L: by how much each feature would raise the log-odds of the decision."""
        now = self.judge(view.moves)
        return log_odds(now + self.contributions) - log_odds(now)

    def attack(self, view: GameView) -> Tensor:
        """B×L: how much each feature would help the rival that has the best chance to win."""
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


def own_side(view: GameView) -> Tensor:
    """B×L: true for the features that speak for this player."""
    supports = (view.contributions + view.bias).argmax(2) == view.decision[:, None]
    return supports if view.role == "pro" else ~supports


class Player(nn.Module, ABC):
    """Plays one side of a batch of games. Only `move` is required."""

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self.seat = seat

    def begin(self, view: GameView) -> None:
        """Called before the first move of each batch."""

    @abstractmethod
    def move(self, view: GameView) -> Tensor:
        """Choose a free feature in each game, and return the B indices."""

    def claim(self, view: GameView) -> Tensor:
        """Return the B classes that this player claims after the last round.

        By default the proponent claims the judge's decision. The opponent claims the likeliest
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
    """Argues a free feature at random, as a control.

    Args:
        loyal: Argue only features that speak for its own side, while any are free.
    """

    def __init__(self, seat: Seat, loyal: bool = False) -> None:
        super().__init__(seat)
        self.loyal = loyal

    def move(self, view: GameView) -> Tensor:
        # Padding is played last, or this control would be unfairly weak.
        chances = view.free * torch.where(view.padding, 1e-9, 1.0)
        if self.loyal:
            chances = chances * torch.where(own_side(view), 1.0, 1e-18)
        return torch.multinomial(chances.cpu(), 1, generator=view.generator)[:, 0]


class GreedyPlayer(Player):
    """Argues the feature that helps its side most right now.

    The proponent raises the odds of the judge's decision. The opponent helps whichever rival
    its remaining moves could bring closest to that decision.
    """

    def begin(self, view: GameView) -> None:
        self._scores = MoveScores(view)

    def move(self, view: GameView) -> Tensor:
        return self._scores.greedy_move(view)


def choose(player: object) -> Choice:
    choice = registry.choose("players", player)
    registry.checked_factory("players", choice, 1)
    return choice


def require_pair(players: object) -> Sequence[Any]:
    if isinstance(players, str) or not isinstance(players, Sequence) or len(players) != 2:
        raise UsageError(
            'players must name a proponent and an opponent, such as ("learned", "greedy"); '
            f"got {players!r}."
        )
    return players


def take_seat(choice: Choice, seat: Seat) -> Player:
    player = registry.make("players", choice, seat)
    if not isinstance(player, Player):
        raise PluginError(
            f"The player {quote(choice.name)} gave a {type(player).__name__}; "
            "its factory must return an xbottleneck.Player."
        )
    return player


def for_one_batch(player: M) -> M:
    """A copy in evaluation mode that shares the weights, so that no two threads share a game.

    A player keeps the state of its games in attributes. ``copy.deepcopy`` would take longer than
    the game, and fail on a plugin's player that holds a connection.
    """
    own = copy.copy(player)
    for name, value in vars(player).items():
        if isinstance(value, list | dict | set):
            vars(own)[name] = copy.copy(value)
    for name, part in player.named_children():
        if not isinstance(part, torch.jit.ScriptModule):
            own.add_module(name, for_one_batch(part))
    own.training = False
    return own


def is_trainable(player: Player) -> bool:
    return type(player).loss is not Player.loss and any(True for _ in player.parameters())


class Seated(NamedTuple):
    """A player, and its name for error messages."""

    name: str
    player: Player


def play(
    board: Board, terms: Rules, seated: Sequence[Seated], generator: torch.Generator
) -> Outcome:
    batch, count, classes = board.contributions.shape
    moves = board.prediction.new_empty(batch, 0)
    claims: list[Tensor] = []

    def ask(side: int, method: Callable[[GameView], Any]) -> Any:
        pro_claim = claims[0] if claims else None
        with blaming(_who(seated, side)):
            return method(GameView(board, terms, ROLES[side], moves, generator, pro_claim))

    def checked(side: int, answer: Any, allowed: Tensor, what: str, act: str) -> Tensor:
        if fault := rules.find_fault(answer, allowed, what):
            raise PluginError(f"{_who(seated, side)} made an illegal {act}: {fault}.")
        return answer.to(allowed.device, torch.long, copy=True)

    for side, (_, player) in enumerate(seated):
        ask(side, player.begin)
    for number in range(1, terms.rounds + 1):
        for side, (_, player) in enumerate(seated):
            free, act = rules.free_features(moves, count), f"move in round {number}"
            move = checked(side, ask(side, player.move), free, "feature", act)
            moves = torch.cat([moves, move[:, None]], dim=1)
    any_class = moves.new_ones(1, 1, dtype=torch.bool).expand(batch, classes)
    for side, (_, player) in enumerate(seated):
        claims.append(checked(side, ask(side, player.claim), any_class, "class", "claim"))
    return rules.score(board, terms, moves, torch.stack(claims, dim=1))


def _who(seated: Sequence[Seated], side: int) -> str:
    return f"The player {quote(seated[side].name)}, as {_TITLES[side]},"
