"""A classifier, with a surrogate and two players that argue about its decisions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.checks import check_seed
from xbottleneck.base.choices import Choice
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import quote, shape_text
from xbottleneck.data.inputs import as_batch
from xbottleneck.debate import seating
from xbottleneck.debate.evidence_surrogate import EvidenceSurrogate
from xbottleneck.debate.free_surrogate import FreeSurrogate
from xbottleneck.debate.gallery import Gallery
from xbottleneck.debate.game import Seated, play
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import ROLES, Board, Outcome, Rules, pick
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.debate.surrogate import Hand, Surrogate
from xbottleneck.debate.view import Seat
from xbottleneck.features.extraction import MAP_TYPE

Pairing = Sequence[PlayerLike | None]


class MapShape(NamedTuple):
    """The shape of the classifier's feature map, which a debate's weights depend on."""

    channels: int
    height: int
    width: int


class DebateNetwork(WrappedModel):
    """The computation of a `Debater`: all that training, metrics and explanations need."""

    surrogate: Surrogate
    gallery: Gallery

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        rounds: int,
        choices: Sequence[Choice],
        recipe: Recipe,
    ) -> None:
        super().__init__()
        self.classifier, self.classes = classifier, list(classes)
        self.rounds, self.choices, self.recipe = rounds, list(choices), recipe
        self.threshold = recipe.threshold or 0.0
        self.validation: dict[str, Any] = {}
        self.map_shape: MapShape | None = None
        self.is_trained = False
        self.eval()

    @property
    def backbone(self) -> Backbone:  # type: ignore[override]
        return self.classifier.backbone

    @property
    def has_own_head(self) -> bool:
        return self.classifier.has_own_head

    @property
    def decider(self) -> WrappedModel:
        return self.classifier.wrapped or self

    @property
    def label(self) -> int | None:
        return self.classifier.label

    @property
    def players(self) -> tuple[str, str]:
        """The names of the proponent and of the opponent."""
        return self.choices[0].name, self.choices[1].name

    @property
    def rules(self) -> Rules:
        return Rules(self.rounds, self.threshold, self.recipe.committed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``half()`` is for the classifier. The rest costs little, and its amounts can be tiny."""

        def keep_precision(weight: Tensor) -> Tensor:
            changed = fn(weight)
            is_half = changed.dtype in (torch.float16, torch.bfloat16)
            return weight.to(changed.device) if is_half else changed

        for part in self.children() if recurse else ():
            part._apply(fn if part is self.classifier else keep_precision)
        return self

    def full_precision(self) -> torch.autocast:
        """For the surrogate and the players, likewise."""
        return torch.autocast(self.backbone.device.type, enabled=False)

    def build(self, shape: MapShape, crops: int = 0) -> None:
        """Make a new, untrained surrogate and players."""
        kind = EvidenceSurrogate if self.recipe.surrogate == "evidence" else FreeSurrogate
        places = shape.height * shape.width
        surrogate = kind(shape.channels, places, self.num_classes, self.recipe, self.rounds)
        if surrogate.hand_size < 2 * self.rounds:
            raise UsageError(
                f"{self.rounds} rounds need {2 * self.rounds} features, but each image has "
                f"{surrogate.hand_size}. Raise features, or play fewer rounds."
            )
        self.is_trained, self.validation = False, {}
        self.surrogate, self.map_shape = surrogate.to(self.backbone.device).eval(), shape
        self.gallery = Gallery(surrogate.n_features, self.recipe.examples, crops)
        self.seats = nn.ModuleList(map(self._seat, self.choices, ROLES))

    def _seat(self, choice: Choice, role: str) -> Any:
        size, places = self.surrogate.hand_size, self.surrogate.codebook.entries.shape[1]
        seat = Seat(role, self.rounds, size, self.num_classes, places, self.recipe.name)
        return seating.take_seat(choice, seat).to(self.surrogate.mean).eval()

    def seated(self, players: Pairing | None = None) -> list[Seated]:
        """The debate's own players, or others in their place. None keeps a seat as it is."""
        wanted = (None, None) if players is None else seating.require_pair(players)
        result = []
        for given, own, player, role in zip(wanted, self.choices, self.seats, ROLES, strict=True):
            choice = own if given is None or given == own.name else seating.choose(given)
            if choice != own and seating.is_trainable(player := self._seat(choice, role)):
                raise UsageError(
                    f"The player {quote(choice.name)} needs training, and this debate was fitted "
                    f"with {quote(own.name)} in that seat. Wrap with it in players=, and fit."
                )
            result.append(Seated(choice.name, player))  # type: ignore[arg-type]
        return result

    def require_trained(self, verb: str) -> None:
        if not self.is_trained:
            raise UsageError(
                f"The debate is untrained, so there is nothing to {verb} yet. "
                "Train it first: xb.fit(debater, data). The images need no labels."
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone.logits(x) if self.has_own_head else self.classifier.model(x)

    def classify(self, outputs: Tensor) -> Tensor:
        """Class logits, from what `Backbone.outputs_and_map` gives for this classifier."""
        return self.classifier.finish(outputs).float()

    def places(self, maps: Tensor) -> Tensor:
        """The classifier's feature map as the surrogate reads it, rounded as in the cache."""
        assert self.map_shape is not None
        if maps.shape[1:] != self.map_shape:
            raise DataError(
                f"These inputs give a feature map of {shape_text(maps.shape[1:])}, but the debate "
                f"was fitted on {shape_text(self.map_shape)}. Give it inputs of "
                f"{shape_text(self.backbone.input_shape or ())}."
            )
        return self.surrogate.places(maps.to(MAP_TYPE))

    def deal(self, maps: Tensor) -> Hand:
        """The hands of N feature maps, on the CPU."""
        with torch.no_grad(), self.full_precision():
            hands = [self.surrogate.read(self.places(chunk))[0] for chunk in maps.split(64)]
        return Hand(*(torch.cat(part).cpu() for part in zip(*hands, strict=True)))

    def play(self, board: Board, seated: Sequence[Seated], generator: torch.Generator) -> Outcome:
        own = [one._replace(player=seating.for_one_batch(one.player)) for one in seated]
        with torch.no_grad(), self.full_precision():
            return play(board, self.rules, own, generator)

    def predict(self, x: Any, *, players: Pairing | None = None, seed: int = 0) -> Debates:
        """Debate a batch, for little more than the classifier's own forward pass.

        Args:
            x: A preprocessed batch, or one or more paths or PIL images.
            players: Another pairing for these games, such as ``(None, "greedy")``.
            seed: For players that draw at random.
        """
        self.require_trained("debate")
        with torch.no_grad():
            logits, maps = self.classifier.logits_and_map(as_batch(x, self.backbone))
            with self.full_precision():
                return self.argue(logits, maps, players, seed)

    def argue(self, logits: Tensor, maps: Tensor, players: Pairing | None, seed: int) -> Debates:
        """`predict`, from the classifier's logits and feature map."""
        if not (logits.isfinite().all() and math.isfinite(maps.sum(dtype=torch.float32))):
            raise DataError("The classifier's output is NaN or infinite. Check the input.")
        hand, grids = self.surrogate.read(self.places(maps))
        board = self.surrogate.board(hand, logits.argmax(1))
        generator = torch.Generator().manual_seed(check_seed(seed))
        game = self.play(board, self.seated(players), generator)
        added = pick(board.contributions, game.moves)
        for_claim = added.gather(2, game.argued[..., None])[..., 0]
        return Debates(
            logits=logits,
            prediction=game.prediction,
            surrogate_prediction=game.decision,
            verdict=game.verdict,
            claims=game.claims,
            utilities=game.utilities,
            features=pick(hand.features, game.moves),
            codes=pick(hand.codes, game.moves),
            argument_claims=game.argued,
            strengths=game.strengths,
            weights=for_claim - (added.sum(2) - for_claim) / (self.num_classes - 1),
            grids=pick(grids, game.moves).unflatten(2, maps.shape[2:]),
        )


def check_class_count(classes: Sequence[str], count: int) -> None:
    if len(classes) != count:
        raise UsageError(
            f"The classifier has {count:,} outputs, but classes has {len(classes):,}. A debate "
            "explains the classifier as it is. For other classes, first fit a head with "
            "xb.wrap_classifier."
        )
