"""``export``."""

from pathlib import Path
from typing import Annotated

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options


def export(
    model: classifiers.SavedModel,
    path: Annotated[
        Path | None, typer.Argument(help="The ONNX file; MODEL.onnx by default.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The same, as an option.")] = None,
    corrections: Annotated[bool, typer.Option(help="Give it that optional input.")] = True,
    backbone: classifiers.Backbone = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a saved concept model or classifier as ONNX."""
    if path and out:
        raise UsageError("Give the file once: as an argument, or with --out.")
    target = path or out or Path(f"{Path(model).resolve().name}.onnx")
    written = xb.export(
        classifiers.saved(model, backbone), target, corrections=corrections, overwrite=overwrite
    )
    options.emit(str(written), {"path": str(written)}, as_json)
