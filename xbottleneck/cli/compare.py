"""``compare``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import distinct
from xbottleneck.cli import classifiers, options


@options.shared
def compare(
    model: classifiers.Model,
    folder: Annotated[Path | None, typer.Argument(help="The images, or CUB's folder.")] = None,
    also: Annotated[list[str] | None, typer.Option(help="Another model; repeat for more.")] = None,
    shortcut: Annotated[
        bool,
        typer.Option("--shortcut", help="With no folder: train MODEL on a planted patch instead."),
    ] = False,
    setup: classifiers.Setup = classifiers.NOTHING_SAID,
    backbone: classifiers.Backbone = None,
    tables: options.Tables = options.NO_TABLES,
    explainer: Annotated[
        list[str] | None,
        typer.Option(help="NAME or NAME:OPTION=VALUE,…; repeat for more. By default, all."),
    ] = None,
    metric: options.Metrics = None,
    images: Annotated[int, typer.Option(min=1, help="How many to explain.")] = 50,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "test",
    masks: Annotated[Path | None, typer.Option(help="Masks, named as the images.")] = None,
    reference: Annotated[str, typer.Option(help="What differences are taken from.")] = "gradcam",
    epochs: Annotated[int, typer.Option(min=1, help="Of the training for --shortcut.")] = 4,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="For CSV, JSON and a picture; and to resume.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure explainers against each other, on the same images."""
    from xbottleneck.data.finder import relative_names

    if shortcut == (folder is not None):
        raise UsageError("Give either a folder of images or --shortcut.")
    settings: dict[str, Any] = {"images": images, "reference": reference, "seed": seed, "out": out}
    settings |= {"explainers": options.choices(explainer), "metrics": options.choices(metric)}
    settings |= {"device": device, "overwrite": overwrite}
    if folder is None:
        setup.refuse("--shortcut trains a model of its own")
        unused = {
            "--also": also,
            "--masks": masks,
            "A table": tables.files,
        }
        for name, value in (unused | {"--split": split != "test"}).items():
            if value:
                raise UsageError(f"{name} is for a folder, but --shortcut makes its own images.")
        result = xb.compare_on_shortcut(model, epochs=epochs, **settings)
    else:
        others = classifiers.Setup(no_check=setup.no_check)
        nets = [classifiers.classifier(model, setup, backbone, tables.many_labels)]
        nets += [classifiers.classifier(name, others) for name in also or ()]
        # The names are written into the results, where no absolute path belongs.
        paths = [Path(name).expanduser() for name in (model, *(also or ()))]
        models = dict(zip(distinct(relative_names(paths)), nets, strict=True))
        data = tables.images(folder)
        options.check_outside(out, folder, data)
        result = xb.compare(models, data, split=split, masks=masks, **settings)
    if out is not None:
        options.say(f"Wrote the comparison to {out}")
    options.emit(str(result), result.to_dict(), as_json)
