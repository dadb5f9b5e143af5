"""The commands ``fit``, ``explain``, ``evaluate``, ``export`` and ``report``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import xbottleneck as xb
from xbottleneck.base.changes import together
from xbottleneck.base.errors import UsageError, warn
from xbottleneck.base.text import key, quote, quote_all
from xbottleneck.cli import classifiers, options
from xbottleneck.cli.options import MAIN, MODEL, OUT, RUNNING, TRAINING, HelpPanel

_HEAD = HelpPanel("The concept model")


class TrainingOptions(NamedTuple):
    """Keywords of `fit`."""

    finetune: Annotated[bool, MAIN("Fine-tune the backbone too.", "--finetune")] = False
    epochs: options.Epochs = None
    batch_size: Annotated[int | None, TRAINING("The number of images per step.", min=1)] = None
    learning_rate: Annotated[float | None, TRAINING("The head's learning rate.", min=0)] = None
    schedule: Annotated[str, TRAINING("joint, sequential or independent training.")] = "joint"
    balance: Annotated[str | None, TRAINING("Concept loss weights: none, values or ratio.")] = None
    recipe: Annotated[str, TRAINING("default, or published for the paper's settings.")] = "default"
    resume: options.Resume = True
    log_dir: options.LogDir = None


def _places(given: list[str], data: "xb.Data", can_place: bool) -> dict[str, list[str]]:
    """Each place's concepts, from ``--place`` or else from the names of the clicked places."""
    from xbottleneck.concepts.places import places_by_name

    clicked: list[str] = []
    if (points := data.points) is not None:
        clicked = [points.places[at] for at in points.indices[~points.xy[:, 0].isnan()].unique()]
    places = places_by_name(clicked, data.concepts) if can_place and not given else {}
    for name, own in (text.split("=", 1) for text in given):
        places.setdefault(name, []).extend([own] if own in data.concepts.groups else own.split(","))
    for name, groups in places.items():
        options.say(f"Reading {quote_all(groups)} at the place {quote(name)}.")
    if unused := [name for name in clicked if key(name) not in map(key, places)]:
        warn(
            f"The points for {quote_all(unused)} are not used. To read a concept there, give "
            "--place PLACE=CONCEPT, without --plain or --finetune."
        )
    return places


