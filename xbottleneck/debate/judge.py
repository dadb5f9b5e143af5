"""The interface of a judge, which splits an image's evidence into features and weighs them.

As in a card game, the features that the players may argue for one image are its hand, and computing
them is dealing. A place is one cell of the classifier's feature map.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from xbottleneck.base.errors import DataError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import shape_text
from xbottleneck.data.dataset import Data
from xbottleneck.data.filters import unit_range
from xbottleneck.debate import hiding
from xbottleneck.debate.precedents import Precedents
from xbottleneck.debate.recipe import Recipe
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import Board, Outcome
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.wrapped import CropFiles
from xbottleneck.saliency.request import enlarged_grid
from xbottleneck.swaps.audited import AuditLike
from xbottleneck.training.loop import Stage
from xbottleneck.training.settings import Settings

_MOST_TRAINING, _MOST_HELD_OUT = 10_000, 2000
# Keeps a saved debate small: a crop takes up to about 5 kB.
MOST_CROPS = 3072
# The keys under which a judge's gallery holds whole images, and not crops of a feature.
DONORS, PRECEDENTS = -1, -2
# Added to every amount, so that even an empty feature belongs to its class.
TRACE = 1e-20


class MapShape(NamedTuple):
    """The shape of the classifier's feature map, which a debate's weights depend on."""

    channels: int
    height: int
    width: int


class Hand(NamedTuple):
    """The L features of each of B images.

    Attributes:
        features: B×L: each feature's number among all of the judge's features.
        codes: B×L: each feature's codebook entry or pattern id.
        amounts: B×L: each feature's activation. The judge weighs nothing else.
        maps: B×L×h×w: each feature's map. A stored hand omits them if its `Board` needs none.
        start: B: the part of the margin that belongs to no feature.
        on_subject: B×L: the probability that a feature lies on the subject, or 0.5 if unknown.
        peaks: B×L: the place that shows a feature best, or -1 if it does not match its pattern.
        embedding: B×D: the whole image's features, by which its precedents are found. D may be 0.
    """

    features: Tensor
    codes: Tensor
    amounts: Tensor
    maps: Tensor
    start: Tensor
    on_subject: Tensor
    peaks: Tensor
    embedding: Tensor

    @classmethod
    def of(cls, features: Tensor, codes: Tensor, amounts: Tensor, maps: Tensor) -> "Hand":
        """A hand with no starting score, and no knowledge of the subject."""
        start, unknown = amounts.new_zeros(len(amounts)), torch.full_like(amounts, 0.5)
        return cls(
            features,
            codes,
            amounts,
            maps,
            start,
            unknown,
            maps.flatten(2).argmax(2),
            amounts[:, :0],
        )

    def rows(self, rows: Tensor, device: torch.device) -> "Hand":
        return Hand(*(part[rows].to(device) for part in self))


class Deals(NamedTuple):
    """Some rows of a data set, with the classifier's logits and the hand of each, on the CPU."""

    rows: Tensor
    logits: Tensor
    hand: Any


class Shortcuts(NamedTuple):
    """The shortcuts of an audit that can be located in an image.

    Attributes:
        audit: The audit's identity.
        patterns: The codes that are shortcuts.
        backgrounds: The classes whose background is a shortcut.
        matches: Pairs of a kind of region and the id of the pattern that it stands for.
    """

    audit: str | None = None
    patterns: Sequence[int] = ()
    backgrounds: Sequence[int] = ()
    matches: Sequence[Sequence[int]] = ()

    @classmethod
    def of(cls, audit: AuditLike, label: int | None) -> "Shortcuts":
        """A finding with no class pools several small classes, so it marks none of them."""
        names = {one.class_name for one in audit.shortcuts if one.cue == "background"}
        classes = [at for at, name in enumerate(audit.classes) if name in names]
        if label is not None:
            classes = [1] * (label in classes)
        return cls(audit.identity, [pattern.id for pattern in audit.suspects], classes)


