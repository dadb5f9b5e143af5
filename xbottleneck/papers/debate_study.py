"""The experiments of "Explaining Image Classification with Visual Debates", on both recipes."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence

from xbottleneck.api.evaluating import evaluate
from xbottleneck.api.fitting import fit
from xbottleneck.backbone.rebuild import require_known
from xbottleneck.base.checks import check_choice, check_count
from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import DataError, UsageError, XBottleneckWarning
from xbottleneck.base.names import key, quote
from xbottleneck.concepts.loss import RECIPES
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.debate.wrapping import wrap_with_debate
from xbottleneck.display.markdown import Table
from xbottleneck.evaluation.runs import Record, RunFolder, digest, identity, subset
from xbottleneck.evaluation.study import Study
from xbottleneck.features.cache import CacheLike
from xbottleneck.papers.classifiers import trained_classifier
from xbottleneck.papers.defaults import BACKBONES, ROUNDS
from xbottleneck.papers.summaries import cell, distinct, where

_USUAL = {"distance": "euclidean", "codebook_size": 256, "committed": True}
_SWEEPS: dict[str, list[object]] = {
    "distance": ["cosine"],
    "codebook_size": [64, 1024],
    "committed": [False],
}
# The paper's faithfulness at 4, 6 and 10 rounds, for each of BACKBONES.
_PUBLISHED = {
    "shapes": ((0.55, 0.79, 0.89), (0.76, 0.81, 0.98), (0.81, 0.93, 0.99)),
    "mnist": ((0.38, 0.49, 0.83), (0.45, 0.51, 0.85), (0.41, 0.55, 0.86)),
    "afhq": ((0.89, 0.91, 0.94), (0.81, 0.90, 0.97), (0.54, 0.60, 0.62)),
}
_CLASSIFIER_EPOCHS = {"mnist": 3, "shapes": 6}


@on_device
def reproduce_debates(
    out: str | os.PathLike[str],
    datasets: Mapping[str, Data],
    *,
    backbones: Sequence[str] = BACKBONES,
    rounds: Sequence[int] = ROUNDS,
    recipes: Sequence[str] = ("published", "default"),
    sweeps: bool = True,
    seeds: int = 3,
    images: int = 6000,
    classifier_epochs: int | None = None,
    epochs: int | None = None,
    cache: CacheLike = True,
    overwrite: bool = False,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Study:
    """Train classifiers from nothing and debate them. Called again, it goes on where it stopped.

    Args:
        out: The folder for the classifiers, the runs and the tables.
        datasets: Labelled images by name. "mnist", "shapes" and "afhq" are set beside the paper's
            figures. Images of up to 64 px are used at 32 px, and larger ones at 128.
        backbones: timm names, or ``"plain"`` for the paper's seven-layer network.
        rounds: The lengths of game.
        recipes: For `wrap_with_debate`.
        sweeps: Also vary distance, codebook size and commitment, one at a time, with the first
            data set, backbone and length.
        seeds: How many debates to fit on each classifier.
        images: The most training images. A sixth as many are for validation, and a third for tests.
        classifier_epochs: By default 3 for "mnist", 6 for "shapes" and 15 for others.
        epochs: For each stage of a debate, in place of its recipe's.
        cache: As for `fit`.
        overwrite: Replace whatever is there, and not only an unedited output of this kind.
        progress: Report each run on standard error.
    """
    if not (isinstance(datasets, Mapping) and datasets and backbones and rounds and recipes):
        raise UsageError("A study needs a dict of data sets, and a backbone, rounds and a recipe.")
    for backbone in (name for name in backbones if name != "plain"):
        require_known(backbone)
    sizes = {"train": check_count("images", images, 12), "val": images // 6, "test": images // 3}
    chosen = {name: subset(_labelled(name, data), sizes) for name, data in datasets.items()}
    subjects = [
        {
            "data": name,
            "data_digest": identity(data),
            "backbone": backbone,
            "classifier_epochs": classifier_epochs or _CLASSIFIER_EPOCHS.get(key(name), 15),
        }
        for (name, data), backbone in itertools.product(chosen.items(), backbones)
    ]
    games = [
        subject | {"rounds": check_count("rounds", length)} | _USUAL
        for subject, length in itertools.product(subjects, rounds)
    ]
    swept = [games[0] | {name: value} for name in _SWEEPS for value in _SWEEPS[name] if sweeps]
    main, varied = (
        [
            game
            # Patterns have no other distance.
            | ({"distance": "cosine"} if recipe == "default" else {})
            | {"recipe": check_choice("recipe", recipe, RECIPES), "epochs": epochs, "seed": seed}
            for seed in range(check_count("seeds", seeds))
            for game, recipe in itertools.product(own, recipes)
        ]
        for own in (games, swept)
    )
    run_folder = RunFolder(out, ["debates.md", "debates.csv"], overwrite)
    compute = functools.partial(_run, run_folder, chosen, cache, progress)
    runs = run_folder.results(main + varied, compute, progress)
    tables = [_main_table(run_folder.results(main, compute, False), recipes)]
    if sweeps:
        first = {name: value for name, value in games[0].items() if name not in _USUAL}
        tables.append(_sweep_table(where(runs, **first)))
    return run_folder.finish("debates", runs, tables)


def _labelled(name: str, data: Data) -> Data:
    if not require_data(data).is_labelled("train") or len(data.splits) < 2:
        raise DataError(f"{quote(name)} needs labelled training images, and some held out.")
    if "test" in data.splits:
        return data
    # AFHQ has only "train" and "val". With no val split, `fit` sets training images aside.
    return dataclasses.replace(data, splits={"train": data.rows("train"), "test": data.rows("val")})


def _run(
    run_folder: RunFolder,
    datasets: Mapping[str, Data],
    cache: CacheLike,
    progress: bool,
    run: Record,
) -> Record:
    data, subject = datasets[run["data"]], (run["backbone"], run["classifier_epochs"])
    folder = run_folder.folder / "classifiers" / digest([run["data_digest"], *subject])
    classifier = trained_classifier(data, *subject, folder, progress)
    options = {name: run[name] for name in ("rounds", "recipe", *_USUAL)}
    debater = wrap_with_debate(classifier, examples=0, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XBottleneckWarning)  # the tables show what it would say
        history = fit(
            debater, data, seed=run["seed"], epochs=run["epochs"], cache=cache, progress=progress
        )
    result = evaluate(debater, data, seed=run["seed"], cache=cache, progress=progress)
    return {**result, "seconds": history.seconds}


def _main_table(runs: list[Record], recipes: Sequence[str]) -> Table:
    header = ["data", "backbone", "accuracy", "rounds", "paper"]
    rows = [header + [name for recipe in recipes for name in (recipe, "random", "agreement")]]
    for game in distinct(runs, "data", "backbone", "rounds"):
        own = where(runs, **game)
        row = [game["data"], game["backbone"], cell(own, "accuracy", 3), str(game["rounds"])]
        row.append(_published(**game))
        for seeds in (where(own, recipe=recipe) for recipe in recipes):
            row.append(cell(seeds, "faithfulness", 3, interval=True))
            row += [cell(seeds, "random_faithfulness"), cell(seeds, "surrogate_agreement", 3)]
        rows.append(row)
    return Table("Faithfulness by recipe, beside random players' and the surrogate's own", rows)


def _published(data: str, backbone: str, rounds: int) -> str:
    if key(data) not in _PUBLISHED or backbone not in BACKBONES or rounds not in ROUNDS:
        return ""
    return f"{_PUBLISHED[key(data)][BACKBONES.index(backbone)][ROUNDS.index(rounds)]:.2f}"


def _sweep_table(runs: list[Record]) -> Table:
    shown = ["random_faithfulness", "surrogate_agreement", "strong_rounds", "consensus"]
    shown += ["split_ratio", "codebook_use"]
    rows = [["recipe", *_USUAL, "faithfulness", *shown]]
    for setting in distinct(sorted(runs, key=lambda run: run["recipe"]), "recipe", *_USUAL):
        seeds = where(runs, **setting)
        figures = [cell(seeds, "faithfulness", 3, interval=True), *(cell(seeds, n) for n in shown)]
        rows.append([*map(str, setting.values()), *figures])
    return Table("Sweeps on {data}, {backbone}, {rounds} rounds".format(**runs[0]), rows)
