"""The rules of the game, as pure functions on a batch, and a player's view of the game.

Moves are B×2n positions in a hand of L features, in order of play: the proponent's are the even
columns, and the opponent's the odd ones.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ROLES = ("pro", "con")


@dataclass(frozen=True, eq=False)
class Board:
    """The features of a batch of debates. The judge adds their contributions to `opening`.

    Attributes:
        contributions: B×L×classes: what each feature adds to each class's logit.
        bias: What the judge adds to each class's logit, in every image.
        prediction: The B classes that the classifier predicts.
        maps: B×L×P: each feature's quantized map, flattened.
        padding: B×L: true for features that only pad the hand. None if there are none.
        start: B×classes: the starting score, which belongs to no feature. None if there is none.
    """

    contributions: Tensor
    bias: Tensor
    prediction: Tensor
    maps: Tensor
    padding: Tensor | None = None
    start: Tensor | None = None

    @property
    def opening(self) -> Tensor:
        """B×classes: the judge's logits before any argument."""
        bias = self.bias.expand(len(self.prediction), -1)
        return bias if self.start is None else bias + self.start

    def whole(self) -> Tensor:
        """B×classes: the judge's logits with every feature."""
        return self.opening + self.contributions.sum(1)

    def judge(self, moves: Tensor) -> Tensor:
        """B×classes: the judge's logits from these features alone."""
        return self.opening + pick(self.contributions, moves).sum(1)


@dataclass(frozen=True)
class Rules:
    """The settings of a game.

    Attributes:
        rounds: How many arguments each player makes.
        threshold: A round is strong if its two features give the judge's confidence within this.
        committed: Whether the reward depends on the players' claims, or on the verdict alone.
    """

    rounds: int
    threshold: float
    committed: bool = True


@dataclass(frozen=True, eq=False)
class Outcome:
    """A batch of finished debates.

    Attributes:
        prediction: The B classes that the classifier predicts.
        decision: The B classes that the judge predicts from all features.
        verdict: The B classes that the judge predicts from the argued features.
        moves: B×2n positions in the hand, in order of play.
        argued: B×2n: each argument's claim.
        strengths: B×2n: each argument's strength, +1 or −1.
        claims: B×2: the proponent's and the opponent's final claims.
        utilities: B×2: the proponent's and the opponent's utilities.
    """

    prediction: Tensor
    decision: Tensor
    verdict: Tensor
    moves: Tensor
    argued: Tensor
    strengths: Tensor
    claims: Tensor
    utilities: Tensor


def pick(values: Tensor, moves: Tensor) -> Tensor:
    """Select the values of B×t moves from B×L×… values."""
    return values[torch.arange(len(values), device=values.device)[:, None], moves]


def argument_claims(board: Board, moves: Tensor) -> Tensor:
    """B×t: the class that the judge predicts from each of these features alone."""
    return (board.bias + pick(board.contributions, moves)).argmax(-1)


def round_gaps(board: Board, moves: Tensor) -> Tensor:
    """B×n: how far each round's two features miss the judge's confidence in the prediction."""
    pairs = board.opening[:, None] + pick(board.contributions, moves).unflatten(1, (-1, 2)).sum(2)
    # Summing the other classes keeps the gaps apart where both probabilities would round to 1.
    others = free_features(board.prediction[:, None], len(board.bias))[:, None]
    difference = board.whole()[:, None].softmax(-1) - pairs.softmax(-1)
    return (difference * others).sum(-1).abs()


def score(board: Board, rules: Rules, moves: Tensor, claims: Tensor) -> Outcome:
    """The strengths, the verdict and the utilities of finished games."""
    strong = torch.where(round_gaps(board, moves) <= rules.threshold, 1, -1)
    verdict = board.judge(moves).argmax(-1)
    if rules.committed:
        reward = (claims[:, 0] == verdict).long() - (claims[:, 1] == verdict).long()
    else:
        reward = torch.where(verdict == board.prediction, 1, -1)
    strengths = torch.stack([strong, -strong], dim=2)
    return Outcome(
        prediction=board.prediction,
        decision=board.whole().argmax(-1),
        verdict=verdict,
        moves=moves,
        argued=argument_claims(board, moves),
        strengths=strengths.flatten(1),
        claims=claims,
        utilities=torch.stack([reward, -reward], dim=1) + strengths.sum(1),
    )


