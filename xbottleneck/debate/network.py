"""A classifier, with a judge and two players that argue about its predictions."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from xbottleneck.base.errors import UsageError, check_seed
from xbottleneck.base.registry import Choice
from xbottleneck.base.text import quote
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import decode_picture
from xbottleneck.debate.judge import Deals, Hand, Judge, MapShape
from xbottleneck.debate.players import (
    PlayerLike,
    Seated,
    choose,
    for_one_batch,
    is_trainable,
    play,
    require_pair,
    take_seat,
)
from xbottleneck.debate.precedents import Calibration
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import ROLES, Board, Outcome, Rules, Seat, pick
from xbottleneck.models.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.models.task import find_class
from xbottleneck.models.wrapped import CropFiles

Pairing = Sequence[PlayerLike | None]


class DebateNetwork(ClassifierHolder):
    """The part of a `Debater` that plays games. Training, metrics and explanations use it."""

    surrogate: Judge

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
        self.calibration: Calibration | None = None
        self.is_trained = False
        self.eval()

    @property
    def players(self) -> tuple[str, str]:
        """The names of the proponent and of the opponent."""
        return self.choices[0].name, self.choices[1].name

    @property
    def rules(self) -> Rules:
        return Rules(self.rounds, self.threshold, self.recipe.committed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let ``half()`` cast only the classifier. The judge is cheap, and could underflow."""

        def keep_precision(weight: Tensor) -> Tensor:
            changed = fn(weight)
            is_half = changed.dtype in (torch.float16, torch.bfloat16)
            return weight.to(changed.device) if is_half else changed

        for part in self.children() if recurse else ():
            part._apply(fn if part is self.classifier else keep_precision)
        return self

    def build(self, shape: MapShape, surrogate: Judge) -> None:
        """Set the judge, and create untrained players."""
        if surrogate.hand_size < 2 * self.rounds:
            raise UsageError(
                f"{self.rounds} rounds need {2 * self.rounds} features, but each image has "
                f"{surrogate.hand_size}. Raise features, or play fewer rounds."
            )
        self.is_trained, self.validation, self.calibration = False, {}, None
        self.surrogate, self.map_shape = surrogate.to(self.backbone.device).eval(), shape
        self.seats = nn.ModuleList(map(self._seat, self.choices, ROLES))

    def examples(self, feature: int) -> list[Image.Image]:
        judge = self.surrogate
        files = judge.gallery.get(judge.example_key(feature), ())
        return [decode_picture(file).resize((judge.crop_side,) * 2) for file in files]

    def crops(self, most: int | None) -> CropFiles:
        """Whole images are kept only if there is no limit on the examples."""
        gallery = self.surrogate.gallery if self.map_shape else {}
        is_whole = most is None and self.recipe.examples > 0
        return {key: files[:most] for key, files in gallery.items() if is_whole or key >= 0}

    def _seat(self, choice: Choice, role: str) -> Any:
        size, places = self.surrogate.hand_size, self.surrogate.n_places
        seat = Seat(role, self.rounds, size, self.num_classes, places, self.recipe.name)
        return take_seat(choice, seat).to(self.surrogate.mean.device).eval()

    def seated(self, players: Pairing | None = None) -> list[Seated]:
        """The debate's own players, or others in their place. None keeps the current player."""
        wanted = (None, None) if players is None else require_pair(players)
        result = []
        for given, own, player, role in zip(wanted, self.choices, self.seats, ROLES, strict=True):
            choice = own if given is None or given == own.name else choose(given)
            if choice != own and is_trainable(player := self._seat(choice, role)):
                raise UsageError(
                    f"The player {quote(choice.name)} needs training, and this debate was fitted "
                    f"with {quote(own.name)} in that role. Pass it to wrap_with_debate, and fit."
                )
            result.append(Seated(choice.name, player))  # type: ignore[arg-type]
        return result

    def require_trained(self, verb: str) -> None:
        if not self.is_trained:
            raise UsageError(
                f"The debate is untrained, so there is nothing to {verb} yet. "
                "Train it first: xb.fit(debater, data). The images need no labels."
            )

    def board(self, games: Deals, positions: Tensor) -> Board:
        device = self.surrogate.mean.device
        prediction = games.logits[positions].argmax(1).to(device)
        return self.surrogate.board(games.hand.rows(positions, device), prediction)

    def play(self, board: Board, seated: Sequence[Seated], generator: torch.Generator) -> Outcome:
        own = [one._replace(player=for_one_batch(one.player)) for one in seated]
        with torch.no_grad(), self.surrogate.full_precision():
            return play(board, self.rules, own, generator)

    def predict(
        self,
        x: Any,
        *,
        players: Pairing | None = None,
        seed: int = 0,
        rival: str | int | None = None,
    ) -> Debates:
        """Debate a batch. The default judge takes up to 37 passes an image, and one of DINOv2.

        Args:
            x: A preprocessed batch, or one or more paths or PIL images.
            players: Other players for these games, such as ``(None, "greedy")``.
            seed: The seed for players that move at random.
            rival: The opponent's class, by name or index. The classifier's second choice is used by
                default, and for an image that is predicted as this class.
        """
        self.require_trained("debate")
        x = as_batch(x, self.backbone)
        rivals = None if rival is None else torch.full((len(x),), find_class(rival, self.classes))
        return self.debate(x, rivals, players, seed)

    def debate(
        self, x: Tensor, rivals: Tensor | None, players: Pairing | None, seed: int
    ) -> Debates:
        """`predict`, with a rival for each image, or -1 for its second choice."""
        with torch.no_grad():
            logits, hand = self.surrogate.deal(self.classifier, x, rivals)
            with self.surrogate.full_precision():
                return self.argue(logits, hand, players, seed)

    def leads(self, logits: Tensor, embedding: Tensor) -> Tensor:
        """B: `Precedents.lead`, or NaN if there are no precedents."""
        if not (precedents := self.surrogate.precedents):
            return logits.new_full((len(logits),), torch.nan)
        return precedents.lead(embedding, logits.argmax(1)).to(logits.device)

    def doubt(self, logits: Tensor, embedding: Tensor) -> Tensor:
        """B: the chance that each prediction is wrong, or NaN if `fit` had no labels."""
        if self.calibration is None:
            return logits.new_full((len(logits),), torch.nan)
        return self.calibration.doubt(logits, self.leads(logits, embedding))

    def argue(self, logits: Tensor, hand: Hand, players: Pairing | None, seed: int) -> Debates:
        board = self.surrogate.board(hand, logits.argmax(1))
        generator = torch.Generator().manual_seed(check_seed(seed))
        game = self.play(board, self.seated(players), generator)
        rivals, claims = self.surrogate.sides(hand, game, logits)
        sides, grids = torch.stack([game.prediction, rivals], 1), pick(hand.maps, game.moves)

        def lead(values: Tensor) -> Tensor:
            """From B×t×classes values, the prediction's minus the rival's."""
            return -values.gather(2, sides[:, None].expand(-1, values.shape[1], -1)).diff()[..., 0]

        weights, margin = lead(pick(board.contributions, game.moves)), lead(logits[:, None])[:, 0]
        head_start = lead(board.opening[:, None])[:, 0]
        remainder = margin - head_start - weights.sum(1)
        weights[:, 1::2] *= -1
        similarities, cited = logits.new_zeros(len(sides), 2, 0), sides.new_zeros(len(sides), 2, 0)
        if precedents := self.surrogate.precedents:
            similarities, cited = precedents.cite(hand.embedding, sides)
        return Debates(
            logits=logits,
            prediction=game.prediction,
            surrogate_prediction=game.decision,
            verdict=game.verdict,
            claims=claims,
            utilities=game.utilities,
            features=pick(hand.features, game.moves),
            codes=pick(hand.codes, game.moves),
            argument_claims=game.argued,
            strengths=game.strengths,
            weights=weights * grids.flatten(2).any(2),
            grids=grids,
            peaks=pick(hand.peaks, game.moves),
            on_subject=pick(hand.on_subject, game.moves),
            contested=game.claims[:, 0] != game.claims[:, 1],
            rival=rivals,
            margin=margin,
            remainder=remainder,
            head_start=head_start,
            unexplained=margin - lead(board.whole()[:, None])[:, 0],
            doubt=self.doubt(logits, hand.embedding),
            precedents=cited,
            similarities=similarities,
        )


def check_class_count(classes: Sequence[str], count: int) -> None:
    if len(classes) != count:
        raise UsageError(
            f"The classifier has {count:,} outputs, but classes has {len(classes):,}. A debate "
            "explains the classifier as it is. For other classes, first fit a head with "
            "xb.wrap_classifier."
        )
