"""The commands ``compare`` and ``reproduce``."""

# ruff: noqa: RUF012 - typer shows a list's default, and never changes it

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError, check_choice
from xbottleneck.base.text import distinct, quote
from xbottleneck.cli import classifiers, options
from xbottleneck.cli.options import MAIN, MODEL, OUT, TRAINING, HelpPanel
from xbottleneck.papers.defaults import BACKBONES, HEADS, ROUNDS, SHARES, SWEEPS

_SCORING = HelpPanel("Scoring")
_PLANTED = HelpPanel("A planted shortcut")
_DATA = HelpPanel("More data sets")
_SWEEPS = HelpPanel("Sweeps")
_RECIPES = ("published", "default")

Out = Annotated[Path, MAIN("The study's folder. Give the same one again to resume.", *OUT)]
Seeds = Annotated[int, MAIN("How many seeds to run for each setting.", min=1)]


@options.grouped("checkpoint")
def compare(
    model: classifiers.Model,
    folder: Annotated[Path | None, typer.Argument(help="The images, or CUB's folder.")] = None,
    *,
    out: Annotated[
        Path | None, MAIN("The folder for the results. Give the same one again to resume.", *OUT)
    ] = None,
    also: Annotated[list[str] | None, MAIN("Another model to compare. Repeatable.")] = None,
    explainer: Annotated[
        list[str] | None,
        MAIN("An explainer, as NAME[:OPTION=VALUE,…]. Repeatable. Give all for every one."),
    ] = None,
    metric: options.Metrics = None,
    images: Annotated[int, MAIN("How many images to explain.", min=1)] = 50,
    split: options.Split = "test",
    masks: Annotated[
        Path | None, _SCORING("A folder of object masks, named as the images.")
    ] = None,
    reference: Annotated[str, _SCORING("The explainer to compare the others with.")] = "gradcam",
    smooth: Annotated[
        float, _SCORING("Blur every map by this fraction of the image's side.", min=0, max=1)
    ] = 0.0,
    seeds: Annotated[int, _SCORING("How many seeds to measure with.", min=1)] = 1,
    shortcut: Annotated[
        bool,
        _PLANTED(
            "Plant marks that a copy of MODEL learns. With no folder, use generated images.",
            "--shortcut",
        ),
    ] = False,
    epochs: Annotated[int, _PLANTED("The number of epochs on generated images.", min=1)] = 4,
    setup: classifiers.ModelOptions,
    backbone: classifiers.Backbone = None,
    tables: options.Tables,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Benchmark explainers against each other on the same images."""
    from xbottleneck.data.finder import relative_names

    if folder is None and not shortcut:
        raise UsageError("Give a folder of images, or --shortcut.")
    settings: dict[str, Any] = {"images": images, "reference": reference, "seed": seed, "out": out}
    settings |= {"explainers": options.choices(explainer), "metrics": options.choices(metric)}
    settings |= {"device": device, "overwrite": overwrite, "smooth": smooth, "seeds": seeds}
    if folder is None:
        setup.refuse("--shortcut trains a model of its own")
        unused = {"--also": also, "--masks": masks, "A table": tables.files}
        for name, value in (unused | {"--split": split != "test"}).items():
            if value:
                raise UsageError(f"{name} is for a folder, but --shortcut makes its own images.")
        result = xb.compare_on_shortcut(model, epochs=epochs, **settings)
    else:
        others = classifiers.ModelOptions(no_check=setup.no_check)
        nets = [classifiers.classifier(model, setup, backbone, tables.many_labels)]
        nets += [classifiers.classifier(name, others) for name in also or ()]
        # The names are written into the results, where no absolute path belongs.
        paths = [Path(name).expanduser() for name in (model, *(also or ()))]
        models = dict(zip(distinct(relative_names(paths)), nets, strict=True))
        data = tables.images(folder)
        options.check_outside(out, folder, data)
        result = xb.compare(models, data, split=split, masks=masks, planted=shortcut, **settings)
    if out is not None:
        options.say_after(f"For the full results, open {out / 'comparison.html'}")
    options.emit(result, as_json)


class ConceptStudyOptions(NamedTuple):
    """Keywords of `reproduce_concepts`."""

    heads: Annotated[list[str], MAIN("A head to train. Repeatable.", "--head")] = [*HEADS]
    seeds: Seeds = 5
    shares: Annotated[
        list[float], _SWEEPS("A fraction of the concept groups to keep. Repeatable.", "--share")
    ] = [*SHARES]
    backbone: Annotated[str, MODEL("The timm backbone for image data.")] = "resnet34"
    pretrained: Annotated[bool, MODEL("Start from timm's pretrained weights.")] = True
    input_size: Annotated[int | None, MODEL("The input's side, in pixels.", min=1)] = None
    recipe: Annotated[str, TRAINING("published for the paper's settings, or default.")] = (
        "published"
    )
    finetune: Annotated[bool, TRAINING("Fine-tune the backbone too. It is slow on a CPU.")] = True
    epochs: options.Epochs = None
    mode: Annotated[
        str, _SCORING("How to compute the concept alignment score: reference, paper or default.")
    ] = "reference"
    alignment_size: Annotated[int, _SCORING("The maximum inputs for that score.", min=3)] = 6000
    cache: options.Cache = True
    device: options.Device = "auto"
    overwrite: options.Overwrite = False


@options.grouped("table")
def concepts(
    *,
    out: Out = Path("concepts-study"),
    toy: Annotated[
        list[str] | None,
        MAIN("xor, trig or dot. Repeatable. With no data set given, all three run."),
    ] = None,
    cub: Annotated[Path | None, MAIN("The folder of CUB-200-2011.")] = None,
    folder: Annotated[Path | None, MAIN("Your own images. It needs --table.")] = None,
    waterbirds: Annotated[Path | None, _DATA("The folder of Waterbirds. It needs --cub.")] = None,
    celeba: Annotated[Path | None, _DATA("The folder of CelebA.")] = None,
    awa2: Annotated[Path | None, _DATA("The folder of AwA2.")] = None,
    sweeps: Annotated[bool, _SWEEPS("Run the hyperparameter sweeps.")] = True,
    sweep: Annotated[list[str], _SWEEPS("A setting to sweep. Repeatable.")] = [*SWEEPS],
    tables: options.Tables,
    study: ConceptStudyOptions,
    as_json: options.Json = False,
) -> None:
    """Reproduce the Concept Embedding Models paper. It trains five heads over several seeds."""
    given, toys = tables.files, ("xor", "trig", "dot")
    if bool(given) != bool(folder):
        raise UsageError("Your own data needs both --folder and a table of its concepts.")
    known = {n: path for n, path in (("cub", cub), ("celeba", celeba), ("awa2", awa2)) if path}
    chosen = [
        check_choice("--toy", name, toys) for name in toy or (() if known or folder else toys)
    ]
    datasets = {name: getattr(xb.datasets, name)() for name in chosen}
    if waterbirds is not None:
        if cub is None:
            raise UsageError("--waterbirds needs --cub too, for the species' attributes.")
        datasets["waterbirds"] = xb.datasets.waterbirds(waterbirds, known.pop("cub"))
    datasets |= {name: getattr(xb.datasets, name)(path) for name, path in known.items()}
    if folder is not None:
        datasets[_name(folder, datasets)] = tables.load(folder)
    swept = sweep if sweeps else ()
    _report(xb.reproduce_concepts(out, datasets, sweeps=swept, **study._asdict()), as_json)


class DebateStudyOptions(NamedTuple):
    """Keywords of `reproduce_debates`."""

    seeds: Seeds = 3
    images: Annotated[int, MAIN("The maximum number of training images.", min=12)] = 6000
    backbones: Annotated[
        list[str], _SWEEPS("A classifier: plain, or a timm name. Repeatable.", "--backbone")
    ] = [*BACKBONES]
    rounds: Annotated[list[int], _SWEEPS("Arguments per player. Repeatable.", min=1)] = [*ROUNDS]
    recipes: Annotated[list[str], _SWEEPS("A recipe. Repeatable.", "--recipe")] = [*_RECIPES]
    sweeps: Annotated[bool, _SWEEPS("Also vary the distance, codebook size and commitment.")] = True
    classifier_epochs: Annotated[int | None, TRAINING("Epochs for each classifier.", min=1)] = None
    epochs: options.Epochs = None
    cache: options.Cache = True
    device: options.Device = "auto"
    overwrite: options.Overwrite = False


@options.grouped()
def debates(
    *,
    out: Out = Path("debates-study"),
    mnist: Annotated[Path | None, MAIN("The folder of MNIST's idx files.")] = None,
    shapes: Annotated[bool, MAIN("Include the generated shapes.")] = True,
    folder: Annotated[list[Path] | None, MAIN("Images in class folders. Repeatable.")] = None,
    study: DebateStudyOptions,
    as_json: options.Json = False,
) -> None:
    """Reproduce the visual debates paper. It compares the published recipe with our default."""
    datasets = {} if mnist is None else {"mnist": xb.datasets.mnist(mnist)}
    if shapes:
        datasets["shapes"] = xb.datasets.shapes(min(8000, 2 * study.images), size=32)
    for path in folder or ():
        datasets[_name(path, datasets)] = xb.load_images(path)
    _report(xb.reproduce_debates(out, datasets, **study._asdict()), as_json)


def _name(folder: Path, taken: Container[str]) -> str:
    if (name := folder.expanduser().resolve().name) in taken:
        raise UsageError(f"Two data sets are called {quote(name)}. Rename a folder.")
    return name


def _report(study: "xb.Study", as_json: bool) -> None:
    names = ", ".join(file.name for file in study.files)
    options.say_after(f"The full results are in {study.files[0].parent}: {names}")
    options.emit(study, as_json)
