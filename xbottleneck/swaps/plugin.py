"""Registers the built-in cues through the plugin interface."""

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.swaps import builtin


@hookimpl
def register_cues(register: Register) -> None:
    defaults = (
        builtin.Background,
        builtin.Border,
        builtin.Tone,
        builtin.Grain,
        builtin.Saturation,
        builtin.Sharpness,
    )
    for kind in (*defaults, builtin.Region, builtin.Zoom, builtin.Blur):
        register(kind.__name__.lower(), kind)
