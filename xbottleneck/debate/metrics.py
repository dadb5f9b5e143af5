"""A debate on one split, and whether its verdicts and its dissent mean anything."""

import copy
import dataclasses
import math
from functools import cached_property

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, NotApplicable
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import mean_difference, skewed_mean
from xbottleneck.base.text import signed
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.debate import hiding
from xbottleneck.debate.display import doubt_about_surrogate
from xbottleneck.debate.judge import Deals, Hand
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.players import PlayerLike
from xbottleneck.debate.rules import Outcome, pick
from xbottleneck.evaluation.results import are_among
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.runner import Runner
from xbottleneck.models.task import Task

_CHUNK = 256
# `sway` takes two passes of the model for each round of each image.
_MOST_SWAYED = 40
FITTED_ON = "The debate itself was fitted on"
BY_ROUND = "Sway, round by round"
NO_WARNING = "As a warning of mistakes, the debate adds nothing clear"


def class_labels(model: DebateNetwork, data: Data) -> Tensor:
    """The data's labels as the debate's classes, or all -1. Its names need not be the model's."""
    try:
        own = one_label(data, model.classes) if model.num_classes == 2 else data
        return align(own, Concepts(), model.classes, Task()).labels
    except DataError:
        return Task().unknown(len(data), model.num_classes)


class DebateTrial(BaseTrial):
    """What a metric of debates receives. Tensors are on the CPU.

    Attributes:
        model: The debate being measured.
        labels: N class indices, -1 where unknown.
        hand: Every image's ``features``, ``codes`` and ``amounts``, each N×L.
        seed: For whatever a metric draws at random.
        source: The data, and the N rows of it.
    """

    kinds, subject = ("debate", "classes"), "a debate"
    model: DebateNetwork
    source: tuple[Data, Tensor]

    def __init__(
        self, model: DebateNetwork, labels: Tensor | None, logits: Tensor, hand: Hand, seed: int = 0
    ) -> None:
        unknown = Task().unknown(len(logits), model.num_classes)
        super().__init__(unknown if labels is None else labels, Task())
        self.model, self._logits, self.hand, self.seed = model, logits, hand, seed
        self._players: tuple[PlayerLike | None, PlayerLike | None] = (None, None)

    @classmethod
    def of(
        cls,
        model: DebateNetwork,
        data: Data,
        rows: Tensor,
        seed: int,
        cache: CacheLike,
        progress: bool,
        players: Pairing | None = None,
    ) -> "DebateTrial":
        model.seated(players)  # a wrong name must not wait for the features
        _, logits, hand = model.surrogate.deal_rows(model.classifier, data, rows, cache, progress)
        labels = class_labels(model, data)
        trial = cls(model, labels[rows], logits, hand, seed)
        trial.source, trial.units = (data, rows), data.units[rows]
        if (data.labels >= 0).any() and (labels < 0).all():
            trial._unlabelled = "the data's classes are not the classifier's"
        trial = trial if players is None else trial.with_players(*players)
        if fitted := int(are_among(model.trained_on, data.inputs, rows).sum()):
            trial.notes.append(
                f"{FITTED_ON} {fitted:,} of these {len(rows):,} images, which flatters its figures."
            )
        if doubt := doubt_about_surrogate(trial.agreement, len(rows)):
            trial.notes.append(doubt)
        return trial

    @property
    def logits(self) -> Tensor:
        """N×classes: the classifier's own."""
        return self._logits

    @property
    def agreement(self) -> float:
        """How often the surrogate, from all features, gives the classifier's class."""
        return self.rate(self.model.surrogate.agrees(self.hand, self.games))

    @cached_property
    def games(self) -> Outcome:
        """The N debates."""
        model, deals = self.model, Deals(torch.arange(len(self.logits)), self.logits, self.hand)
        seated, generator = model.seated(self._players), torch.Generator().manual_seed(self.seed)
        boards = (model.board(deals, rows) for rows in deals.rows.split(_CHUNK))
        played = [model.play(board, seated, generator) for board in boards]
        names = [field.name for field in dataclasses.fields(Outcome)]
        return Outcome(*(torch.cat([getattr(game, n) for game in played]).cpu() for n in names))

    @property
    def codes(self) -> Tensor:
        """N×2n: each argument's codebook entry."""
        return pick(self.hand.codes, self.games.moves)

    def sways(self) -> Tensor:
        """images×rounds, for a sample that is the same whoever plays: see `sway`."""
        data, model = self.source[0], self.model

        def measure(_: Tensor, x: Tensor) -> Tensor:
            games = model.predict(x, players=self._players, seed=self.seed)
            return hiding.sways(model.classifier, x, games).cpu()

        return torch.cat(list(Runner(model.backbone, data.inputs).each(self._swayed, measure)))

    @property
    def _swayed(self) -> Tensor:
        return sample(self.source[1], _MOST_SWAYED, self.seed)

    @property
    def sway_units(self) -> Tensor:
        """The `units` of the images of `sways`."""
        return self.source[0].units[self._swayed]

    def with_players(self, pro: PlayerLike | None, con: PlayerLike | None) -> "DebateTrial":
        """The same images, debated by another pairing. None keeps a seat as it is."""
        players = (pro or self._players[0], con or self._players[1])
        if repr(players) not in self._shared:
            other = copy.copy(self)
            vars(other).pop("games", None)
            other._players, other._shared = players, {}
            self._shared[repr(players)] = other
        return self._shared[repr(players)]

    @property
    def control(self) -> "DebateTrial":
        """The same images, debated by two random players."""
        return self.with_players("random", "random")


