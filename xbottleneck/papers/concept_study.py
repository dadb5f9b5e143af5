"""The experiments of "Concept Embedding Models": five heads, and four sweeps."""

import functools
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from xbottleneck.api.fitting import fit
from xbottleneck.backbone.rebuild import create, require_known
from xbottleneck.base import registry
from xbottleneck.base.checks import check_choice, check_count
from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import DataError, UsageError, XBottleneckWarning
from xbottleneck.base.names import key, quote
from xbottleneck.base.seeding import seeded
from xbottleneck.concepts.analyses.alignment import MODES, model_alignment
from xbottleneck.concepts.analyses.answers import answer_sheets
from xbottleneck.concepts.analyses.curves import accuracy_curve
from xbottleneck.concepts.analyses.trials import trial_on
from xbottleneck.concepts.inquiry import policy_named
from xbottleneck.concepts.loss import RECIPES
from xbottleneck.concepts.metrics.scores import concept_accuracy, intervened_accuracy
from xbottleneck.concepts.metrics.steering import steered_share
from xbottleneck.concepts.wrapping import wrap_with_bottleneck
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.schema import Concept
from xbottleneck.evaluation.runs import Record, RunFolder, identity
from xbottleneck.evaluation.study import Study
from xbottleneck.evaluation.trial import accuracy
from xbottleneck.features.cache import CacheLike
from xbottleneck.papers import concept_tables
from xbottleneck.papers.defaults import HEADS, SWEEPS

_SWEPT: dict[str, Sequence[Any]] = {
    "randint": (0.0, 0.1, 0.25, 0.5, 0.75),
    "embedding_size": (2, 4, 16, 64, 128),
    "share": (0.25, 0.5, 0.75, 1.0),
    "backbone": ("resnet18", "resnet34"),
}
# What the paper sets for a data set, beyond what fit(recipe="published") does: CUB's are those.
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


@on_device
def reproduce_concepts(
    out: str | os.PathLike[str],
    datasets: Mapping[str, Data],
    *,
    heads: Sequence[str] = HEADS,
    sweeps: Sequence[str] = SWEEPS,
    seeds: int = 5,
    recipe: str = "published",
    backbone: str = "resnet34",
    pretrained: bool = True,
    finetune: bool = True,
    input_size: int | None = None,
    mode: str = "reference",
    epochs: int | None = None,
    cache: CacheLike = True,
    overwrite: bool = False,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Study:
    """Train and measure each head on each data set. Called again, it goes on where it stopped.

    Args:
        out: The folder for the runs, the tables and the pictures.
        datasets: By name. "xor", "trig", "dot", "cub" and "celeba" are set beside the paper's
            figures, and the last two get its settings. Vectors get its 128-128 network.
        heads: Names from ``xb.available("bottlenecks")``.
        sweeps: Which settings to vary, one at a time. RandInt is varied for the last head alone.
        seeds: Runs of each setting.
        recipe: For `fit`.
        backbone: For images, a timm name.
        pretrained: Start from its pretrained weights.
        finetune: Train it too, as the paper does. That needs a GPU for CUB.
        input_size: In place of the paper's, or else the backbone's own.
        mode: Of the concept alignment score.
        epochs: The most, in place of the recipe's.
        cache: As for `fit`.
        overwrite: Replace whatever is there, and not only an unedited output of this kind.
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
    varied = {name: list(_varied(usual, name, heads[-1], datasets)) for name in sweeps}

    seed_range = range(check_count("seeds", seeds))
    groups = [
        [one | {"seed": s} for s in seed_range for one in g] for g in (usual, *varied.values())
    ]
    run_folder = RunFolder(out, ["concepts.md", "concepts.csv"], overwrite)
    compute = functools.partial(_run, datasets, cache, progress)
    runs = run_folder.results([run for group in groups for run in group], compute, progress)
    main, *swept = (run_folder.results(group, compute, False) for group in groups)
    by_sweep = {name: found for name, found in zip(varied, swept, strict=True) if found}
    pictures = concept_tables.pictures(run_folder.folder, main, by_sweep, overwrite)
    return run_folder.finish("concepts", runs, concept_tables.tables(main, by_sweep), pictures)


def _has_embeddings(head: str) -> bool:
    factory = registry.installed().get("bottlenecks", head).factory
    return "embedding_size" in inspect.signature(factory).parameters


def _varied(
    usual: list[Record], name: str, last_head: str, datasets: Mapping[str, Data]
) -> Iterator[Record]:
    for setting in usual:
        applies = {
            "randint": setting["head"] == last_head,
            "embedding_size": setting["embedding_size"] is not None,
            "share": True,
            "backbone": setting["backbone"] != "mlp",
        }
        values = _SWEPT[name]
        if name == "share":  # with few groups, several shares come to the same count
            count = len(datasets[setting["data"]].concepts.groups)
            values = sorted({round(max(1, round(share * count)) / count, 4) for share in values})
        yield from (setting | {name: value} for value in values if applies[name])


def some_groups(data: Data, share: float, seed: int) -> list[Concept]:
    """The concepts of a random share of the groups. A larger share holds any smaller one."""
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
    model = wrap_with_bottleneck(net, some_groups(data, run["share"], seed), run["head"], **options)
    settings = dict(
        _PUBLISHED_FIT.get(key(run["data"]), {}) if run["recipe"] == "published" else {}
    )
    if not model.head.default_concept_weight:
        settings.pop("concept_weight", None)
    settings |= {
        n: run[n] for n in ("epochs", "randint", "recipe", "finetune") if run[n] is not None
    }
    cache = not run["finetune"] and cache
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XBottleneckWarning)  # it would be said for every run
        history = fit(model, data, seed=seed, cache=cache, progress=progress, **settings)
        trial = trial_on(model, data, data.rows("test"), cache, progress)
        alignment = model_alignment(trial, run["mode"])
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
