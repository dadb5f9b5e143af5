"""A model on one split: everything that a metric may ask for, each part computed once."""

import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from xbottleneck.backbone.adapter import evaluating
from xbottleneck.bottlenecks.model import ConceptModel
from xbottleneck.concepts import SlotLayout
from xbottleneck.data.dataset import UNKNOWN_CLASS, Data
from xbottleneck.data.features import extract_features
from xbottleneck.data.housekeeping import CacheLike, cache_root
from xbottleneck.data.mapping import mapped
from xbottleneck.errors import NotApplicable
from xbottleneck.protocols import Encoding

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

_CHUNK = 1024
# Alignment asks from several threads, and each sets and restores the head's mode.
_HEAD_IN_USE = threading.Lock()


class Metric(Protocol[T_contra]):
    """What a metric's factory returns: a callable on a `Trial`, a `DebateTrial` or a `MapTrial`.

    Its optional attributes are ``models``, ``default``, ``control``, ``controlled`` and
    ``higher_wins``. It raises `NotApplicable` where it has no meaning.
    """

    def __call__(self, trial: T_contra, /) -> float | Mapping[str, float] | Tensor:
        """A number, or one for each concept; for maps, one for each image."""
        ...


class BaseTrial:
    """What the trials of every kind of model share."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels
        self.notes: list[str] = []
        self._shared: dict[Any, Any] = {}

    def accuracy_of(self, predicted: Tensor) -> float:
        """The share of N predicted classes that are right, among rows whose class is known."""
        known = self.labels != UNKNOWN_CLASS
        if not known.any():
            raise NotApplicable("no input in this split has a class")
        return float((predicted == self.labels)[known].double().mean())

    def once(self, compute: Callable[[Self], T]) -> T:
        """``compute(trial)``, remembered, for work that several metrics share."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]


class Trial(BaseTrial):
    """What a metric receives. Tensors are on the CPU, in the model's order of classes and slots.

    Attributes:
        model: The model being measured.
        labels: N class indices, -1 where unknown.
        concept_values: The true concepts, N×k, NaN where unknown.
        seed: For whatever a metric draws at random.
        notes: A metric may append what the user should know.
    """

    def __init__(
        self,
        model: ConceptModel,
        data: Data,
        rows: Tensor,
        features: Tensor | None = None,
        cache: CacheLike = True,
        progress: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(data.labels[rows])
        self.model, self.concept_values = model, data.concept_values[rows]
        self._data, self._rows, self._features = data, rows, features
        self._cache, self._progress, self.seed = cache, progress, seed

    @property
    def features(self) -> Tensor:
        """The backbone's embeddings, N×D."""
        if self._features is None:
            self._features = extract_features(
                self.model.backbone,
                self._data,
                self._rows,
                cache=self._cache,
                progress=self._progress,
            )
        return self._features

    @property
    def logits(self) -> Tensor:
        """N×classes, with no corrections."""
        return self._uncorrected[0]

    @property
    def concept_probs(self) -> Tensor:
        """N×k, with no corrections."""
        return self._uncorrected[1]

    @cached_property
    def _uncorrected(self) -> tuple[Tensor, Tensor]:
        return self._predict(torch.full_like(self.concept_values, torch.nan))

    @property
    def value_indices(self) -> Tensor:
        """N×n: the index of each concept's true value, or -1."""
        return SlotLayout(self.model.concepts).indices(self.concept_values)

    @cached_property
    def _encodings(self) -> list[Encoding]:
        with torch.no_grad(), evaluating(self.model):
            return [self.model.encode(chunk) for chunk in self.features.split(_CHUNK)]

    def _gather(self, part: Callable[[Encoding], Tensor]) -> Tensor:
        encodings = self._encodings
        with _HEAD_IN_USE, torch.no_grad(), evaluating(self.model.head):
            return torch.cat([part(encoding).float().cpu() for encoding in encodings])

    @property
    def code(self) -> Tensor:
        """N×width: all that the class layer reads."""
        return self._gather(lambda encoding: self.model.head.code(encoding, None))

    def representation(self, slots: slice) -> Tensor:
        """N×d: what stands for some slots in the bottleneck."""
        return self._gather(lambda encoding: self.model.head.representation(encoding, slots))

    def corrected_logits(self, corrections: Tensor) -> Tensor:
        """N×classes, under N×k corrections. The backbone does not run again."""
        return self._predict(corrections)[0]

    def _predict(self, corrections: Tensor) -> tuple[Tensor, Tensor]:
        logits, probabilities = [], []
        with torch.no_grad(), evaluating(self.model):
            for chunk, given in zip(
                self.features.split(_CHUNK), corrections.split(_CHUNK), strict=True
            ):
                result = self.model.finish(
                    self.model.encode(chunk), given.to(self.model.backbone.device)
                )
                logits.append(result.logits.float().cpu())
                probabilities.append(result.concepts.float().cpu())
        return torch.cat(logits), torch.cat(probabilities)

    def copied(self, values: Tensor, rows: Tensor) -> Tensor:
        """``values[rows]``, mapped from a file if it is large."""
        room = mapped((len(rows), *values.shape[1:]), values.dtype, cache_root(self._cache))
        return torch.index_select(values, 0, rows, out=room)

    def other(self, split: str) -> "Trial":
        """The same model on another split of the data, for fitting a control."""
        if split not in self._data.splits:
            raise NotApplicable(f"the data has no {split} split")
        rows = self._data.rows(split)
        if split not in self._shared:
            self._shared[split] = Trial(
                self.model, self._data, rows, None, self._cache, self._progress
            )
        return self._shared[split]
