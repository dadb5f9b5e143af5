"""`fit` for a debate: the judge, then the players, then the checks on held-out images."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.seeding import per_process_seed, seeded
from xbottleneck.data.dataset import Data
from xbottleneck.debate import hiding, metrics
from xbottleneck.debate.judge import Deals, Fitting, Judge, MapShape
from xbottleneck.debate.network import DebateNetwork, check_class_count
from xbottleneck.debate.players import is_trainable, play
from xbottleneck.debate.precedents import Calibration
from xbottleneck.debate.rules import round_gaps
from xbottleneck.evaluation.results import are_among
from xbottleneck.features.runner import Runner
from xbottleneck.models.task import class_names
from xbottleneck.swaps.audited import AuditLike
from xbottleneck.training.batches import Batch
from xbottleneck.training.loop import Stage, Tally, Trainer, run_stage
from xbottleneck.training.settings import Plan, Settings

# Games cost little, so an epoch is a fixed number of batches and not a pass over the images.
_BATCHES_AN_EPOCH = 30
_MOST_CHECKED = 512
# A judge that measures its weights takes many passes for each game, so it makes do with fewer.
_FEWEST_FOR_THRESHOLD, _FEWEST_MEASURED = 32, 8
_MOST_GAMES, _MOST_HIDDEN = 2000, 20
# These metrics are saved with a debate, so that each explanation can say how far to trust it.
_SAVED_METRICS = (metrics.surrogate_agreement, metrics.faithfulness, metrics.random_faithfulness)


def balanced_threshold(debater: DebateNetwork, games: Deals) -> float:
    """The threshold for a strong round at which the opponent's skill matters most.

    Two features seldom match the judge's whole confidence. Under a fixed threshold nearly every
    round then has the same strength, and no move earns more than another. So the candidates lie
    around the median gap between greedy players. The median itself can fall between the early
    rounds and the late ones, where the opponent can change the strength of neither.
    """
    # If there are few images, each is played several times to average out the random opponent.
    board = debater.board(games, torch.arange(2 * _MOST_CHECKED) % len(games.rows))
    skilled, careless = (
        round_gaps(board, debater.play(board, seated, torch.Generator()).moves).flatten().cpu()
        for seated in (debater.seated(("greedy", con)) for con in ("greedy", "random"))
    )
    candidates = skilled.float().quantile(torch.linspace(0.3, 0.7, 17))[:, None]
    turned = (careless <= candidates).sum(1) - (skilled <= candidates).sum(1)
    return float(candidates[turned.argmax()])


class _SelfPlay(nn.Module):
    def __init__(self, debater: DebateNetwork, phase: str, train: Deals, val: Deals) -> None:
        super().__init__()
        self.seats, self._phase, self._parts = debater.seats, phase, {True: train, False: val}
        # In a tuple, so that torch does not take the classifier for a part of this objective.
        self._debater = (debater,)

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        (debater,), games, drawn = self._debater, self._parts[self.training], batch.x
        if self.training:
            drawn = torch.randint(len(games.rows), (len(batch.labels),))[batch.own]
        seated, board = debater.seated(), debater.board(games, drawn.cpu())
        with per_process_seed(), debater.surrogate.full_precision():
            game = play(board, debater.rules, seated, torch.default_generator)
            losses = [player.loss(game, self._phase) for _, player in seated if self.training]
        hits = game.verdict == game.prediction
        if not self.training:
            tally = {"accuracy": (hits.sum(), torch.tensor(len(hits)))}
            return (1 - hits.float().mean()) * batch.fraction, tally
        nothing = torch.zeros((), device=hits.device, requires_grad=True)
        return sum((loss for loss in losses if loss is not None), nothing) * batch.fraction, {}


def fit_players(debater: DebateNetwork, job: Fitting, train: Deals, val: Deals) -> None:
    learners = [player for _, player in debater.seated() if is_trainable(player)]
    weights = [weight for player in learners for weight in player.parameters()]
    for phase, epochs in debater.recipe.phases.items() if learners else ():
        rate = 1e-2 if phase == "imitation" else 3e-3
        plan = job.settings.over(Plan(epochs, 0, 64, rate, 0.0, 0.0, 0.0, one_cycle=True))
        # Each player's gain is the other's loss, so no metric says which epoch was best.
        plan = replace(plan, patience=plan.epochs, keep_last=True)
        epoch = train.rows[:1].expand(_BATCHES_AN_EPOCH * plan.batch_size)
        objective, rows = _SelfPlay(debater, phase, train, val), (epoch, val.rows[:_MOST_CHECKED])
        seats, data = debater.seats, job.data
        job.run(Stage.on_positions(phase, objective, seats, weights, data, rows, plan, False))


def check_arguments(
    debater: DebateNetwork, data: Data, deals: Deals, seed: int
) -> dict[str, float]:
    """Measure ``chance_effect``, which an argument's effect must exceed to be confirmed.

    For weights that are measured, it is their noise, which a second set of donors shows. Otherwise
    it is the effect of hiding a region at random.
    """
    judge, pairs = debater.surrogate, torch.zeros(0, 2)

    def moved(part: Tensor, x: Tensor) -> Tensor:
        games = debater.predict(x, seed=seed)
        return hiding.chance_effects(debater.classifier, x, games, seed + int(part[0])).cpu()

    if judge.is_measured:
        trial = metrics.DebateTrial(debater, None, deals.logits, deals.hand, seed)
        trial.source = data, deals.rows
        pairs = trial.weighed_twice()
        found = pairs.diff(dim=1)[:, 0].abs() / 2**0.5
    else:
        found = torch.cat(list(Runner(debater.backbone, data.inputs).each(deals.rows, moved)))
    chance = float(found.float().quantile(hiding.BEYOND_CHANCE)) if len(found) else 0.0
    checks = {"weight_correlation": metrics.correlation_of(pairs)} if len(pairs) > 2 else {}
    return checks | {"chance_effect": chance}


def calibrate(debater: DebateNetwork, job: Fitting, held: Deals) -> Calibration | None:
    """Learn how often the classifier is wrong, on held-out labelled images."""
    if not (job.labels >= 0).any():
        return None
    rows, judge = job.rows()[1], debater.surrogate
    is_seen = are_among(debater.seen, job.data.inputs, rows)
    if not len(rows := rows[(job.labels[rows] >= 0) & ~is_seen][:_MOST_CHECKED]):
        return Calibration(0, 0)

    @torch.no_grad()
    def read(_: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, embedding = judge.glance(debater.classifier, x)
        return logits.cpu(), debater.leads(logits, embedding).cpu()

    if judge.precedents or not torch.isin(rows, held.rows).all():
        title = "Calibrating" if job.settings.progress else None
        parts = Runner(debater.backbone, job.data.inputs).each(rows, read, title)
        logits, leads = map(torch.cat, zip(*parts, strict=True))
    else:
        logits = held.logits[torch.isin(held.rows, rows)]
        leads = debater.leads(logits, logits[:, :0])
    return parallel.from_first(lambda: Calibration.fit(logits, leads, job.labels[rows]))


def fit_debate(
    model: DebateNetwork,
    judge: type[Judge],
    data: Data,
    settings: Settings,
    trainer: Trainer,
    audit: AuditLike | None,
) -> None:
    """Train a new debate on the same classifier. It replaces the model's only on success."""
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
            job = Fitting(*about, audit, data, metrics.class_labels(draft, data), settings, run)
            draft.build(shape, judge.start(job))
            # Training games are needed if a player learns, or if few images are held out.
            learns = any(is_trainable(player) for _, player in draft.seated())
            fewest = _FEWEST_MEASURED if judge.is_measured else _FEWEST_FOR_THRESHOLD
            is_few = len(job.rows()[1]) < fewest
            needed = _MOST_GAMES if learns else fewest * is_few
            games, held = draft.surrogate.fit(job, needed)
            if draft.recipe.threshold is None:
                # A classifier is more confident on its training images than on new ones.
                threshold = balanced_threshold(draft, games if is_few else held)
                draft.threshold = parallel.from_first(lambda: threshold)
            try:
                fit_players(draft, job, games, held)
            except KeyboardInterrupt as error:
                if not trainer.history.best.keys() & draft.recipe.phases.keys():
                    raise
                interruption = error  # the players have learned something, which is worth keeping
            draft.is_trained = True
            if len(held.rows):
                trial = metrics.DebateTrial(draft, None, held.logits, held.hand, seed)
                draft.validation = {"size": len(held.rows)} | {
                    m.__name__: float(m(trial)) for m in _SAVED_METRICS
                }
            checked = games if is_few else held
            if not judge.is_measured:
                checked = checked._replace(
                    rows=torch.cat([held.rows, job.rows()[0]])[:_MOST_HIDDEN]
                )
            draft.validation |= check_arguments(draft, data, checked, seed)
            draft.calibration = calibrate(draft, job, held)
        finally:
            draft.to(home)
        draft.backbone.measure(first.shape[1:])
    vars(model).update(vars(draft.train(training)))
    for doubt in metrics.validation_warnings(model.validation):
        warn(doubt)
    if interruption is not None:
        raise interruption


def _first_batch(debater: DebateNetwork, data: Data) -> Tensor:
    rows, backbone = data.rows("train"), debater.backbone
    if len(data.inputs.shape(backbone.preprocessing)) != 3:
        raise DataError("A debate is about regions of an image, so inputs must be N×C×H×W.")
    chosen = rows[torch.randint(len(rows), (8,))].tolist()
    return data.inputs.batch(chosen, backbone.preprocessing).to(backbone.device)
