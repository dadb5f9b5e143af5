"""The one kind of object that every loader returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.setup import DECLARED
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import printable, quote, quote_all
from xbottleneck.base.seeding import sample
from xbottleneck.data import description
from xbottleneck.data.inputs import Augment, ImageFiles, Inputs, as_tensor
from xbottleneck.data.model_labels import ModelLabels
from xbottleneck.data.points import Points
from xbottleneck.data.schema import Concepts
from xbottleneck.data.splits import SPLITS, split_named, stratified
from xbottleneck.data.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Inputs with their classes, concepts and splits. ``len()`` counts all splits.

    ``print(data)`` shows all that was read, and all that was left out.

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
        groups: N numbers, if ``group=`` was given. Rows with one number stay in one split.
        points: Where named places are in some of the images, if that is known.
        model_labels: Which of ``concept_values`` are model-labelled, if any are. See `annotate`.
        roles: What each column of the table was taken for.
        left_out: The files and rows that were passed over, in sentences.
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
    groups: Tensor | None = None
    points: Points | None = None
    model_labels: ModelLabels | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.splits.items())
        kind = "labels, any number for each" if self.labels.ndim == 2 else "classes"
        parts = [f"{len(self):,} inputs: {sizes}", f"{len(self.classes):,} {kind}"]
        if self.concepts:
            parts.append(f"{len(self.concepts):,} concepts in {len(self.concepts.slots):,} slots")
        if self.model_labels is not None:
            parts.append(f"{self.model_labels.used.float().mean():.1%} model-labelled")
        return f"Data({'; '.join(parts)})"

    def to_dict(self) -> dict[str, Any]:
        """The counts that ``print(data)`` shows, ready for JSON."""
        return {
            "splits": {name: len(rows) for name, rows in self.splits.items()},
            "columns": dict(self.roles),
            "classes": description.class_counts(self.classes, self.labels, self.splits),
            "concepts": description.concept_counts(self.concepts, self.concept_values),
            "left_out": list(self.left_out),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        counts, is_model_labelled = self.to_dict(), self.model_labels is not None
        blocks = [
            repr(self),
            self.roles and description.columns_text(self.roles),
            counts["classes"] and description.classes_text(counts["classes"]),
            self.concepts and description.concepts_text(counts["concepts"], is_model_labelled),
            self.points and description.points_text(self.points),
            "\n".join(map(printable, self.left_out + self.notes)),
        ]
        return "\n\n".join(str(block) for block in blocks if block)

    @property
    def person_values(self) -> Tensor:
        """``concept_values`` with NaN for whatever is model-labelled: all that counts as true."""
        if self.model_labels is None:
            return self.concept_values
        return self.concept_values.masked_fill(self.model_labels.used, torch.nan)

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
        exists = split == "all" or split_named(split) in self.splits
        return exists and bool(self.task.is_known(self.labels[self.rows(split)]).any())

    def read_by(self, backbone: Backbone) -> "Data":
        """The same data, with its files decoded as a model's are."""
        if not isinstance(self.inputs, ImageFiles):
            return self
        files = self.inputs.decoded(backbone.decoding)
        is_stated = files.stated.bit_depth or backbone.origins["bit_depth"] == DECLARED
        if not is_stated and 8 < (depth := files.decoding.bit_depth or 16) < (files.bit_depth or 0):
            raise DataError(
                f"The model was set up on images of {depth} bits, but these use {files.bit_depth}, "
                "so their bright parts would be lost. Say how to read them with bit_depth=."
            )
        return replace(self, inputs=files)

    def dataset(self, model: Any, split: str = "train", augment: Augment | None = None) -> "Rows":
        """A torch data set of (input, label, concept values), preprocessed for a wrapped model."""
        return Rows(
            self.read_by(model.backbone),
            self.rows(split).tolist(),
            model.backbone.preprocessing,
            augment,
        )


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


def training_rows(data: Data, seed: int) -> tuple[Tensor, Tensor]:
    """Training and validation rows. If the data has none of the latter, a tenth is held out.

    Validation rows with no class count as none, unless the training rows have no class either.
    """
    train = data.rows("train")
    if data.is_labelled("val") or ("val" in data.splits and not data.is_labelled("train")):
        return train, data.rows("val")
    groups = None if data.groups is None else data.groups[train].tolist()
    held = torch.from_numpy(stratified(data.labels[train].numpy(), seed, groups, test=0.0) == "val")
    return train[~held], train[held]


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
