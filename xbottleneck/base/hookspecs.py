"""The hooks that a plugin may implement."""

from collections.abc import Callable
from typing import Any

import pluggy

PROJECT = "xbottleneck"
KINDS = ("bottlenecks", "metrics", "players", "explainers", "policies", "annotators", "cues")

Register = Callable[[str, Callable[..., Any]], None]

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_bottlenecks(register: Register) -> None:
    """Add heads: ``factory(in_features, concepts, n_classes, **options)`` gives a `Bottleneck`."""


@hookspec
def register_metrics(register: Register) -> None:
    """Add metrics: ``factory(**options)`` gives a `Metric`."""


@hookspec
def register_players(register: Register) -> None:
    """Add debate players: ``factory(seat, **options)`` gives a `Player`."""


@hookspec
def register_explainers(register: Register) -> None:
    """Add explainers: ``factory(**options)`` gives an `Explainer`."""


@hookspec
def register_policies(register: Register) -> None:
    """Add policies: ``factory(**options)`` gives a `Policy`."""


@hookspec
def register_annotators(register: Register) -> None:
    """Add annotators: ``factory(**options)`` gives an `Annotator`."""


@hookspec
def register_cues(register: Register) -> None:
    """Add cues for the audit: ``factory(**options)`` gives a `Cue`."""