@options.grouped("table", "checkpoint", "epochs")
def fit(
    folder: options.Folder,
    *,
    out: Annotated[Path, MAIN("The folder for the trained model.", *OUT)],
    tables: options.Tables,
    concept: options.ConceptColumns = None,
    corrections: options.Corrections = None,
    points: options.Points = None,
    kind: Annotated[str, _HEAD("The bottleneck, as NAME[:OPTION=VALUE,…].")] = "cem",
    plain: Annotated[bool, _HEAD("Fit a linear classifier, with no concepts.", "--plain")] = False,
    mimic: Annotated[
        bool, _HEAD("Learn the backbone's own predictions, instead of the labels.", "--mimic")
    ] = False,
    place: Annotated[
        list[str] | None,
        _HEAD("Read concepts at a keypoint: PLACE=NAME,NAME. Repeatable. By default by name."),
    ] = None,
    backbone: Annotated[
        str, MAIN("A timm name, a saved model, hf-hub:OWNER/NAME or MODULE:FUNCTION.")
    ] = "resnet18",
    pretrained: Annotated[bool, MODEL("Start from timm's pretrained weights.")] = True,
    setup: classifiers.ModelOptions,
    training: TrainingOptions,
    ignore: Annotated[
        list[str] | None, TRAINING("Train to ignore this cue, such as background. Repeatable.")
    ] = None,
    subject: Annotated[
        str, TRAINING("How --ignore locates the subject: auto, boxes or a folder of masks.")
    ] = "auto",
    run: options.RunOptions,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a concept model, save it, and evaluate it."""
    from xbottleneck.api.storage import check_target
    from xbottleneck.base.seeding import seeded

    head, head_options = options.choice(kind)
    check_target(out.expanduser(), "concepts", overwrite)
    data = tables.load(
        folder, options.concept_columns(concept), corrections=corrections, points=points
    )
    options.say_data(data)
    if not (plain or data.concepts):
        raise UsageError(
            "There are no concepts. Give a --table with concept columns, or use --plain."
        )
    with seeded(run.seed):
        if mimic:
            net = classifiers.classifier(
                backbone, setup, None, tables.many_labels, used=["classes"], pretrained=pretrained
            )
        else:
            # The names are for the new head, and not for the one that it replaces.
            net = classifiers.features_of(backbone, replace(setup, classes=None), pretrained)
    if not all("=" in text for text in place or ()) or (plain and (place or mimic)):
        raise UsageError("--place is written PLACE=CONCEPT,CONCEPT. It and --mimic need concepts.")
    places = _places(place or [], data, not (plain or training.finetune))
    head_options |= {"places": places, "mimic": mimic}
    shared: dict[str, Any] = {"classes": options.lines(setup.classes)}
    model = (
        xb.wrap_classifier(net, **shared)
        if plain
        else xb.wrap_with_bottleneck(net, data.concepts, head, **(shared | head_options))
    )
    settings = training._asdict() | run._asdict()
    settings |= {"ignore": options.choices(ignore), "subject": subject}
    history = options.fit_and_save(model, data, out, {"overwrite": overwrite}, **settings)
    options.say_after(f"Saved to {out}, after {len(history)} epochs in {history.seconds:.0f} s")
    split = next(
        s for s in ("test", "val", "train") if data.is_labelled(s) or (mimic and s in data.splits)
    )
    result = xb.evaluate(model, data, split=split, cache=run.cache, device=run.device)
    options.emit(result, as_json, model=str(out), history=history.to_dict())


def explain(
    model: classifiers.SavedModel,
    image: Annotated[list[Path], typer.Argument(help="One or more images, or folders of images.")],
    intervene: Annotated[
        list[str] | None,
        MAIN(
            "Intervene: correct a concept. Repeatable.",
            "--intervene",
            "-i",
            metavar="CONCEPT=VALUE",
        ),
    ] = None,
    plot: Annotated[
        Path | None, MAIN("Draw the explanation to this file, or several to this folder.")
    ] = None,
    out: Annotated[Path | None, MAIN("Write a row per image to this CSV file.", *OUT)] = None,
    about: Annotated[
        str | None, MAIN("The label to explain, for a multi-label model. By default the likeliest.")
    ] = None,
    rival: options.Rival = None,
    policy: Annotated[str, _HEAD("How to choose the concept to check next.")] = "expected_change",
    audit: Annotated[
        str | None,
        _HEAD("A saved audit of the model, to flag concepts that follow a spurious cue."),
    ] = None,
    backbone: classifiers.Backbone = None,
    transform: classifiers.Transform = None,
    batch_size: Annotated[int, RUNNING("The number of images per batch.", min=1)] = 32,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Explain a saved model's prediction for each image."""
    from xbottleneck.api.protocol import require_model
    from xbottleneck.base.devices import choose_device
    from xbottleneck.evaluation import explanations

    is_one = len(image) == 1 and not explanations.is_many(image[0])
    if out is not None:
        explanations.table_output(out, overwrite)
    if plot is not None and not is_one:
        explanations.check_folder(plot)
        for folder in image:
            options.check_outside(plot, folder)
    options.check_plot(plot if is_one else None, overwrite)
    given = image[0] if len(image) == 1 and not (is_one and out) else image
    chosen, loaded = options.choice(policy), classifiers.saved(model, backbone, transform)
    if audit is not None:
        if not isinstance(loaded, xb.ConceptModel):
            raise UsageError("--audit is for a concept model. A debate takes it when it is fitted.")
        loaded.mark(classifiers.saved_audit(audit, backbone, transform))
    asked = explanations.ExplainOptions(
        intervene or [], chosen, plot is not None, about, rival, batch_size, device
    )
    # Maps are computed only when they are drawn, so the model stays on the device to the end.
    require_model(loaded, "explain_with").to(choose_device(device))
    results = loaded.explain_with(given, asked)
    shown = results[0] if is_one and out else results
    with together():
        if out is not None:
            results.to_csv(out, overwrite=overwrite)
        if plot is not None:
            shown.plot(plot, overwrite=overwrite)
    options.say_written(out, plot)
    options.say_after(loaded.setup)
    options.emit(shown, as_json)


@options.grouped("checkpoint", "table")
def evaluate(
    model: classifiers.Model,
    folder: options.Folder,
    *,
    setup: classifiers.ModelOptions,
    tables: options.Tables,
    split: options.Split = "test",
    metric: options.Metrics = None,
    pro: options.Pro = None,
    con: options.Con = None,
    backbone: classifiers.Backbone = None,
    cache: options.Cache = True,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Evaluate a model on labelled images. A debate needs no labels."""
    loaded = classifiers.classifier(model, setup, backbone, tables.many_labels)
    data = tables.images(folder, getattr(loaded, "concepts", []))
    players = (options.seat(pro), options.seat(con)) if pro or con else None
    metrics = options.choices(metric)
    result = xb.evaluate(
        loaded, data, metrics, split=split, players=players, cache=cache, device=device
    )
    options.emit(result, as_json)


def export(
    model: classifiers.SavedModel,
    path: Annotated[Path | None, typer.Argument(help="The file. By default MODEL.onnx.")] = None,
    out: Annotated[Path | None, MAIN("The file to write, instead of the argument.", *OUT)] = None,
    corrections: Annotated[bool, MAIN("Add an optional input for concept interventions.")] = True,
    backbone: classifiers.Backbone = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Export a saved concept model or classifier to ONNX."""
    if path and out:
        raise UsageError("Give the file once: as an argument, or with --out.")
    target = path or out or Path(f"{Path(model).resolve().name}.onnx")
    loaded = classifiers.saved(model, backbone)
    written = xb.export(loaded, target, corrections=corrections, overwrite=overwrite)
    options.emit(written, as_json, {"path": str(written)})


@options.grouped("table")
def report(
    context: typer.Context,
    model: classifiers.Model,
    folder: options.Folder,
    *,
    out: Annotated[Path, MAIN("The HTML file to write.", *OUT)] = Path("report.html"),
    debate: Annotated[str | None, MAIN("A saved debate of the model, to show too.")] = None,
    audit: Annotated[str | None, MAIN("A saved audit of the model, to show too.")] = None,
    baseline: Annotated[
        list[str] | None, MAIN("A saliency method to show, or none. Repeatable.")
    ] = None,
    images: Annotated[int, MAIN("How many images the page shows.", min=1)] = 50,
    split: options.Split = "test",
    setup: classifiers.ModelOptions,
    backbone: classifiers.Backbone = None,
    tables: options.Tables,
    run: options.RunOptions,
    title: Annotated[str, options.OUTPUT("The page's heading.")] = "Why the model decided",
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write an HTML report of a model's predictions. Its reader can correct the concepts."""
    from xbottleneck.api.running import checked_model
    from xbottleneck.cli.next_steps import next_steps
    from xbottleneck.debate.model import check_beside
    from xbottleneck.models.wrapped import as_model
    from xbottleneck.reporting.rendering import page_output

    page_output(out, "report", overwrite)
    loaded = classifiers.classifier(model, setup, backbone, tables.many_labels)
    inner = getattr(as_model(loaded), "decider", loaded)
    data = tables.images(folder, getattr(inner, "concepts", []))
    debater = None if debate is None else classifiers.saved(debate, backbone, setup.transform)
    audited = None if audit is None else classifiers.saved_audit(audit, backbone, setup.transform)
    check_beside(loaded, debater)
    network, data = checked_model(loaded, data, run.device, True, (audited, debater))
    loaded = loaded if as_model(loaded) is network else network
    written = xb.report(
        loaded,
        data,
        out,
        debate=debater,
        baselines=baseline and [options.choice(text) for text in baseline if text != "none"],
        images=images,
        split=split,
        title=title,
        audit=audited,
        file_names=file_names,
        commands=next_steps(context, audit or model),
        overwrite=overwrite,
        **run._asdict(),
    )
    options.say_after(loaded.setup)
    options.emit(written, as_json, {"path": str(written), "setup": loaded.setup.to_dict()})
