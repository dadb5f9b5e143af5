"""Playing a batch of games: asking each player in turn, and holding it to the rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xbottleneck.base.errors import PluginError, blaming
from xbottleneck.base.names import quote
from xbottleneck.debate import rules
from xbottleneck.debate.players import Player
from xbottleneck.debate.rules import ROLES, Board, Outcome, Rules
from xbottleneck.debate.view import GameView

TITLES = {"pro": "proponent", "con": "opponent"}


class Seated(NamedTuple):
    """A player, and the name that messages call it by."""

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
    return f"The player {quote(seated[side].name)}, as {TITLES[ROLES[side]]},"
