"""Registers the built-in cues through the plugin interface."""

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.swaps import cue


@hookimpl
def register_cues(register: Register) -> None:
    for kind in (cue.Background, cue.Border, cue.Tone, cue.Grain, cue.Region, cue.Zoom, cue.Blur):
        register(kind.__name__.lower(), kind)
