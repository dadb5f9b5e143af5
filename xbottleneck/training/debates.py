"""`fit` for a debate: the surrogate, then the players, then what explanations show."""

import functools

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from xbottleneck import parallel
from xbottleneck.data.classes import are_unnamed, class_names
from xbottleneck.data.dataset import UNKNOWN_CLASS, Data
from xbottleneck.data.features import MAP_TYPE, stream_maps
from xbottleneck.data.housekeeping import CacheLike, cache_root
from xbottleneck.data.mapping import mapped
from xbottleneck.debate import trust
from xbottleneck.debate.model import Debater, MapShape
from xbottleneck.debate.wrapping import check_class_count
from xbottleneck.errors import DataError, warn
from xbottleneck.metrics.debate_trial import DebateTrial
from xbottleneck.metrics.validation import debate_summary
from xbottleneck.seeding import seeded
from xbottleneck.training.distilling import Surveyed, fit_surrogate
from xbottleneck.training.exhibits import fill_gallery
from xbottleneck.training.loop import run_stage
from xbottleneck.training.selfplay import Dealt, fit_players, lively_threshold
from xbottleneck.training.settings import Settings
from xbottleneck.training.trainer import Trainer

_MOST_TRAINING, _MOST_HELD_OUT = 10_000, 2000
_MOST_MAP_VALUES = 2**30
_FEWEST_FOR_THRESHOLD = 30


def fit_debate(
    model: Debater, data: Data, seed: int, settings: Settings, cache: CacheLike, trainer: Trainer
) -> None:
    """Train a new debate on the same classifier, and only then put it in the model's place."""
    accelerator, progress, interruption = trainer.accelerator, trainer.progress, None
    run = functools.partial(run_stage, trainer=trainer)
    home, training = model.backbone.device, model.training
    draft = Debater(model.classifier, model.classes, model.rounds, model.choices, model.recipe)
    with torch.inference_mode(False), torch.enable_grad(), seeded(seed, accelerator.device):
        try:
            draft.to(accelerator.device)
            parallel.agree(draft.classifier)
            first = _first_batch(draft, data)
            logits, maps = draft.classifier.survey(first)
            draft.classes = draft.classes or class_names(logits.shape[1])
            check_class_count(draft.classes, logits.shape[1])
            draft.build(MapShape(*maps.shape[1:]))
            train, val = (
                _survey(draft, data, rows, cache, progress)
                for rows in _rows(data, _MOST_MAP_VALUES // maps[0].numel())
            )
            _take_names(draft, data, train)
            directions = draft.classifier.class_directions(first)
            fit_surrogate(draft, data, train, val, directions, settings, run)

            dealt, held = (
                Dealt(part.rows, part.logits.argmax(1), draft.deal(part.maps))
                for part in (train, val)
            )
            if draft.recipe.threshold is None:
                # A classifier is surer of its own training images than of new ones.
                enough = len(held.rows) >= _FEWEST_FOR_THRESHOLD
                threshold = lively_threshold(draft, held if enough else dealt)
                draft.threshold = parallel.from_first(lambda: threshold)
            try:
                fit_players(draft, data, dealt, held, settings, run)
            except KeyboardInterrupt as error:
                if not trainer.history.best.keys() & draft.recipe.phases.keys():
                    raise
                interruption = error  # the players have learnt something, which is worth keeping
            # Where the map is not simply pooled, a place's feature can come from anywhere.
            share = 1 if directions is None else max(0.5, min(1, 3 / max(maps.shape[2:])))
            fill_gallery(draft, data, train, dealt.hand, share, progress)
            if len(val.rows):
                trial = DebateTrial(draft, data.labels[val.rows], val.logits, held.hand, seed)
                draft.validation = debate_summary(trial)
        finally:
            draft.to(home)
        draft.backbone.measure(first.shape[1:])
    draft.is_trained = True
    vars(model).update(vars(draft.train(training)))
    for doubt in trust.doubts(model.validation):
        warn(doubt)
    if interruption is not None:
        raise interruption


def _first_batch(debater: Debater, data: Data) -> Tensor:
    rows, backbone = data.rows("train"), debater.backbone
    if len(data.inputs.shape(backbone.preprocessing)) != 3:
        raise DataError("A debate is about regions of an image, so inputs must be N×C×H×W.")
    chosen = rows[torch.randint(len(rows), (8,))].tolist()
    return data.inputs.batch(chosen, backbone.preprocessing).to(backbone.device)


def _rows(data: Data, room: int) -> tuple[Tensor, Tensor]:
    """Training and held-out rows, as many as there is room for. Every seed gets the same."""
    generator = torch.Generator().manual_seed(0)

    def shuffled(split: str) -> Tensor:
        rows = data.rows(split)
        return rows[torch.randperm(len(rows), generator=generator)]

    train = shuffled("train")
    if "val" in data.splits:
        val = shuffled("val")
    else:
        val, train = train.tensor_split([max(len(train) // 10, int(len(train) > 2))])
    val = val[: min(_MOST_HELD_OUT, max(1, room // 6))]
    return train[: min(_MOST_TRAINING, max(2, room - len(val)))], val


def _survey(
    debater: Debater, data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> Surveyed:
    assert debater.map_shape is not None
    subject, backbone = debater.classifier, debater.backbone
    logits = torch.empty(len(rows), debater.num_classes)
    maps = mapped((len(rows), *debater.map_shape), MAP_TYPE, cache_root(cache))
    for positions, outputs, shard in stream_maps(
        backbone, data, rows, subject.has_own_head, cache=cache, progress=progress
    ):
        logits[positions] = subject.finish(outputs.to(backbone.device)).cpu()
        maps[positions] = shard
    return Surveyed(rows, logits, maps)


def _take_names(debater: Debater, data: Data, train: Surveyed) -> None:
    """Name a classifier's outputs after the data's classes, unless their order is clearly another.

    Nothing records the order that it was trained with, and folders sort in more than one way.
    """
    count = debater.num_classes
    if not are_unnamed(debater.classes) or len(data.classes) != count:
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
