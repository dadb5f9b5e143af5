"""`fit` for a debate: the surrogate, then the players, then what explanations show."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.seeding import sample, seeded
from xbottleneck.data.classes import are_unnamed, class_names
from xbottleneck.data.dataset import Data
from xbottleneck.data.task import UNKNOWN_CLASS
from xbottleneck.debate import metrics, trust
from xbottleneck.debate.directions import class_directions
from xbottleneck.debate.distil import FeatureMaps, fit_surrogate
from xbottleneck.debate.example_crops import fill_gallery
from xbottleneck.debate.network import DebateNetwork, MapShape, check_class_count
from xbottleneck.debate.selfplay import GameInputs, balanced_threshold, fit_players
from xbottleneck.debate.trial import DebateTrial
from xbottleneck.features.cache import CacheLike, cache_root
from xbottleneck.features.extraction import MAP_TYPE, stream_maps
from xbottleneck.features.memory_map import mapped
from xbottleneck.training.loop import run_stage
from xbottleneck.training.settings import Settings
from xbottleneck.training.trainer import Trainer

_MOST_TRAINING, _MOST_HELD_OUT = 10_000, 2000
_MOST_MAP_VALUES = 2**30
_FEWEST_FOR_THRESHOLD = 30
# The figures that a debate carries, so that each explanation can say how far to trust it.
_CARRIED = (metrics.surrogate_agreement, metrics.faithfulness, metrics.random_faithfulness)


# These ask for nothing to change, so a program may pass them to any model.
_NEUTRAL = {
    "finetune": False,
    "schedule": "joint",
    "balance": "none",
    "recipe": "default",
    "augment": False,
}


class DebateSettings(Settings):
    """A debate takes the common settings of `fit` alone. Its own go to `wrap_with_debate`."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if given.get("recipe") == "published":
            raise UsageError("A debate's recipe is chosen in wrap_with_debate, not in fit.")
        return super().of({n: v for n, v in given.items() if (n, v) not in _NEUTRAL.items()})


def fit_debate(model: DebateNetwork, data: Data, settings: Settings, trainer: Trainer) -> None:
    """Train a new debate on the same classifier, and only then put it in the model's place."""
    accelerator, progress, interruption = trainer.accelerator, trainer.progress, None
    run, seed, cache = functools.partial(run_stage, trainer=trainer), settings.seed, settings.cache
    home, training = model.backbone.device, model.training
    draft = DebateNetwork(
        model.classifier, model.classes, model.rounds, model.choices, model.recipe
    )
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(accelerator.device.type, enabled=False),
        seeded(seed, accelerator.device),
    ):
        try:
            draft.to(accelerator.device)
            parallel.sync_weights(draft.classifier)
            first = _first_batch(draft, data)
            logits, maps = draft.classifier.logits_and_map(first)
            draft.classes = draft.classes or class_names(logits.shape[1])
            check_class_count(draft.classes, logits.shape[1])
            draft.build(MapShape(*maps.shape[1:]))
            train, val = (
                _feature_maps(draft, data, rows, cache, progress)
                for rows in _rows(data, _MOST_MAP_VALUES // maps[0].numel())
            )
            _take_names(draft, data, train)
            directions = class_directions(draft.classifier, first)
            fit_surrogate(draft, data, train, val, directions, settings, run)

            games, held = (
                GameInputs(part.rows, part.logits.argmax(1), draft.deal(part.maps))
                for part in (train, val)
            )
            if draft.recipe.threshold is None:
                # A classifier is surer of its own training images than of new ones.
                enough = len(held.rows) >= _FEWEST_FOR_THRESHOLD
                threshold = balanced_threshold(draft, held if enough else games)
                draft.threshold = parallel.from_first(lambda: threshold)
            try:
                fit_players(draft, data, games, held, settings, run)
            except KeyboardInterrupt as error:
                if not trainer.history.best.keys() & draft.recipe.phases.keys():
                    raise
                interruption = error  # the players have learnt something, which is worth keeping
            # Where the map is not simply pooled, a place's feature can come from anywhere.
            share = 1 if directions is None else max(0.5, min(1, 3 / max(maps.shape[2:])))
            fill_gallery(draft, data, train, games.hand, share, progress)
            if len(val.rows):
                trial = DebateTrial(draft, None, val.logits, held.hand, seed)
                draft.validation = {"size": len(val.rows)} | {
                    m.__name__: float(m(trial)) for m in _CARRIED
                }
        finally:
            draft.to(home)
        draft.backbone.measure(first.shape[1:])
    draft.is_trained = True
    vars(model).update(vars(draft.train(training)))
    for doubt in trust.doubts(model.validation):
        warn(doubt)
    if interruption is not None:
        raise interruption


def _first_batch(debater: DebateNetwork, data: Data) -> Tensor:
    rows, backbone = data.rows("train"), debater.backbone
    if len(data.inputs.shape(backbone.preprocessing)) != 3:
        raise DataError("A debate is about regions of an image, so inputs must be N×C×H×W.")
    chosen = rows[torch.randint(len(rows), (8,))].tolist()
    return data.inputs.batch(chosen, backbone.preprocessing).to(backbone.device)


def _rows(data: Data, room: int) -> tuple[Tensor, Tensor]:
    """Training and held-out rows, as many as there is room for. Every seed gets the same."""
    generator = torch.Generator().manual_seed(0)
    train = sample(data.rows("train"), None, generator)
    if "val" in data.splits:
        val = sample(data.rows("val"), None, generator)
    else:
        val, train = train.tensor_split([max(len(train) // 10, int(len(train) > 2))])
    val = val[: min(_MOST_HELD_OUT, max(1, room // 6))]
    return train[: min(_MOST_TRAINING, max(2, room - len(val)))], val


def _feature_maps(
    debater: DebateNetwork, data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> FeatureMaps:
    assert debater.map_shape is not None
    backbone = debater.backbone
    logits = torch.empty(len(rows), debater.num_classes)
    maps = mapped((len(rows), *debater.map_shape), MAP_TYPE, cache_root(cache))
    for positions, outputs, shard in stream_maps(
        backbone, data, rows, debater.has_own_head, cache=cache, progress=progress
    ):
        logits[positions] = debater.classify(outputs.to(backbone.device)).cpu()
        maps[positions] = shard
    return FeatureMaps(rows, logits, maps)


def _take_names(debater: DebateNetwork, data: Data, train: FeatureMaps) -> None:
    """Name a classifier's outputs after the data's classes, unless their order is clearly another.

    Nothing records the order that it was trained with, and folders sort in more than one way.
    """
    count = debater.num_classes
    if not are_unnamed(debater.classes) or len(data.classes) != count or data.task.many_labels:
        return
    labels = data.labels[train.rows]
    known = labels != UNKNOWN_CLASS
    pairs = train.logits.argmax(1)[known] * count + labels[known]
    table = pairs.bincount(minlength=count**2).view(count, count).numpy()
    best = table[linear_sum_assignment(table, maximize=True)].sum()
    if best > 0.7 * len(pairs) and table.trace() < 0.9 * best and len(pairs) >= 5 * count:
        warn(
            "The classifier's outputs are not in the order of the data's classes, so they keep "
            "their numbers. Wrap with classes=, in the order that it was trained with."
        )
    else:
        debater.classes = list(data.classes)
