"""The command ``debate``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options
from xbottleneck.cli.options import MAIN, OUT, HelpPanel

_GAME = HelpPanel("The debate to fit")
_MOST_MEASURED = 50


class GameOptions(NamedTuple):
    """Keywords of `wrap_with_debate`."""

    rounds: Annotated[int | None, _GAME("Arguments per player.", min=1, show_default="4")] = None
    recipe: Annotated[str | None, _GAME("default, or published for the paper's method.")] = None
    surrogate: Annotated[
        str | None, _GAME("The judge: regions, or patterns, which is quick and less faithful.")
    ] = None
    subject: Annotated[bool | None, _GAME("Use DINOv2 for regions and precedents.")] = None
    precedents: Annotated[int | None, _GAME("The most labelled images to cite from.", min=0)] = None
    codebook_size: Annotated[int | None, _GAME("The maximum size of the codebook.", min=1)] = None
    distance: Annotated[str | None, _GAME("The codebook's distance: euclidean or cosine.")] = None
    committed: Annotated[bool | None, _GAME("Count the players' claims in the reward.")] = None
    names: Annotated[bool | None, _GAME("Guess names for regions. Needs xbottleneck[text].")] = None


@options.grouped("checkpoint")
def debate(
    model: classifiers.Model,
    target: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="A folder to fit on, or one image to debate.")
    ],
    *,
    out: Annotated[Path | None, MAIN("The folder for the fitted debate.", *OUT)] = None,
    plot: Annotated[Path | None, MAIN("Draw the debate to this file.")] = None,
    rival: options.Rival = None,
    pro: options.Pro = None,
    con: options.Con = None,
    about: Annotated[str | None, _GAME("The label to debate, for a multi-label model.")] = None,
    audit: Annotated[str | None, _GAME("Use the names and shortcuts of this saved audit.")] = None,
    game: GameOptions,
    epochs: options.Epochs = None,
    resume: options.Resume = True,
    log_dir: options.LogDir = None,
    setup: classifiers.ModelOptions,
    backbone: classifiers.Backbone = None,
    tables: options.Tables,
    run: options.RunOptions,
    examples: options.Examples = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Fit a debate on a folder, or debate one image. The images need no labels.

    In a debate, two players point to regions of an image, for and against the model's prediction.

    \b
    xbottleneck debate resnet18 photos/ --out my-debate
    xbottleneck debate my-debate photo.jpg --plot debate.png
    """
    from xbottleneck.api.storage import check_target
    from xbottleneck.base.devices import placed
    from xbottleneck.data.dataset import some_rows
    from xbottleneck.debate.metrics import class_labels
    from xbottleneck.debate.model import require_debate

    seats, rules = (options.seat(pro), options.seat(con)), options.without_none(**game._asdict())
    options.check_plot(plot, overwrite)
    if not target.expanduser().exists():
        raise UsageError(f"{target} does not exist. Give a folder of images, or one image.")
    if not target.expanduser().is_dir():
        why = f"is for fitting on a folder, but {target} is one image"
        setup.refuse(f"it {why}", but=["transform"])
        fitting = {"out": out, "about": about, "epochs": epochs, "audit": audit}
        for name in options.without_none(**rules, **fitting, examples=examples):
            raise UsageError(f"{options.flag_of(name)} {why}.")
        loaded = classifiers.is_saved(model) and classifiers.saved(model, backbone, setup.transform)
        debater = require_debate(loaded, model)
        with placed(debater, run.device):
            result = debater.explain(target, rival, players=seats, seed=run.seed, trace=bool(plot))
        if plot is not None:
            result.plot(plot, overwrite=overwrite)
        options.say_written(plot)
        options.say_after(debater.setup)
        options.emit(result, as_json)
        return

    if out is None:
        raise UsageError(
            "Fitting a debate needs --out, the folder to save it in. To measure a saved one, use "
            "`xbottleneck evaluate`."
        )
    check_target(out.expanduser(), "debate", overwrite)
    many_labels = bool(about) or tables.many_labels
    debater = xb.wrap_with_debate(
        classifiers.classifier(model, setup, backbone, many_labels, used=["classes"]),
        label=about,
        classes=options.lines(setup.classes),
        audit=None if audit is None else classifiers.saved_audit(audit, backbone, setup.transform),
        players=seats,
        **rules,
    )
    data = tables.images(target)
    options.check_outside(plot, target, data)
    options.say_data(data)
    saving = {"examples": examples, "overwrite": overwrite}
    settings = {"epochs": epochs, "resume": resume, "log_dir": log_dir, **run._asdict()}
    history = options.fit_and_save(debater, data, out, saving, **settings)
    options.say_after(f"Fitted in {history.seconds:.0f} s, and saved to {out}")
    split = next(name for name in ("test", "val", "train") if name in data.splits)
    if plot is not None:
        row = int(data.rows(split)[0])
        if rival is None and debater.surrogate.has_patterns:
            label = int(class_labels(debater, data)[row])
            rival = debater.classes[label] if label >= 0 else None
        with placed(debater, run.device):
            first = debater.explain(data.read_by(debater.backbone).inputs[row], rival)
        first.plot(plot, overwrite=overwrite)
        options.say_after(f"Wrote {plot}, the debate of the first {split} image")
    if debater.surrogate.is_measured:  # each image takes many passes
        data = replace(data, splits={split: some_rows(data, split, _MOST_MEASURED, run.seed)})
    scores = xb.evaluate(debater, data, split=split, **run._asdict())
    options.emit(scores, as_json, model=str(out), history=history.to_dict())
