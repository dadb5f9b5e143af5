"""The `Bottleneck` interface, the built-in heads, and their class predictors."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import UsageError, check_count, check_head_size, first_line
from xbottleneck.base.text import shape_text
from xbottleneck.data.schema import Concepts, SlotLayout
from xbottleneck.models.probing import evaluating
from xbottleneck.models.task import Task

_SURE = math.log(0.95 / 0.05)

PredictorLike: TypeAlias = Sequence[int] | nn.Module | Callable[[int, int], nn.Module]


class Encoding(NamedTuple):
    """What a head computes from the features, before any intervention (correction).

    Attributes:
        logits: B×k concept logits. A categorical concept's slots share a softmax.
        state: Anything else that `Bottleneck.code` needs, with the batch first.
    """

    logits: Tensor
    state: Tensor | None = None


class Bottleneck(nn.Module, ABC):
    """A concept head on B×D features. It has two halves, so a correction repeats only the second.

    `encode` predicts the concepts. `code` applies any corrections, and returns the input of the
    class predictor: ``slot_width`` numbers for each slot, then ``extra_width`` unsupervised ones.

    Attributes:
        layout: Arithmetic on slots. ``layout.correct(logits, corrections)`` gives probabilities.
        predictor: Maps the code to class logits. If it is an ``nn.Linear``, explanations have
            exact contributions.
        default_randint: The share of concepts that training replaces by their true values,
            or a range from which each sample draws its own share.
        default_swap: The weight of the loss under another sample's concepts.
        default_concept_weight: The weight of the concept loss, relative to the class loss.
        default_weight_decay: AdamW's decay of the layers before the predictor, on frozen features.
            A pair gives the values at 1,000 and 6,000 training rows, which are interpolated.
        default_denoise: Whether `fit` uses its ``denoise`` recipe on wide frozen features, in place
            of that decay. It suits a head with many weights for each feature.
    """

    default_randint: float | tuple[float, float] = 0.0
    default_swap: float = 0.0
    default_concept_weight: float = 5.0
    default_weight_decay: float | tuple[float, float] = 0.3
    default_denoise: bool = False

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
        """The predictor's B×``code_width`` input. ``corrections`` is B×k, NaN where not given."""

    def encode_places(self, features: Tensor, places: Sequence[int]) -> Encoding:
        """`encode` for B×(1 + P)×D features, where slot i may read only ``features[:, places[i]]``.

        By default `encode` runs on every place. A B×k×… state is gathered by slot, like the logits.
        Any other state is taken from the whole image, whose features come first.
        """
        logits, state = self.encode(features.flatten(0, 1))

        def own(values: Tensor) -> Tensor:
            by_place = values.unflatten(0, features.shape[:2])
            return by_place[:, list(places), list(range(len(places)))]

        if state is not None:
            is_by_slot = state.ndim > 2 and state.shape[1] == len(places)
            state = own(state) if is_by_slot else state.unflatten(0, features.shape[:2])[:, 0]
        return Encoding(own(logits), state)

    def classify(self, encoding: Encoding, corrections: Tensor | None = None) -> Tensor:
        return self.predictor(self.code(encoding, corrections))

    def forward(self, features: Tensor, corrections: Tensor | None = None) -> Tensor:
        return self.classify(self.encode(features), corrections)

    def embeddings(self, code: Tensor) -> Tensor | None:
        """The B×k×m concept embeddings, or None if the head has none."""
        return None

    def representation(self, encoding: Encoding, slots: slice) -> Tensor:
        """The B×d representation of some slots, for alignment, neighbours and t-SNE.

        It is their embeddings if the head has any. If the head has unsupervised units, it is those
        together with the slots' own. Otherwise it is the slots' logits.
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
        """The parameters that the second stage of a sequential or independent schedule trains."""
        return self.predictor.parameters()

    def loss(
        self, encoding: Encoding, labels: Tensor, concepts: Tensor, task: Task
    ) -> Tensor | None:
        """An extra loss term, summed over the batch. It is added whenever classes are trained.

        Args:
            labels: B classes, or B×C multi-label targets. Unknown ones are -1.
            concepts: B×k, NaN where unknown.
            task: ``task.loss(logits, labels)`` is the summed class loss, for either kind of labels.
        """
        return None

    def calibrate(self, logits: Tensor) -> None:
        """Receive the N×k concept logits of the training set, once the concepts are trained."""

    def refine(self, features: Tensor, labels: Tensor, concepts: Tensor) -> None:
        """Fit parameters that have a closed-form solution, once `fit` has run all of its epochs.

        Args:
            features: N×D, as `encode` gets them: the training rows, or 50,000 of them.
            labels: N classes, -1 where unknown.
            concepts: N×k, NaN where unknown.
        """


class ConceptEmbedding(Bottleneck):
    """Each slot has an embedding for present and one for absent, mixed by its probability.

    Args:
        embedding_size: m, the length of each embedding.
    """

    default_randint = (0.0, 1.0)
    default_swap = 1.0
    # With 2m weights for each feature and slot, it overfits quickly without strong weight decay.
    default_weight_decay = (8.0, 3.0)
    default_denoise = True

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
        values = self.layout.correct(logits, corrections)
        corrected = self.low + values * (self.high - self.low)
        return corrected.where(is_corrected(self.layout, corrections)[:, self.layout.owner], logits)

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
    default_denoise = True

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
    """A Hybrid head with no concept loss. It is a control for the effect of width alone."""

    default_concept_weight = 0.0


class Plain(Bottleneck):
    """A linear layer on the features: a bottleneck with no slots."""

    default_concept_weight = 0.0
    default_denoise = True

    def __init__(self, in_features: int, concepts: Concepts, n_classes: int) -> None:
        super().__init__(concepts, n_classes, extra_width=in_features)

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(features[:, :0], features)

    def code(self, encoding: Encoding, corrections: Tensor | None) -> Tensor:
        assert encoding.state is not None
        return encoding.state


def is_corrected(layout: SlotLayout, corrections: Tensor) -> Tensor:
    """B×n: whether B×k corrections set any slot of each concept."""
    return layout.total((~corrections.isnan()).float()) > 0


def one_hot_slots(layout: SlotLayout, values: Tensor) -> Tensor:
    """B×k corrections that give each concept the value with its index in B×n ``values``."""
    return layout.slots(functional.one_hot(values, layout.real.shape[1])).float()


def make_predictor(given: PredictorLike, width: int, n_classes: int) -> nn.Module:
    """Build a class predictor on ``width`` inputs from hidden sizes, a module or a factory."""
    if isinstance(given, nn.Module):
        predictor = copy.deepcopy(given)
    elif callable(given):
        predictor = given(width, n_classes)
    elif isinstance(given, list | tuple):
        sizes = [width, *(check_count("Each size in predictor", size) for size in given)]
        hidden = [(nn.Linear(a, b), nn.LeakyReLU()) for a, b in pairwise(sizes)]
        last = nn.Linear(sizes[-1], n_classes)
        return nn.Sequential(*(layer for pair in hidden for layer in pair), last) if given else last
    else:
        raise UsageError(
            "predictor must be a list of hidden sizes, an nn.Module, or a function "
            f"(in_features, n_classes) -> nn.Module; got {given!r}."
        )
    need = f"The predictor must map {width} numbers to {n_classes} class logits"
    try:
        with torch.no_grad(), evaluating(predictor.float().cpu()):
            shape = predictor(torch.zeros(2, width)).shape
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UsageError(f"{need}, but it failed: {first_line(error)}.") from error
    if shape != (2, n_classes):
        raise UsageError(
            f"{need}, but it gives {shape_text(shape[1:])}. Wrap with classes=data.classes, "
            "or pass a function (in_features, n_classes) -> nn.Module."
        )
    return predictor
