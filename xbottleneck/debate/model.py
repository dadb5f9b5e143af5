"""A classifier, with a surrogate and two players that argue about its decisions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.adapter import evaluating, shape_text
from xbottleneck.checks import check_seed
from xbottleneck.choices import Choice
from xbottleneck.data.features import MAP_TYPE
from xbottleneck.data.inputs import as_batch
from xbottleneck.debate import seating
from xbottleneck.debate.evidence import EvidenceSurrogate
from xbottleneck.debate.explaining import explain_image
from xbottleneck.debate.free import FreeSurrogate
from xbottleneck.debate.gallery import Gallery
from xbottleneck.debate.game import Seated, play
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.rules import ROLES, Board, Outcome, Rules, pick
from xbottleneck.debate.seating import PlayerLike
from xbottleneck.debate.subject import Subject
from xbottleneck.debate.surrogate import Hand, Surrogate
from xbottleneck.debate.view import Seat
from xbottleneck.errors import DataError, UsageError
from xbottleneck.names import quote
from xbottleneck.results import Debate, Debates

Pairing = Sequence[PlayerLike | None]


class MapShape(NamedTuple):
    """The shape of the classifier's feature map, which a debate's weights depend on."""

    channels: int
    height: int
    width: int


class Debater(nn.Module):
    """A classifier that can be asked for a debate. Make one with `wrap_with_debate` or `load`.

    Calling it gives the classifier's own output.

    Attributes:
        classes: The class names.
        rounds: How many arguments each player makes.
        threshold: The most by which a round may miss the surrogate's confidence and be strong.
        validation: The debate's figures on the held-out images of the last `fit`.
    """

    surrogate: Surrogate
    gallery: Gallery

    def __init__(
        self,
        classifier: Subject,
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
    def backbone(self) -> Backbone:
        return self.classifier.backbone

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def players(self) -> tuple[str, str]:
        """The names of the proponent and of the opponent."""
        return self.choices[0].name, self.choices[1].name

    @property
    def rules(self) -> Rules:
        return Rules(self.rounds, self.threshold, self.recipe.committed)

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
        return self.classifier(x)

    def classify(self, outputs: Tensor) -> Tensor:
        """Class logits, from what `Backbone.survey` gives for this classifier."""
        return self.classifier.finish(outputs)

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
        with torch.no_grad():
            hands = [self.surrogate.read(self.places(chunk))[0] for chunk in maps.split(64)]
        return Hand(*(torch.cat(part).cpu() for part in zip(*hands, strict=True)))

    def play(self, board: Board, seated: Sequence[Seated], generator: torch.Generator) -> Outcome:
        with torch.no_grad(), evaluating(self.seats):
            return play(board, self.rules, seated, generator)

    def predict(self, x: Any, *, players: Pairing | None = None, seed: int = 0) -> Debates:
        """Debate a batch, for little more than the classifier's own forward pass.

        Args:
            x: A preprocessed batch, or one or more paths or PIL images.
            players: Another pairing for these games, such as ``(None, "greedy")``.
            seed: For players that draw at random.
        """
        self.require_trained("debate")
        with torch.no_grad():
            return self.argue(*self.classifier.survey(as_batch(x, self.backbone)), players, seed)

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

    def explain(
        self, image: Any, *, players: Pairing | None = None, seed: int = 0, trace: bool = True
    ) -> Debate:
        """One image's debate, to read or to draw.

        Args:
            image: A path, a PIL image, or one preprocessed tensor.
            players: As for `predict`.
            seed: As for `predict`.
            trace: Follow each argument back to the pixels that cause it, at the cost of eight
                backward passes for each class argued. With False its map is the feature's own,
                enlarged, which shows where the network keeps the evidence: not always where the
                evidence is.
        """
        self.require_trained("explain")
        return explain_image(self, image, players, seed, trace)
