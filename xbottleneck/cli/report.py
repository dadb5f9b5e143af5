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
    baseline: Annotated[
        list[str] | None,
        typer.Option(help="An explainer to show; repeat for more, or say none."),
    ] = None,
    setup: classifiers.Setup = classifiers.NOTHING_SAID,
    backbone: classifiers.Backbone = None,
    tables: options.Tables = options.NO_TABLES,
    images: Annotated[int, typer.Option(min=1, help="How many to show.")] = 50,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "test",
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Why the model decided",
    seed: options.Seed = 0,
    cache: options.Cache = True,
    device: options.Device = "auto",
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write one HTML file, in which a person can see why a model decides, and correct it."""
    from xbottleneck.api.holding import checked_model
    from xbottleneck.backbone.wrapped import as_model
    from xbottleneck.debate.model import check_beside
    from xbottleneck.reporting.rendering import page_output

    page_output(out, "report", overwrite)
    loaded = classifiers.classifier(model, setup, backbone, tables.many_labels)
    inner = getattr(as_model(loaded), "decider", loaded)
    data = tables.images(folder, getattr(inner, "concepts", []))
    debater = None if debate is None else classifiers.saved(debate, backbone, setup.transform)
    audited = None if audit is None else classifiers.saved_audit(audit, backbone, setup.transform)
    check_beside(loaded, debater)
    network, data = checked_model(loaded, data, device, True, (audited, debater))
    loaded = loaded if as_model(loaded) is network else network
    written = xb.report(
        loaded,
        data,
        out,
        debate=debater,
        baselines=[options.choice(text) for text in baseline if text != "none"]
        if baseline
        else None,
        images=images,
        split=split,
        title=title,
        seed=seed,
        cache=cache,
        device=device,
        audit=audited,
        file_names=file_names,
        overwrite=overwrite,
    )
    options.say(str(loaded.setup))
    options.emit(str(written), {"path": str(written), "setup": loaded.setup.to_dict()}, as_json)
