"""A debate on one split: everything that a metric may ask for, each part computed once."""

import copy
import dataclasses
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.data.task import Task
from xbottleneck.debate.network import DebateNetwork, Pairing
from xbottleneck.debate.pattern_surrogate import PatternHand
from xbottleneck.debate.rules import Outcome, pick
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.debate.surrogate import Hand
from xbottleneck.debate.trust import doubt_about_surrogate
from xbottleneck.evaluation.image_history import are_among
from xbottleneck.evaluation.intervals import rate
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.extraction import stream_maps
from xbottleneck.patterns.places import Reader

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
        if model.has_patterns:
            trial = cls(model, None, *deal_images(model, data, rows, progress), seed)
        else:
            trial = cls(model, None, *_deal_maps(model, data, rows, cache, progress), seed)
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
        model, played = self.model, []
        seated, device = model.seated(self._players), model.backbone.device
        generator = torch.Generator().manual_seed(self.seed)
        for rows in torch.arange(len(self.logits)).split(_CHUNK):
            prediction = self.logits[rows].argmax(1).to(device)
            board = model.surrogate.board(self.hand.rows(rows, device), prediction)
            played.append(model.play(board, seated, generator))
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


def deal_images(
    model: DebateNetwork, data: Data, rows: Tensor, progress: bool
) -> tuple[Tensor, Any]:
    """The logits and the hands of a debate over patterns, whose evidence no cache holds."""
    if not len(rows):
        return torch.zeros(0, model.num_classes), None

    def deal(_: Tensor, x: Tensor) -> list[Tensor]:
        logits, hand = model.surrogate.deal(model.classifier, x)
        return [part.cpu() for part in (logits, *hand)]

    parts = []
    with progress_bar("Reading images", len(rows), progress) as bar:
        for part in Reader(model.classifier, data.inputs, 0).each(rows, deal):
            parts.append(part)
            bar.advance(len(part[0]))
    logits, *hand = map(torch.cat, zip(*parts, strict=True))
    return logits, PatternHand(*hand)


def _deal_maps(
    model: DebateNetwork, data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> tuple[Tensor, Hand]:
    """Only a shard's feature maps are in memory at a time."""
    device, parts = model.backbone.device, []
    for positions, outputs, maps in stream_maps(
        model.backbone, data, rows, model.has_own_head, cache=cache, progress=progress
    ):
        with torch.no_grad():
            logits = model.classify(outputs.to(device)).cpu()
        parts.append((positions, logits, *model.deal(maps)))
    positions, *columns = map(torch.cat, zip(*parts, strict=True))
    logits, *hand = (column[positions.argsort()] for column in columns)
    return logits, Hand(*hand)
