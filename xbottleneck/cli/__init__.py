"""The ``xbottleneck`` command. Nothing here imports torch until a command runs."""

from xbottleneck.cli.app import main

__all__ = ["main"]
