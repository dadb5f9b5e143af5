"""`as_data`: whatever a user holds their images in, as `Data`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from xbottleneck.base.checks import check_seed
from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import quote
from xbottleneck.base.seeding import seeded
from xbottleneck.data.classes import ClassesLike
from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.foreign.labels import concept_frame, concept_vectors, joined_labels
from xbottleneck.data.foreign.reading import read_parts
from xbottleneck.data.foreign.rows import Part, parts_of
from xbottleneck.data.load_images import load_images
from xbottleneck.data.review import report_leaks
from xbottleneck.data.schema import Concept, ConceptsLike
from xbottleneck.data.splits import SPLITS, require_split, stratified
from xbottleneck.data.tables.meanings import Meanings
from xbottleneck.data.tables.reading import read_tables
from xbottleneck.data.tables.values import named_columns, read_concepts
from xbottleneck.data.task import ManyLabels, Task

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
    seed: int = 0,
    progress: bool = True,
) -> Data:
    """`Data` from a folder, a torch ``Dataset`` or ``DataLoader``, or a Hugging Face data set.

    Every call that takes data does this itself. Do it first to read the set only once, to see what
    was read, or to settle something with the arguments below.

    Args:
        data: One of those, or a dict of data sets under ``"train"``, ``"val"`` and ``"test"``. An
            item is an input, (input, label), (input, label, concepts), or a dict. Pictures get the
            model's preprocessing; tensors are taken as already preprocessed.
        split: The split that all rows of a single data set belong to. By default it is divided
            70/10/20, as a folder with no splits of its own always is.
        image: For items that are dicts, the field with the input.
        label: The field with the label, or a list of 0/1 fields.
        many_labels: Whether an input can have several labels, if no row shows it.
        classes: The class names in the order of the labels, in place of the data set's own.
        concepts: The fields that are concepts; or the names of the numbers in an item's concepts.
        seed: Seeds the split, and a random transform.
        progress: Show a progress bar on standard error.
    """
    if isinstance(data, Data | str | os.PathLike):
        if any(given is not None for given in (image, label, many_labels, classes, concepts)):
            raise UsageError(
                "image=, label=, many_labels=, classes= and concepts= describe a torch or Hugging "
                "Face data set. For a folder and its table, use xb.load_images."
            )
        return data if isinstance(data, Data) else load_images(data, seed=seed, progress=progress)
    columns = _names_of(concepts)
    with seeded(check_seed(seed)):
        owners, parts = _parts_by_split(data, split)
        inputs, reads, notes = read_parts(parts, image, label, columns, progress)
    names, labels = joined_labels(reads, classes, many_labels)
    if columns and all(columns[0] in one.values for one in reads):
        table = read_tables(concept_frame(reads, columns), Path())
        read = read_concepts(table, named_columns(table, concepts or ()), Meanings(), ask=False)
        schema, values = read.concepts, torch.from_numpy(read.values)
    else:
        schema, values = concept_vectors(reads, concepts)
    paths = getattr(inputs, "paths", None)
    identities = paths or [inputs.stamp(row) for row in range(len(inputs))]
    if owners[0] is None:
        splits = stratified(labels.numpy(), seed, identities)
    else:
        splits = np.repeat(np.array(owners), [one.count for one in reads])
        notes += report_leaks(paths or [f"Row {n}" for n in range(len(inputs))], identities, splits)
    task = ManyLabels() if labels.ndim == 2 else Task()
    return Data(
        inputs, labels, values, schema, names, rows_by_split(splits), notes=notes, task=task
    )


def _names_of(concepts: ConceptsLike | None) -> list[str]:
    if not isinstance(concepts, Iterable):
        return []
    items = [concepts] if isinstance(concepts, str) else concepts
    return [item.name if isinstance(item, Concept) else item for item in items]


def _parts_by_split(data: Any, split: str | None) -> tuple[list[str | None], list[Part]]:
    sets: list[tuple[str | None, Any]]
    if isinstance(data, Mapping):
        sets = [(require_split(n, f"data has the key {quote(n)}"), one) for n, one in data.items()]
        sets.sort(key=lambda pair: SPLITS.index(str(pair[0])))
    elif split is None:
        sets = [(None, data)]
    else:
        sets = [(require_split("test" if split == "all" else split, f"split is {split!r}"), data)]
    pairs = [(name, part) for name, one in sets for part in parts_of(one)]
    pairs = [(name, part) for name, part in pairs if part.indices is None or len(part.indices)]
    if not pairs:
        raise UsageError("The data set has no rows.")
    return [name for name, _ in pairs], [part for _, part in pairs]
