"""List each image with its labels, from folders or from a table, before any image is opened."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.text import key, natural_order, quote, quote_all, suggest
from xbottleneck.data.dataset import Clicks
from xbottleneck.data.finder import ImageFinder, has_image_suffix
from xbottleneck.data.images import SUFFIXES, describe_unread
from xbottleneck.data.schema import Concepts, select_columns
from xbottleneck.data.splits import first_rows
from xbottleneck.data.tables import long, values
from xbottleneck.data.tables.labels import LIST_CLASSES, read_labels
from xbottleneck.data.tables.roles import Roles, assign_roles, names_subjects, read_splits
from xbottleneck.data.tables.table import Column, Table
from xbottleneck.data.tables.values import TableSpec
from xbottleneck.models.task import UNKNOWN_CLASS, Task, task_of


@dataclass
class Listing:
    """A row for each image that was found.

    Attributes:
        labels: Each row's class. All are None for multi-label data.
        values: N×k concept labels from a person.
        missing: An error line for each image that was not found.
        label_names: The classes in order, if the table gives an order.
        label_matrix: N×C multi-label targets: 1 if present, 0 if absent, -1 if unknown.
        annotated: The ``values`` and ``control`` of `ModelLabels`, if the table has them.
        subjects: Each row's id, or -1, in each column that may identify a patient or the like.
        roles: The role of each table column.
        columns: The table's columns other than the image, class and split.
        left_out: Sentences that describe what was skipped.
    """

    paths: list[Path]
    labels: list[str | None]
    splits: np.ndarray | None
    values: np.ndarray
    concepts: Concepts = field(default_factory=Concepts)
    origins: dict[tuple[str, str], str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    label_matrix: np.ndarray | None = None
    annotated: list[np.ndarray] = field(default_factory=list)
    clicks: Clicks = field(default_factory=dict)
    subjects: dict[str, np.ndarray] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    columns: dict[str, pd.Categorical] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    is_per_class: bool = False

    @property
    def task(self) -> Task:
        return task_of(self.label_matrix is not None)


def from_folders(finder: ImageFinder) -> Listing:
    paths, splits, left_out = finder.files, None, describe_unread(finder.unread, finder.folder)
    if not paths:
        advice = left_out[0] if left_out else f"These suffixes count: {' '.join(sorted(SUFFIXES))}"
        raise DataError(f"There are no images under {finder.folder}. {advice}")
    if finder.has_split_folders:
        if outside := [path for path in paths if not finder.split_of(path)]:
            left_out.append(
                f"Images outside the split folders{finder.example(outside)} are left out: "
                f"{len(outside):,} in all."
            )
        paths = [path for path in paths if finder.split_of(path)]
        splits = np.array([finder.split_of(path) for path in paths])
    for sentence in left_out:
        warn(sentence)
    if masks := finder.masks:
        left_out.append(f"{len(masks):,} masks{finder.example(masks)} are left out.")
    values = np.empty((len(paths), 0), dtype=np.float32)
    return Listing(paths, finder.classes_of(paths), splits, values, left_out=left_out)


def widened(finder: ImageFinder, table: Table, spec: TableSpec) -> tuple[Table, TableSpec]:
    """Pivot a long table to a column for each attribute or label, and update the spec to match."""
    if not (spec.attribute or spec.value):
        return long.pivoted(table) if spec.value is None else table, spec
    named = [table.column(name) for name in (spec.attribute, spec.value) if name]
    taken = [c for c in named if not isinstance(spec.label, str) or c is not table.find(spec.label)]
    roles = assign_roles(table, finder, spec.image, spec.label, taken)
    if not roles.images:
        raise DataError(f"{table.name} needs a column of images. Name it with image=.")
    label = roles.labels[0] if len(roles.labels) == 1 else None
    wide, labels = long.pivoted_as_told(table, roles.images[0], label, spec.attribute, spec.value)
    if label is None or labels is None:
        return wide, spec
    table.refuse_typos(label, set(map(key, spec.classes)), LIST_CLASSES)
    return wide, replace(spec, label=sorted(labels, key=natural_order))


def from_table(finder: ImageFinder, table: Table, spec: TableSpec) -> Listing:
    """List a table that has a row for each image, or a row for each class."""
    spec.meanings.check(table)
    wanted = None if spec.concepts is None else values.named_columns(table, spec.concepts)
    group = [table.column(spec.group)] if spec.group else []
    roles = assign_roles(table, finder, spec.image, spec.label, [*(wanted or ()), *group])
    if roles.images:
        _check_rows_name_images(finder, table, roles.images[0])
    elif group or spec.many_labels or len(roles.labels) > 1:
        raise DataError(f"{table.name} needs a column of images. Name it with image=.")
    reasons = dict.fromkeys(roles.free, "it was not asked for")
    if wanted is None:
        wanted, reasons = values.likely_columns(roles.free, spec.meanings, not roles.images)
    if roles.images and spec.value is None:
        _ask_if_long(table, roles, spec, wanted)
    if spec.concepts is None:
        _report_left_out(table, reasons)
    read = values.read_concepts(table, wanted, spec.meanings, not spec.is_sparse)
    if roles.images:
        listing = _per_image(finder, table, roles, spec, read.values)
        subjects = group or filter(names_subjects, reasons)
        listing.subjects = {column.name: column.ids for column in subjects}
        listing.columns = {c.name: c.categorical() for c in table.columns if roles.is_metadata(c)}
    else:
        listing = _per_class(finder, table, roles.labels, read.values)
    listing.concepts = read.concepts
    named = [(c.name, col) for c, col in zip(read.concepts, read.columns, strict=True) if c.values]
    listing.origins = _origins(table, named + [("", column) for column in roles.labels[:1]])
    described = {column: f"left out: {reason}" for column, reason in reasons.items()}
    described |= dict.fromkeys(wanted, "concept") | dict.fromkeys(group, "group")
    described |= dict.fromkeys(roles.images[1:], "left out: another column of files")
    described |= dict.fromkeys(roles.images[:1], "image")
    described |= dict.fromkeys(roles.labels, "label" if spec.many_labels else "class")
    described |= dict.fromkeys(roles.twins, "duplicate of the class")
    listing.roles = {column.name: described.get(column, "split") for column in table.columns}
    return listing


def _ask_if_long(table: Table, roles: Roles, spec: TableSpec, concepts: Collection[Column]) -> None:
    image, label = roles.images[0], roles.labels[0] if len(roles.labels) == 1 else None
    if spec.many_labels and label and not (label.is_yes_no or label.holds_lists):
        long.ask_about_presence(table, image, label, roles.free)
    if spec.concepts is None:
        long.ask_about_attributes(table, image, concepts, roles.free)


def _report_left_out(table: Table, reasons: dict[Column, str]) -> None:
    # A nameless column of numbers is the row index that pandas writes.
    notable = [(c.name, why) for c, why in reasons.items() if c.named or not c.is_numeric]
    if notable:
        listed = "; ".join(f"{quote(name)} ({reason})" for name, reason in notable[:10])
        more = f"; {quote_all(name for name, _ in notable[10:])}" if notable[10:] else ""
        warn(
            f"{table.name}: not taken as concepts: {listed}{more}. "
            "To choose the columns yourself, name them with concepts=."
        )


def _check_rows_name_images(finder: ImageFinder, table: Table, image: Column) -> None:
    """A row of totals or units would otherwise be blamed on the first concept that it spoils."""
    odd = [text for text in image.texts if not has_image_suffix(text)]
    for text in odd if len(odd) < len(image.texts) / 2 else []:
        if not finder.find(text):
            header = ' If it is a second row of the header, join the two, as in "wing::red".'
            raise DataError(
                f"{table.cell(image, text)}, which names no image. Fill it in; or, if the row "
                f"holds totals, units or a note, remove the row.{header * (text == image.cells[0])}"
            )


def _origins(table: Table, columns: list[tuple[str, Column]]) -> dict[tuple[str, str], str]:
    origins: dict[tuple[str, str], str] = {}
    for name, column in columns:
        firsts = np.unique(column.codes, return_index=True)[1].tolist()
        for text, row in zip(column.texts, firsts, strict=True):
            origins.setdefault((name, key(text)), column.places.get(text) or table.where(row))
    return origins


def _per_image(
    finder: ImageFinder, table: Table, roles: Roles, spec: TableSpec, slots: np.ndarray
) -> Listing:
    labels, image, splits = read_labels(finder, table, roles, spec), roles.images[0], table.splits
    if splits is None and roles.split is not None:
        splits = read_splits(table, roles.split)
    paths, missing = [], []
    for row, text in enumerate(image.cells):
        found = finder.find(text, labels.cells[row], None if splits is None else splits[row])
        if len(found) == 1:
            paths += found
        else:
            problem = finder.why_not_found(text, found)
            missing.append(f"{table.where(row)}: column {quote(image.name)} {problem}.")
    if missing:
        return Listing(paths, [], None, slots, missing=missing)
    if splits is None and all(named := [finder.split_of(path) for path in paths]):
        splits = np.array(named)
    unread = describe_unread(finder.unread, finder.folder)
    listing = Listing(paths, labels.cells, splits, slots, left_out=unread)
    listing.label_names, listing.label_matrix = labels.names, labels.matrix
    if spec.label is None and not roles.labels:
        listing.labels = _labels_from_folders(finder, table, listing)
    if unlisted := sorted(set(finder.files) - set(paths)):
        listing.left_out.append(
            f"{len(unlisted):,} of the folder's images{finder.example(unlisted)} have no row."
        )
    return listing


def _labels_from_folders(finder: ImageFinder, table: Table, listing: Listing) -> list[str | None]:
    labels = finder.classes_of(listing.paths)
    names = sorted({label for label in labels if label})
    if len(names) < 2:
        raise DataError(
            f"{table.name}: none of {quote_all(table.names, 20)} is clearly the class, and the "
            "images are not in class folders. Name the column with label=. If each class has a "
            "0/1 column, list them all; if there are no classes, give an empty list."
        )
    warn(
        f"{table.name} has no label column, so the classes are the folders {quote_all(names, 5)}. "
        "If a column holds the class, name it with label=."
    )
    return labels


def _per_class(
    finder: ImageFinder, table: Table, label: list[Column], slots: np.ndarray
) -> Listing:
    listing = from_folders(finder)
    folders = sorted({name for name in listing.labels if name})
    rows: dict[str, int] = {}
    names = label[0].cells if label else []
    if not set(map(key, folders)) & set(map(key, names)):
        raise DataError(
            f"{table.name}: none of {quote_all(table.names, 20)} names images under "
            f"{finder.folder}, or its class folders ({quote_all(folders, 5)}). "
            "Check the folder, or name the column with image= or label=."
        )
    for row, name in enumerate(names):
        if rows.setdefault(key(name), row) != row:
            raise DataError(
                f"{table.where(row)}: the class {quote(name)} has a second row, but no column "
                "names images. Keep one row for each class, or name the column with image=."
            )
    if absent := [name for name in folders if key(name) not in rows]:
        spare = [name for name in names if key(name) not in set(map(key, folders))]
        raise DataError(
            f"{table.name} has a row for each class, but none for the folder {quote_all(absent)}."
            f"{suggest(absent[0], spare)} Add the row, or rename the folder."
        )
    unknown = np.full((1, slots.shape[1]), np.nan, dtype=np.float32)
    index = [-1 if name is None else rows[key(name)] for name in listing.labels]
    listing.values, listing.is_per_class = np.vstack([slots, unknown])[index], True
    return listing


def with_classes(listing: Listing, classes: Sequence[str]) -> Listing:
    """Put the labels in the order of the classes that the user listed, and refuse any others."""
    names = {key(name): name for name in classes}
    matrix, own = listing.label_matrix, listing.label_names
    for name in own if matrix is not None else dict.fromkeys(filter(None, listing.labels)):
        if key(name) not in names:
            raise DataError(
                f"{listing.origins.get(('', key(name)), 'The data')} has the class {quote(name)}, "
                f"which is not among {quote_all(classes)}.{suggest(name, classes)} Correct it, or "
                "list it in classes=[...]."
            )
    if matrix is not None:
        matrix = select_columns(matrix, own, classes, UNKNOWN_CLASS)
    labels = [label and names[key(label)] for label in listing.labels]
    return replace(listing, labels=labels, label_names=list(classes), label_matrix=matrix)


def merge_repeats(listing: Listing, table: Table) -> Listing:
    """Keep one row for each image in each split. Its concepts are the mean of its rows."""
    splits = [None] * len(listing.paths) if listing.splits is None else listing.splits
    leaders = first_rows(zip(listing.paths, splits, strict=True))
    labels, kept = _one_class_each(listing, table), np.unique(leaders)
    if len(kept) == len(leaders):
        return listing

    def mean(values: np.ndarray) -> np.ndarray:
        return pd.DataFrame(values).groupby(leaders).mean().to_numpy(np.float32, copy=True)

    again = int(np.flatnonzero(leaders != np.arange(len(leaders)))[0])
    sentence = (
        f"The table has {len(leaders):,} rows for {len(kept):,} images. Each image is used once, "
        "and where its rows differ on a concept, their mean is its soft label."
    )
    matrix = None if listing.label_matrix is None else _merged_labels(listing, table, leaders)
    warn(f"{sentence} For instance, {table.where(again)} repeats {listing.paths[again].name}.")
    return replace(
        listing,
        paths=[listing.paths[row] for row in kept],
        labels=[labels[row] for row in kept],
        splits=None if listing.splits is None else listing.splits[kept],
        values=mean(listing.values),
        label_matrix=matrix,
        annotated=list(map(mean, listing.annotated)),
        subjects={name: ids[kept] for name, ids in listing.subjects.items()},
        columns={name: values[kept] for name, values in listing.columns.items()},
        left_out=[*listing.left_out, sentence],
    )


def _one_class_each(listing: Listing, table: Table) -> list[str | None]:
    first: dict[object, int] = {}
    labels = listing.labels
    for row, (path, label) in enumerate(zip(listing.paths, labels, strict=True)):
        earlier = row if label is None else first.setdefault(path, row)
        if earlier != row and key(labels[earlier]) != key(label):
            raise DataError(
                f"{table.where(row)} labels {path} {quote(label)}, but {table.where(earlier)} "
                f"labels it {quote(labels[earlier])}. Keep one row, or fix the image's name; or, "
                "if an image can have several labels, pass many_labels=True."
            )
    return [labels[first.get(path, row)] for row, path in enumerate(listing.paths)]


def _merged_labels(listing: Listing, table: Table, leaders: np.ndarray) -> np.ndarray:
    """Merge multi-label rows. Lists of labels are joined, but 0/1 columns must agree."""
    assert listing.label_matrix is not None
    matrix = pd.DataFrame(listing.label_matrix).groupby(leaders).transform("max").to_numpy()
    clashes = np.argwhere((listing.label_matrix == 0) & (matrix == 1))
    if len(clashes) and all(name in listing.roles for name in listing.label_names):
        row, column = clashes[0]
        raise DataError(
            f"{table.where(row)} says that {listing.paths[row]} lacks "
            f"{quote(listing.label_names[column])}, but another row says that it has it. Keep one."
        )
    return matrix[np.unique(leaders)]
