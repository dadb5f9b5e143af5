"""`load_images`: load images from disk, split them, and warn of leaks and unusable labels."""

import os
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from xbottleneck.base.errors import DataError, UsageError, check_seed, itemize, warn
from xbottleneck.base.text import as_truth, key, printable, quote, quote_all
from xbottleneck.data.corrections import corrected, from_own_table, read_corrections, read_points
from xbottleneck.data.dataset import Data, Points, lay_under, rows_by_split
from xbottleneck.data.duplicates import near_duplicates
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.images import check_images
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.data.listing import (
    Listing,
    from_folders,
    from_table,
    merge_repeats,
    widened,
    with_classes,
)
from xbottleneck.data.masks import checked_values
from xbottleneck.data.schema import ConceptsLike, SlotLayout
from xbottleneck.data.splits import (
    first_rows,
    joined_groups,
    kept_together,
    split_named,
    stratified,
)
from xbottleneck.data.tables.formats import read_text
from xbottleneck.data.tables.nested import flattened
from xbottleneck.data.tables.reading import TableLike, read_tables
from xbottleneck.data.tables.roles import LABEL_NAMES, OTHER_LABEL_NAMES, names_a_case, one_to_one
from xbottleneck.data.tables.table import Table
from xbottleneck.data.tables.values import Meaning, Meanings, TableSpec
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.models.task import ClassesLike, class_names, index_labels

_ROBOFLOW = "_classes.csv"
# The tables that other tools export, each with the name of its image column.
_TABLES = {_ROBOFLOW: "filename", "metadata.csv": "file_name", "metadata.jsonl": "file_name"}

# In fewer rows than this, a column may be constant, or match the class, by chance.
_LEAST_ROWS = 12
_LEAST_SUBJECTS = 5


