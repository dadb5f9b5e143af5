"""The hooks that a plugin may implement."""

from collections.abc import Callable
from typing import Any

import pluggy

PROJECT = "xbottleneck"

Register = Callable[[str, Callable[..., Any]], None]

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_bottlenecks(register: Register) -> None:
    """Add heads: ``factory(in_features, concepts, n_classes, **options)`` gives a `Bottleneck`."""


@hookspec
def register_metrics(register: Register) -> None:
    """Add metrics: a function of a trial, or a factory that gives a `Metric`."""


@hookspec
def register_players(register: Register) -> None:
    """Add debate players: ``factory(seat, **options)`` gives a `Player`."""


@hookspec
def register_explainers(register: Register) -> None:
    """Add explainers: a function of a `Request`, or a factory that gives an `Explainer`."""


@hookspec
def register_policies(register: Register) -> None:
    """Add policies: a function of an `Inquiry`, or a factory that gives a `Policy`."""


@hookspec
def register_annotators(register: Register) -> None:
    """Add annotators: a function of a `Query`, or a factory that gives an `Annotator`."""


@hookspec
def register_cues(register: Register) -> None:
    """Add cues for the audit: a function of images and donors, or a factory that gives a `Cue`."""
