"""``debate``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options


@options.shared
def debate(
    model: classifiers.Model,
    target: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="A folder to fit on, or one image to debate.")
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Where to save it.")] = None,
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
    backbone: classifiers.Backbone = None,
    about: Annotated[
        str | None, typer.Option(help="Which of many labels to debate, against its absence.")
    ] = None,
    rival: options.Rival = None,
    audit: Annotated[
        str | None, typer.Option(help="A saved audit of the model, whose patterns are argued.")
    ] = None,
    names: Annotated[
        bool | None, typer.Option(help="Guess names for the patterns. It needs the extra text.")
    ] = None,
    tables: options.Tables = options.NO_TABLES,
    pro: options.Pro = None,
    con: options.Con = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Arguments for each (4).")] = None,
    recipe: Annotated[str | None, typer.Option(help="default or published.")] = None,
    codebook_size: Annotated[int | None, typer.Option(min=1, help="Its most entries.")] = None,
    distance: Annotated[str | None, typer.Option(help="euclidean or cosine.")] = None,
    committed: Annotated[
        bool | None, typer.Option(help="Whether the players' claims count in the reward.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="For each stage.")] = None,
    plot: options.Plot = None,
    seed: options.Seed = 0,
    cache: options.Cache = True,
    resume: options.Resume = True,
    log_dir: options.LogDir = None,
    device: options.Device = "auto",
    examples: options.Examples = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Fit a debate on a folder of images, which need no labels; or debate one image.

    \b
    xbottleneck debate resnet18 photos/ --out my-debate
    xbottleneck debate my-debate photo.jpg --plot debate.png
    """
    from xbottleneck.base.devices import placed

    seats = options.seat(pro), options.seat(con)
    recipe_options = _given(
        rounds=rounds,
        recipe=recipe,
        codebook_size=codebook_size,
        distance=distance,
        committed=committed,
        names=names,
    )
    options.check_plot(plot, overwrite)
    if not target.expanduser().exists():
        raise UsageError(f"{target} does not exist. Give a folder of images, or one image.")
    if not target.expanduser().is_dir():
        setup.refuse(f"it is for fitting on a folder, but {target} is one image", but=["transform"])
        fitting = _given(out=out, about=about, epochs=epochs, audit=audit, examples=examples)
        for name in recipe_options | fitting:
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} is for fitting on a folder, but {target} is one image.")
        from xbottleneck.debate.model import require_debate

        loaded = (
            classifiers.saved(model, backbone, setup.transform)
            if classifiers.is_saved(model)
            else None
        )
        debater = require_debate(loaded, model)
        with placed(debater, device):
            result = debater.explain(
                target, rival, players=seats, seed=seed, trace=plot is not None
            )
        options.show(result, debater.setup, plot, overwrite, as_json)
        return

    if out is None:
        raise UsageError(
            "Fitting a debate needs --out, the folder to save it in. To measure a saved one, use "
            "`xbottleneck evaluate`."
        )
    from xbottleneck.api.storage import check_target

    check_target(out.expanduser(), "debate", overwrite)
    many_labels = bool(about) or tables.many_labels
    debater = xb.wrap_with_debate(
        classifiers.classifier(model, setup, backbone, many_labels, used=["classes"]),
        label=about,
        classes=options.lines(setup.classes),
        audit=None if audit is None else classifiers.saved_audit(audit, backbone, setup.transform),
        players=seats,
        **recipe_options,
    )
    data = tables.images(target)
    options.check_outside(plot, target, data)
    options.say(repr(data))
    kept: dict[str, Any] = {
        "cache": cache,
        "resume": resume and cache,
        "log_dir": log_dir,
        "device": device,
    }
    history = options.save_even_if_interrupted(
        debater,
        out,
        lambda: xb.fit(debater, data, seed=seed, epochs=epochs, **kept),
        examples=examples,
        overwrite=overwrite,
    )
    options.say(f"Fitted in {history.seconds:.0f} s; saved to {out}")
    split = next(name for name in ("test", "val", "train") if name in data.splits)
    if plot is not None:
        from xbottleneck.debate.metrics import class_labels

        row = int(data.rows(split)[0])
        if rival is None and debater.surrogate.has_patterns:
            label = int(class_labels(debater, data)[row])
            rival = debater.classes[label] if label >= 0 else None
        with placed(debater, device):
            first = debater.explain(data.read_by(debater.backbone).inputs[row], rival)
        first.plot(plot, overwrite=overwrite)
        options.say(f"Wrote {plot}, the debate of the first {split} image")
    scores = xb.evaluate(debater, data, split=split, seed=seed, cache=cache, device=device)
    record = {**scores.to_dict(), "model": str(out), "history": history.to_dict()}
    options.emit(str(scores), record, as_json)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
