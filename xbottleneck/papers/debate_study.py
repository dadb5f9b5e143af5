"""The experiments of "Explaining Image Classification with Visual Debates", and a planted patch."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from xbottleneck.api.running import evaluate, fit
from xbottleneck.api.storage import load, save
from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import (
    DataError,
    IncompleteSaveWarning,
    TrainingError,
    UsageError,
    XBottleneckWarning,
    check_choice,
    check_count,
)
from xbottleneck.base.seeding import seeded
from xbottleneck.base.text import key, quote
from xbottleneck.concepts.model import ConceptModel, wrap_classifier
from xbottleneck.data.as_data import DataLike
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.datasets.generated import planted
from xbottleneck.debate.model import Debater, wrap_with_debate
from xbottleneck.debate.recipe import RECIPES
from xbottleneck.display.markdown import MarkdownTable
from xbottleneck.evaluation.runs import (
    Record,
    RunFolder,
    Study,
    cell,
    digest,
    distinct,
    identity,
    subset,
    where,
)
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.building import create, require_known
from xbottleneck.models.probing import has_batch_norm
from xbottleneck.papers.defaults import BACKBONES, ROUNDS
from xbottleneck.saliency.comparing import compare
from xbottleneck.saliency.comparison import Comparison

_WIDTHS = (16, 32, 32, 64, 64, 64, 64)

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
_ADVANTAGES = ("pro_advantage", "con_advantage", "sway_advantage")
_CLASSIFIER_EPOCHS = {"mnist": 3, "shapes": 6}

_SIZE, _LEAST_ACCURACY = 64, 0.9


def plain_cnn(channels: int) -> nn.Module:
    """Seven 3×3 convolutions with batch norm, pooled after the first, the third and the fifth."""
    layers: list[nn.Module] = []
    for index, (before, after) in enumerate(zip((channels, *_WIDTHS), _WIDTHS, strict=False)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)] if index in (0, 2, 4) else [nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def train_whole(
    net: nn.Module, data: Data, size: int, rate: float, **settings: Any
) -> ConceptModel:
    """Wrap a network and train all of it at one rate, on uncropped and unaugmented images."""
    model = wrap_classifier(net, input_size=size, preprocessing={"crop_pct": 1.0})
    settings |= {"learning_rate": rate, "backbone_learning_rate": rate}
    fit(model, data, finetune=True, augment=False, cache=False, **settings)
    return model


def trained_classifier(
    data: Data, backbone: str, epochs: int, folder: Path, progress: bool
) -> ConceptModel:
    """A classifier trained from scratch, or the one that an earlier run left in ``folder``.

    Args:
        backbone: ``"plain"`` for `plain_cnn`, or a timm model's name.
    """
    first = data.inputs[0]
    if isinstance(first, Tensor):
        channels, size = first.shape[0], first.shape[-1]
    else:
        is_grey = isinstance(data.inputs, ImageArrays) and first.mode == "L"
        channels, size = 1 if is_grey else 3, 32 if max(first.size) <= 64 else 128
    # At 32 px a ResNet's last feature map is 1×1, so the judge would have to use an early stage.
    stride: dict[str, Any] = {"output_stride": 8} if size <= 32 and "resnet" in backbone else {}
    with seeded(0):
        net = (
            plain_cnn(channels)
            if backbone == "plain"
            else create(backbone, pretrained=False, size=size, in_chans=channels, **stride)
        )
    if folder.exists():
        return load(folder, backbone=net)
    model = train_whole(net, data, size, 3e-3, epochs=epochs, batch_size=64, progress=progress)
    with warnings.catch_warnings(action="ignore", category=IncompleteSaveWarning):
        save(model, folder)
    return model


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
    """Train classifiers from scratch and debate them. A second call resumes an interrupted study.

    Args:
        out: The folder for the classifiers, the runs and the tables.
        datasets: Labelled images, by name. "mnist", "shapes" and "afhq" are shown beside the
            paper's results. Images of up to 64 px are used at 32 px, and larger ones at 128 px.
        backbones: timm names, or ``"plain"`` for the paper's seven-layer network.
        rounds: The numbers of rounds to compare.
        recipes: The recipes of `wrap_with_debate` to compare.
        sweeps: Also vary distance, codebook size and commitment, one at a time. This uses the first
            data set, backbone and number of rounds.
        seeds: How many debates to fit on each classifier.
        images: The most training images. A sixth as many are for validation, and a third for tests.
        classifier_epochs: Each classifier's epochs: by default 3 for "mnist", 6 for "shapes" and 15
            for others.
        epochs: The epochs of each stage of a debate, in place of its recipe's.
        cache: As for `fit`.
        overwrite: Replace any existing files. By default only unedited outputs are replaced.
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
    if run["recipe"] == "default":
        options |= {"surrogate": "patterns", "subject": False}  # it debates thousands of images
    debater = wrap_with_debate(classifier, examples=0, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XBottleneckWarning)  # the tables show the same problems
        history = fit(
            debater, data, seed=run["seed"], epochs=run["epochs"], cache=cache, progress=progress
        )
    result = evaluate(debater, data, seed=run["seed"], cache=cache, progress=progress)
    lows = {f"{name}_low": result.intervals[name][0] for name in _ADVANTAGES}
    return {**result, **lows, "seconds": history.seconds}


