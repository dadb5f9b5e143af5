"""A classifier, with a surrogate and two players that argue about its decisions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from xbottleneck.backbone.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.backbone.wrapped import CropFiles
from xbottleneck.base.checks import check_seed
from xbottleneck.base.choices import Choice
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import quote, shape_text
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import decode_picture
from xbottleneck.data.task import find_class
from xbottleneck.debate import seating
from xbottleneck.debate.evidence_surrogate import EvidenceSurrogate
from xbottleneck.debate.free_surrogate import FreeSurrogate
from xbottleneck.debate.game import Seated, play
from xbottleneck.debate.pattern_surrogate import PatternSurrogate
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import ROLES, Board, Outcome, Rules, pick
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.debate.surrogate import Hand, Surrogate
from xbottleneck.debate.view import Seat
from xbottleneck.features.extraction import MAP_TYPE
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.places import grid_of

# Of a crop, in pixels: for patterns, and for the distilled surrogates.
PATTERN_SIDE, DISTILLED_SIDE = 96, 64

Pairing = Sequence[PlayerLike | None]


class MapShape(NamedTuple):
    """The shape of the classifier's feature map, which a debate's weights depend on."""

    channels: int
    height: int
    width: int


class DebateNetwork(ClassifierHolder):
    """The computation of a `Debater`: all that training, metrics and explanations need."""

    surrogate: Any

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        rounds: int,
        choices: Sequence[Choice],
        recipe: Recipe,
    ) -> None:
        super().__init__(classifier, classes)
        self.rounds, self.choices, self.recipe = rounds, list(choices), recipe
        self.threshold = recipe.threshold or 0.0
        self.validation: dict[str, Any] = {}
        self.map_shape: MapShape | None = None
        # Each pattern's name, and whether that is a machine's guess.
        self.pattern_names: list[tuple[str | None, bool]] = []
        # For each feature, the training crops that fire it most, so that it means something.
        self.gallery: CropFiles = {}
        self.is_trained = False
        self.eval()

    @property
    def has_patterns(self) -> bool:
        """Whether the arguments are patterns, and not the features of a distilled surrogate."""
        return self.recipe.surrogate == "patterns"

    @property
    def distilled(self) -> Surrogate:
        assert isinstance(self.surrogate, Surrogate)
        return self.surrogate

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

    def build(self, shape: MapShape, dictionary: Dictionary | None = None, kinds: int = 0) -> None:
        """Make an untrained surrogate and players. ``kinds`` is the most patterns of a class."""
        surrogate: Any
        if dictionary is not None:
            places = math.prod(grid_of(*shape[1:]))
            surrogate = PatternSurrogate(
                dictionary, self.num_classes, max(kinds, self.rounds), places
            )
        else:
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
        self.seats = nn.ModuleList(map(self._seat, self.choices, ROLES))

    def examples(self, feature: int) -> list[Image.Image]:
        side = PATTERN_SIDE if self.has_patterns else DISTILLED_SIDE
        return [decode_picture(file).resize((side, side)) for file in self.gallery.get(feature, ())]

    def crops(self, most: int | None) -> CropFiles:
        return {feature: files[:most] for feature, files in self.gallery.items()}

    def _seat(self, choice: Choice, role: str) -> Any:
        size, places = self.surrogate.hand_size, self.surrogate.n_places
        seat = Seat(role, self.rounds, size, self.num_classes, places, self.recipe.name)
        return seating.take_seat(choice, seat).to(self.surrogate.mean.device).eval()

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

    def places(self, maps: Tensor) -> Tensor:
        """The classifier's feature map as the surrogate reads it, rounded as in the cache."""
        if maps.shape[1:] != self.map_shape:
            raise self._wrong_size()
        return self.surrogate.places(maps.to(MAP_TYPE))

    def _wrong_size(self) -> DataError:
        return DataError(
            "These inputs give a feature map of another size than the debate was fitted on. "
            f"Give it inputs of {shape_text(self.backbone.input_shape or ())}."
        )

    def deal(self, maps: Tensor) -> Hand:
        """The hands of N feature maps, on the CPU."""
        with torch.no_grad(), self.full_precision():
            hands = [self.surrogate.read(self.places(chunk))[0] for chunk in maps.split(64)]
        return Hand(*(torch.cat(part).cpu() for part in zip(*hands, strict=True)))

    def play(self, board: Board, seated: Sequence[Seated], generator: torch.Generator) -> Outcome:
        own = [one._replace(player=seating.for_one_batch(one.player)) for one in seated]
        with torch.no_grad(), self.full_precision():
            return play(board, self.rules, own, generator)

    def predict(
        self,
        x: Any,
        *,
        players: Pairing | None = None,
        seed: int = 0,
        rival: str | int | None = None,
    ) -> Debates:
        """Debate a batch. For a CNN that takes little more than the classifier's own forward pass.

        Args:
            x: A preprocessed batch, or one or more paths or PIL images.
            players: Another pairing for these games, such as ``(None, "greedy")``.
            seed: For players that draw at random.
            rival: The opponent's class, by name or index. By default, and where that is the
                classifier's own decision, its second choice.
        """
        self.require_trained("debate")
        x = as_batch(x, self.backbone)
        with torch.no_grad():
            logits, hand, grids = self._dealt(x, rival)
            with self.full_precision():
                return self._argue(logits, hand, grids, players, seed)

    def _dealt(self, x: Tensor, rival: str | int | None) -> tuple[Tensor, Any, Tensor]:
        """The classifier's logits, the hands, and B×L×h×w: where each feature is."""
        if self.has_patterns:
            tap = self.backbone.require_tap(self.backbone.accept(x))
            fitted = self.backbone.require_tap(x.new_empty(0, *self.backbone.input_shape or ()))
            grid = grid_of(*tap.grid)
            if tap.module != fitted.module or math.prod(grid) != self.surrogate.n_places:
                raise self._wrong_size()
            index = None if rival is None else find_class(rival, self.classes)
            rivals = None if index is None else torch.full((len(x),), index)
            logits, hand = self.surrogate.deal(self.classifier, x, rivals)
            return logits, hand, hand.maps.unflatten(2, grid)
        if rival is not None:
            raise UsageError(
                "rival= needs a debate over patterns, but this one has a distilled surrogate. "
                "Wrap the classifier with the default recipe, and fit again."
            )
        logits, maps = self.classifier.logits_and_map(x)
        if not (logits.isfinite().all() and math.isfinite(maps.sum(dtype=torch.float32))):
            raise DataError("The classifier's output is NaN or infinite. Check the input.")
        with self.full_precision():
            hand, grids = self.surrogate.read(self.places(maps))
        return logits, hand, grids.unflatten(2, maps.shape[2:])

    def _argue(
        self, logits: Tensor, hand: Any, grids: Tensor, players: Pairing | None, seed: int
    ) -> Debates:
        board = self.surrogate.board(hand, logits.argmax(1))
        generator = torch.Generator().manual_seed(check_seed(seed))
        game = self.play(board, self.seated(players), generator)
        rivals = self.surrogate.rivals(hand) if self.has_patterns else _rivals(game, logits)
        sides = torch.stack([game.prediction, rivals], 1)

        def lead(values: Tensor) -> Tensor:
            """From B×t×classes: the decision's less the rival's."""
            return -values.gather(2, sides[:, None].expand(-1, values.shape[1], -1)).diff()[..., 0]

        weights, margin = lead(pick(board.contributions, game.moves)), lead(logits[:, None])[:, 0]
        remainder = margin - weights.sum(1)
        weights[:, 1::2] *= -1
        weights = (
            weights * pick(grids, game.moves).flatten(2).any(2) if self.has_patterns else weights
        )
        return Debates(
            logits=logits,
            prediction=game.prediction,
            surrogate_prediction=game.decision,
            verdict=game.verdict,
            claims=sides if self.has_patterns else game.claims,
            utilities=game.utilities,
            features=pick(hand.features, game.moves),
            codes=pick(hand.codes, game.moves),
            argument_claims=game.argued,
            strengths=game.strengths,
            weights=weights,
            grids=pick(grids, game.moves),
            contested=game.claims[:, 0] != game.claims[:, 1],
            rival=rivals,
            margin=margin,
            remainder=remainder,
            head_start=board.bias[game.prediction] - board.bias[rivals],
            unexplained=margin - lead(board.whole()[:, None])[:, 0],
        )


def _rivals(game: Outcome, logits: Tensor) -> Tensor:
    """The class that took the verdict or that the opponent claimed; or else the second choice."""
    rivals = logits.scatter(1, game.prediction[:, None], -math.inf).argmax(1)
    for other in (game.claims[:, 1], game.verdict):
        rivals = other.where(other != game.prediction, rivals)
    return rivals


def check_class_count(classes: Sequence[str], count: int) -> None:
    if len(classes) != count:
        raise UsageError(
            f"The classifier has {count:,} outputs, but classes has {len(classes):,}. A debate "
            "explains the classifier as it is. For other classes, first fit a head with "
            "xb.wrap_classifier."
        )