class Fitting(NamedTuple):
    """What a judge is fitted from. ``run`` trains one stage.

    ``labels`` are the data's, as indices of the classifier's classes, or -1.
    """

    classifier: FrozenClassifier
    n_classes: int
    shape: MapShape
    rounds: int
    recipe: Recipe
    audit: AuditLike | None
    data: Data
    labels: Tensor
    settings: Settings
    run: Callable[[Stage], None]

    def rows(self, room: int = _MOST_TRAINING + _MOST_HELD_OUT) -> tuple[Tensor, Tensor]:
        """Training and held-out rows, about ``room`` at most. They do not depend on the seed."""
        generator = torch.Generator().manual_seed(0)
        train = sample(self.data.rows("train"), None, generator)
        if "val" in self.data.splits:
            val = sample(self.data.rows("val"), None, generator)
        else:
            val, train = train.tensor_split([max(len(train) // 10, int(len(train) > 2))])
        val = val[: min(_MOST_HELD_OUT, max(1, room // 6))]
        return train[: min(_MOST_TRAINING, max(2, room - len(val)))], val


class Judge(nn.Module, ABC):
    """Decides a debate from the argued features. The paper calls it the surrogate.

    Attributes:
        hand_size: L, the number of features in each image's hand.
        n_places: The number of places in a feature's map.
        n_codes: The number of codebook entries or patterns.
        mean: The features of an average place.
        crop_side: The side of its example crops, in pixels.
        has_patterns: Whether a code means the same in any image. Only such a judge takes any rival.
        is_measured: Whether it weighs by changing the image, which takes many passes.
        precedents: Labelled images to cite. There may be none.
        names: For each code, its name and whether a model guessed that name.
        gallery: For each feature, crops of training images that show it.
        shortcuts: What an audit found the model to rely on.
    """

    hand_size: int
    n_places: int
    n_codes: int
    mean: Tensor
    crop_side: ClassVar[int]
    has_patterns: ClassVar[bool] = False
    is_measured: ClassVar[bool] = False

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.n_classes = n_classes
        self.names: list[tuple[str | None, bool]] = []
        self.gallery: CropFiles = {}
        self.shortcuts = Shortcuts()
        self.precedents: Precedents | None = None

    @classmethod
    @abstractmethod
    def start(cls, job: Fitting) -> Self:
        """An unfitted judge of the final size, so that the players can be created."""

    @abstractmethod
    def fit(self, job: Fitting, most_games: int) -> tuple[Deals, Deals]:
        """Fit the judge. Return training deals, ``most_games`` being enough, and held-out ones."""

    @classmethod
    @abstractmethod
    def blank(cls, config: dict[str, Any]) -> Self:
        """A judge that is ready for the weights of a saved debate."""

    def config(self) -> dict[str, Any]:
        """What `blank` needs, beside the debate's own config."""
        return {}

    @abstractmethod
    def deal(
        self, classifier: FrozenClassifier, x: Tensor, rivals: Tensor | None = None
    ) -> tuple[Tensor, Hand]:
        """A batch's logits, and each image's hand. A rival of -1 stands for the second choice."""

    @abstractmethod
    def deal_rows(
        self,
        classifier: FrozenClassifier,
        data: Data,
        rows: Tensor,
        cache: CacheLike,
        progress: bool,
    ) -> Deals: ...

    @abstractmethod
    def board(self, hand: Hand, prediction: Tensor) -> Board: ...

    @abstractmethod
    def sides(self, hand: Hand, game: Outcome, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The B rivals, and the B×2 claims to show."""

    def glance(self, classifier: FrozenClassifier, x: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's logits and its `Hand.embedding`, without the cost of dealing."""
        logits = classifier.logits(x)
        return logits, logits[:, :0]

    def effects(self, classifier: FrozenClassifier, x: Tensor, games: Debates) -> Tensor:
        """B×2n: what removing each argument's region costs its player, on the real model."""
        return hiding.effects(classifier, x, games)

    def maps(
        self, classifier: FrozenClassifier, x: Tensor, games: Debates, row: int, trace: bool
    ) -> Tensor:
        """One game's arguments as 2n×H×W maps in 0..1, for its 1×C×H×W input."""
        return unit_range(enlarged_grid(games.grids[row], x))

    def example_key(self, feature: int) -> int:
        """The key of a feature's crops in `gallery`."""
        return feature

    def pattern_of(self, code: int) -> int | None:
        """The id of the audit's pattern that a code stands for."""
        return code

    def caveats(self) -> list[str]:
        """Warnings that hold for every debate of this judge."""
        return []

    def agrees(self, hand: Hand, game: Outcome) -> Tensor:
        """B, on the CPU: whether all of an image's features give the classifier's prediction."""
        return game.decision == game.prediction

    def full_precision(self) -> torch.autocast:
        """Turn autocast off. The judge and the players are cheap, and could underflow."""
        return torch.autocast(self.mean.device.type, enabled=False)

    def for_own_class(self, hand: Hand, kinds: int) -> Tensor:
        """A `Board`'s contributions, where feature ``c * kinds + j`` speaks for class c alone."""
        room = hand.amounts.new_zeros(*hand.amounts.shape, self.n_classes)
        return room.scatter_(2, (hand.features // kinds)[..., None], hand.amounts[..., None])


class TwoSidedJudge(Judge):
    """A judge of the margin between two classes, whose features each speak for one of them.

    A hand holds ``kinds`` features of the predicted class, and then as many of the rival. Class c's
    features are numbered from ``c * stride``.
    """

    has_patterns = True

    def __init__(self, n_classes: int, kinds: int) -> None:
        super().__init__(n_classes)
        self.kinds, self.stride, self.hand_size = kinds, kinds, 2 * kinds

    def config(self) -> dict[str, Any]:
        shortcuts = self.shortcuts._asdict()
        return {"pattern_names": self.names, "kinds": self.kinds, "shortcuts": shortcuts}

    def restore(self, config: dict[str, Any]) -> None:
        self.names = [(name, bool(is_guess)) for name, is_guess in config["pattern_names"]]
        self.shortcuts = Shortcuts(**config["shortcuts"] or {})

    def deal_rows(
        self,
        classifier: FrozenClassifier,
        data: Data,
        rows: Tensor,
        cache: CacheLike,
        progress: bool,
    ) -> Deals:
        """The cache is not used, since it holds no weights of features."""
        if not len(rows):
            return Deals(rows, torch.zeros(0, self.n_classes), None)

        @torch.no_grad()
        def deal(_: Tensor, x: Tensor) -> list[Tensor]:
            logits, hand = self.deal(classifier, x)
            return [part.cpu() for part in (logits, *hand)]

        title = "Weighing the evidence" if progress else None
        parts = Runner(classifier.backbone, data.inputs).each(rows, deal, title)
        logits, *hand = map(torch.cat, zip(*parts, strict=True))
        return Deals(rows, logits, Hand(*hand))

    def _classes(self, hand: Hand) -> Tensor:
        """B×2: the predicted class and the rival of each hand."""
        return hand.features[:, [0, -1]] // self.stride

    def board(self, hand: Hand, prediction: Tensor) -> Board:
        each = self.for_own_class(hand._replace(amounts=hand.amounts + TRACE), self.stride)
        leads = torch.stack([hand.start, -hand.start], 1).relu()
        start = torch.zeros_like(each[:, 0]).scatter_(1, self._classes(hand), leads)
        bias, maps = each.new_zeros(self.n_classes), hand.maps.flatten(2)
        return Board(each, bias, prediction, maps, hand.amounts == 0, start)

    def sides(self, hand: Hand, game: Outcome, logits: Tensor) -> tuple[Tensor, Tensor]:
        rivals = self._classes(hand)[:, 1]
        return rivals, torch.stack([game.prediction, rivals], 1)


def wrong_size(classifier: FrozenClassifier) -> DataError:
    return DataError(
        "These inputs give a feature map of another size than the debate was fitted on. "
        f"Give it inputs of {shape_text(classifier.backbone.input_shape or ())}."
    )
