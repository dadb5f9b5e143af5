"""`fit` for a debate: the surrogate, then the players, then what explanations show."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.limits import MAX_CODES
from xbottleneck.base.seeding import sample, seeded
from xbottleneck.data.classes import class_names
from xbottleneck.data.dataset import Data
from xbottleneck.data.task import Task
from xbottleneck.debate import metrics, trust
from xbottleneck.debate.directions import class_directions
from xbottleneck.debate.distil import FeatureMaps, fit_surrogate
from xbottleneck.debate.evidence_surrogate import LEADERS
from xbottleneck.debate.example_crops import copy_examples, fill_gallery
from xbottleneck.debate.hiding import hiding_rates
from xbottleneck.debate.network import DebateNetwork, MapShape, check_class_count
from xbottleneck.debate.seating import is_trainable
from xbottleneck.debate.selfplay import GameInputs, balanced_threshold, fit_players
from xbottleneck.debate.trial import DebateTrial, deal_images
from xbottleneck.features.cache import CacheLike, cache_root
from xbottleneck.features.extraction import MAP_TYPE, stream_maps
from xbottleneck.features.memory_map import mapped
from xbottleneck.language.image_text import SIGLIP
from xbottleneck.patterns.auditing import Options, run_audit
from xbottleneck.patterns.places import Reader
from xbottleneck.patterns.state import AuditState
from xbottleneck.training.loop import run_stage
from xbottleneck.training.settings import Settings
from xbottleneck.training.trainer import Trainer

_MOST_TRAINING, _MOST_HELD_OUT = 10_000, 2000
_MOST_MAP_VALUES = 2**30
_FEWEST_FOR_THRESHOLD = 30
_PATTERNS, _USUAL_IMAGES, _MOST_HIDDEN = 8, 32, 40
# The crops of a smaller image show too little to be named.
_LEAST_NAMED_SIDE = 96
# The training and the held-out games, and what is left to do once the players are trained.
_Prepared = tuple[GameInputs, GameInputs, Callable[[], None]]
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


def fit_debate(
    model: DebateNetwork, data: Data, settings: Settings, trainer: Trainer, audit: AuditState | None
) -> None:
    """Train a new debate on the same classifier, and only then put it in the model's place."""
    device, interruption = trainer.device, None
    run, seed = functools.partial(run_stage, trainer=trainer), settings.seed
    home, training = model.backbone.device, model.training
    draft = DebateNetwork(
        model.classifier, model.classes, model.rounds, model.choices, model.recipe
    )
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        seeded(seed, device),
    ):
        try:
            draft.to(device)
            parallel.sync_weights(draft.classifier)
            first = _first_batch(draft, data)
            with torch.no_grad():
                logits, maps = draft.classifier.logits_and_map(first)
            draft.classes = draft.classes or class_names(logits.shape[1])
            check_class_count(draft.classes, logits.shape[1])
            shape = MapShape(*maps.shape[1:])
            games, held, finish = (
                _with_patterns(draft, data, shape, settings, audit)
                if draft.has_patterns
                else _with_distillation(draft, data, shape, settings, run, first)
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
            finish()
            draft.is_trained = True
            if len(held.rows):
                trial = DebateTrial(draft, None, held.logits, held.hand, seed)
                draft.validation = {"size": len(held.rows)} | {
                    m.__name__: float(m(trial)) for m in _CARRIED
                }
            if len(held.rows) and draft.has_patterns:
                checked = held.rows[:_MOST_HIDDEN]
                draft.validation |= {"hiding_size": len(checked)}
                draft.validation |= hiding_rates(draft, _batches(draft, data, checked))
        finally:
            draft.to(home)
        draft.backbone.measure(first.shape[1:])
    vars(model).update(vars(draft.train(training)))
    for doubt in trust.doubts(model.validation):
        warn(doubt)
    if interruption is not None:
        raise interruption


def _with_patterns(
    draft: DebateNetwork, data: Data, shape: MapShape, settings: Settings, audit: AuditState | None
) -> _Prepared:
    """Take an audit's dictionary, or make one. Training games are dealt only if they are needed."""
    train, val = _rows(data, _MOST_TRAINING + _MOST_HELD_OUT)
    recipe, classifier, count = draft.recipe, draft.classifier, draft.num_classes
    if audit is None:
        side = min(data.inputs.shape(draft.backbone.preprocessing)[1:])
        names = side >= _LEAST_NAMED_SIDE if recipe.names is None else recipe.names
        most = min(
            recipe.features or _PATTERNS, max((recipe.codebook_size or MAX_CODES) // count, 1)
        )
        options = Options(
            None, names, SIGLIP, False, most, settings.seed, settings.cache, settings.progress
        )
        # By the classifier's own decisions, since its classes need not be the data's.
        bare = dataclasses.replace(
            data, labels=Task().unknown(len(data), 0), classes=[], task=Task()
        )
        audit = run_audit(classifier, bare, train, options)
        owners = audit.dictionary.owners
    else:
        owners = audit.dictionary.owners.cpu()
        if draft.label is not None and audit.many_labels:
            owners = torch.where(owners == draft.label, 1, -1)
    if len(audit.dictionary.mean) != shape.channels:
        raise UsageError("audit= was made at another input size. Wrap with the audit's own.")
    kinds = int(owners[owners >= 0].bincount(minlength=1).max())
    # A player may count on a hand of some size, however few patterns were found. With features=,
    # that is so many for each leading class, which the two sides here share.
    least = math.ceil(recipe.features * min(LEADERS, count) / 2) if recipe.features else _PATTERNS
    draft.build(shape, copy.deepcopy(audit.dictionary), max(kinds, least))
    draft.pattern_names = [(pattern.name, pattern.name_is_guess) for pattern in audit.patterns]
    draft.surrogate.calibrate(classifier, _batches(draft, data, train[:_USUAL_IMAGES]), owners)
    learns = any(is_trainable(player) for _, player in draft.seated())
    needed = _MOST_HELD_OUT if learns else _USUAL_IMAGES * (len(val) < _FEWEST_FOR_THRESHOLD)
    games, held = (
        GameInputs(rows, *deal_images(draft, data, rows, settings.progress))
        for rows in (train[:needed], val)
    )
    table, patterns = draft.surrogate.table, audit.patterns
    return games, held, lambda: copy_examples(draft, table, patterns)


def _with_distillation(
    draft: DebateNetwork, data: Data, shape: MapShape, settings: Settings, run: Any, first: Tensor
) -> _Prepared:
    draft.build(shape)
    train, val = (
        _feature_maps(draft, data, rows, settings.cache, settings.progress)
        for rows in _rows(data, _MOST_MAP_VALUES // math.prod(shape))
    )
    directions = class_directions(draft.classifier, first)
    fit_surrogate(draft, data, train, val, directions, settings, run)
    games, held = (GameInputs(p.rows, p.logits, draft.deal(p.maps)) for p in (train, val))
    # Where the map is not simply pooled, a place's feature can come from anywhere.
    share = 1 if directions is None else max(0.5, min(1, 3 / max(shape[1:])))
    return (
        games,
        held,
        lambda: fill_gallery(draft, data, train, games.hand, share, settings.progress),
    )


def _batches(debater: DebateNetwork, data: Data, rows: Tensor) -> Iterator[Tensor]:
    reader = Reader(debater.classifier, data.inputs, 0)
    return map(reader.load, rows.split(reader.batch_size))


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
