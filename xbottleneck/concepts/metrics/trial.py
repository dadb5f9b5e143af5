"""A model on one split: everything that a metric may ask for, each part computed once."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from xbottleneck.backbone.probing import evaluating
from xbottleneck.base.errors import NotApplicable, warn
from xbottleneck.concepts.heads.base import Encoding
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.alignment import align, describe_missing, require_task
from xbottleneck.data.dataset import Data
from xbottleneck.data.slots import SlotLayout
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike, cache_root
from xbottleneck.features.extraction import extract_features
from xbottleneck.features.memory_map import mapped

_CHUNK = 1024
# Alignment asks from several threads, and each sets and restores the head's mode.
_HEAD_IN_USE = threading.Lock()


class Trial(BaseTrial):
    """What a metric receives. Tensors are on the CPU, in the model's order of classes and slots.

    Attributes:
        model: The model being measured.
        labels: N class indices, or N×C for many labels; -1 where unknown.
        concept_values: The true concepts, N×k, NaN where unknown.
        seed: For whatever a metric draws at random.
        notes: A metric may append what the user should know.
    """

    kinds: ClassVar[tuple[str, ...]] = ("concepts", "classes")
    subject = "a concept model or a plain classifier with one class for each input"
    model: ConceptNetwork

    def __init__(
        self,
        model: ConceptNetwork,
        data: Data,
        rows: Tensor,
        features: Tensor | None = None,
        cache: CacheLike = True,
        progress: bool = False,
        seed: int = 0,
    ) -> None:
        require_task(data, model.task)
        super().__init__(data.labels[rows], data.task)
        self.model, self.concept_values = model, data.concept_values[rows]
        self._data, self._rows, self._features = data, rows, features
        self._cache, self._progress, self.seed = cache, progress, seed

    @classmethod
    def of(
        cls,
        model: ConceptNetwork,
        data: Data,
        rows: Tensor,
        seed: int,
        cache: CacheLike,
        progress: bool,
    ) -> Self:
        aligned = align(data, model.concepts, model.classes, model.task)
        if data.concepts and (missing := describe_missing(data, model.concepts)):
            warn(f"{missing} The concept metrics leave those out.")
        return cls(model, aligned, rows, None, cache, progress, seed)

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


class ManyLabelTrial(Trial):
    """It is offered the metrics of many labels too."""

    kinds, subject = (*Trial.kinds, "labels"), "a concept model or a plain classifier"
