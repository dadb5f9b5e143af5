"""``export`` and ``cache``."""

from pathlib import Path
from typing import Annotated

import typer

import xbottleneck as xb
from xbottleneck.cli import options
from xbottleneck.errors import UsageError


def export(
    model: options.SavedModel,
    path: Annotated[
        Path | None, typer.Argument(help="The ONNX file; MODEL.onnx by default.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The same, as an option.")] = None,
    corrections: Annotated[bool, typer.Option(help="Give it that optional input.")] = True,
    as_json: options.Json = False,
) -> None:
    """Write a saved concept model or classifier as ONNX."""
    if path and out:
        raise UsageError("Give the file once: as an argument, or with --out.")
    target = path or out or Path(f"{model.resolve().name}.onnx")
    written = xb.export(xb.load(model), target, corrections=corrections)
    options.emit(str(written), {"path": str(written)}, as_json)


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove what it holds.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show where features and checkpoints are cached, and their size."""
    from xbottleneck.data.housekeeping import cache_root

    folder, freed = cache_root(True), xb.clear_cache() if clear else 0
    size = xb.cache_size()
    text = (
        f"Freed {freed / 1e6:,.1f} MB in {folder}" if clear else f"{size / 1e6:,.1f} MB in {folder}"
    )
    options.emit(text, {"folder": str(folder), "bytes": size, "freed": freed}, as_json)
