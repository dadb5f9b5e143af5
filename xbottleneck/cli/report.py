"""``report``."""

from pathlib import Path
from typing import Annotated

import typer

import xbottleneck as xb
from xbottleneck.cli import classifiers, options


@options.shared
def report(
    model: classifiers.Model,
    folder: options.Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write.")] = Path(
        "report.html"
    ),
    debate: Annotated[str | None, typer.Option(help="A saved debate, to show too.")] = None,
    audit: Annotated[str | None, typer.Option(help="A saved audit, to show too.")] = None,
    classes: options.ClassNames = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(help="An explainer to show; repeat for more, or say none."),
    ] = None,
    checkpoint: classifiers.Checkpoint = None,
    backbone: classifiers.Backbone = None,
    tables: options.Tables = options.NO_TABLES,
    images: Annotated[int, typer.Option(min=1, help="How many to show.")] = 50,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "test",
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Why the model decided",
    seed: options.Seed = 0,
    cache: options.Cache = True,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write one HTML file, in which a person can see why a model decides, and correct it."""
    loaded = classifiers.classifier(model, checkpoint, backbone=backbone)
    inner = getattr(loaded, "decider", loaded)
    written = xb.report(
        classifiers.declared(loaded, options.lines(classes), tables.many_labels),
        tables.images(folder, getattr(inner, "concepts", [])),
        out,
        debate=None if debate is None else classifiers.saved(debate, backbone),
        baselines=[options.choice(text) for text in baseline if text != "none"]
        if baseline
        else None,
        images=images,
        split=split,
        title=title,
        seed=seed,
        cache=cache,
        device=device,
        audit=None if audit is None else classifiers.saved_audit(audit, backbone),
    )
    options.emit(str(written), {"path": str(written)}, as_json)
