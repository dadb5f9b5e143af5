"""Data sets over images on disk."""

import dataclasses
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xbottleneck.backbone.decoding import Decoding
from xbottleneck.base.checks import check_seed
from xbottleneck.base.errors import DataError, UsageError, itemize
from xbottleneck.data.classes import index_labels
from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.exported import read_exported
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.from_table import Columns, from_table
from xbottleneck.data.images import check_images
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.data.listing import Listing, from_folders
from xbottleneck.data.model_labels import lay_under
from xbottleneck.data.points import Points
from xbottleneck.data.relabelling import corrected, from_own_table
from xbottleneck.data.repeats import merge_repeats
from xbottleneck.data.review import is_subject, report_leaks, review
from xbottleneck.data.schema import ConceptsLike
from xbottleneck.data.splits import joined_groups, stratified
from xbottleneck.data.tables.corrections import read_corrections
from xbottleneck.data.tables.long_form import pivoted
from xbottleneck.data.tables.meanings import Meaning, Meanings
from xbottleneck.data.tables.points import read_points
from xbottleneck.data.tables.reading import TableLike, read_tables
from xbottleneck.data.task import task_of


def load_images(
    folder: str | os.PathLike[str],
    table: TableLike | Mapping[str, TableLike] | None = None,
    *,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    many_labels: bool | None = None,
    concepts: ConceptsLike | None = None,
    group: str | None = None,
    blank: Meaning = None,
    minus_one: Meaning = None,
    unknown: Collection[str] | None = None,
    points: TableLike | None = None,
    corrections: TableLike | Sequence[TableLike] | None = None,
    decoding: str | None = None,
    bit_depth: int | None = None,
    seed: int = 0,
    verify: bool = True,
    progress: bool = True,
) -> Data:
    """A data set over images on disk, labelled by a table or by their folders.

    Args:
        folder: Where the images are, at any depth. With no table, its sub-folders are the classes,
            optionally under ``train``, ``val`` and ``test`` folders. Roboflow's ``_classes.csv``
            and Hugging Face's ``metadata.csv`` are found without being named.
        table: A CSV, xlsx, Parquet or JSON file or a DataFrame, with a row for each image or for
            each class; or a dict of them under ``"train"``, ``"val"`` and ``"test"``.
        image: The column of image paths, where the guess would be ambiguous.
        label: The column of classes, likewise; or a list of 0/1 columns, one for each class.
        many_labels: An image can have several labels. ``label`` is then a list of 0/1 columns, or
            one column with cells such as ``Mass|Nodule``.
        concepts: The concept columns, as a list of names, a dict of name to allowed values (None
            for binary), or ``model.concepts``. By default, every column that looks like one.
        group: A column, such as the patient. Rows with one value of it stay in one split. By
            default, columns named like a patient's or a lesion's id; ``""`` for none.
        blank: What an empty cell of a yes/no column means: ``"no"`` or ``"unknown"``; or a dict of
            those by column.
        minus_one: What -1 means: ``"no"``, ``"yes"``, ``"unknown"`` or ``"value"``; or such a dict.
        unknown: The words that mean unknown, in place of NA, ? and the like.
        points: A table of ``image``, ``place``, ``x`` and ``y``, in the original image's pixels.
        corrections: A table from the report or the labelling page, or a list of them, to lay over
            these labels.
        decoding: ``"viewer"`` turns images by their EXIF tag and lays transparency on white;
            ``"pillow"`` ignores both, as ``ImageFolder`` does. By default, as the model needs.
        bit_depth: How many bits of 16-bit files are in use, such as 12. By default the model's, or
            else the fewest that hold every value.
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
    said = Columns(image, label, many_labels, concepts, group, Meanings(blank, minus_one))
    stated = Decoding(decoding, bit_depth)
    listing, is_ours = _listing(root, table, said, unknown)
    paths = listing.paths
    digests, broken, facts = check_images(paths, progress) if verify else ([], [], [])
    if problems := listing.missing + broken:
        count = "1 image is" if len(problems) == 1 else f"{len(problems):,} images are"
        raise DataError(
            f"{count} missing or broken. Mend or remove each file or row:"
            f"{itemize(listing.missing)}{itemize(broken)}"
        )
    identities: Sequence[Hashable] = digests or paths
    groups = _groups(listing, identities, group)
    splits = listing.splits
    if splits is None:
        splits = _split(listing, identities if groups is None else groups.tolist(), seed)
    if points is not None:
        read = read_tables(points, root)
        listing.clicks |= read_points(read, ImageFinder(root, read.folders))
    if corrections is not None:
        # After the split, so that a corrected class moves no test image into training.
        tables: Any = corrections if isinstance(corrections, list | tuple) else [corrections]
        listing = corrected(listing, root, tables)
    classes, labels = _indexed(listing)
    values, model_labels = torch.from_numpy(listing.values), None
    if listing.model_values is not None and listing.control_values is not None:
        guesses = map(torch.from_numpy, (listing.model_values, listing.control_values))
        values, model_labels = lay_under(values, *guesses)
    data = Data(
        inputs=ImageFiles(paths, digests, facts, stated, root),
        labels=labels,
        concept_values=values,
        concepts=listing.concepts,
        classes=classes,
        splits=rows_by_split(splits),
        origins=listing.origins,
        task=task_of(listing.label_matrix is not None),
        groups=None if groups is None else torch.from_numpy(groups),
        points=Points.of(listing.clicks, paths) if listing.clicks else None,
        model_labels=model_labels,
        roles=listing.roles,
        left_out=tuple(listing.left_out),
    )
    notes = report_leaks(paths, identities, splits) + review(data, listing, splits, is_ours)
    return dataclasses.replace(data, notes=notes)


def _listing(
    root: Path, table: Any, said: Columns, unknown: Collection[str] | None
) -> tuple[Listing, bool]:
    """The listing, and whether it comes from a table that we wrote."""
    finder = ImageFinder(root)
    if table is not None:
        read = read_tables(table, root, unknown)
        finder = ImageFinder(root, read.folders)
    elif exported := read_exported(finder, said, unknown):
        read, said = exported
    elif dataclasses.replace(said, many_labels=said.many_labels or None) != Columns():
        raise UsageError("image=, label=, concepts= and the like describe a table. Give one.")
    else:
        return from_folders(finder), False
    own = read_corrections(read)
    read = own.table if own else pivoted(read)
    listing = from_own_table(finder, own, said) if own else from_table(finder, read, said)
    return (listing if listing.missing else merge_repeats(listing, read)), own is not None


def _groups(listing: Listing, identities: Sequence[Hashable], group: str | None) -> Any:
    """A number for each row, shared by those of one patient or the like; None if there are none."""
    kept = {
        name: ids
        for name, ids in listing.subjects.items()
        if group or (group is None and is_subject(name, ids))
    }
    listing.roles |= dict.fromkeys(kept, "group")
    return joined_groups(identities, *kept.values()) if kept else None


def _indexed(listing: Listing) -> tuple[list[str], torch.Tensor]:
    if listing.label_matrix is None:
        return index_labels(listing.labels, listing.label_names)
    return listing.label_names, torch.from_numpy(listing.label_matrix)


def _split(listing: Listing, identities: Sequence[Hashable], seed: int) -> np.ndarray:
    """Split in order of path, so that sorting the table does not move test images into training."""
    paths, labels = listing.paths, _indexed(listing)[1].numpy()
    order = sorted(range(len(paths)), key=lambda row: paths[row].parts)
    splits = np.empty(len(paths), dtype=object)
    splits[order] = stratified(labels[order], seed, [identities[row] for row in order])
    return splits
