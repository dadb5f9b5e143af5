"""The experiments of "Concept Embedding Models": five heads, four sweeps, and their tables."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from xbottleneck.api.running import fit
from xbottleneck.base import registry
from xbottleneck.base.changes import together
from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import (
    DataError,
    UsageError,
    XBottleneckWarning,
    check_choice,
    check_count,
    check_number,
)
from xbottleneck.base.files import discard_unedited
from xbottleneck.base.seeding import seeded
from xbottleneck.base.statistics import Estimate, mean
from xbottleneck.base.text import key, quote
from xbottleneck.concepts.analyses.alignment import MODES, MOST_SAMPLES, model_alignment
from xbottleneck.concepts.analyses.common import trial_on
from xbottleneck.concepts.analyses.curves import accuracy_curve, answer_sheets
from xbottleneck.concepts.inquiry import policy_named
from xbottleneck.concepts.loss import RECIPES
from xbottleneck.concepts.metrics.meaning import steered_share
from xbottleneck.concepts.metrics.scores import concept_accuracy, intervened_accuracy
from xbottleneck.concepts.model import wrap_classifier, wrap_with_bottleneck
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.schema import Concept
from xbottleneck.display import canvas
from xbottleneck.display.charts import Panel, Series, draw_panels
from xbottleneck.display.markdown import MarkdownTable
from xbottleneck.evaluation.runs import Record, RunFolder, Study, cell, distinct, identity, where
from xbottleneck.evaluation.trial import accuracy
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.building import create, require_known
from xbottleneck.papers.defaults import HEADS, SHARES, SWEEPS

_SWEPT: dict[str, Sequence[Any]] = {
    "randint": (0.0, 0.1, 0.25, 0.5, 0.75),
    "embedding_size": (2, 4, 16, 64, 128),
    "backbone": ("resnet18", "resnet34"),
}
# The paper's settings, where they differ from fit(recipe="published"), which has those for CUB.
_INPUT_SIZES = {"cub": 299, "celeba": 64}
_PUBLISHED_FIT: dict[str, Record] = {
    "celeba": {
        "concept_weight": 1.0,
        "learning_rate": 0.005,
        "backbone_learning_rate": 0.005,
        "batch_size": 512,
        "epochs": 200,
    }
}

# The paper's accuracy and alignment, in percent, for each of HEADS.
_PUBLISHED = {
    "xor": ((99.33, 51.33, 51.42, 99.23, 99.17), (79.65, 99.86, 99.92, 98.53, 98.79)),
    "trig": ((98.47, 77.77, 98.37, 98.67, 98.43), (63.02, 85.80, 97.84, 73.75, 97.55)),
    "dot": ((97.57, 48.00, 48.17, 96.67, 97.13), (57.31, 93.40, 87.86, 72.66, 95.98)),
    "cub": ((73.41, 67.11, 72.98, 70.70, 77.11), (82.12, 81.18, 80.79, 83.19, 86.14)),
    "celeba": ((26.80, 24.23, 25.07, 30.24, 30.63), (71.66, 74.48, 75.56, 77.48, 79.47)),
}
# The baseline: a linear layer on the same network.
_PLAIN = "plain"
_OTHERS = ("cas_floor", "concept_accuracy", "intervened_accuracy", "steerability")
_percent = functools.partial(cell, digits=1, scale=100, interval=True)


@on_device
def reproduce_concepts(
    out: str | os.PathLike[str],
    datasets: Mapping[str, Data],
    *,
    heads: Sequence[str] = HEADS,
    sweeps: Sequence[str] = SWEEPS,
    shares: Sequence[float] = SHARES,
    seeds: int = 5,
    recipe: str = "published",
    backbone: str = "resnet34",
    pretrained: bool = True,
    finetune: bool = True,
    input_size: int | None = None,
    mode: str = "reference",
    alignment_size: int = MOST_SAMPLES,
    epochs: int | None = None,
    cache: CacheLike = True,
    overwrite: bool = False,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Study:
    """Train and evaluate each head on each data set. A second call resumes an interrupted study.

    Args:
        out: The folder for the runs, the tables and the pictures.
        datasets: The data sets, by name. "xor", "trig", "dot", "cub" and "celeba" are shown beside
            the paper's results, and the last two use its settings. Vectors use its 128-128 MLP.
        heads: Names from ``xb.available("bottlenecks")``.
        sweeps: Which settings to vary, one at a time. RandInt is varied for the last head only.
        shares: The fractions of the concept groups to keep, in the sweep "share".
        seeds: How many times each setting is run.
        recipe: The recipe of `fit`.
        backbone: The name of the timm model for images.
        pretrained: Start from the backbone's pretrained weights.
        finetune: Train the backbone too, as the paper does. That needs a GPU for CUB.
        input_size: The image size. The default is the paper's, or else the backbone's own.
        mode: The mode of the concept alignment score.
        alignment_size: The most test inputs for that score, whose time grows quadratically.
        epochs: The most epochs, in place of the recipe's.
        cache: As for `fit`.
        overwrite: Replace any existing files. By default only unedited outputs are replaced.
        progress: Report each run on standard error.
    """
    if not (isinstance(datasets, Mapping) and datasets and heads):
        raise UsageError("A study needs a dict of data sets, and a head.")
    for head in heads:
        registry.installed().get("bottlenecks", head)
    require_known(backbone)
    sweeps = [check_choice("sweeps", name, SWEEPS) for name in sweeps]
    shared = {"recipe": check_choice("recipe", recipe, RECIPES), "epochs": epochs, "share": 1.0}
    shared |= {"mode": check_choice("mode", mode, MODES), "randint": None}
    shared |= {"alignment_size": check_count("alignment_size", alignment_size, 3)}
    swept_values = _SWEPT | {"share": [check_number("shares", one, 0, 1) for one in shares]}
    usual: list[Record] = []
    for name, data in datasets.items():
        if not (require_data(data).concepts and data.is_labelled("test")):
            raise DataError(f"{quote(name)} needs concepts, and a labelled test split.")
        first = data.inputs[0]
        network: Record = {"backbone": "mlp", "finetune": True, "embedding_size": 128}
        if isinstance(first, Image.Image) or first.ndim == 3:
            network = {"backbone": backbone, "finetune": finetune, "embedding_size": 16}
            size = input_size or _INPUT_SIZES.get(key(name))
            network |= {"pretrained": pretrained, "input_size": size}
        about = {"data": name, "data_digest": identity(data)}
        usual += [about | {"head": head} | network | shared for head in heads]
    for setting in (setting for setting in usual if not _has_embeddings(setting["head"])):
        setting["embedding_size"] = None
    varied = {
        name: list(_varied(usual, name, swept_values[name], heads[-1], datasets)) for name in sweeps
    }

    seed_range = range(check_count("seeds", seeds))
    plain = [one | {"head": _PLAIN, "embedding_size": None} for one in where(usual, head=heads[0])]
    groups = [
        [one | {"seed": s} for s in seed_range for one in g]
        for g in (plain, usual, *varied.values())
    ]
    run_folder = RunFolder(out, ["concepts.md", "concepts.csv"], overwrite)
    compute = functools.partial(_run, datasets, cache, progress)
    runs = run_folder.results([run for group in groups for run in group], compute, progress)
    plain, main, *swept = (run_folder.results(group, compute, False) for group in groups)
    by_sweep = {name: found for name, found in zip(varied, swept, strict=True) if found}
    runs = [run for run in runs if run["head"] != _PLAIN]
    with together():
        drawn = pictures(run_folder.folder, main, by_sweep, overwrite)
        discard_unedited(set(run_folder.folder.glob("sweep-*.png")) - set(drawn), "picture")
        return run_folder.finish("concepts", runs, tables(main, by_sweep, plain), drawn)


def _has_embeddings(head: str) -> bool:
    factory = registry.installed().get("bottlenecks", head).factory
    return "embedding_size" in inspect.signature(factory).parameters


def _varied(
    usual: list[Record],
    name: str,
    given: Sequence[Any],
    last_head: str,
    datasets: Mapping[str, Data],
) -> Iterator[Record]:
    for setting in usual:
        applies = {
            "randint": setting["head"] == last_head,
            "embedding_size": setting["embedding_size"] is not None,
            "share": True,
            "backbone": setting["backbone"] != "mlp",
        }
        values = given
        if name == "share":  # with few groups, several shares round to the same count
            count = len(datasets[setting["data"]].concepts.groups)
            values = sorted({round(max(1, round(share * count)) / count, 4) for share in values})
        yield from (setting | {name: value} for value in values if applies[name])


def some_groups(data: Data, share: float, seed: int) -> list[Concept]:
    """The concepts of a random share of the groups. A larger share includes any smaller one."""
    groups = list(data.concepts.groups)
    order = np.random.default_rng(seed).permutation(len(groups))
    kept = {groups[index] for index in order[: max(1, round(share * len(groups)))]}
    return [concept for concept in data.concepts if concept.group in kept]


def small_network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 128), nn.LeakyReLU(), nn.Linear(128, 128), nn.LeakyReLU())


def _run(datasets: Mapping[str, Data], cache: CacheLike, progress: bool, run: Record) -> Record:
    data, seed, first = datasets[run["data"]], run["seed"], datasets[run["data"]].inputs[0]
    options = {n: run[n] for n in ("embedding_size", "input_size") if run.get(n) is not None}
    with seeded(seed):
        if isinstance(first, Tensor) and run["backbone"] == "mlp":
            net = small_network(len(first))
        else:
            net = create(run["backbone"], pretrained=run["pretrained"], size=run["input_size"])
    concepts, is_plain = some_groups(data, run["share"], seed), run["head"] == _PLAIN
    model = (
        wrap_classifier(net, **options)
        if is_plain
        else wrap_with_bottleneck(net, concepts, run["head"], **options)
    )
    is_published = run["recipe"] == "published"
    settings = dict(_PUBLISHED_FIT.get(key(run["data"]), {})) if is_published else {}
    if not model.head.default_concept_weight:
        settings.pop("concept_weight", None)
    settings |= {
        n: run[n] for n in ("epochs", "randint", "recipe", "finetune") if run[n] is not None
    }
    cache = not run["finetune"] and cache
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XBottleneckWarning)  # every run would repeat the warnings
        history = fit(model, data, seed=seed, cache=cache, progress=progress, **settings)
        trial = trial_on(model, data, data.rows("test"), cache, progress)
        if is_plain:
            return {"accuracy": accuracy(trial)}
        alignment = model_alignment(trial, run["mode"], run["alignment_size"])
    sheets = answer_sheets(data, data.rows("test"), model.concepts, ("true", "wrong"), 0, seed)
    curves = {
        name: accuracy_curve(trial, answers, policy_named("random"), "group", seed).tolist()
        for name, answers in sheets.items()
    }
    return {
        "accuracy": accuracy(trial),
        "cas": alignment.score,
        "cas_floor": alignment.floor,
        "cas_size": alignment.size,
        "concept_accuracy": float(np.mean(list(concept_accuracy(trial).values()))),
        "intervened_accuracy": intervened_accuracy(trial),
        "steerability": float(steered_share(trial)),
        "curves": curves,
        "epochs_run": len(history),
        "seconds": history.seconds,
    }


def _published(data: str, head: str, which: int) -> str:
    is_known = key(data) in _PUBLISHED and head in HEADS
    return f"{_PUBLISHED[key(data)][which][HEADS.index(head)]:.2f}" if is_known else ""


def tables(
    main: list[Record], sweeps: Mapping[str, list[Record]], plain: list[Record]
) -> list[MarkdownTable]:
    rows = [["data", "head", "accuracy", "paper", "cas", "paper", *_OTHERS]]
    for setting in distinct(main, "data", "head"):
        seeds, row = where(main, **setting), list(setting.values())
        for which, name in enumerate(("accuracy", "cas")):
            row += [_percent(seeds, name), _published(**setting, which=which)]
        rows.append(row + [_percent(seeds, name, interval=False) for name in _OTHERS])
    found = [
        MarkdownTable("Each head on the test split, in percent, ± a 95% interval over seeds", rows)
    ]
    shown = ("accuracy", "cas", "intervened_accuracy", "steerability")
    for name, runs in sweeps.items():
        rows = [["data", "head", name, *shown]]
        for setting in distinct(runs, "data", "head", name):
            figures = (_percent(where(runs, **setting), n) for n in shown)
            rows.append([*map(str, setting.values()), *figures])
        found.append(MarkdownTable(f"Varying {name}", rows))
    rows = [
        [one["data"], _percent(where(plain, **one), "accuracy")] for one in distinct(plain, "data")
    ]
    return [
        *found,
        MarkdownTable("A plain linear head on the same network", [["data", "accuracy"], *rows]),
    ]


def _means(columns: Sequence[Sequence[float]]) -> tuple[list[float], list[float]]:
    """Each column's mean, and half of its interval."""
    means = list(map(mean, columns))
    return list(map(float, means)), [m.high - m if isinstance(m, Estimate) else 0 for m in means]


