"""Only for loading: the judge of debates saved with ``surrogate="evidence"``, as in 0.1.0.

Each feature is one kind of evidence for one class.

The modulator computes every class's evidence at every place, such that its mean over the places is
the class's logit. That is exact for a classifier that ends in average pooling and a linear layer.
Each leading class's evidence is then split among its features, by the appearance of the places.
Quantization changes only a feature's shape and not its amount, so it does not lower the agreement.
"""

from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import UsageError
from xbottleneck.debate.judge import Fitting, Hand, MapShape
from xbottleneck.debate.published.surrogate import Surrogate
from xbottleneck.debate.recipe import DistilledRecipe
from xbottleneck.debate.rules import Board, pick

_LEADERS = 8
_HIDDEN = 128
_COMPONENTS = 32
_SHARPNESS = 7.0
# Learning-rate multiplier for the per-position weights.
_POSITION_RATE = 5.0
_TINY = 1e-12


class EvidenceSurrogate(Surrogate):
    """Feature ``c * kinds + j`` is the j-th kind of evidence for class c.

    The attributes' names are those of the weights in saved models, so they cannot change.

    Attributes:
        kinds: The number of features of each class.
        linear: Reads each class's evidence from a place.
        bend: The non-linear correction to ``linear``.
        by_place: 2×P×hidden: each position's own shift and gain in that correction. They matter
            for an early map, whose later layers care where things are.
        looks: C×d: the principal components of the features at each position.
        centres: classes×kinds×d: each kind's centre, in those components.
    """

    looks: Tensor
    centres: Tensor

    def __init__(
        self, shape: MapShape, n_classes: int, recipe: DistilledRecipe, rounds: int
    ) -> None:
        super().__init__(shape, n_classes, recipe, rounds)
        channels, self.kinds = shape.channels, recipe.features or max(8, rounds)
        self.leaders = min(_LEADERS, n_classes)
        self.hand_size = self.leaders * self.kinds
        self.linear = nn.Linear(channels, n_classes)
        self.bend = nn.Sequential(
            nn.Linear(channels, _HIDDEN), nn.Linear(_HIDDEN, n_classes, False)
        )
        self.by_place = nn.Parameter(torch.zeros(2, self.n_places, _HIDDEN))
        width = min(_COMPONENTS, channels)
        self.register_buffer("looks", torch.eye(channels, width))
        self.register_buffer("centres", torch.zeros(n_classes, self.kinds, width))

    @classmethod
    def start(cls, job: Fitting) -> NoReturn:
        raise UsageError(
            'Debates with surrogate="evidence" still open, but can no longer be fitted. Wrap the '
            'classifier with the default recipe, or with recipe="published".'
        )

    def fit(self, job: Fitting, most_games: int) -> NoReturn:
        self.start(job)

    def evidence(self, places: Tensor) -> Tensor:
        """B×classes×P: each class's evidence at each place, against the mean of the others'."""
        shift, gain = _POSITION_RATE * self.by_place
        raw = self.linear(places) + self.bend[1]((self.bend[0](places) + shift).relu() * (1 + gain))
        return (raw - raw.mean(-1, keepdim=True)).mT * (self.n_classes / (self.n_classes - 1))

    def appearance(self, places: Tensor) -> Tensor:
        """B×P×d unit vectors: how each place differs from the rest of its image.

        Otherwise all places would be of one kind, and every argument would have the same map.
        """
        looks = places @ self.looks
        return functional.normalize(looks - looks.mean(1, keepdim=True), dim=-1)

    def leading(self, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The leading classes in order, their amounts, and how each is spread over the places."""
        evidence = self.evidence(places)
        net, classes = evidence.mean(-1).topk(self.leaders)
        local = pick(evidence, classes)
        above_usual = (local - local.mean(-1, keepdim=True)).relu() + _TINY
        # A softmax sees only the gaps between logits, so their common level is free. It is the
        # lowest at which every class keeps all of the evidence that stands out in the image.
        gaps = (net[:, :1] - net) * ((self.n_classes - 1) / self.n_classes)
        level = (above_usual.mean(-1) + gaps).amax(1, keepdim=True)
        amounts = (level - gaps).clamp(min=_TINY)
        return classes, amounts, above_usual / above_usual.sum(-1, keepdim=True)

    def read(self, places: Tensor) -> Hand:
        classes, amounts, where = self.leading(places)
        likeness = self.centres[classes] @ self.appearance(places).mT[:, None]
        parts = ((_SHARPNESS * likeness).softmax(2) * where[:, :, None]).clamp(min=_TINY**2)
        shares = parts.sum(-1)
        shapes = (parts / shares[..., None]).flatten(1, 2) * places.shape[1]
        kinds = torch.arange(self.kinds, device=classes.device)
        features = (classes[..., None] * self.kinds + kinds).flatten(1)
        amounts = (amounts[..., None] * shares).flatten(1)
        maps = (shapes * amounts[..., None]).unflatten(2, self.shape[1:])
        return Hand.of(features, self.codebook.nearest(shapes), amounts, maps)

    def board(self, hand: Hand, prediction: Tensor) -> Board:
        each = self.for_own_class(hand, self.kinds)
        maps = self.codebook.entries.detach()[hand.codes] * hand.amounts[..., None]
        return Board(each, each.new_zeros(self.n_classes), prediction, maps)
