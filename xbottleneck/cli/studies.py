"""``compare`` and ``reproduce``."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError, check_choice
from xbottleneck.base.text import distinct, quote
from xbottleneck.cli import classifiers, options
from xbottleneck.papers.defaults import BACKBONES, HEADS, ROUNDS, SHARES, SWEEPS

Out = Annotated[Path, typer.Option("--out", "-o", help="The study's folder. Reuse it to resume.")]
Seeds = Annotated[int, typer.Option(min=1, help="Runs of each setting.")]
Epochs = Annotated[int | None, typer.Option(min=1, help="Cut training short, for a quick look.")]


@options.shared
def compare(
    model: classifiers.Model,
    folder: Annotated[Path | None, typer.Argument(help="The images, or CUB's folder.")] = None,
    also: Annotated[list[str] | None, typer.Option(help="Another model; repeat for more.")] = None,
    shortcut: Annotated[
        bool,
        typer.Option("--shortcut", help="With no folder: train MODEL on a planted patch instead."),
    ] = False,
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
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
        result = xb.compare(models, data, split=split, masks=masks, **settings)
    if out is not None:
        options.say(f"Wrote the comparison to {out}")
    options.emit(str(result), result.to_dict(), as_json)


@options.shared
def concepts(
    out: Out = Path("concepts-study"),
    toy: Annotated[
        list[str] | None,
        typer.Option(help="xor, trig or dot; repeat for more. By default all, if no other data."),
    ] = None,
    cub: Annotated[Path | None, typer.Option(help="The folder of CUB-200-2011.")] = None,
    waterbirds: Annotated[
        Path | None, typer.Option(help="Use these photos of CUB's birds. It needs --cub.")
    ] = None,
    celeba: Annotated[Path | None, typer.Option(help="The folder of CelebA.")] = None,
    awa2: Annotated[Path | None, typer.Option(help="The folder of AwA2.")] = None,
    folder: Annotated[Path | None, typer.Option(help="Your own images, with a table.")] = None,
    tables: options.Tables = options.NO_TABLES,
    head: Annotated[list[str], typer.Option(help="Repeat for more.")] = [*HEADS],
    sweep: Annotated[list[str], typer.Option(help="Repeat for more.")] = [*SWEEPS],
    sweeps: Annotated[bool, typer.Option(help="Run those sweeps.")] = True,
    share: Annotated[
        list[float], typer.Option(help="Of the concepts' groups, for that sweep; repeat for more.")
    ] = [*SHARES],
    seeds: Seeds = 5,
    recipe: Annotated[str, typer.Option(help="published or default.")] = "published",
    backbone: Annotated[str, typer.Option(help="For images: a timm name.")] = "resnet34",
    pretrained: Annotated[bool, typer.Option(help="Start from timm's weights.")] = True,
    finetune: Annotated[bool, typer.Option(help="Train the backbone too; slow on a CPU.")] = True,
    input_size: Annotated[
        int | None, typer.Option(min=1, help="The input's side in pixels.")
    ] = None,
    mode: Annotated[str, typer.Option(help="Of CAS: reference, paper or default.")] = "reference",
    alignment_size: Annotated[int, typer.Option(min=3, help="The most inputs for CAS.")] = 6000,
    epochs: Epochs = None,
    cache: options.Cache = True,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train the five heads of the CEM paper over several seeds, and run its sweeps."""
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
    study = xb.reproduce_concepts(
        out,
        datasets,
        heads=head,
        sweeps=sweep if sweeps else (),
        seeds=seeds,
        recipe=recipe,
        backbone=backbone,
        pretrained=pretrained,
        finetune=finetune,
        input_size=input_size,
        mode=mode,
        shares=share,
        alignment_size=alignment_size,
        epochs=epochs,
        overwrite=overwrite,
        cache=cache,
        device=device,
    )
    _report(study, as_json)


def debates(
    out: Out = Path("debates-study"),
    mnist: Annotated[Path | None, typer.Option(help="The folder of MNIST's idx files.")] = None,
    shapes: Annotated[bool, typer.Option(help="Include the generated shapes.")] = True,
    folder: Annotated[
        list[Path] | None,
        typer.Option(help="Images in class folders, such as AFHQ's; repeat for more."),
    ] = None,
    backbone: Annotated[list[str], typer.Option(help="plain, or a timm name; repeat for more.")] = [
        *BACKBONES
    ],
    rounds: Annotated[list[int], typer.Option(min=1, help="Repeat for more.")] = [*ROUNDS],
    recipe: Annotated[list[str], typer.Option(help="Repeat for more.")] = ["published", "default"],
    sweeps: Annotated[
        bool, typer.Option(help="Vary distance, codebook size and commitment too.")
    ] = True,
    seeds: Seeds = 3,
    images: Annotated[int, typer.Option(min=12, help="The most training images.")] = 6000,
    classifier_epochs: Annotated[int | None, typer.Option(min=1, help="For each one.")] = None,
    epochs: Epochs = None,
    cache: options.Cache = True,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train classifiers, and debate them by the published recipe and by ours."""
    datasets = {} if mnist is None else {"mnist": xb.datasets.mnist(mnist)}
    if shapes:
        datasets["shapes"] = xb.datasets.shapes(min(8000, 2 * images), size=32)
    for path in folder or ():
        datasets[_name(path, datasets)] = xb.load_images(path)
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
        overwrite=overwrite,
        cache=cache,
        device=device,
    )
    _report(study, as_json)


def _name(folder: Path, taken: Container[str]) -> str:
    if (name := folder.expanduser().resolve().name) in taken:
        raise UsageError(f"Two data sets are called {quote(name)}. Rename a folder.")
    return name


def _report(study: "xb.Study", as_json: bool) -> None:
    options.say(f"Wrote {', '.join(map(str, study.files))}")
    options.emit(str(study), study.to_dict(), as_json)
