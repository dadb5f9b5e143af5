"""The two things that a stage can train on: cached features, and images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Augment, as_tensor
from xbottleneck.errors import UsageError

Batch = tuple[Tensor, Tensor, Tensor]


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
        for positions in order.tensor_split(self._count):
            rows = self.rows[positions]
            yield self.inputs(positions), self.data.labels[rows], self.data.concept_values[rows]

    @abstractmethod
    def inputs(self, positions: Tensor) -> Tensor: ...


class FeatureBatches(Batches):
    def __init__(
        self, data: Data, rows: Tensor, size: int, shuffle: bool, features: Tensor
    ) -> None:
        super().__init__(data, rows, size, shuffle)
        self._features = features

    def inputs(self, positions: Tensor) -> Tensor:
        return self._features[positions]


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

    def inputs(self, positions: Tensor) -> Tensor:
        rows, preprocessing = self.rows[positions].tolist(), self._backbone.preprocessing
        if self._augment is None:
            return self._backbone.arrange(self.data.inputs.batch(rows, preprocessing))
        items = [self._augment(self.data.inputs[row]) for row in rows]
        if odd := [item for item in items if not isinstance(item, Image.Image | Tensor)]:
            raise UsageError(
                "augment must return a PIL image or a preprocessed tensor; "
                f"it returned {type(odd[0]).__name__}."
            )
        tensors = [as_tensor(item, preprocessing) for item in items]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise UsageError("augment returned tensors of different shapes. Resize them to one.")
        return self._backbone.arrange(torch.stack(tensors))


class PositionBatches(Batches):
    """For an objective that holds its own tensors: each input is a position among the rows."""

    def inputs(self, positions: Tensor) -> Tensor:
        return positions
