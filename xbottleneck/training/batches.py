"""The two things that a stage can train on: cached features, and images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.devices import moved
from xbottleneck.data.dataset import Data
from xbottleneck.training.feeding import Feed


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
        x, labels, concepts = (moved(part, device) for part in (self.x, self.labels, self.concepts))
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
    """An input is a row of each of some tensors, side by side."""

    def __init__(
        self, data: Data, rows: Tensor, size: int, shuffle: bool, features: Sequence[Tensor]
    ) -> None:
        super().__init__(data, rows, size, shuffle)
        self._features = features

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        return (torch.cat([one[positions] for one in self._features], 1) for positions in parts)


class InputBatches(Batches):
    def __init__(self, data: Data, rows: Tensor, size: int, shuffle: bool, feed: Feed) -> None:
        super().__init__(data, rows, size, shuffle)
        self._feed = feed

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        return self._feed.batches([self.rows[positions].tolist() for positions in parts])


class PositionBatches(Batches):
    """For an objective that holds its own tensors: each input is a position among the rows."""

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        return iter(parts)
