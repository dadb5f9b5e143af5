"""``fit``, ``explain``, ``evaluate``, ``export`` and ``report``."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options


@options.shared
def fit(
    folder: options.Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="Where to save the model.")],
    tables: options.Tables = options.NO_TABLES,
    concept: options.ConceptColumns = None,
    corrections: options.Corrections = None,
    points: options.Points = None,
    place: Annotated[
        list[str] | None,
        typer.Option(help="PLACE=CONCEPT,CONCEPT: read those only there; repeat for more."),
    ] = None,
    mimic: Annotated[
        bool, typer.Option("--mimic", help="Learn the backbone's own decisions, and not labels.")
    ] = False,
    backbone: Annotated[
        str, typer.Option(help="A timm name, a saved model, hf-hub:OWNER/NAME, or MODULE:FUNCTION.")
    ] = "resnet18",
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
    pretrained: Annotated[bool, typer.Option(help="Start from timm's pretrained weights.")] = True,
    kind: Annotated[str, typer.Option(help="The head, as NAME or NAME:OPTION=VALUE,…")] = "cem",
    plain: Annotated[
        bool, typer.Option("--plain", help="Fit a linear head with no concepts.")
    ] = False,
    finetune: Annotated[bool, typer.Option("--finetune", help="Train the backbone too.")] = False,
    schedule: Annotated[str, typer.Option(help="joint, sequential or independent.")] = "joint",
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The most passes over the data.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Images in each step.")] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="For the head.")] = None,
    balance: Annotated[
        str | None, typer.Option(help="Concept weighting: none, values or ratio.")
    ] = None,
    recipe: Annotated[str, typer.Option(help="default, or the paper's: published.")] = "default",
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="A cue to do without, such as background; repeat for more."),
    ] = None,
    subject: Annotated[
        str, typer.Option(help="For --ignore: auto, boxes, or a folder of masks.")
    ] = "auto",
    seed: options.Seed = 0,
    cache: options.Cache = True,
    resume: options.Resume = True,
    log_dir: options.LogDir = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a concept model on a folder of images, save it, and measure it on the test split."""
    head, head_options = options.choice(kind)
    from xbottleneck.api.storage import check_target
    from xbottleneck.base.seeding import seeded

    check_target(out.expanduser(), "concepts", overwrite)
    data = tables.load(
        folder, options.concept_columns(concept), corrections=corrections, points=points
    )
    options.say(repr(data))
    if not (plain or data.concepts):
        raise UsageError(
            "There are no concepts. Give a --table with concept columns, or use --plain."
        )
    with seeded(seed):
        if classifiers.is_saved(backbone) and mimic:
            net = classifiers.classifier(backbone, setup, used=["classes"])
        elif mimic:
            net = classifiers.classifier(
                backbone, setup, None, tables.many_labels, pretrained=pretrained
            )
        else:
            # The names are for the new head, and not for the one that it replaces.
            net = classifiers.features_of(backbone, replace(setup, classes=None), pretrained)
    if not all("=" in text for text in place or ()) or (plain and (place or mimic)):
        raise UsageError("--place is written PLACE=CONCEPT,CONCEPT. It and --mimic need concepts.")
    pairs = (text.split("=", 1) for text in place or ())
    head_options |= {"places": {name: own.split(",") for name, own in pairs}, "mimic": mimic}
    shared: dict[str, Any] = {"classes": options.lines(setup.classes)}
    model = (
        xb.wrap_classifier(net, **shared)
        if plain
        else xb.wrap_with_bottleneck(net, data.concepts, head, **(shared | head_options))
    )
    training = functools.partial(
        xb.fit,
        model,
        data,
        seed=seed,
        finetune=finetune,
        schedule=schedule,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        balance=balance,
        recipe=recipe,
        ignore=options.choices(ignore),
        subject=subject,
        cache=cache,
        resume=resume and cache,
        log_dir=log_dir,
        device=device,
    )
    history = options.save_even_if_interrupted(model, out, training, overwrite=overwrite)
    options.say(f"Trained for {len(history)} epochs in {history.seconds:.0f} s; saved to {out}")
    split = next(
        s for s in ("test", "val", "train") if data.is_labelled(s) or (mimic and s in data.splits)
    )
    result = xb.evaluate(model, data, split=split, cache=cache, device=device)
    record = {**result.to_dict(), "model": str(out), "history": history.to_dict()}
    options.emit(str(result), record, as_json)


