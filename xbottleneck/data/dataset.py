"""`Data`, which every loader returns, and the summary that it prints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import and_more, key, printable, quote, quote_all, table_text
from xbottleneck.data.images import image_size, unturned
from xbottleneck.data.inputs import Augment, ImageFiles, Inputs, as_tensor, require_box
from xbottleneck.data.schema import Concepts, SlotLayout, positions
from xbottleneck.data.splits import SPLITS, split_named, stratified
from xbottleneck.models import Backbone, Pipeline
from xbottleneck.models.declaration import DECLARED
from xbottleneck.models.task import Task, are_unnamed
from xbottleneck.models.wrapped import as_model

# The points of each (image, place). An empty list means that the place is not visible.
Clicks: TypeAlias = dict[tuple[Path, str], list[tuple[float, float]]]

_MOST_ROWS, _MOST_IN_A_CELL = 60, 12


@dataclass(frozen=True, eq=False)
class ModelLabels:
    """Concept labels from an annotator model. Each tensor is N×k, in the data's slot order.

    Attributes:
        values: The annotator's labels, even where a person gave one. NaN if it gave none.
        used: True where ``concept_values`` holds the annotator's label, because no person gave one.
        control: The annotator's scores for meaningless words. NaN if it was not asked.
    """

    values: Tensor
    used: Tensor
    control: Tensor


def lay_under(given: Tensor, values: Tensor, control: Tensor) -> tuple[Tensor, ModelLabels | None]:
    """Fill the gaps in a person's N×k labels with a model's, and record which were filled."""
    if values.isnan().all():
        return given, None
    used = given.isnan() & ~values.isnan()
    return torch.where(used, values, given), ModelLabels(values, used, control)


@dataclass(frozen=True, eq=False)
class Points:
    """M annotated points, such as birds' beaks. A region has several points in one image.

    Attributes:
        places: The names of the places.
        rows: Each point's row in the data.
        indices: Each point's index in ``places``.
        xy: M×2, in the pixels of the original, upright image. NaN where the place is not visible.
    """

    places: list[str]
    rows: Tensor
    indices: Tensor
    xy: Tensor

    @classmethod
    def of(cls, clicks: Clicks, paths: Sequence[Path]) -> Self:
        position = {path: row for row, path in enumerate(paths)}
        names = {key(place): place for _, place in reversed(clicks)}
        places = list(dict.fromkeys(names[key(place)] for _, place in clicks))
        found = []
        for (path, place), points in clicks.items():
            if path not in position:
                raise DataError(f"There are points on {path}, which is not in the data.")
            _check_inside(path, place, points)
            start = position[path], places.index(names[key(place)])
            found += [(*start, *point) for point in points or [(torch.nan, torch.nan)]]
        table = torch.tensor(found, dtype=torch.float64)
        xy = table[:, 2:].float()
        if len(seen := xy[~xy.isnan()]) and seen.max() <= 1:
            raise DataError("The points all lie from 0 to 1, but they must be in pixels.")
        return cls(places, table[:, 0].long(), table[:, 1].long(), xy)

    def on_inputs(self, inputs: Inputs, preprocessing: Pipeline) -> Tensor:
        """M×2 positions on the model's input, from 0 to 1. Cropped points fall outside that."""
        rows, xy = self.rows.tolist(), self.xy
        boxes = {row: require_box(inputs, row, preprocessing) for row in set(rows)}
        if isinstance(inputs, ImageFiles) and inputs.decoding.mode == "pillow":
            points = zip(rows, xy.tolist(), strict=True)
            xy = torch.tensor([unturned(inputs.paths[row], *at) for row, at in points]).view(-1, 2)
        box = torch.tensor([boxes[row] for row in rows]).view(-1, 4)
        return (xy - box[:, :2]) / (box[:, 2:] - box[:, :2])

    def indices_among(self, places: Sequence[str]) -> Tensor:
        """Each point's index in another list of places, or -1."""
        return torch.tensor(positions(self.places, places))[self.indices]

    def within(self, rows: Tensor) -> Self:
        """The points in the given rows."""
        kept = torch.isin(self.rows, rows)
        return type(self)(self.places, self.rows[kept], self.indices[kept], self.xy[kept])


