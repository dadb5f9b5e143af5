"""The paper's GRU player, its two kinds of network, and its loss.

Each network has a modulator, which turns the last moves into the GRU's input, and a policy, which
scores the features. The player calls `begin` once, and then `hear` and `score` at every turn.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import check_choice, check_count, check_number
from xbottleneck.debate.players import MoveScores, Player, best_free, log_odds, own_side
from xbottleneck.debate.recipe import RECIPES
from xbottleneck.debate.rules import ROLES, GameView, Outcome, Seat, pick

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
        # Scaled, so that a few hundred steps are enough for a confident policy.
        return 4 * self.scorer(hidden.relu())[..., 0]


def _share_of_best(gains: Tensor, free: Tensor) -> Tensor:
    best = pick(gains, best_free(gains, free)[:, None])
    return (gains / best.abs().clamp(min=1e-12)).clamp(-2, 2)


def _is_best(gains: Tensor, free: Tensor) -> Tensor:
    return torch.zeros_like(gains).scatter_(1, best_free(gains, free)[:, None], 1.0)


class SeparatePolicy(nn.Module):
    """The paper's network, which has a separate output for each feature."""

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


_POLICIES: dict[str, type[SharedPolicy | SeparatePolicy]] = {
    "shared": SharedPolicy,
    "separate": SeparatePolicy,
}
# Each option's value in the default recipe and in the published one. Saved models rely on those
# that shape the weights: policy, claims and width.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "policy": ("shared", "separate"),
    "claims": ("evidence", "head"),
    "width": (32, 128),
    "anchor": (0.02, 0.0),
    "loyal": (True, False),
}
_NEVER = -1e9


class _Turn(NamedTuple):
    log_probs: Tensor
    choice: Tensor
    value: Tensor
    greedy: Tensor | None = None


def diversity(own: Tensor, other: Tensor) -> Tensor:
    """The spread between two players' B×n×d arguments, minus the spread within each."""
    own_mean, other_mean = own.mean(1, keepdim=True), other.mean(1, keepdim=True)

    def spread(arguments: Tensor, centre: Tensor) -> Tensor:
        return (arguments - centre).square().sum(-1).mean()

    between = spread(other, own_mean) + spread(own, other_mean)
    return between - spread(own, own_mean) - spread(other, other_mean)


