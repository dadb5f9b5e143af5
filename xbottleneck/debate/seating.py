"""From the players that a user names to players in their seats."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from xbottleneck.base import choices
from xbottleneck.base.choices import Choice
from xbottleneck.base.errors import PluginError, UsageError
from xbottleneck.base.names import quote
from xbottleneck.debate.players import Player
from xbottleneck.debate.view import Seat

PlayerLike: TypeAlias = choices.ChoiceLike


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


def is_trainable(player: Player) -> bool:
    return type(player).loss is not Player.loss and any(True for _ in player.parameters())