def _main_table(runs: list[Record], recipes: Sequence[str]) -> MarkdownTable:
    header = ["data", "backbone", "accuracy", "rounds", "paper"]
    beside = ("random", "agreement", *_ADVANTAGES)
    rows = [header + [name for recipe in recipes for name in (recipe, *beside)]]
    for game in distinct(runs, "data", "backbone", "rounds"):
        own = where(runs, **game)
        row = [game["data"], game["backbone"], cell(own, "accuracy", 3), str(game["rounds"])]
        row.append(_published(**game))
        for seeds in (where(own, recipe=recipe) for recipe in recipes):
            row.append(cell(seeds, "faithfulness", 3, interval=True))
            row += [cell(seeds, "random_faithfulness"), cell(seeds, "surrogate_agreement", 3)]
            row += [cell(seeds, name, interval=True) for name in _ADVANTAGES]
        rows.append(row)
    return MarkdownTable(
        "Faithfulness by recipe, beside random players' and the surrogate's own", rows
    )


def _published(data: str, backbone: str, rounds: int) -> str:
    if key(data) not in _PUBLISHED or backbone not in BACKBONES or rounds not in ROUNDS:
        return ""
    return f"{_PUBLISHED[key(data)][BACKBONES.index(backbone)][ROUNDS.index(rounds)]:.2f}"


def _sweep_table(runs: list[Record]) -> MarkdownTable:
    shown = ["random_faithfulness", "surrogate_agreement", "strong_rounds", "consensus"]
    shown += ["split_ratio", "codebook_use"]
    rows = [["recipe", *_USUAL, "faithfulness", *shown]]
    for setting in distinct(sorted(runs, key=lambda run: run["recipe"]), "recipe", *_USUAL):
        seeds = where(runs, **setting)
        figures = [cell(seeds, "faithfulness", 3, interval=True), *(cell(seeds, n) for n in shown)]
        rows.append([*map(str, setting.values()), *figures])
    return MarkdownTable("Sweeps on {data}, {backbone}, {rounds} rounds".format(**runs[0]), rows)


@on_device
def compare_on_shortcut(
    model: nn.Module | Mapping[str, nn.Module] | str | None = None,
    data: DataLike | None = None,
    *,
    backbone: str = "test_resnet",
    epochs: int = 4,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    device: DeviceLike = "auto",
    **settings: Any,
) -> Comparison:
    """Compare how well explainers find a planted mark, which is known to decide the class.

    Given a model and data, a copy of the model is fine-tuned on those images until each of two
    small marks decides one class. It must do so on held-out images, or the call raises an error.
    Each explained image then gets both marks, and a map should find its own target's.

    With no data, a classifier and a debate are trained on `datasets.planted`, where only a patch
    reveals the class.

    Args:
        model: As for `compare`. With no data, it may be the ``backbone``.
        data: As for `compare`. It needs no labels.
        backbone: With no data, a timm name. It is trained from scratch, at 64 px.
        epochs: With no data, the classifier's epochs. A transformer needs about 12.
        settings: Passed to `compare`, as the remaining arguments are.
    """
    settings |= {"seed": seed, "out": out, "progress": progress}
    if (data is None) != isinstance(model, str | None):
        raise UsageError("Give a model with its data, or else only the name of a timm backbone.")
    if data is not None:
        return compare(cast(nn.Module, model), data, planted=True, **settings)
    backbone = cast(str, model or backbone)
    data = planted(3000, size=_SIZE)
    folder = None if out is None else Path(out).expanduser() / digest([backbone, epochs, seed])
    if folder is not None and folder.exists():
        debater = load(folder)
    else:
        debater = _trained(backbone, data, epochs, seed, progress)
        if folder is not None:
            save(debater, folder, examples=0)
    assert data.boxes is not None
    test = data.rows("test")
    marked = dataclasses.replace(data, splits={"test": test[data.boxes[test].isfinite().all(1)]})
    return compare({backbone: debater}, marked, **settings)


def _trained(backbone: str, data: Data, epochs: int, seed: int, progress: bool) -> Debater:
    with seeded(seed):
        net = create(backbone, pretrained=False, size=_SIZE)
    rate = 3e-3 if has_batch_norm(net) else 1e-3
    model = train_whole(net, data, _SIZE, rate, epochs=epochs, seed=seed, progress=progress)
    if (accuracy := model.validation["accuracy"]) < _LEAST_ACCURACY:
        raise TrainingError(
            f"The classifier's accuracy is only {accuracy:.0%}, so it has not learned the patch, "
            "and the maps have no ground truth. Raise epochs."
        )
    debater = wrap_with_debate(model, subject=False, precedents=0)
    fit(debater, data, seed=seed, cache=False, progress=progress)
    return debater