class LearnedPlayer(Player):
    """A GRU with a modulator, a policy, a value baseline and a claim, trained by REINFORCE.

    It samples while it trains, and otherwise takes its likeliest move. Options left at None follow
    the recipe.

    Args:
        policy: ``"shared"`` scores every feature with one network, from what arguing it would do.
            ``"separate"`` has an output for each feature.
        claims: ``"evidence"`` claims the class that its arguments support. ``"head"`` uses a
            network, which first learns the classifier's prediction and then follows the reward.
        width: The size of the GRU's state.
        anchor: The weight of the loss for imitating the greedy player, during REINFORCE.
        loyal: Argue only features that speak for its own side, while any are free. Without this an
            opponent learns to win rounds by using up the proponent's features, which explains
            nothing.
        entropy_weight: The weight of the penalty on the policy's entropy.
        diversity_weight: The weight of `diversity`, which is minimised in the supportive phase and
            maximised after it.
    """

    def __init__(
        self,
        seat: Seat,
        policy: str | None = None,
        claims: str | None = None,
        width: int | None = None,
        anchor: float | None = None,
        loyal: bool | None = None,
        entropy_weight: float = 0.01,
        diversity_weight: float = 0.01,
    ) -> None:
        super().__init__(seat)

        def chosen(name: str, given: Any) -> Any:
            return _DEFAULTS[name][RECIPES.index(seat.recipe)] if given is None else given

        width = check_count("width", chosen("width", width))
        self.anchor = check_number("anchor", chosen("anchor", anchor))
        self.loyal = bool(chosen("loyal", loyal))
        self.entropy_weight = check_number("entropy_weight", entropy_weight)
        self.diversity_weight = check_number("diversity_weight", diversity_weight)
        policy = check_choice("policy", chosen("policy", policy), _POLICIES)
        self.reader = _POLICIES[policy](seat, width)
        self.memory = nn.GRUCell(width, width)
        state = width + self.reader.context_width
        self.baseline = nn.Sequential(nn.Linear(state, width), nn.ReLU(), nn.Linear(width, 1))
        has_head = check_choice("claims", chosen("claims", claims), ("evidence", "head")) == "head"
        self.claimer = nn.Linear(state, seat.n_classes) if has_head else None

    def begin(self, view: GameView) -> None:
        self._scores = MoveScores(view)
        self.reader.begin(view, self._scores)
        self._own_side = own_side(view) if self.loyal else None
        self._hidden: Tensor | None = None
        self._turns: list[_Turn] = []
        self._maps = functional.normalize(view.maps, dim=-1) if self.training else None

    def _listen(self, view: GameView) -> Tensor:
        heard, context = self.reader.hear(view)
        self._hidden = self.memory(heard, self._hidden)
        return torch.cat([self._hidden, context], 1)

    def _choose(self, view: GameView, state: Tensor, scores: Tensor) -> Tensor:
        if not self.training:
            return scores.argmax(1)
        log_probs = scores.log_softmax(1)
        chances = log_probs.detach().exp().cpu()
        choice = torch.multinomial(chances, 1, generator=view.generator).to(scores.device)
        greedy = self._scores.greedy_move(view) if view.round < view.rules.rounds else None
        self._turns.append(_Turn(log_probs, choice, self.baseline(state.detach()), greedy))
        return choice[:, 0]

    def move(self, view: GameView) -> Tensor:
        state, allowed = self._listen(view), view.free
        if self._own_side is not None:
            allowed &= self._own_side | ~(allowed & self._own_side).any(1, keepdim=True)
        return self._choose(view, state, self.reader.score(state).masked_fill(~allowed, _NEVER))

    def claim(self, view: GameView) -> Tensor:
        if self.claimer is None:
            return super().claim(view)
        state = self._listen(view)
        return self._choose(view, state, self.claimer(state))

    def loss(self, outcome: Outcome, phase: str) -> Tensor:
        # The turns hold a graph, which must not outlive the step: it cannot be copied.
        turns, maps, self._turns, self._hidden = self._turns, self._maps, [], None
        assert maps is not None
        side, rounds = ROLES.index(self.seat.role), self.seat.rounds
        utility = outcome.utilities[:, 0 if phase == "supportive" else side, None].float()
        values = torch.cat([turn.value for turn in turns], 1) * rounds
        loss = ((utility - values) / rounds).square().mean()

        policy = torch.stack([turn.log_probs for turn in turns[:rounds]], dim=1)
        greedy = torch.stack([turn.greedy for turn in turns if turn.greedy is not None], dim=1)
        imitated = policy.gather(2, greedy[..., None])
        imitation = -(imitated * (imitated > _NEVER / 2)).mean()
        if self.claimer is not None and phase != "contrastive":
            loss = loss + functional.nll_loss(turns[-1].log_probs, outcome.prediction)
            # While both seats have the proponent's utility, it would reward the opponent for
            # claiming anything but the verdict. So it trains only the moves.
            turns, values = turns[:rounds], values[:, :rounds]
        if phase == "imitation":
            return loss + imitation

        chosen = torch.cat([pick(turn.log_probs, turn.choice) for turn in turns], 1)
        reinforce = -(chosen * (utility - values.detach())).mean()
        entropy = -(policy.exp() * policy).sum(-1).mean()
        # The policy's expected argument stands for its own, so that the term has a gradient.
        spread = diversity(policy.exp() @ maps, pick(maps, outcome.moves[:, 1 - side :: 2]))
        spread = spread if phase == "supportive" else -spread
        shaping = self.entropy_weight * entropy + self.diversity_weight * spread
        return loss + reinforce + shaping + self.anchor * imitation
