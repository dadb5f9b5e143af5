"""A debate on one split: everything that a metric may ask for, each part computed once."""

import copy
import dataclasses
from functools import cached_property

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.data.task import Task
from xbottleneck.debate.judge import Deals, Hand
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.rules import Outcome, pick
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.debate.trust import doubt_about_surrogate
from xbottleneck.evaluation.image_history import are_among
from xbottleneck.evaluation.intervals import rate
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike

_CHUNK = 256
FITTED_ON = "The debate itself was fitted on"


class DebateTrial(BaseTrial):
    """What a metric of debates receives. Tensors are on the CPU.

    Attributes:
        model: The debate being measured.
        labels: N class indices, -1 where unknown.
        hand: Every image's ``features``, ``codes`` and ``amounts``, each N×L.
        seed: For whatever a metric draws at random.
    """

    kinds, subject = ("debate", "classes"), "a debate"
    model: DebateNetwork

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
        trial = cls(model, None, logits, hand, seed)
        try:
            own = one_label(data, model.classes) if model.num_classes == 2 else data
            trial.labels = align(own, Concepts(), model.classes, Task()).labels[rows]
        except DataError:
            # A folder's names need not be the classifier's: only a few metrics use them.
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
        return rate(self.games.decision == self.games.prediction)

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
