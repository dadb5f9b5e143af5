"""Data sets over images on disk."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xbottleneck.base.checks import check_seed
from xbottleneck.base.errors import DataError, UsageError, itemize, warn
from xbottleneck.base.names import printable
from xbottleneck.data.classes import index_labels
from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.images import check_images
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.data.listing import Listing, from_folders, from_table
from xbottleneck.data.relabelling import corrected
from xbottleneck.data.schema import ConceptsLike
from xbottleneck.data.splits import stratified
from xbottleneck.data.tables.corrections import read_corrections
from xbottleneck.data.tables.table import TableLike, read_tables
from xbottleneck.data.task import ManyLabels, Task


def load_images(
    folder: str | os.PathLike[str],
    table: TableLike | Mapping[str, TableLike] | None = None,
    *,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    many_labels: bool = False,
    concepts: ConceptsLike | None = None,
    corrections: TableLike | Sequence[TableLike] | None = None,
    seed: int = 0,
    verify: bool = True,
    progress: bool = True,
) -> Data:
    """A data set over images on disk, labelled by a table or by their folders.

    Args:
        folder: Where the images are, at any depth. With no table, its sub-folders are the classes,
            optionally under ``train``, ``val`` and ``test`` folders.
        table: A CSV, xlsx or Parquet file or a DataFrame, with a row for each image or for each
            class; or a dict of them under ``"train"``, ``"val"`` and ``"test"``.
        image: The column of image paths, where the guess would be ambiguous.
        label: The column of classes, likewise; or a list of 0/1 columns, one for each class.
        many_labels: An image can have several labels. ``label`` is then a list of 0/1 columns, or
            one column with cells such as ``Mass|Nodule``.
        concepts: The concept columns, as a list of names, a dict of name to allowed values (None
            for binary), or ``model.concepts``. By default, every column that looks like one.
        corrections: A table from a report's page, or a list of them, to lay over these labels.
        seed: Seeds the stratified 70/10/20 split that is made when none is given.
        verify: Decode every image now, so that broken ones are listed before any training.
        progress: Show a progress bar on standard error.
    """
    check_seed(seed)
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"folder must be a path; got {type(folder).__name__}.")
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        state = "is a file" if root.exists() else "does not exist"
        raise DataError(f"{folder} {state}. Give the folder that holds the images.")
    if table is not None:
        read = read_tables(table, root)
        if own := read_corrections(read):
            read, image, label = own.table, image or own.image, label or own.label
            many_labels = many_labels or bool(own.label_names)
            concepts = own.concepts if concepts is None else concepts
        finder = ImageFinder(root, read.folders)
        listing = from_table(finder, read, image, label, concepts, many_labels)
    elif image is None and label is None and concepts is None and not many_labels:
        listing = from_folders(ImageFinder(root))
    else:
        raise UsageError("image=, label=, many_labels= and concepts= need a table.")

    paths = listing.paths
    digests, broken = check_images(paths, progress) if verify else ([], [])
    if problems := listing.missing + broken:
        count = "1 image is" if len(problems) == 1 else f"{len(problems):,} images are"
        raise DataError(
            f"{count} missing or broken. Mend or remove each file or row:"
            f"{itemize(listing.missing)}{itemize(broken)}"
        )
    identities: Sequence[Hashable] = digests or paths
    classes, labels = _indexed(listing)
    splits = listing.splits
    if splits is None:
        splits = _split(paths, labels.numpy(), identities, seed)
    notes = report_leaks(paths, identities, splits)
    if corrections is not None:
        # After the split, so that a corrected class moves no test image into training.
        tables: Any = corrections if isinstance(corrections, list | tuple) else [corrections]
        listing = corrected(listing, root, tables)
        classes, labels = _indexed(listing)
    return Data(
        inputs=ImageFiles(paths),
        labels=labels,
        concept_values=torch.from_numpy(listing.values),
        concepts=listing.concepts,
        classes=classes,
        splits=rows_by_split(splits),
        origins=listing.origins,
        notes=notes,
        task=Task() if listing.label_matrix is None else ManyLabels(),
    )


def _indexed(listing: Listing) -> tuple[list[str], torch.Tensor]:
    if listing.label_matrix is None:
        return index_labels(listing.labels)
    return listing.label_names, torch.from_numpy(listing.label_matrix)


def _split(
    paths: list[Path], labels: np.ndarray, identities: Sequence[Hashable], seed: int
) -> np.ndarray:
    """Split in order of path, so that sorting the table does not move test images into training."""
    order = sorted(range(len(paths)), key=lambda row: paths[row].parts)
    splits = np.empty(len(paths), dtype=object)
    splits[order] = stratified(labels[order], seed, [identities[row] for row in order])
    return splits


def report_leaks(
    paths: Sequence[object], identities: Sequence[Hashable], splits: np.ndarray
) -> tuple[str, ...]:
    first: dict[Hashable, int] = {}
    leaks = []
    for row, identity in enumerate(identities):
        earlier = first.setdefault(identity, row)
        if splits[earlier] != splits[row]:
            again = "also" if paths[earlier] == paths[row] else f"a copy, {paths[row]}, is"
            leak = f"{paths[earlier]} is in {splits[earlier]}, and {again} in {splits[row]}."
            leaks.append(printable(leak))
    if not leaks:
        return ()
    note = f"The same image is in two splits ({len(leaks):,} in all), which flatters the scores."
    warn(f"{note} Keep each in one split:{itemize(leaks, 5)}")
    return (note,)
