"""What a bottleneck must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xbottleneck.data.schema import Concepts
from xbottleneck.data.slots import SlotLayout


class Encoding(NamedTuple):
    """All that a head draws from the features, before any correction.

    Attributes:
        logits: B×k concept logits. A categorical concept's slots share a softmax.
        state: Whatever else the head needs to finish, with the batch first.
    """

    logits: Tensor
    state: Tensor | None = None


class Bottleneck(nn.Module, ABC):
    """A head on B×D features, in two halves so that corrections need no second pass.

    `encode` predicts the concepts. `code` turns them, corrected, into what the class predictor
    reads: ``slot_width`` numbers for each slot in turn, then ``extra_width`` that belong to none.

    Attributes:
        layout: Arithmetic on slots; ``layout.correct(logits, corrections)`` gives probabilities.
        predictor: From the code to class logits. While it is an ``nn.Linear``, explanations have
            exact contributions.
        default_randint: The share of concepts that training replaces by their true values,
            or a range from which each sample draws its own.
        default_swap: The weight of the loss under another sample's concepts.
        default_concept_weight: The weight of the concept loss beside the class loss.
        default_weight_decay: AdamW's decay of the layers before the predictor, on frozen features;
            or that for 1,000 training rows and that for 6,000, to be interpolated.
    """

    default_randint: float | tuple[float, float] = 0.0
    default_swap: float = 0.0
    default_concept_weight: float = 5.0
    default_weight_decay: float | tuple[float, float] = 0.3

    def __init__(
        self, concepts: Concepts, n_classes: int, slot_width: int = 1, extra_width: int = 0
    ) -> None:
        super().__init__()
        self.layout = SlotLayout(concepts)
        self.slot_width = slot_width
        self.code_width = len(concepts.slots) * slot_width + extra_width
        self.predictor: nn.Module = nn.Linear(self.code_width, n_classes)

    @abstractmethod
    def encode(self, features: Tensor) -> Encoding: ...

    @abstractmethod
    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        """B×``code_width``. ``corrections`` is B×k, with NaN for "leave alone"."""

    def encode_places(self, features: Tensor, places: Sequence[int]) -> Encoding:
        """From B×(1 + P)×D features, of which slot i may read only ``features[:, places[i]]``.

        By default `encode` runs on each. A state of B×k×… is gathered by slot, as the logits are;
        any other is that of the whole image, which comes first.
        """
        logits, state = self.encode(features.flatten(0, 1))

        def own(values: Tensor) -> Tensor:
            return values.unflatten(0, features.shape[:2])[
                :, list(places), list(range(len(places)))
            ]

        if state is not None:
            is_by_slot = state.ndim > 2 and state.shape[1] == len(places)
            state = own(state) if is_by_slot else state.unflatten(0, features.shape[:2])[:, 0]
        return Encoding(own(logits), state)

    def classify(self, encoding: Encoding, corrections: Tensor | None = None) -> Tensor:
        return self.predictor(self.code(encoding, corrections))

    def forward(self, features: Tensor, corrections: Tensor | None = None) -> Tensor:
        return self.classify(self.encode(features), corrections)

    def embeddings(self, code: Tensor) -> Tensor | None:
        """B×k×m, for a head that gives each slot more than one number."""
        return None

    def representation(self, encoding: Encoding, slots: slice) -> Tensor:
        """B×d: what stands for some slots, for alignment, neighbours and t-SNE.

        That is their embeddings; or their units with those that belong to no slot; or their logits.
        """
        code = self.code(encoding, None)
        if (embeddings := self.embeddings(code)) is not None:
            return embeddings[:, slots].flatten(1)
        own = encoding.logits.shape[1] * self.slot_width
        if own == self.code_width:
            return encoding.logits[:, slots]
        units = code[:, :own].unflatten(1, (-1, self.slot_width))[:, slots]
        return torch.cat([units.flatten(1), code[:, own:]], 1)

    def class_parameters(self) -> Iterator[nn.Parameter]:
        """What the second stage of a sequential or independent schedule trains."""
        return self.predictor.parameters()

    def calibrate(self, logits: Tensor) -> None:
        """Take note of the N×k training logits, once the concepts are trained."""

    def refine(self, features: Tensor, labels: Tensor, concepts: Tensor) -> None:
        """Fit parameters that have a closed-form solution, once `fit` has run all of its epochs.

        Args:
            features: N×D, standardised: the training rows, or 50,000 of them.
            labels: N classes, -1 where unknown.
            concepts: N×k, NaN where unknown.
        """
