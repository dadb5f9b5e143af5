"""Training a debate's players against each other, before a judge that no longer changes."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from xbottleneck.base.seeding import per_process_seed
from xbottleneck.data.dataset import Data
from xbottleneck.debate.game import play
from xbottleneck.debate.judge import Deals
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.debate.rules import round_gaps
from xbottleneck.debate.seating import is_trainable
from xbottleneck.training.batches import Batch
from xbottleneck.training.loop import Stage, Tally
from xbottleneck.training.settings import Plan, Settings

# Games are free, so an epoch is a number of batches rather than a pass over the images.
_BATCHES_AN_EPOCH = 30
_MOST_CHECKED = 512


def balanced_threshold(debater: DebateNetwork, games: Deals) -> float:
    """Of the thresholds that are fair to both greedy players, the one where skill counts most.

    Two features seldom match the judge's whole confidence, so under a fixed threshold nearly every
    round has the same strength, and no move earns more than another. The median alone can fall
    between the early rounds and the late ones, where the opponent can turn neither.
    """
    # A few images are played several times, to steady the random opponent.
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


def fit_players(
    debater: DebateNetwork,
    data: Data,
    train: Deals,
    val: Deals,
    settings: Settings,
    run: Callable[[Stage], None],
) -> None:
    learners = [player for _, player in debater.seated() if is_trainable(player)]
    weights = [weight for player in learners for weight in player.parameters()]
    for phase, epochs in debater.recipe.phases.items() if learners else ():
        rate = 1e-2 if phase == "imitation" else 3e-3
        plan = settings.over(Plan(epochs, 0, 64, rate, 0.0, 0.0, 0.0, one_cycle=True))
        # Each player's gain is the other's loss, so no figure says which epoch was best.
        plan = replace(plan, patience=plan.epochs, keep_last=True)
        epoch = train.rows[:1].expand(_BATCHES_AN_EPOCH * plan.batch_size)
        objective, rows = _SelfPlay(debater, phase, train, val), (epoch, val.rows[:_MOST_CHECKED])
        run(Stage.on_positions(phase, objective, debater.seats, weights, data, rows, plan, False))
