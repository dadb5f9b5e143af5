"""The two things that a stage can train on: cached features, and images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import per_process_seed
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Augment, as_tensor
from xbottleneck.features.prefetching import prefetched, reader_count


@dataclass(frozen=True, eq=False)
class Batch:
    """Every process has the whole batch's labels, so that all can draw as one process would.

    Attributes:
        x: The inputs of this process's rows alone.
        own: Which rows those are.
        weight: Below 1 if the batch was too small to divide, so that each has all of it.
    """

    x: Tensor
    labels: Tensor
    concepts: Tensor
    own: slice
    weight: float

    @property
    def fraction(self) -> float:
        return len(self.x) / len(self.labels)

    def to(self, device: torch.device) -> "Batch":
        x, labels, concepts = (part.to(device) for part in (self.x, self.labels, self.concepts))
        return replace(self, x=x, labels=labels, concepts=concepts)


class Batches(ABC):
    """Inputs, labels and concept values of some rows, a batch at a time."""

    def __init__(self, data: Data, rows: Tensor, size: int, shuffle: bool) -> None:
        self.data, self.rows, self.shuffle = data, rows, shuffle
        # Even batches, and never a batch of one, which batch norm cannot train on.
        self._count = max(1, min(math.ceil(len(rows) / size), len(rows) // 2))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.rows)) if self.shuffle else torch.arange(len(self.rows))
        parts = order.tensor_split(self._count)
        shares = [parallel.share(len(part)) for part in parts]
        inputs = self.inputs([part[own] for part, (own, _) in zip(parts, shares, strict=True)])
        for part, share, x in zip(parts, shares, inputs, strict=True):
            rows = self.rows[part]
            yield Batch(x, self.data.labels[rows], self.data.concept_values[rows], *share)

    @abstractmethod
    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        """The inputs at each part's positions among the rows."""


class FeatureBatches(Batches):
    def __init__(
        self, data: Data, rows: Tensor, size: int, shuffle: bool, features: Tensor
    ) -> None:
        super().__init__(data, rows, size, shuffle)
        self._features = features

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        return (self._features[positions] for positions in parts)


class InputBatches(Batches):
    def __init__(
        self,
        data: Data,
        rows: Tensor,
        size: int,
        shuffle: bool,
        backbone: Backbone,
        augment: Augment | None = None,
    ) -> None:
        super().__init__(data, rows, size, shuffle)
        self._backbone, self._augment = backbone, augment

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        for read in prefetched(self._read, parts, reader_count(self._backbone.device)):
            yield self._backbone.arrange(read if self._augment is None else self._augmented(read))

    def _read(self, positions: Tensor) -> Any:
        rows, inputs = self.rows[positions].tolist(), self.data.inputs
        if self._augment is None:
            return inputs.batch(rows, self._backbone.preprocessing)
        return [inputs[row] for row in rows]

    def _augmented(self, items: list[Any]) -> Tensor:
        """Not in the readers' threads, where the order of random draws would vary."""
        assert self._augment is not None
        with per_process_seed():
            items = list(map(self._augment, items))
        if odd := [item for item in items if not isinstance(item, Image.Image | Tensor)]:
            raise UsageError(
                "augment must return a PIL image or a preprocessed tensor; "
                f"it returned {type(odd[0]).__name__}."
            )
        tensors = [as_tensor(item, self._backbone.preprocessing) for item in items]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise UsageError("augment returned tensors of different shapes. Resize them to one.")
        return torch.stack(tensors)


class PositionBatches(Batches):
    """For an objective that holds its own tensors: each input is a position among the rows."""

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        return iter(parts)