def sway(trial: DebateTrial) -> float:
    """The real model's margin on seeing only the proponent's regions, less on only the opponent's.

    It is a mean over the rounds, so it pays to bring the best evidence first.
    """
    return skewed_mean(trial.once(DebateTrial.sways).mean(1), trial.sway_units)


def sway_advantage(trial: DebateTrial) -> float:
    """`sway` less that of two random players, on the same images."""
    own, chance = (one.once(DebateTrial.sways) for one in (trial, trial.control))
    rounds = (", ".join(map(signed, one.mean(0).tolist())) for one in (own, chance))
    trial.notes.append(
        "{}, on {:,} images: {}. With random players: {}.".format(BY_ROUND, len(own), *rounds)
    )
    return mean_difference((own - chance).mean(1), trial.sway_units)


def surrogate_agreement(trial: DebateTrial) -> float:
    """How often the surrogate, with all of its quantized features, decides as the classifier."""
    return trial.agreement


def faithfulness(trial: DebateTrial) -> float:
    """How often the verdict is the classifier's decision."""
    return trial.rate(trial.games.verdict == trial.games.prediction)


def random_faithfulness(trial: DebateTrial) -> float:
    """`faithfulness`, with two random players."""
    return faithfulness(trial.control)


def faithfulness_unargued(trial: DebateTrial) -> float:
    """How often the judge favours the classifier's decision before any argument."""
    model, deals = trial.model, Deals(torch.arange(len(trial.logits)), trial.logits, trial.hand)
    openings = [model.board(deals, rows).opening.cpu() for rows in deals.rows.split(_CHUNK)]
    best, decision = torch.cat(openings).topk(2)
    return trial.rate((decision[:, 0] == trial.logits.argmax(1)) & (best[:, 0] > best[:, 1]))


def faithfulness_against_greedy(trial: DebateTrial) -> float:
    """`faithfulness`, with the greedy player as the opponent."""
    return faithfulness(trial.with_players(None, "greedy"))


def completeness(trial: DebateTrial) -> float:
    """How often the verdict is the true class."""
    return trial.rate(trial.games.verdict == trial.labels, trial.known())


def consensus(trial: DebateTrial) -> float:
    """How often both players' claims are the classifier's decision."""
    return trial.rate((trial.games.claims == trial.games.prediction[:, None]).all(1))


def _codes_used(trial: DebateTrial) -> tuple[set[int], set[int]]:
    codes = trial.codes
    return set(codes[:, ::2].unique().tolist()), set(codes[:, 1::2].unique().tolist())