def _check_inside(path: Path, place: str, points: list[tuple[float, float]]) -> None:
    width, height = image_size(path)
    for x, y in points:
        if not (0 <= x <= width and 0 <= y <= height):
            raise DataError(
                f"The point ({x:g}, {y:g}) for {quote(place)} is outside {path}, which is "
                f"{width}×{height}. Points are in the pixels of the original, upright image."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Inputs with their classes, concepts and splits. ``len()`` counts all splits.

    ``print(data)`` shows all that was read, and all that was left out.

    Attributes:
        inputs: ``inputs[i]`` is a PIL image, or a tensor for `load_tensors`.
        labels: N class indices, with -1 where the class is unknown. Multi-label data has N×C
            values: 1 if present, 0 if absent, -1 if unknown.
        concept_values: N×k, from 0 to 1, in the order of ``concepts.slots``; NaN where unknown.
        concepts: The concepts.
        classes: The class names.
        splits: The row indices of each split that has any.
        boxes: Where each object lies, if that is known: N×4, as left, top, right and bottom.
        notes: Caveats for any score on this data, such as an image that is in two splits.
        groups: A group id for each row, if there are groups. Each group stays in one split.
        points: Where named places are in some of the images, if that is known.
        model_labels: Which of ``concept_values`` are model-labelled, if any are. See `annotate`.
        roles: The role of each table column, such as "image", "class" or "concept".
        columns: The table's other columns, such as the hospital, as pandas categoricals.
        left_out: Sentences that describe the files and rows that were skipped.
        has_own_splits: Whether its folders or its table gave the splits.
    """

    inputs: Inputs
    labels: Tensor
    concept_values: Tensor
    concepts: Concepts
    classes: list[str]
    splits: Mapping[str, Tensor]
    # Where each (concept, value) first appears in a table, for messages. Classes are under "".
    origins: Mapping[tuple[str, str], str] = field(default_factory=dict)
    boxes: Tensor | None = None
    notes: tuple[str, ...] = ()
    task: Task = field(default_factory=Task)
    groups: Tensor | None = None
    points: Points | None = None
    model_labels: ModelLabels | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    columns: Mapping[str, pd.Categorical] = field(default_factory=dict)
    has_own_splits: bool = False

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def units(self) -> Tensor:
        """An id for each row. Dependent rows, such as one patient's images, share an id."""
        return torch.arange(len(self)) if self.groups is None else self.groups

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.splits.items())
        kind = "labels (multi-label)" if self.task.many_labels else "classes"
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
            "classes": _class_counts(self),
            "concepts": _concept_counts(self),
            "left_out": list(self.left_out),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        counts, is_model_labelled = self.to_dict(), self.model_labels is not None
        blocks = [
            repr(self),
            self.roles and _columns_text(self.roles),
            counts["classes"] and _classes_text(counts["classes"]),
            self.concepts and _concepts_text(counts["concepts"], is_model_labelled),
            self.points and _points_text(self.points),
            "\n".join(map(printable, self.left_out + self.notes)),
        ]
        return "\n\n".join(str(block) for block in blocks if block)

    @property
    def person_values(self) -> Tensor:
        """The ground truth: ``concept_values``, with NaN in place of model-labelled values."""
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
        """The same data, with its image files decoded as the model expects."""
        if self.inputs.tensor_shape is None:
            backbone.require_images()
        if not isinstance(self.inputs, ImageFiles):
            return self
        files = self.inputs.decoded(backbone.decoding)
        is_stated = files.stated.bit_depth or backbone.origins["bit_depth"] == DECLARED
        if not is_stated and 8 < (depth := files.decoding.bit_depth or 16) < (files.bit_depth or 0):
            raise DataError(
                f"The model expects images of {depth} bits, but these use {files.bit_depth}, so "
                "their bright parts would be clipped. Say how to read them with bit_depth=."
            )
        return replace(self, inputs=files)

    def dataset(self, model: Any, split: str = "train", augment: Augment | None = None) -> "Rows":
        """A torch data set of (input, label, concept values), preprocessed for a wrapped model."""
        model = as_model(model)
        concepts = getattr(model, "concepts", None) or self.concepts
        orders = {
            "concepts": (self.concepts.slots, [] if concepts.is_unnamed else concepts.slots),
            "classes": (self.classes, [] if are_unnamed(model.classes) else model.classes),
        }
        for name, (ours, theirs) in orders.items():
            found = positions(ours[: len(theirs)], theirs)
            if any(other not in (own, -1) for own, other in enumerate(found)):
                raise DataError(
                    f"The data has its {name} in the order {quote_all(ours)}, but the model has "
                    f"{quote_all(theirs)}. Wrap with data.concepts and classes=data.classes."
                )
        data, backbone = self.read_by(model.backbone), model.backbone
        backbone.makes_tensors |= self.inputs.tensor_shape is None
        return Rows(data, self.rows(split).tolist(), backbone.preprocessing, augment)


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
    """Training and validation rows. With no validation split, a tenth of training is held out.

    An unlabelled validation split is ignored, unless the training split is unlabelled too.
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
    """C×H×W if the inputs are tensors. None for PIL images, which any model can resize."""
    shape = data.inputs.tensor_shape
    if shape is not None and len(shape) != 3:
        raise DataError("Maps and reports need images, so inputs must be N×C×H×W.")
    return shape


def _table(rows: list[list[str]], right: Sequence[int] = ()) -> str:
    rest = len(rows) - 1 - _MOST_ROWS
    shown = [list(map(printable, row)) for row in rows[: _MOST_ROWS + 1]]
    return table_text(shown, right) + and_more(rest)


def _cell(parts: Sequence[str]) -> str:
    rest = len(parts) - _MOST_IN_A_CELL
    return ", ".join(parts[:_MOST_IN_A_CELL]) + (f" and {rest:,} more" if rest > 0 else "")


def _columns_text(roles: Mapping[str, str]) -> str:
    by_role = defaultdict(list)
    for column, role in roles.items():
        by_role[role].append(column)
    return _table([["taken as", "columns"], *([r, _cell(names)] for r, names in by_role.items())])


def _tally(indices: Tensor, count: int) -> list[int]:
    """How often each of ``count`` indices occurs, followed by how often -1 does."""
    return (indices + 1).bincount(minlength=count + 1).roll(-1).tolist()


def _class_counts(data: Data) -> dict[str, dict[str, int]]:
    """The number of images of each class in each split. Unlabelled images come last."""
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for split, rows in data.splits.items():
        labels = data.labels[rows]
        if data.task.many_labels:
            totals = [*(labels == 1).sum(0).tolist(), int((~data.task.is_known(labels)).sum())]
        else:
            totals = _tally(labels, len(data.classes))
        for name, total in zip([*data.classes, "(no label)"], totals, strict=True):
            counts[name][split] = total
    return {name: own for name, own in counts.items() if name in data.classes or any(own.values())}


def _classes_text(counts: Mapping[str, Mapping[str, int]]) -> str:
    splits = list(next(iter(counts.values())))
    rows = [[name, *(f"{count:,}" for count in own.values())] for name, own in counts.items()]
    return _table([["class", *splits], *rows], range(1, len(splits) + 1))


def _concept_counts(data: Data) -> dict[str, dict[str, int]]:
    """The number of images with each concept value. A soft label counts as its likeliest value."""
    indices = SlotLayout(data.concepts).indices(data.concept_values).T
    return {
        c.name: dict(zip([*c.choices, "(unknown)"], _tally(own, len(c.choices)), strict=True))
        for c, own in zip(data.concepts, indices, strict=True)
    }


def _concepts_text(counts: Mapping[str, Mapping[str, int]], is_model_labelled: bool) -> str:
    rows = [["concept", "unknown", "values" + ", model-labelled too" * is_model_labelled]]
    for name, own in counts.items():
        *values, (_, unknown) = own.items()
        rows.append([name, f"{unknown:,}", _cell([f"{v} ({count:,})" for v, count in values])])
    return _table(rows, [1])


def _points_text(points: Points) -> str:
    rows = [["place", "images with points", "not seen"]]
    for at, place in enumerate(points.places):
        own, hidden = points.indices == at, points.xy[:, 0].isnan()
        sizes = (len(torch.unique(points.rows[own & kind])) for kind in (~hidden, hidden))
        rows.append([place, *(f"{size:,}" for size in sizes)])
    return _table(rows, [1, 2])
