"""From the players that a user names to players in their seats."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xbottleneck import registry
from xbottleneck.debate.players import Player
from xbottleneck.debate.view import Seat
from xbottleneck.errors import PluginError, UsageError
from xbottleneck.names import quote

PlayerLike: TypeAlias = str | tuple[str, Mapping[str, Any]]


class Choice(NamedTuple):
    """A registered player's name, and the options for its factory."""

    name: str
    options: dict[str, Any]


def choose(player: object) -> Choice:
    parts = (player, {}) if isinstance(player, str) else player
    if not (isinstance(parts, Sequence) and len(parts) == 2 and isinstance(parts[1], Mapping)):
        raise UsageError(f"A player is a name, or a name and a dict of options; got {player!r}.")
    choice = Choice(parts[0], dict(parts[1]))
    signature = inspect.signature(registry.installed().get("players", choice.name).factory)
    try:
        signature.bind(None, **choice.options)
    except TypeError as error:
        raise UsageError(f"The options do not suit {quote(choice.name)}: {error}.") from error
    return choice


def require_pair(players: object) -> Sequence[Any]:
    if isinstance(players, str) or not isinstance(players, Sequence) or len(players) != 2:
        raise UsageError(
            'players must name a proponent and an opponent, such as ("learned", "greedy"); '
            f"got {players!r}."
        )
    return players


def take_seat(choice: Choice, seat: Seat) -> Player:
    player = registry.installed().get("players", choice.name).factory(seat, **choice.options)
    if not isinstance(player, Player):
        raise PluginError(
            f"The player {quote(choice.name)} gave a {type(player).__name__}; "
            "its factory must return an xbottleneck.Player."
        )
    return player


def is_trainable(player: Player) -> bool:
    return type(player).loss is not Player.loss and any(True for _ in player.parameters())