def split_ratio(trial: DebateTrial) -> float:
    """The distinct codes that the proponent used, over those plus the opponent's."""
    pro, con = _codes_used(trial)
    return len(pro) / (len(pro) + len(con))


def code_overlap(trial: DebateTrial) -> float:
    """Of the codes that either player used, the share that both did."""
    pro, con = _codes_used(trial)
    return len(pro & con) / len(pro | con)


def codebook_use(trial: DebateTrial) -> float:
    """The share of the codebook that the images' features fall on."""
    codes = trial.hand.codes
    return len(codes[codes >= 0].unique()) / max(trial.model.surrogate.n_codes, 1)


def strong_rounds(trial: DebateTrial) -> float:
    """The share of rounds that are strong for the proponent. Near 0 or 1, moves earn nothing."""
    return trial.rate(trial.games.strengths[:, ::2] > 0)


def _advantage(trial: DebateTrial, other: DebateTrial, seat: int) -> float:
    # A utility is at most one for each argument, and one for the verdict.
    most = 2 * (trial.games.moves.shape[1] + 1)
    return trial.mean_difference((trial.games.utilities - other.games.utilities)[:, seat], most)


def pro_advantage(trial: DebateTrial) -> float:
    """The proponent's utility less a random player's in its seat, on the same images."""
    return _advantage(trial, trial.with_players("random", None), 0)


def con_advantage(trial: DebateTrial) -> float:
    """The opponent's utility less a random player's in its seat, on the same images."""
    return _advantage(trial, trial.with_players(None, "random"), 1)


def _is_contested(trial: DebateTrial) -> Tensor:
    return trial.games.claims[:, 0] != trial.games.claims[:, 1]


def _rate_among(trial: DebateTrial, hits: Tensor, among: Tensor, kind: str) -> float:
    if not among.any():
        raise NotApplicable(f"no debate was {kind}")
    return trial.rate(hits, among)


def contested(trial: DebateTrial) -> float:
    """How often the opponent does not concede."""
    return trial.rate(_is_contested(trial))


def rival_match(trial: DebateTrial) -> float:
    """In contested debates, how often the opponent claims the classifier's second choice."""
    others = trial.logits.scatter(1, trial.games.prediction[:, None], -math.inf)
    hits = trial.games.claims[:, 1] == torch.argmax(others, dim=1)
    return _rate_among(trial, hits, _is_contested(trial), "contested")


def error_when_contested(trial: DebateTrial) -> float:
    """How often the classifier is wrong on contested images."""
    wrong = trial.games.prediction != trial.labels
    return _rate_among(trial, wrong, trial.known() & _is_contested(trial), "contested")


def error_when_agreed(trial: DebateTrial) -> float:
    """How often the classifier is wrong where the opponent concedes."""
    wrong = trial.games.prediction != trial.labels
    return _rate_among(trial, wrong, trial.known() & ~_is_contested(trial), "conceded")


def _mistakes(trial: DebateTrial) -> Tensor:
    wrong = trial.known() & (trial.games.prediction != trial.labels)
    if not wrong.any():
        raise NotApplicable("the classifier makes no mistake here")
    return wrong


def mistakes_flagged_by_softmax(trial: DebateTrial) -> float:
    """`mistakes_flagged`, for as many images with the smallest gap between the top two classes."""
    known = trial.known()
    gaps = -trial.logits.softmax(1).topk(2).values.diff()[:, 0]
    ranks = gaps.masked_fill(~known, math.inf).argsort().argsort()
    return trial.rate(ranks < (_is_contested(trial) & known).sum(), _mistakes(trial))


def mistakes_flagged(trial: DebateTrial) -> float:
    """The share of the classifier's mistakes whose debate is contested."""
    own = trial.rate(_is_contested(trial), _mistakes(trial))
    plain = mistakes_flagged_by_softmax(trial)
    if own.low <= plain:
        trial.notes.append(
            f"{NO_WARNING}: contested debates flag "
            f"{own:.0%} of them, and the model's own confidence flags {plain:.0%} "
            "with as many images."
        )
    return own