def load_images(
    folder: str | os.PathLike[str],
    table: TableLike | Mapping[str, TableLike] | None = None,
    *,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    many_labels: bool | None = None,
    classes: ClassesLike | None = None,
    concepts: ConceptsLike | None = None,
    attribute: str | None = None,
    value: str | None = None,
    group: str | None = None,
    blank: Meaning = None,
    minus_one: Meaning = None,
    zeros: str | None = None,
    unknown: Collection[str] | None = None,
    points: TableLike | None = None,
    corrections: TableLike | Sequence[TableLike] | None = None,
    mask_values: int | Iterable[int] | None = None,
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
        label: The column of classes, or a list of 0/1 columns with one for each class.
        many_labels: Whether the task is multi-label. ``label`` is then a list of 0/1 columns, or
            one column with cells such as ``Mass|Nodule``.
        classes: The class names, in order. Any other class is then refused.
        concepts: The concept columns, as a list of names, a dict of name to allowed values (None
            for binary), or ``model.concepts``. By default, every column that looks like one.
        attribute: In a long table, the column that names each row's concept.
        value: In a long table, the column of answers: the concept's value, or whether the row's
            label is present. ``""`` if there is none.
        group: A column, such as the patient, whose rows stay in one split. By default, columns
            named like a patient's or a lesion's id. ``""`` turns grouping off.
        blank: What an empty cell of a yes/no column means: ``"no"`` or ``"unknown"``; or a dict of
            those by column.
        minus_one: What -1 means: ``"no"``, ``"yes"``, ``"unknown"`` or ``"value"``; or such a dict.
        zeros: With a 0/1 column for each class, the class of a row that has only zeros; or
            ``"unknown"``.
        unknown: The words that mean unknown, in place of NA, ? and the like.
        points: A table of ``image``, ``place``, ``x`` and ``y``, in the original image's pixels.
        corrections: A table from the report or the labelling page, or a list of them. Their filled
            cells replace these labels.
        mask_values: Which values mark the object in these images' masks, where a call is given a
            folder of masks. It is needed for masks that have more than an object and a background.
        decoding: ``"viewer"`` applies the EXIF rotation and puts transparency on white.
            ``"pillow"`` ignores both, as ``ImageFolder`` does. By default, the model's own.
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
    listed = [] if classes is None else class_names(classes)
    meanings = Meanings(blank, minus_one, zeros)
    spec = TableSpec(image, label, many_labels, concepts, group, meanings, listed, attribute, value)
    stated = Decoding(decoding, bit_depth)
    listing, is_sparse = _listing(root, table, spec, unknown)
    paths = listing.paths
    digests, broken, facts, signatures = check_images(paths if verify else [], progress and verify)
    if problems := listing.missing + broken:
        count = "1 image is" if len(problems) == 1 else f"{len(problems):,} images are"
        raise DataError(
            f"{count} missing or broken. Fix or remove each file or row:"
            f"{itemize(listing.missing)}{itemize(broken)}"
        )
    listing = with_classes(listing, listed) if listed else listing
    identities: Sequence[Hashable] = digests or paths
    groups = _groups(listing, identities, group)
    copies = near_duplicates(signatures) if verify else None
    splits = listing.splits
    if splits is None:
        splits = _split(listing, identities if groups is None else groups.tolist(), copies, seed)
    if points is not None:
        read = read_tables(points, root)
        listing.clicks |= read_points(read, ImageFinder(root, read.folders))
    if corrections is not None:
        # After the split, so that a corrected class moves no test image into training.
        tables: Any = corrections if isinstance(corrections, list | tuple) else [corrections]
        listing = corrected(listing, root, tables)
    names, labels = _indexed(listing)
    values, model_labels = torch.from_numpy(listing.values), None
    if listing.annotated:
        values, model_labels = lay_under(values, *map(torch.from_numpy, listing.annotated))
    data = Data(
        inputs=ImageFiles(paths, digests, facts, stated, root, copies, checked_values(mask_values)),
        labels=labels,
        concept_values=values,
        concepts=listing.concepts,
        classes=names,
        splits=rows_by_split(splits),
        origins=listing.origins,
        task=listing.task,
        groups=None if groups is None else torch.from_numpy(groups),
        points=Points.of(listing.clicks, paths) if listing.clicks else None,
        model_labels=model_labels,
        roles=listing.roles,
        columns=listing.columns,
        left_out=tuple(listing.left_out),
        has_own_splits=listing.splits is not None,
    )
    notes = report_leaks(paths, identities, splits) + _review(data, listing, splits, is_sparse)
    return replace(data, notes=notes)


def _listing(
    root: Path, table: Any, spec: TableSpec, unknown: Collection[str] | None
) -> tuple[Listing, bool]:
    """The listing, and whether its table was written by this library and so may be sparse."""
    finder = ImageFinder(root)
    if table is not None:
        read = read_tables(table, root, unknown)
        finder = ImageFinder(root, read.folders)
    elif exported := _read_exported(finder, spec, unknown):
        read, spec = exported
    elif replace(spec, many_labels=spec.many_labels or None, classes=()) != TableSpec():
        raise UsageError("image=, label=, concepts= and the like describe a table. Give one.")
    else:
        return from_folders(finder), False
    own = read_corrections(read)
    read, spec = (own.table, spec) if own else widened(finder, flattened(read), spec)
    listing = from_own_table(finder, own, spec) if own else from_table(finder, read, spec)
    return (listing if listing.missing else merge_repeats(listing, read)), own is not None


def _read_exported(
    finder: ImageFinder, spec: TableSpec, unknown: Collection[str] | None
) -> tuple[Table, TableSpec] | None:
    """Find a Roboflow or Hugging Face table in the folder, with the roles of its columns."""
    above = {folder for file in finder.files for folder in file.parents}
    folders = sorted(folder for folder in above if folder.is_relative_to(finder.folder))
    for name, image in _TABLES.items():
        files = [folder / name for folder in folders if (folder / name).is_file()]
        if name != _ROBOFLOW:  # other tables are called "metadata" too
            files = [file for file in files if image in read_text(file).casefold()]
        if not files:
            continue
        by_split = {file.parent.name: file for file in files if split_named(file.parent.name)}
        if len(files) > max(len(by_split), 1):
            raise DataError(
                f"There are several tables, {quote_all(files, 3)}, and not one for each split. "
                "Join them, and pass the result as the table."
            )
        table = read_tables(by_split or files[0], finder.folder, unknown)
        spec = replace(spec, image=spec.image or image)
        if name == _ROBOFLOW:
            return table, spec if spec.label is not None else _with_label_columns(table, spec)
        has_label = not (LABEL_NAMES | OTHER_LABEL_NAMES).isdisjoint(map(key, table.names))
        has_class_folders = len(set(finder.classes_of(finder.files)) - {None}) > 1
        if has_label or spec.label is not None or not has_class_folders:
            return table, spec
    return None


def _with_label_columns(table: Table, spec: TableSpec) -> TableSpec:
    """Roboflow has a 0/1 column for each class, whether an image has one label or many."""
    columns = [column for column in table.columns if column is not table.find(str(spec.image))]
    rows = zip(*(column.cells for column in columns), strict=True)
    is_many = any(sum(as_truth(cell) == 1 for cell in row) > 1 for row in rows)
    many_labels = is_many if spec.many_labels is None else spec.many_labels
    # Roboflow writes a row of zeros for an image that has not been labelled.
    meanings = replace(spec.meanings, zeros=spec.meanings.zeros or "unknown")
    names = [column.name for column in columns]
    return replace(spec, label=names, many_labels=many_labels, meanings=meanings)


def _groups(listing: Listing, identities: Sequence[Hashable], group: str | None) -> Any:
    """A group id for each row, shared by one patient's images. None if there are no groups."""
    kept = {
        name: ids
        for name, ids in listing.subjects.items()
        if group or (group is None and _is_subject(name, ids))
    }
    listing.roles |= dict.fromkeys(kept, "group")
    return joined_groups(identities, *kept.values()) if kept else None


def _indexed(listing: Listing) -> tuple[list[str], torch.Tensor]:
    if listing.label_matrix is None:
        return index_labels(listing.labels, listing.label_names)
    return listing.label_names, torch.from_numpy(listing.label_matrix)


def _split(
    listing: Listing, identities: Sequence[Hashable], copies: np.ndarray | None, seed: int
) -> np.ndarray:
    """Split in order of path, so that sorting the table does not move test images into training."""
    paths, labels = listing.paths, _indexed(listing)[1].numpy()
    order = sorted(range(len(paths)), key=lambda row: paths[row].parts)
    splits = np.empty(len(paths), dtype=object)
    own = [identities[row] for row in order]
    splits[order] = stratified(labels[order], seed, own)
    if copies is not None:
        groups = joined_groups(own, copies[order])
        splits[order] = kept_together(splits[order], groups, labels[order])
    return splits


def _review(data: Data, listing: Listing, splits: np.ndarray, is_sparse: bool) -> tuple[str, ...]:
    """Warn of missing labels, unusable concepts and leaks. Returns the caveats for scores."""
    unlabelled = (~data.task.is_known(data.labels)).nonzero().flatten().tolist()
    has_column = not {"class", "label"}.isdisjoint(listing.roles.values())
    if unlabelled and not is_sparse and (has_column or len(unlabelled) < len(data)):
        cause = 'their cells are empty, or say "NA" or the like. If such a word is a class, list '
        cause += "the words that do mean unknown in unknown=[...]"
        warn(
            f"{len(unlabelled):,} of {len(data):,} images, such as {listing.paths[unlabelled[0]]}, "
            f"have no label: {cause if has_column else 'they are in no class folder'}."
        )
    if not is_sparse:
        _review_concepts(data, listing.is_per_class)
    notes = (_review_subjects(name, ids, splits) for name, ids in listing.subjects.items())
    return tuple(filter(None, notes))


def _review_concepts(data: Data, is_per_class: bool) -> None:
    constant, twins, labels = [], [], data.labels.numpy()
    indices = SlotLayout(data.concepts).indices(data.concept_values).numpy().T
    for concept, own in zip(data.concepts, indices, strict=True):
        if (own >= 0).sum() < _LEAST_ROWS:
            continue
        if len(np.unique(own[own >= 0])) == 1:
            constant.append(concept.name)
        elif labels.ndim == 1 and not is_per_class and one_to_one(own, labels):
            twins.append(concept.name)
    if constant:
        warn(
            f"Only one value of {quote_all(constant)} is ever given, so a model cannot learn to "
            "predict it, and it gets no score. Leave it out with concepts=; or, if an empty cell "
            'means no, pass blank="no".'
        )
    if twins:
        warn(
            f"The values of {quote_all(twins)} match the classes one to one. If that is where or "
            "how the images were taken, a model can learn it in place of the class, as a spurious "
            "correlation: see xb.check_data. If it is the class under another name, it is not a "
            "concept: choose the concepts with concepts=."
        )


def _is_subject(name: str, ids: np.ndarray) -> bool:
    """Whether a column identifies a patient or the like, rather than a site or a camera."""
    return names_a_case(name) and len(np.unique(ids[ids >= 0])) >= _LEAST_SUBJECTS


def _review_subjects(name: str, ids: np.ndarray, splits: np.ndarray) -> str | None:
    counts = pd.Series(splits[ids >= 0]).groupby(ids[ids >= 0]).nunique()
    # A column with a handful of values, such as a site's id, is not a subject.
    if not (shared := int((counts > 1).sum())) or len(counts) < _LEAST_SUBJECTS:
        return None
    note = (
        f"{shared:,} of the {len(counts):,} values of {quote(name)} are in more than one split. If "
        "it identifies the subject, this leak inflates the scores."
    )
    warn(f"{note} Keep each in one split; if the split is automatic, pass group={quote(name)}.")
    return note


def report_leaks(
    paths: Sequence[object], identities: Sequence[Hashable], splits: np.ndarray
) -> tuple[str, ...]:
    leaks = []
    for row, earlier in enumerate(first_rows(identities).tolist()):
        if splits[earlier] != splits[row]:
            again = "also" if paths[earlier] == paths[row] else f"a copy, {paths[row]}, is"
            leak = f"{paths[earlier]} is in {splits[earlier]}, and {again} in {splits[row]}."
            leaks.append(printable(leak))
    if not leaks:
        return ()
    note = f"The same image is in two splits ({len(leaks):,} in all), which inflates the scores."
    warn(f"{note} Keep each in one split:{itemize(leaks, 5)}")
    return (note,)
