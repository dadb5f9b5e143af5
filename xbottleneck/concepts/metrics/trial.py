"""`Trial`: a concept model on one split, with everything that a metric needs, computed once."""

import copy
import dataclasses
import threading
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, NotApplicable, warn
from xbottleneck.concepts.heads import Encoding
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.alignment import align, describe_missing, require_task
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import SlotLayout
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.features.cache import CacheLike, cache_root, mapped
from xbottleneck.models.probing import evaluating

_CHUNK = 1024
# Alignment runs in several threads, and each sets and restores the head's mode.
_HEAD_IN_USE = threading.Lock()


class Trial(BaseTrial):
    """What a metric receives. Tensors are on the CPU, in the model's order of classes and slots.

    Attributes:
        model: The model being measured.
        labels: N class indices, or N×C multi-label targets. Unknown ones are -1.
        concept_values: The true concepts, N×k, NaN where unknown or model-labelled.
        given_values: The same, with model-labelled values in the gaps. Do not score against them.
        data: The whole data set. `rows` are the N rows that are measured.
        seed: The seed for any random draws of a metric.
        notes: A metric may append what the user should know.
    """

    kinds: ClassVar[tuple[str, ...]] = ("concepts", "classes")
    subject = "a concept model or a plain classifier"
    model: ConceptNetwork
    # False for a split that only fits a control, whose features may be rounded as in training.
    _is_exact = True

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
        super().__init__(data.labels[rows], data.task, data.units[rows])
        self.model, self.concept_values = model, data.person_values[rows]
        self.given_values = data.concept_values[rows]
        self.data, self.rows, self._features = data, rows, features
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
        try:
            aligned = align(data, model.concepts, model.classes, model.task)
        except DataError:
            if not model.mimic:
                raise
            # A folder's names need not be the classifier's: only accuracy uses them.
            labels = model.task.unknown(len(data), model.num_classes)
            bare = dataclasses.replace(data, labels=labels, classes=model.classes, task=model.task)
            aligned = align(bare, model.concepts, model.classes, model.task)
        if data.concepts and (missing := describe_missing(data, model.concepts)):
            warn(f"{missing} The concept metrics leave those out.")
        return cls(model, aligned, rows, None, cache, progress, seed)

    @property
    def features(self) -> Tensor:
        """The backbone's embeddings, N×D."""
        if self._features is None:
            how = self._cache, self._progress, self._is_exact
            self._features = self.model.extract(self.data, self.rows, *how)
        return self._features

    @cached_property
    def original_logits(self) -> Tensor:
        """The N×classes logits of the classifier that the model mimics."""
        if not self.model.mimic:
            raise NotApplicable("the model does not mimic a classifier")
        how = self._cache, self._progress, self._is_exact
        return self.model.original_logits(self.data, self.rows, self.features, *how)

    @cached_property
    def taught(self) -> "Trial":
        """This trial with the model's training targets: for a mimic, the original's predictions."""
        if not self.model.mimic:
            return self
        other = copy.copy(self)
        other.labels = self.task.decide(self.original_logits)
        other._features, other._shared = self.features, {"parent": self}
        vars(other)["taught"] = other
        return other

    @property
    def logits(self) -> Tensor:
        """The N×classes logits, with no corrections."""
        return self._uncorrected[0]

    @property
    def concept_probs(self) -> Tensor:
        """The N×k concept probabilities, with no corrections."""
        return self._uncorrected[1]

    @cached_property
    def _uncorrected(self) -> tuple[Tensor, Tensor]:
        return self._predict(torch.full_like(self.concept_values, torch.nan), False)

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
        """The N×width input of the class layer."""
        return self._gather(lambda encoding: self.model.head.code(encoding, None))

    def representation(self, slots: slice) -> Tensor:
        """The N×d representation of some slots in the bottleneck."""
        return self._gather(lambda encoding: self.model.head.representation(encoding, slots))

    def corrected_logits(self, corrections: Tensor, propagate: bool | None = None) -> Tensor:
        """The N×classes logits under N×k corrections, as in `predict`, from the same features."""
        return self._predict(corrections, propagate)[0]

    def _predict(self, corrections: Tensor, propagate: bool | None) -> tuple[Tensor, Tensor]:
        model, logits, probabilities = self.model, [], []
        device, propagation = model.backbone.device, model.propagation(propagate)
        with torch.no_grad(), evaluating(model):
            chunks = zip(self.features.split(_CHUNK), corrections.split(_CHUNK), strict=True)
            for chunk, given in chunks:
                result = model.finish(model.encode(chunk), given.to(device), propagation)
                logits.append(result.logits.float().cpu())
                probabilities.append(result.concepts.float().cpu())
        return torch.cat(logits), torch.cat(probabilities)

    def copied(self, values: Tensor, rows: Tensor) -> Tensor:
        """A copy of ``values[rows]``, which is memory-mapped if it is large."""
        room = mapped((len(rows), *values.shape[1:]), values.dtype, cache_root(self._cache))
        return torch.index_select(values, 0, rows, out=room)

    def on(self, data: Data, rows: Tensor) -> "Trial":
        """The same model on other images."""
        return Trial(self.model, data, rows, None, self._cache, self._progress, self.seed)

    def lend(self, split: str, rows: Tensor, features: Tensor | None) -> None:
        """Set the rows, and any known features, that `other` uses for a split."""
        other = Trial(self.model, self.data, rows, features, self._cache, self._progress)
        self._shared[split], other._is_exact = other, split != "train"

    def other(self, split: str) -> "Trial":
        """The same model on another split of the data, for fitting a control."""
        if parent := self._shared.get("parent"):
            return parent.other(split).taught
        if split not in self.data.splits:
            raise NotApplicable(f"the data has no {split} split")
        if split not in self._shared:
            self.lend(split, self.data.rows(split), None)
        return self._shared[split]
