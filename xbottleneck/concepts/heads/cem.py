"""The head of "Concept Embedding Models" (Espinosa Zarlenga et al., 2022)."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.checks import check_count
from xbottleneck.base.limits import check_head_size
from xbottleneck.concepts.heads.base import Bottleneck, Encoding
from xbottleneck.data.schema import Concepts


class ConceptEmbedding(Bottleneck):
    """Each slot has an embedding for present and one for absent, mixed by its probability.

    Args:
        embedding_size: m, the length of each embedding.
    """

    default_randint = (0.0, 1.0)
    default_swap = 1.0
    # With 2m weights a feature for each slot, it overfits within a few epochs unless held back.
    default_weight_decay = (8.0, 3.0)

    def __init__(
        self, in_features: int, concepts: Concepts, n_classes: int, embedding_size: int = 16
    ) -> None:
        m, k = check_count("embedding_size", embedding_size), len(concepts.slots)
        check_head_size(k * m * (2 * in_features + n_classes))
        super().__init__(concepts, n_classes, slot_width=m)
        self.embedder = nn.Linear(in_features, k * 2 * m)
        self.scorer = nn.Linear(2 * m, 1)

    def encode(self, features: Tensor) -> Encoding:
        return self._scored(self.embedder(features))

    def encode_places(self, features: Tensor, places: Sequence[int]) -> Encoding:
        if type(self).encode is not ConceptEmbedding.encode:
            return super().encode_places(features, places)
        # Neighbouring slots mostly share a place, so each run of them takes one product.
        runs = [(place, 2 * self.slot_width * len(list(own))) for place, own in groupby(places)]
        sizes = [size for _, size in runs]
        layers = zip(
            runs, self.embedder.weight.split(sizes), self.embedder.bias.split(sizes), strict=True
        )
        parts = [
            functional.linear(features[:, at], weight, bias) for (at, _), weight, bias in layers
        ]
        return self._scored(torch.cat(parts, 1))

    def _scored(self, embedded: Tensor) -> Encoding:
        pairs = functional.leaky_relu(embedded).unflatten(1, (-1, 2 * self.slot_width))
        return Encoding(self.scorer(pairs).squeeze(-1), pairs)

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        assert encoding.state is not None
        present, absent = encoding.state.chunk(2, dim=-1)
        probabilities = self.layout.correct(encoding.logits, corrections).to(present.dtype)
        return torch.lerp(absent, present, probabilities[..., None]).flatten(1)

    def embeddings(self, code: Tensor) -> Tensor:
        return code.unflatten(1, (-1, self.slot_width))
