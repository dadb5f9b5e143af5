"""The two ways in which a learned player's networks can read a game.

Each has a modulator, which turns the last moves into the GRU's input, and a policy, which scores
the features. They share one small interface: `begin`, then `hear` and `score` at every turn.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.debate.move_scores import MoveScores, best_free, log_odds
from xbottleneck.debate.rules import pick
from xbottleneck.debate.view import GameView, Seat

_TRAITS, _SITUATION = 9, 5


def _last_two(values: Tensor, moves: Tensor) -> Tensor:
    """The B×L×d values of the last two moves, side by side, with zeros before the first."""
    last = pick(values, moves[:, -2:])
    return functional.pad(last, (0, 0, 2 - last.shape[1], 0)).flatten(1)


class SharedPolicy(nn.Module):
    """Scores every feature with the same weights, from what arguing it would do.

    It therefore needs no more games for 1,000 classes than for two.
    """

    def __init__(self, seat: Seat, width: int) -> None:
        super().__init__()
        self.context_width = _SITUATION
        self.modulator = nn.Sequential(nn.Linear(2 * _TRAITS + _SITUATION, width), nn.ReLU())
        self.from_state = nn.Linear(width + _SITUATION, width)
        self.from_traits = nn.Linear(_TRAITS, width, bias=False)
        self.scorer = nn.Linear(width, 1)

    def begin(self, view: GameView, scores: MoveScores) -> None:
        self._scores = scores

    def hear(self, view: GameView) -> tuple[Tensor, Tensor]:
        """The GRU's input, and the context that the heads see beside its state."""
        scores, moves, free = self._scores, view.moves, view.free
        each, limit = scores.contributions, view.rules.threshold
        defence, attack = scores.defence(view), scores.attack(view)
        partner = moves[:, -1:] if view.role == "con" else best_free(attack, free)[:, None]
        slack = limit - scores.gaps(scores.judge(partner) + each)
        standing = log_odds(scores.judge(moves))
        traits = [
            *(gain.asinh() for gain in (defence, attack)),
            *(_share_of_best(gain, free) for gain in (defence, attack)),
            *(_is_best(gain, free) for gain in (defence, attack)),
            (standing + defence).asinh(),
            4 * slack,
            slack.sign(),
        ]
        self._traits = torch.stack(traits, dim=-1)
        done = pick(each, moves[:, : 2 * view.round])
        gaps = scores.gaps(scores.bias + done[:, ::2] + done[:, 1::2])
        so_far = torch.where(gaps <= limit, 1.0, -1.0).sum(1, keepdim=True) / view.rules.rounds
        clock = torch.full_like(standing, view.round / view.rules.rounds)
        strongest = slack.masked_fill(~free, -1).amax(1, keepdim=True)
        context = torch.cat([standing.asinh(), scores.doubt, so_far, clock, strongest], 1)
        return self.modulator(torch.cat([_last_two(self._traits, moves), context], 1)), context

    def score(self, state: Tensor) -> Tensor:
        hidden = self.from_traits(self._traits) + self.from_state(state)[:, None]
        # Scaled, so that a few hundred steps are enough for a decided policy.
        return 4 * self.scorer(hidden.relu())[..., 0]


def _share_of_best(gains: Tensor, free: Tensor) -> Tensor:
    best = pick(gains, best_free(gains, free)[:, None])
    return (gains / best.abs().clamp(min=1e-12)).clamp(-2, 2)


def _is_best(gains: Tensor, free: Tensor) -> Tensor:
    return torch.zeros_like(gains).scatter_(1, best_free(gains, free)[:, None], 1.0)


class SeparatePolicy(nn.Module):
    """The published networks: one output for each feature, from the free ones and the decision."""

    def __init__(self, seat: Seat, width: int) -> None:
        super().__init__()
        self.context_width = seat.n_features + seat.n_classes
        self._classes = seat.n_classes
        argument = seat.n_features + seat.n_places
        self.modulator = nn.Sequential(nn.Linear(2 * argument, width), nn.ReLU())
        self.policy = nn.Sequential(
            nn.Linear(width + self.context_width, width),
            nn.ReLU(),
            nn.Linear(width, seat.n_features),
        )

    def begin(self, view: GameView, scores: MoveScores) -> None:
        self._maps = view.maps
        self._decision = functional.one_hot(view.decision, self._classes).to(self._maps)

    def hear(self, view: GameView) -> tuple[Tensor, Tensor]:
        batch, count, _ = self._maps.shape
        which = torch.eye(count).to(self._maps).expand(batch, -1, -1)
        heard = torch.cat([_last_two(part, view.moves) for part in (which, self._maps)], 1)
        context = torch.cat([self._maps.mean(-1) * view.free, self._decision], 1)
        return self.modulator(heard), context

    def score(self, state: Tensor) -> Tensor:
        return self.policy(state)
