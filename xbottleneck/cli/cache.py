"""``cache``."""

from typing import Annotated

import typer

import xbottleneck as xb
from xbottleneck.cli import options


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove what it holds.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show where features and checkpoints are cached, and their size."""
    from xbottleneck.features.cache import cache_root

    folder, freed = cache_root(True), xb.clear_cache() if clear else 0
    size = xb.cache_size()
    text = (
        f"Freed {freed / 1e6:,.1f} MB in {folder}" if clear else f"{size / 1e6:,.1f} MB in {folder}"
    )
    options.emit(text, {"folder": str(folder), "bytes": size, "freed": freed}, as_json)
