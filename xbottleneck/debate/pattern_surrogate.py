"""The default: an argument is one of an audit's patterns, with the classifier's own evidence.

A debate is about the margin between two classes. Each place of the image goes to the class that its
evidence favours, and there to the nearest pattern. So no place argues for both sides; and under
average pooling and a linear layer, the patterns' weights add up to the margin exactly.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.debate.rules import Board
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.places import looks_and_terms
from xbottleneck.saliency.evidence import evidence

NO_PATTERN = -1
# Added to every amount, so that even an empty feature belongs to its class.
_TRACE = 1e-20


class PatternHand(NamedTuple):
    """A `Hand`, in which a code is a pattern's id. The decision's class has the first half.

    Attributes:
        maps: B×L×P: each feature's evidence at its places.
    """

    features: Tensor
    codes: Tensor
    amounts: Tensor
    maps: Tensor

    def rows(self, rows: Tensor, device: torch.device) -> "PatternHand":
        return PatternHand(*(part[rows].to(device) for part in self))


class PatternSurrogate(nn.Module):
    """Feature ``c * kinds + j`` is the j-th pattern of class c.

    Attributes:
        table: classes×kinds pattern ids, filled up with `NO_PATTERN`.
        mean: C: the features of an average place, and
        usual: the logits of an image that is made of such places.
    """

    table: Tensor
    mean: Tensor
    usual: Tensor

    def __init__(self, dictionary: Dictionary, n_classes: int, kinds: int, places: int) -> None:
        super().__init__()
        self.dictionary, self.n_classes, self.kinds, self.n_places = (
            dictionary,
            n_classes,
            kinds,
            places,
        )
        self.hand_size, self.n_features, self.n_codes = (
            2 * kinds,
            n_classes * kinds,
            len(dictionary),
        )
        self.register_buffer("table", torch.full((n_classes, kinds), NO_PATTERN))
        self.register_buffer("mean", torch.zeros_like(dictionary.mean))
        self.register_buffer("usual", torch.zeros(n_classes))

    def calibrate(
        self, classifier: FrozenClassifier, batches: Iterable[Tensor], owners: Tensor
    ) -> None:
        """``owners`` has each pattern's class in this debate, or -1."""
        for owner in owners[owners >= 0].unique().tolist():
            (ids,) = (owners == owner).nonzero(as_tuple=True)
            self.table[owner, : len(ids)] = ids.to(self.table)
        with torch.no_grad():
            found = [
                (y, m.float().mean((2, 3))) for y, m in map(classifier.logits_and_map, batches)
            ]
        self.usual, self.mean = (torch.cat(part).mean(0) for part in zip(*found, strict=True))

    def deal(
        self, classifier: FrozenClassifier, x: Tensor, rival: Tensor | None = None
    ) -> tuple[Tensor, PatternHand]:
        """The classifier's logits, and each image's hand: its decision against a rival."""
        found = evidence(classifier, x, None, rival, runner_up=True, gathered=True)
        assert found.rival is not None
        with torch.autocast(x.device.type, enabled=False):
            looks, terms = looks_and_terms(found, self.dictionary.mean, self.mean)
            sides = torch.stack([found.target, found.rival], 1)
            terms = terms / (1 + classifier.has_one_logit)
            if found.gradient is not None:
                # The head's bias belongs to no place, so every place carries an equal share.
                terms = (
                    terms + (self.usual[sides[:, :1]] - self.usual[sides[:, 1:]]) / terms.shape[1]
                )
            codes = self.table[sides]
            # `NO_PATTERN` lands on a last row of zeros. A class with no pattern gets one of these.
            centres = functional.pad(self.dictionary.centres, (0, 0, 0, 1))[codes]
            likeness = (centres @ looks.mT[:, None]).masked_fill(codes[..., None] < 0, -2)
            nearest = functional.one_hot(likeness.argmax(2), self.kinds).mT
            maps = (nearest * torch.stack([terms, -terms], 1).relu()[:, :, None]).flatten(1, 2)
        features = sides[..., None] * self.kinds + torch.arange(self.kinds, device=x.device)
        hand = PatternHand(features.flatten(1), codes.flatten(1), maps.sum(-1), maps)
        return classifier.as_logits(found.scores), hand

    def board(self, hand: PatternHand, prediction: Tensor) -> Board:
        amounts = hand.amounts[..., None] + _TRACE
        contributions = amounts.new_zeros(*hand.amounts.shape, self.n_classes)
        contributions.scatter_(2, (hand.features // self.kinds)[..., None], amounts)
        padding = (hand.codes == NO_PATTERN) & (hand.amounts == 0)
        bias = amounts.new_zeros(self.n_classes)
        return Board(contributions, bias, prediction, hand.maps, padding)

    def rivals(self, hand: PatternHand) -> Tensor:
        return hand.features[:, -1] // self.kinds
