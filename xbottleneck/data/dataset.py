"""The one kind of object that every loader returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import quote, quote_all
from xbottleneck.base.seeding import sample
from xbottleneck.data.inputs import Augment, ImageFiles, Inputs, as_tensor
from xbottleneck.data.schema import Concepts
from xbottleneck.data.splits import SPLITS, split_named
from xbottleneck.data.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Inputs with their classes, concepts and splits. ``len()`` counts all splits.

    Attributes:
        inputs: ``inputs[i]`` is a PIL image, or a tensor for `load_tensors`.
        labels: N class indices; -1 where the class is unknown. With many labels for each input,
            N×C: 1 if present, 0 if not, -1 if unknown.
        concept_values: N×k, from 0 to 1, in the order of ``concepts.slots``; NaN where unknown.
        concepts: The concepts.
        classes: The class names.
        splits: The row indices of each split that has any.
        boxes: Where each object lies, if that is known: N×4, as left, top, right and bottom.
        notes: What a reader of scores on this data should know.
    """

    inputs: Inputs
    labels: Tensor
    concept_values: Tensor
    concepts: Concepts
    classes: list[str]
    splits: Mapping[str, Tensor]
    # Where each (concept, value) first stands in a table, for messages. Classes are under "".
    origins: Mapping[tuple[str, str], str] = field(default_factory=dict)
    boxes: Tensor | None = None
    notes: tuple[str, ...] = ()
    task: Task = field(default_factory=Task)

    def __len__(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.splits.items())
        kind = "labels, any number for each" if self.labels.ndim == 2 else "classes"
        parts = [f"{len(self):,} inputs: {sizes}", f"{len(self.classes):,} {kind}"]
        if self.concepts:
            parts.append(f"{len(self.concepts):,} concepts in {len(self.concepts.slots):,} slots")
        return f"Data({'; '.join(parts)})"

    @property
    def paths(self) -> list[Path] | None:
        """Each row's file, if the inputs are files."""
        return self.inputs.paths if isinstance(self.inputs, ImageFiles) else None

    def rows(self, split: str) -> Tensor:
        """The row indices of ``"train"``, ``"val"``, ``"test"`` or ``"all"``."""
        if split == "all":
            return torch.arange(len(self))
        name = split_named(split)
        if name is None or name not in self.splits:
            raise DataError(
                f"The data has no split {quote(split)}; "
                f"choose from {quote_all([*self.splits, 'all'])}."
            )
        return self.splits[name]

    def is_labelled(self, split: str) -> bool:
        """Whether the split exists, and any of its rows has a class."""
        return split in self.splits and bool(
            self.task.is_known(self.labels[self.splits[split]]).any()
        )

    def dataset(self, model: Any, split: str = "train", augment: Augment | None = None) -> "Rows":
        """A torch data set of (input, label, concept values), preprocessed for a wrapped model."""
        return Rows(self, self.rows(split).tolist(), model.backbone.preprocessing, augment)


@dataclass(frozen=True, eq=False)
class Rows(torch.utils.data.Dataset[tuple[Tensor, Tensor, Tensor]]):
    data: Data
    rows: Sequence[int]
    preprocessing: Any
    augment: Augment | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        row = self.rows[index]
        item = self.data.inputs[row]
        x = as_tensor(self.augment(item) if self.augment else item, self.preprocessing)
        return x, self.data.labels[row], self.data.concept_values[row]


def rows_by_split(names: np.ndarray) -> dict[str, Tensor]:
    found = {split: torch.from_numpy(np.flatnonzero(names == split)) for split in SPLITS}
    return {split: rows for split, rows in found.items() if len(rows)}


def require_data(data: object) -> Data:
    if not isinstance(data, Data):
        raise UsageError(
            "data must come from xb.load_images, xb.load_tensors or xb.datasets; "
            f"got {type(data).__name__}."
        )
    return data


def some_rows(data: Data, split: str, most: int, seed: int) -> Tensor:
    """Up to ``most`` random rows of a split, in the split's own order."""
    rows = require_data(data).rows(split)
    return rows[sample(torch.arange(len(rows)), most, seed).sort().values]


def image_shape(data: Data) -> tuple[int, ...] | None:
    """C×H×W if the inputs are tensors; None for pictures, which any model can resize."""
    shape = data.inputs.tensor_shape
    if shape is not None and len(shape) != 3:
        raise DataError("Maps and reports need images, so inputs must be N×C×H×W.")
    return shape