def _trade_off(head: str, seeds: list[Record]) -> Series:
    (x, dx), (y, dy) = (_means([[run[name] for run in seeds]]) for name in ("cas", "accuracy"))
    return Series(head, x, y, dx, dy)


def _curve(answers: str, head: str, seeds: list[Record]) -> Series:
    y, dy = _means(list(zip(*(run["curves"][answers] for run in seeds), strict=True)))
    return Series(head, range(len(y)), y, None, dy)


def _sweep(name: str, measure: str, head: str, runs: list[Record]) -> Series:
    values = distinct(runs, name)
    y, dy = _means([[run[measure] for run in where(runs, **value)] for value in values])
    return Series(head, [str(value[name]) for value in values], y, None, dy)


def pictures(
    folder: Path, main: list[Record], sweeps: Mapping[str, list[Record]], overwrite: bool
) -> list[Path]:
    def panels(runs: list[Record], series: Callable[..., Series], *labels: str) -> list[Panel]:
        found = []
        for data in distinct(runs, "data"):
            own = where(runs, **data)
            lines = [series(one["head"], where(own, **one)) for one in distinct(own, "head")]
            found.append(Panel(data["data"], labels[0], labels[1], lines, *labels[2:]))
        return found

    drawn = {"accuracy-cas": panels(main, _trade_off, "Concept alignment", "Accuracy", "xy")}
    for answers in ("true", "wrong"):
        curve, across = functools.partial(_curve, answers), f"Groups given {answers} values"
        drawn[f"curves-{answers}"] = panels(main, curve, across, "Accuracy")
    for name, runs in sweeps.items():
        drawn[f"sweep-{name}"] = [
            panel
            for measure in ("accuracy", "intervened_accuracy")
            for panel in panels(runs, functools.partial(_sweep, name, measure), name, measure)
        ]
    for name, own in drawn.items():
        canvas.plot(functools.partial(draw_panels, panels=own), folder / f"{name}.png", overwrite)
    return [folder / f"{name}.png" for name in drawn]
