"""``reproduce``."""

from pathlib import Path
from typing import Annotated

import typer

import xbottleneck as xb
from xbottleneck.cli import options
from xbottleneck.errors import UsageError
from xbottleneck.names import quote

Out = Annotated[Path, typer.Option("--out", "-o", help="The study's folder. Reuse it to resume.")]
Seeds = Annotated[int, typer.Option(min=1, help="Runs of each setting.")]
Epochs = Annotated[int | None, typer.Option(min=1, help="Cut training short, for a quick look.")]


def debates(
    out: Out = Path("debates-study"),
    mnist: Annotated[Path | None, typer.Option(help="The folder of MNIST's idx files.")] = None,
    shapes: Annotated[bool, typer.Option(help="Include the generated shapes.")] = True,
    folder: Annotated[
        list[Path] | None,
        typer.Option(help="Images in class folders, such as AFHQ's; repeat for more."),
    ] = None,
    backbone: Annotated[list[str], typer.Option(help="plain, or a timm name; repeat for more.")] = [
        "plain",
        "resnet18",
        "densenet121",
    ],
    rounds: Annotated[list[int], typer.Option(min=1, help="Repeat for more.")] = [4, 6, 10],
    recipe: Annotated[list[str], typer.Option(help="Repeat for more.")] = ["published", "default"],
    sweeps: Annotated[
        bool, typer.Option(help="Vary distance, codebook size and commitment too.")
    ] = True,
    seeds: Seeds = 3,
    images: Annotated[int, typer.Option(min=12, help="The most training images.")] = 6000,
    classifier_epochs: Annotated[int | None, typer.Option(min=1, help="For each one.")] = None,
    epochs: Epochs = None,
    cache: options.Cache = True,
    as_json: options.Json = False,
) -> None:
    """Train classifiers, and debate them by the published recipe and by ours."""
    datasets = {} if mnist is None else {"mnist": xb.datasets.mnist(mnist)}
    if shapes:
        datasets["shapes"] = xb.datasets.shapes(min(8000, 2 * images), size=32)
    for path in folder or ():
        if (name := path.expanduser().resolve().name) in datasets:
            raise UsageError(f"Two data sets are called {quote(name)}. Rename a folder.")
        datasets[name] = xb.load_images(path)
    study = xb.reproduce_debates(
        out,
        datasets,
        backbones=backbone,
        rounds=rounds,
        recipes=recipe,
        sweeps=sweeps,
        seeds=seeds,
        images=images,
        classifier_epochs=classifier_epochs,
        epochs=epochs,
        cache=cache,
    )
    _report(study, as_json)


def _report(study: "xb.Study", as_json: bool) -> None:
    options.say(f"Wrote {', '.join(map(str, study.files))}")
    options.emit(str(study), study.to_dict(), as_json)
