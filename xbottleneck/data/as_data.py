"""`as_data`: convert a folder, a torch data set or a Hugging Face data set to `Data`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from xbottleneck.base.errors import DataError, UsageError, check_seed, warn
from xbottleneck.base.seeding import seeded
from xbottleneck.data.dataset import Data, Rows, rows_by_split
from xbottleneck.data.foreign.items import Order, is_vector, label_names, require_usual_order
from xbottleneck.data.foreign.parts import Part, parts_of
from xbottleneck.data.foreign.reading import Read, read_parts
from xbottleneck.data.load_images import load_images, report_leaks
from xbottleneck.data.load_tensors import read_concept_values, read_labels
from xbottleneck.data.schema import Concept, Concepts, ConceptsLike, positions
from xbottleneck.data.splits import by_split, require_split, stratified
from xbottleneck.data.tables.nested import flattened
from xbottleneck.data.tables.reading import read_tables
from xbottleneck.data.tables.values import Meanings, named_columns, read_concepts
from xbottleneck.models.task import UNKNOWN_CLASS, ClassesLike, Task, class_names, task_of

_OneSet: TypeAlias = Dataset[Any] | DataLoader[Any] | Iterable[Any]
DataLike: TypeAlias = Data | str | os.PathLike[str] | _OneSet | Mapping[str, _OneSet]


def as_data(
    data: DataLike,
    split: str | None = None,
    *,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    many_labels: bool | None = None,
    classes: ClassesLike | None = None,
    concepts: ConceptsLike | None = None,
    order: Order | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Data:
    """Load a folder, a torch ``Dataset`` or ``DataLoader``, or a Hugging Face data set.

    Every function that takes data calls this. Call it yourself to read the data set only once, to
    see what was read, or to resolve an ambiguity with the arguments below.

    Args:
        data: A folder, a data set, or a dict of data sets under ``"train"``, ``"val"`` and
            ``"test"``. An item is an input, (input, label), (input, label, concepts), or a dict.
            Images get the model's preprocessing. Tensors count as already preprocessed.
        split: The split that all rows of a single data set belong to. By default it is divided
            70/10/20, as a folder with no splits of its own always is.
        image: For items that are dicts, the field with the input.
        label: The field with the label, or a list of 0/1 fields.
        many_labels: Whether the task is multi-label. Needed only if no row has several labels.
        classes: The class names in the order of the labels, in place of the data set's own.
        concepts: The fields that hold concepts, or the names of an item's concept values.
        order: For items that are tuples, what each part is: ``"input"``, ``"label"``,
            ``"concepts"``, or None to leave it out.
        seed: Seeds the split.
        progress: Show a progress bar on standard error.
    """
    if isinstance(data, Data | str | os.PathLike):
        if any(one is not None for one in (image, label, many_labels, classes, concepts, order)):
            raise UsageError(
                "image=, label=, many_labels=, classes=, concepts= and order= describe a torch or "
                "Hugging Face data set. For a folder and its table, use xb.load_images."
            )
        return data if isinstance(data, Data) else load_images(data, seed=seed, progress=progress)
    columns = _names_of(concepts)
    with seeded(check_seed(seed)):
        owners, parts = _parts_by_split(data, split)
        inputs, reads = read_parts(parts, image, label, columns, order, progress)
    for one in reads:
        if order is None and one.keys.labels == [1] and not isinstance(one.part.dataset, Rows):
            listed = one.part.classes if classes is None else class_names(classes)
            counts = len(listed or ()), len(Concepts(concepts or ()).slots)
            require_usual_order(one.values, one.part.indices, *counts, many_labels)
    names, labels = _joined_labels(reads, classes, many_labels)
    if columns and all(columns[0] in one.values for one in reads):
        table = flattened(read_tables(_concept_frame(reads, columns), Path()))
        read = read_concepts(table, named_columns(table, concepts or ()), Meanings(), ask=False)
        schema, values = read.concepts, torch.from_numpy(read.values)
    else:
        schema, values = _concept_vectors(reads, concepts, order is not None)
    paths = getattr(inputs, "paths", None)
    identities = paths or [inputs.stamp(row) for row in range(len(inputs))]
    notes: tuple[str, ...] = ()
    if owners[0] is None:
        splits = stratified(labels.numpy(), seed, identities)
    else:
        splits = np.repeat(np.array(owners), [one.count for one in reads])
        notes = report_leaks(paths or [f"Row {n}" for n in range(len(inputs))], identities, splits)
    rows, task = rows_by_split(splits), task_of(labels.ndim == 2)
    return Data(inputs, labels, values, schema, names, rows, notes=notes, task=task)


def _names_of(concepts: ConceptsLike | None) -> list[str]:
    if not isinstance(concepts, Iterable):
        return []
    items = [concepts] if isinstance(concepts, str) else concepts
    return [item.name if isinstance(item, Concept) else item for item in items]


def _parts_by_split(data: Any, split: str | None) -> tuple[list[str | None], list[Part]]:
    sets: Sequence[tuple[str | None, Any]] = [(None, data)]
    if isinstance(data, Mapping):
        sets = by_split(data, "data")
    elif split is not None:
        sets = [(require_split("test" if split == "all" else split, f"split is {split!r}"), data)]
    pairs = [(name, part) for name, one in sets for part in parts_of(one)]
    pairs = [(name, part) for name, part in pairs if part.indices is None or len(part.indices)]
    if not pairs:
        raise UsageError("The data set has no rows.")
    stand_ins: dict[int, Any] = {}
    return [name for name, _ in pairs], [replace(part, stand_ins=stand_ins) for _, part in pairs]


def _joined_labels(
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
        holds_lists = hasattr(read.part.features.get(str(read.keys.labels[0])), "feature")
        if names and theirs and holds_lists:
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
    return Task().renumbered(own, positions(theirs, names), len(names)).tolist()


def _concept_vectors(
    reads: Sequence[Read], names: ConceptsLike | None, is_stated: bool
) -> tuple[Concepts, Tensor]:
    """Read concepts from a position in each tuple, or from the field "concepts".

    Args:
        is_stated: Whether the user gave that position with ``order=``.
    """
    count = sum(read.count for read in reads)
    given = [None if r.keys.concepts is None else r.values[r.keys.concepts] for r in reads]
    if (some := next((rows for rows in given if rows), None)) is None:
        return read_concept_values(None, names, count)
    unknown = np.full(np.shape(some[0]), np.nan).tolist()
    rows = [x for read, xs in zip(reads, given, strict=True) for x in xs or [unknown] * read.count]
    try:
        return read_concept_values(rows if is_vector(unknown) else np.c_[rows], names, count)
    except DataError as error:
        if names is not None or is_stated:
            raise
        warn(f"The third part of each item is left out, as it is not concepts. {error}")
        return read_concept_values(None, None, count)


def _concept_frame(reads: Sequence[Read], columns: Sequence[str]) -> pd.DataFrame:
    """Named fields as a table, with a ``ClassLabel``'s names in place of its numbers."""
    table: dict[str, list[Any]] = {name: [] for name in columns}
    for read in reads:
        for name, cells in table.items():
            words = dict(enumerate(label_names(read.part.features.get(name)) or ()))
            cells += map(words.get, read.values[name]) if words else read.values[name]
    # With a named index, a row of unknown values is not dropped as an empty line.
    return pd.DataFrame(table).rename_axis("(row)")