def free_features(moves: Tensor, count: int) -> Tensor:
    """B×L: true for the features that nobody has argued."""
    free = torch.ones(len(moves), count, dtype=torch.bool, device=moves.device)
    return free.scatter_(1, moves, False)


def find_fault(answer: object, allowed: Tensor, what: str) -> str | None:
    """Why an answer is illegal, or None if it is B indices that the B×m ``allowed`` permits."""
    batch, count = allowed.shape
    if not isinstance(answer, Tensor):
        return f"it must be a tensor of {batch} indices, not a {type(answer).__name__}"
    is_whole = not (answer.is_floating_point() or answer.is_complex() or answer.dtype == torch.bool)
    if answer.shape != (batch,) or not is_whole:
        return f"it must be {batch} whole numbers, not {answer.dtype} of {tuple(answer.shape)}"
    answer = answer.to(allowed.device, torch.long)
    if len(outside := answer[(answer < 0) | (answer >= count)]):
        return f"there is no {what} {int(outside[0])}; they run from 0 to {count - 1}"
    if len(taken := answer[~pick(allowed, answer[:, None])[:, 0]]):
        return f"{what} {int(taken[0])} has been argued already"
    return None


@dataclass(frozen=True)
class Seat:
    """What a player's factory receives.

    Attributes:
        role: ``"pro"`` or ``"con"``.
        rounds: How many arguments it will make.
        n_features: L, the number of features in each image's hand.
        n_classes: The number of classes.
        n_places: P, the number of cells in a feature's map.
        recipe: ``"default"`` or ``"published"``, in case the player's defaults depend on it.
    """

    role: str
    rounds: int
    n_features: int
    n_classes: int
    n_places: int
    recipe: str = "default"


@dataclass(frozen=True, eq=False, repr=False)
class GameView:
    """A batch of games, as one player sees it. Every tensor is a copy, so the game is safe.

    The classifier's own prediction is hidden. A player that knew it could steer the verdict to it
    against the features, and faithfulness would then mean nothing.

    Attributes:
        role: ``"pro"`` or ``"con"``.
        rules: The game's ``rounds`` and ``threshold``, and whether it is ``committed``.
        generator: A seeded random number generator, on the CPU.
    """

    _board: Board
    rules: Rules
    role: str
    _moves: Tensor
    generator: torch.Generator
    _pro_claim: Tensor | None = None

    @property
    def round(self) -> int:
        """The round, counted from 0. It equals ``rules.rounds`` when the claims are made."""
        return self._moves.shape[1] // 2

    @property
    def contributions(self) -> Tensor:
        """B×L×classes: what each feature adds to each of the judge's logits."""
        return self._board.contributions.clone()

    @property
    def bias(self) -> Tensor:
        """What the judge adds to each class's logit, in every image."""
        return self._board.bias.clone()

    @property
    def opening(self) -> Tensor:
        """B×classes: the judge's logits before any argument: the bias and the starting score."""
        return self._board.opening.clone()

    @property
    def maps(self) -> Tensor:
        """B×L×P: each feature's quantized map, flattened."""
        return self._board.maps.clone()

    @property
    def decision(self) -> Tensor:
        """The B classes that the judge predicts from all features. The proponent defends them."""
        return self._board.whole().argmax(-1)

    @property
    def moves(self) -> Tensor:
        """B×t: the features argued so far, in order of play."""
        return self._moves.clone()

    @property
    def own_moves(self) -> Tensor:
        """The columns of `moves` that this player made."""
        return self._moves[:, ROLES.index(self.role) :: 2].clone()

    @property
    def free(self) -> Tensor:
        """B×L: true for the features that may still be argued."""
        return free_features(self._moves, self._board.contributions.shape[1])

    @property
    def padding(self) -> Tensor:
        """B×L: true for features that only pad the hand, and have no evidence in this image."""
        padding = self._board.padding
        return torch.zeros_like(self.free) if padding is None else padding.clone()

    @property
    def pro_claim(self) -> Tensor | None:
        """B: the proponent's final claim, once it has been made."""
        return None if self._pro_claim is None else self._pro_claim.clone()

    def judge(self, moves: Tensor) -> Tensor:
        """B×classes: the judge's logits for any B×t features."""
        return self._board.judge(moves)

    def claims_of(self, moves: Tensor) -> Tensor:
        """B×t: the class that the judge predicts from each of these features alone."""
        return argument_claims(self._board, moves)
