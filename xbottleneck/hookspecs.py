"""The hooks that a plugin may implement."""

from collections.abc import Callable
from typing import Any

import pluggy

PROJECT = "xbottleneck"
KINDS = ("bottlenecks", "metrics", "players", "explainers", "policies")

Register = Callable[[str, Callable[..., Any]], None]

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_bottlenecks(register: Register) -> None:
    """Add heads: ``factory(in_features, concepts, n_classes, **options)`` gives a `Bottleneck`."""


@hookspec
def register_metrics(register: Register) -> None:
    """Add metrics: ``factory()`` gives a callable that takes a `Trial` and returns a number."""


@hookspec
def register_players(register: Register) -> None:
    """Add debate players: ``factory(seat, **options)`` gives a `Player`."""


@hookspec
def register_explainers(register: Register) -> None:
    """Add explainers: ``factory(**options)`` gives a callable from a `Request` to maps."""


@hookspec
def register_policies(register: Register) -> None:
    """Add policies: ``factory()`` gives a callable that scores the questions of an `Inquiry`."""
