"""The check of a debate's player."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from xbottleneck.debate.model import Debater
from xbottleneck.debate.seating import is_trainable
from xbottleneck.testing import examples
from xbottleneck.testing.harness import (
    UNSAVED,
    Candidate,
    close,
    examining,
    reloaded,
    repeated,
    require,
    step,
    untouched,
)


def check_player(player: Candidate, **options: Any) -> None:
    """Legal moves and claims in both seats, gradients, determinism, and save and load."""
    with examining("players", player) as name:
        both = ((name, options),) * 2
        with step("fitting a debate"):
            debater = examples.debate(both)
            if any(is_trainable(own) for _, own in debater.seated()):
                ours, still = (
                    parameters_to_vector(one.seats.parameters())
                    for one in (debater, examples.debate(both, learning_rate=0))
                )
                require(
                    not torch.equal(ours, still),
                    "Training left its weights as they were. loss must have a gradient for them.",
                )
        x = examples.inputs(12)

        def played(by: Debater, size: int = len(x), players: Any = None) -> Tensor:
            games = by.predict(x[:size], players=players)
            return torch.cat([games.features, games.claims], 1).double()

        with step("playing"), untouched(debater):
            own = repeated(
                lambda: played(debater),
                "Draw from view.generator, and forget the last game in begin.",
            )
            for size, pairing in ((1, None), (5, (None, "random")), (5, ("random", None))):
                played(debater, size, pairing)
        require(close(played(reloaded(debater)), own, 0), UNSAVED)