def explain(
    model: classifiers.SavedModel,
    image: Annotated[
        list[Path], typer.Argument(help="An image; or several, or folders, for one table.")
    ],
    intervene: Annotated[
        list[str] | None,
        typer.Option(
            "--intervene", "-i", metavar="CONCEPT=VALUE", help="A correction; repeat for more."
        ),
    ] = None,
    policy: Annotated[
        str, typer.Option(help="What chooses the concept to check next.")
    ] = "expected_change",
    about: Annotated[
        str | None, typer.Option(help="Which of many labels to explain. By default the likeliest.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Write a picture to this file; for several, to this folder.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write the whole table to this CSV file.")
    ] = None,
    rival: options.Rival = None,
    audit: Annotated[
        str | None, typer.Option(help="A saved audit of a concept model, to mark unsound concepts.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Images that are run at once.")] = 32,
    backbone: classifiers.Backbone = None,
    transform: classifiers.Transform = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show why a saved model gives an image its class, or each image in a folder."""
    from xbottleneck.api.protocol import require_model
    from xbottleneck.base.changes import together
    from xbottleneck.base.devices import choose_device
    from xbottleneck.evaluation.explanations import (
        ExplainOptions,
        check_folder,
        is_many,
        table_output,
    )

    is_one = len(image) == 1 and not is_many(image[0])
    if out is not None:
        table_output(out, overwrite)
    if plot is not None and not is_one:
        check_folder(plot)
        for folder in image:
            options.check_outside(plot, folder)
    options.check_plot(plot if is_one else None, overwrite)
    given = image[0] if len(image) == 1 and not (is_one and out) else image
    chosen, loaded = options.choice(policy), classifiers.saved(model, backbone, transform)
    if audit is not None:
        if not isinstance(loaded, xb.ConceptModel):
            raise UsageError(
                "--audit is for a concept model. A debate takes one when it is fitted."
            )
        loaded.mark(classifiers.saved_audit(audit, backbone, transform))
    asked = ExplainOptions(
        intervene or [], chosen, plot is not None, about, rival, batch_size, device
    )
    # Its maps are made only when they are drawn, so the model stays on the device to the end.
    results = (
        require_model(loaded, "explain_with").to(choose_device(device)).explain_with(given, asked)
    )
    shown = results[0] if is_one and out else results
    with together():
        if out is not None:
            results.to_csv(out, overwrite=overwrite)
        if plot is not None:
            shown.plot(plot, overwrite=overwrite)
    for file in filter(None, (out, plot)):
        options.say(f"Wrote {file}")
    options.show(shown, loaded.setup, None, overwrite, as_json)


@options.shared
def evaluate(
    model: classifiers.Model,
    folder: options.Folder,
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
    tables: options.Tables = options.NO_TABLES,
    split: Annotated[
        str, typer.Option(help="train, val or test; or all, for new images.")
    ] = "test",
    metric: options.Metrics = None,
    pro: options.Pro = None,
    con: options.Con = None,
    backbone: classifiers.Backbone = None,
    cache: options.Cache = True,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure a model on labelled images. A debate needs no labels."""
    loaded = classifiers.classifier(model, setup, backbone, tables.many_labels)
    data = tables.images(folder, getattr(loaded, "concepts", []))
    players = (options.seat(pro), options.seat(con)) if pro or con else None
    metrics = options.choices(metric)
    result = xb.evaluate(
        loaded, data, metrics, split=split, players=players, cache=cache, device=device
    )
    options.emit(str(result), result.to_dict(), as_json)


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


@options.shared
def report(
    context: typer.Context,
    model: classifiers.Model,
    folder: options.Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write.")] = Path(
        "report.html"
    ),
    debate: Annotated[str | None, typer.Option(help="A saved debate, to show too.")] = None,
    audit: Annotated[str | None, typer.Option(help="A saved audit, to show too.")] = None,
    baseline: Annotated[
        list[str] | None, typer.Option(help="An explainer to show; repeat for more, or say none.")
    ] = None,
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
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
        commands=next_steps(context, audit or model),
        overwrite=overwrite,
    )
    options.say(str(loaded.setup))
    options.emit(str(written), {"path": str(written), "setup": loaded.setup.to_dict()}, as_json)
