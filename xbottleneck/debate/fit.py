"""`fit` for a debate: the surrogate, then the players, then what explanations show."""

import functools

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.seeding import seeded
from xbottleneck.data.classes import class_names
from xbottleneck.data.dataset import Data
from xbottleneck.debate import metrics, trust
from xbottleneck.debate.hiding import hiding_rates
from xbottleneck.debate.judge import Fitting, MapShape
from xbottleneck.debate.network import JUDGES, DebateNetwork, check_class_count
from xbottleneck.debate.seating import is_trainable
from xbottleneck.debate.selfplay import balanced_threshold, fit_players
from xbottleneck.debate.trial import DebateTrial
from xbottleneck.patterns.model import Audit
from xbottleneck.training.loop import run_stage
from xbottleneck.training.settings import Settings
from xbottleneck.training.trainer import Trainer

_FEWEST_FOR_THRESHOLD = 30
_MOST_GAMES, _GAMES_FOR_THRESHOLD, _MOST_HIDDEN = 2000, 32, 40
# The figures that a debate carries, so that each explanation can say how far to trust it.
_CARRIED = (metrics.surrogate_agreement, metrics.faithfulness, metrics.random_faithfulness)


def fit_debate(
    model: DebateNetwork, data: Data, settings: Settings, trainer: Trainer, audit: Audit | None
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
            about = draft.classifier, draft.num_classes, shape, draft.rounds, draft.recipe
            job = Fitting(*about, audit, data, settings, run)
            draft.build(shape, JUDGES[draft.recipe.surrogate].start(job))
            # Training games are for players that learn, or for a threshold that needs them.
            learns = any(is_trainable(player) for _, player in draft.seated())
            is_few = len(job.rows()[1]) < _FEWEST_FOR_THRESHOLD
            needed = _MOST_GAMES if learns else _GAMES_FOR_THRESHOLD * is_few
            games, held = draft.surrogate.fit(job, needed)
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
            draft.is_trained = True
            if len(held.rows):
                trial = DebateTrial(draft, None, held.logits, held.hand, seed)
                draft.validation = {"size": len(held.rows)} | {
                    m.__name__: float(m(trial)) for m in _CARRIED
                }
            if len(held.rows) and draft.surrogate.has_regions:
                checked = held.rows[:_MOST_HIDDEN]
                draft.validation |= {"hiding_size": len(checked)}
                draft.validation |= hiding_rates(draft, data, checked)
        finally:
            draft.to(home)
        draft.backbone.measure(first.shape[1:])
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
