"""Concept bottlenecks that pass on one number for each slot, and the controls beside them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.checks import check_count
from xbottleneck.base.limits import check_head_size
from xbottleneck.concepts.heads.base import Bottleneck, Encoding
from xbottleneck.data.schema import Concepts

_SURE = math.log(0.95 / 0.05)


class Fuzzy(Bottleneck):
    """Passes on each slot's probability."""

    def __init__(self, in_features: int, concepts: Concepts, n_classes: int) -> None:
        super().__init__(concepts, n_classes)
        self.scorer = nn.Linear(in_features, len(concepts.slots))

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(self.scorer(features))

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        return self.layout.correct(encoding.logits, corrections)


class Boolean(Fuzzy):
    """Passes on 0 or 1, so the class loss cannot reach the concepts."""

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        return self.layout.harden(super().code(encoding, corrections))


class FuzzyLogit(Fuzzy):
    """Passes on each slot's logit. A correction sets it to its 5th or 95th training percentile."""

    low: Tensor
    high: Tensor

    def __init__(self, in_features: int, concepts: Concepts, n_classes: int) -> None:
        super().__init__(in_features, concepts, n_classes)
        self.register_buffer("low", torch.full((len(concepts.slots),), -_SURE))
        self.register_buffer("high", torch.full((len(concepts.slots),), _SURE))

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        logits = encoding.logits
        if corrections is None:
            return logits
        touched = self.layout.total((~corrections.isnan()).to(logits.dtype)) > 0
        values = self.layout.correct(logits, corrections)
        corrected = self.low + values * (self.high - self.low)
        return torch.where(touched[:, self.layout.owner], corrected, logits)

    def calibrate(self, logits: Tensor) -> None:
        ordered = logits.sort(0).values
        low, high = (ordered[round(share * (len(logits) - 1))] for share in (0.05, 0.95))
        # For a value that is present in under 5% of images, even the 95th percentile says absent.
        chosen = self.layout.harden(self.layout.probabilities(logits)).bool()
        when_present = logits.masked_fill(~chosen, math.nan).nanmedian(0).values
        when_absent = logits.masked_fill(chosen, math.nan).nanmedian(0).values
        share = chosen.float().mean(0)
        self.high.copy_(torch.where(share > 0.05, high, when_present.nan_to_num(_SURE)))
        self.low.copy_(torch.where(share < 0.95, low, when_absent.nan_to_num(-_SURE)))


class Hybrid(Bottleneck):
    """Passes on each slot's probability, and k·(m − 1) units that no label supervises.

    Args:
        embedding_size: m, which makes it as wide as a CEM with that embedding size.
    """

    default_weight_decay = 1.0

    def __init__(
        self, in_features: int, concepts: Concepts, n_classes: int, embedding_size: int = 16
    ) -> None:
        k = len(concepts.slots)
        extra = k * (check_count("embedding_size", embedding_size, 2) - 1)
        check_head_size((k + extra) * (in_features + n_classes))
        super().__init__(concepts, n_classes, extra_width=extra)
        self.scorer = nn.Linear(in_features, k)
        self.extra = nn.Linear(in_features, extra)

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(self.scorer(features), functional.leaky_relu(self.extra(features)))

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        assert encoding.state is not None
        return torch.cat([self.layout.correct(encoding.logits, corrections), encoding.state], 1)

    def class_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.predictor.parameters()
        yield from self.extra.parameters()


class NoConcepts(Hybrid):
    """A Hybrid head whose concepts are not trained: what its width alone achieves."""

    default_concept_weight = 0.0


class Plain(Bottleneck):
    """A linear layer on the features: a bottleneck with no slots."""

    default_concept_weight = 0.0

    def __init__(self, in_features: int, concepts: Concepts, n_classes: int) -> None:
        super().__init__(concepts, n_classes, extra_width=in_features)

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(features[:, :0], features)

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        assert encoding.state is not None
        return encoding.state
