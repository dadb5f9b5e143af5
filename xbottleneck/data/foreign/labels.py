"""The labels and concepts of several data sets, joined by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, warn
from xbottleneck.data.classes import ClassesLike, class_names
from xbottleneck.data.foreign.items import label_names
from xbottleneck.data.foreign.reading import Read
from xbottleneck.data.load_tensors import read_concept_values, read_labels
from xbottleneck.data.schema import Concepts, ConceptsLike
from xbottleneck.data.task import UNKNOWN_CLASS


def joined_labels(
    reads: Sequence[Read], classes: ClassesLike | None, many: bool | None
) -> tuple[list[str], Tensor]:
    labelled = [read for read in reads if read.keys.labels]
    count = sum(read.count for read in labelled)
    own = [_names(read) for read in labelled]
    known = [name for names in own if names for name in names]
    names = class_names(classes) if classes is not None else list(dict.fromkeys(known)) or None
    if not labelled:
        return read_labels(None, names, sum(read.count for read in reads), many)
    values: list[Any] = []
    for read, theirs in zip(labelled, own, strict=True):
        cells = [read.values[name] for name in read.keys.labels]
        column = cells[0] if len(cells) == 1 else list(zip(*cells, strict=True))
        if (
            names
            and hasattr(read.part.features.get(str(read.keys.labels[0])), "feature")
            and theirs
        ):
            many, column = True, [_multi_hot(indices, len(names)) for indices in column]
        elif classes is None and theirs and theirs != names:
            # Each ImageFolder numbers the classes that it has, and a split may lack some.
            column = _renumbered(column, theirs, names or [])
        values += column
    names, labels = read_labels(values, names, count, many)
    if labels.ndim == 1 and set(labels.tolist()) == {UNKNOWN_CLASS, 1}:
        raise DataError(
            "The labels are -1 and 1, but -1 means unknown, which leaves one class. If it is a "
            "class, number it 0."
        )
    has_label = torch.tensor([bool(read.keys.labels) for read in reads for _ in range(read.count)])
    joined = torch.full((len(has_label), *labels.shape[1:]), UNKNOWN_CLASS)
    joined[has_label] = labels
    return names, joined


def _names(read: Read) -> list[str] | None:
    if len(read.keys.labels) > 1:
        return list(map(str, read.keys.labels))
    features, name = read.part.features, read.keys.labels[0]
    # A transform for transformers' Trainer renames "label" to "labels".
    column = "label" if name == "labels" and name not in features else str(name)
    if not (names := label_names(features.get(column))):
        return read.part.classes
    # The names are those of the stored labels, which a transform may have changed.
    is_hugging_face = hasattr(read.part.dataset, "with_format")
    stored = read.part.stored_labels(column) if is_hugging_face else None
    return names if stored in (None, read.values[name]) else None


def _multi_hot(indices: Sequence[int] | None, count: int) -> np.ndarray:
    if indices is None:
        return np.full(count, UNKNOWN_CLASS)
    return np.isin(np.arange(count), indices).astype(int)


def _renumbered(column: Sequence[Any], theirs: list[str], names: list[str]) -> list[int]:
    own = read_labels(column, theirs, len(column), None)[1]
    if own.ndim > 1:
        raise DataError("The data sets name their labels differently. Give all the same classes.")
    position = {name: index for index, name in enumerate(names)}
    return torch.tensor([*map(position.get, theirs), UNKNOWN_CLASS])[own].tolist()


def concept_vectors(reads: Sequence[Read], names: ConceptsLike | None) -> tuple[Concepts, Tensor]:
    """From each item's third part, or its field "concepts"."""
    count = sum(read.count for read in reads)
    given = [None if r.keys.concepts is None else r.values[r.keys.concepts] for r in reads]
    if (some := next((rows for rows in given if rows), None)) is None:
        return read_concept_values(None, names, count)
    unknown = [np.nan] * len(some[0])
    rows = [x for read, xs in zip(reads, given, strict=True) for x in xs or [unknown] * read.count]
    try:
        return read_concept_values(rows, names, count)
    except DataError as error:
        if names is not None:
            raise
        warn(f"Each item has a third part, which is left out as it is not concepts. {error}")
        return read_concept_values(None, None, count)


def concept_frame(reads: Sequence[Read], columns: Sequence[str]) -> pd.DataFrame:
    """Named fields as a table, with a ``ClassLabel``'s names in place of its numbers."""
    table: dict[str, list[Any]] = {name: [] for name in columns}
    for read in reads:
        for name, cells in table.items():
            words = dict(enumerate(label_names(read.part.features.get(name)) or ()))
            cells += map(words.get, read.values[name]) if words else read.values[name]
    # With a named index, a row in which all is unknown does not pass for an empty line.
    return pd.DataFrame(table).rename_axis("(row)")
