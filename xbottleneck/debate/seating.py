"""From the players that a user names to players in their seats."""

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from xbottleneck.base import choices
from xbottleneck.base.choices import Choice
from xbottleneck.base.errors import PluginError, UsageError
from xbottleneck.base.names import quote
from xbottleneck.debate.players import Player
from xbottleneck.debate.view import Seat

PlayerLike: TypeAlias = choices.ChoiceLike
M = TypeVar("M", bound=nn.Module)


def choose(player: object) -> Choice:
    choice = choices.choose("players", player)
    choices.checked_factory("players", choice, 1)
    return choice


def require_pair(players: object) -> Sequence[Any]:
    if isinstance(players, str) or not isinstance(players, Sequence) or len(players) != 2:
        raise UsageError(
            'players must name a proponent and an opponent, such as ("learned", "greedy"); '
            f"got {players!r}."
        )
    return players


def take_seat(choice: Choice, seat: Seat) -> Player:
    player = choices.make("players", choice, seat)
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
