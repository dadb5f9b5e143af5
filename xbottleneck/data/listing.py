"""Which image has which labels: from class folders, or from a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.names import as_number, is_unknown, key, quote, quote_all, suggest, tidy
from xbottleneck.data.finder import ImageFinder, has_image_suffix
from xbottleneck.data.images import SUFFIXES
from xbottleneck.data.schema import Concept, Concepts, ConceptsLike, check_slot_count
from xbottleneck.data.splits import require_split
from xbottleneck.data.tables import roles, values
from xbottleneck.data.tables.labels import label_matrix, one_label_each
from xbottleneck.data.tables.table import Column, Table


@dataclass
class Listing:
    """A row for each image that was found. ``missing`` has a line for each that was not.

    With many labels for each image, ``labels`` are all None, and ``label_matrix`` is N×C in the
    order of ``label_names``: 1 if present, 0 if not, -1 if unknown.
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


def from_folders(finder: ImageFinder) -> Listing:
    paths = finder.files
    if not paths:
        raise DataError(
            f"There are no images under {finder.folder}. "
            f"These suffixes count: {' '.join(sorted(SUFFIXES))}"
        )
    splits = None
    if finder.has_split_folders:
        if outside := [path for path in paths if not finder.split_of(path)]:
            warn(f"Images outside the split folders are left out: {quote_all(outside, 3)}.")
        paths = [path for path in paths if finder.split_of(path)]
        splits = np.array([finder.split_of(path) for path in paths])
    labels = finder.classes_of(paths)
    loose = [path for path, label in zip(paths, labels, strict=True) if label is None]
    if 0 < len(loose) < len(paths):
        warn(
            f"{len(loose):,} images, such as {loose[0]}, are in no class folder and have no label."
        )
    return Listing(paths, labels, splits, np.empty((len(paths), 0), dtype=np.float32))


def from_table(
    finder: ImageFinder,
    table: Table,
    image: str | None,
    label: str | Sequence[str] | None,
    concepts: ConceptsLike | None,
    many_labels: bool = False,
) -> Listing:
    listed = [] if label is None or isinstance(label, str) else list(map(table.column, label))
    label = label if isinstance(label, str) else None
    wanted = _wanted(table, concepts)
    images = roles.image_columns(table, finder, image)
    free = [c for c in table.columns if c not in images + listed and c not in (wanted or {})]
    split = roles.split_column(table, [c for c in free if c is not table.find(label or "")])
    free = [column for column in free if column is not split]
    folders = {name for name in finder.classes_of(finder.files) if name}
    labels = listed or roles.label_columns(table, free, label, folders)
    free = [column for column in free if column not in labels]
    if not labels and not wanted and len(free) == 1 and len(folders) < 2:
        labels, free = free, []
    if wanted and labels and labels[0] in wanted:
        raise UsageError(f"{quote(labels[0].name)} cannot be both the label and a concept.")

    if images:
        _check_rows_name_images(finder, table, images[0])
    schema, slots = _read_concepts(table, free, wanted, per_class=not images)
    if listed or many_labels:
        if not (images and labels):
            raise DataError(
                f"{table.name} needs a column of images, and one or more of labels. "
                "Name them with image= and label=."
            )
        names, matrix = label_matrix(table, listed or labels[:1])
        cells = [None] * len(table) if many_labels else one_label_each(table, names, matrix)
        labels = []
        listing = _per_image(finder, table, images[0], cells, split, slots)
        if many_labels:
            listing.label_names, listing.label_matrix = names, matrix
    elif images:
        given = _labels_of(table, labels[0]) if labels else None
        listing = _per_image(finder, table, images[0], given, split, slots)
    else:
        listing = _per_class(finder, table, labels[0] if labels else None, slots)
    listing.concepts = schema
    listing.origins = _origins(table, schema, labels[0] if labels else None)
    return listing


def _check_rows_name_images(finder: ImageFinder, table: Table, image: Column) -> None:
    """A row of totals or units would otherwise be blamed on the first concept that it spoils."""
    odd = [text for text in image.texts if not has_image_suffix(text)]
    for text in odd if len(odd) < len(image.texts) / 2 else []:
        if not finder.find(text):
            raise DataError(
                f"{table.cell(image, text)}, which names no image. Fill it in; or, if the row "
                "holds totals, units or a note, remove the row."
            )


def _wanted(table: Table, concepts: ConceptsLike | None) -> dict[Column, Concept | None] | None:
    """The columns that the user named, each with its concept if the user gave that too."""
    if concepts is None:
        return None
    if isinstance(concepts, Concepts):
        # A model's own concepts: a table for evaluation need not label them all.
        return {column: c for c in concepts if (column := table.find(c.name))}
    if isinstance(concepts, int):
        raise UsageError(f"concepts must name columns of the table; got {concepts!r}.")
    if isinstance(concepts, Mapping):
        return {table.column(concept.name): concept for concept in Concepts(concepts)}
    wanted: dict[Column, Concept | None] = {}
    for item in [concepts] if isinstance(concepts, str) else concepts:
        if isinstance(item, Concept):
            wanted[table.column(item.name)] = item
            continue
        group = [c for c in table.columns if key(c.name).startswith(f"{key(item)}::")]
        wanted |= dict.fromkeys(group if group and not table.find(item) else [table.column(item)])
    return wanted


def _read_concepts(
    table: Table, free: list[Column], wanted: dict[Column, Concept | None] | None, per_class: bool
) -> tuple[Concepts, np.ndarray]:
    if wanted is None:
        check_slot_count(len(free))
        reasons = {c: reason for c in free if (reason := values.why_not_concept(c, per_class))}
        if notable := {c.name: why for c, why in reasons.items() if not _is_row_index(c)}:
            warn(values.describe_left_out(table, notable))
        wanted = {column: None for column in free if column not in reasons}
    guesses = iter(values.guess_concepts(table, [c for c, given in wanted.items() if not given]))
    schema = Concepts([given or next(guesses) for given in wanted.values()])
    blocks = [values.encode_column(table, *pair) for pair in zip(wanted, schema, strict=True)]
    return schema, np.hstack([np.empty((len(table), 0), dtype=np.float32), *blocks])


def concept_columns(table: Table, concepts: ConceptsLike | None) -> tuple[Concepts, np.ndarray]:
    return _read_concepts(table, [], _wanted(table, concepts), per_class=False)


def _is_row_index(column: Column) -> bool:
    return not column.named and all(as_number(text) is not None for text in column.known)


def _origins(table: Table, concepts: Concepts, label: Column | None) -> dict[tuple[str, str], str]:
    origins: dict[tuple[str, str], str] = {}
    named = [(c.name, table.column(c.name)) for c in concepts if c.values]
    for name, column in named + ([("", label)] if label else []):
        firsts = np.unique(column.codes, return_index=True)[1].tolist()
        for text, row in zip(column.texts, firsts, strict=True):
            origins.setdefault((name, key(text)), table.where(row))
    return origins


def _labels_of(table: Table, label: Column) -> list[str | None]:
    if not label.known:
        warn(f"{table.name}: column {quote(label.name)} is empty, so no image has a class.")
    if slip := values.find_slip(label):
        warn(f"{table.cell(label, slip[0])}, which is a class of its own. Is it {quote(slip[1])}?")
    names = [None if is_unknown(text) else tidy(text) for text in label.texts]
    return [names[code] for code in label.codes]


def _per_image(
    finder: ImageFinder,
    table: Table,
    image: Column,
    given: Sequence[str | None] | None,
    split: Column | None,
    slots: np.ndarray,
) -> Listing:
    labels: list[str | None] = list(given or [None] * len(table))
    splits = table.splits
    if splits is None and split is not None:
        names = [require_split(text, table.cell(split, text)) for text in split.texts]
        splits = np.array(names)[split.codes]
    paths, missing = [], []
    for row, text in enumerate(image.cells):
        found = finder.find(text, labels[row], None if splits is None else splits[row])
        paths += found[:1] if len(found) == 1 else []
        if len(found) != 1:
            problem = f"which could be {quote_all(found, 3)}; write its folder too"
            problem = problem if found else f"which is not under {finder.folder}"
            has = f"has {quote(text)}, {problem}" if text else "is empty"
            missing.append(f"{table.where(row)}: column {quote(image.name)} {has}.")
    if missing:
        return Listing(paths, [], None, slots, missing=missing)
    if given is None:
        labels = _labels_from_folders(finder, table, paths)
    if splits is None and all(named := [finder.split_of(path) for path in paths]):
        splits = np.array(named)
    _check_one_label_each(table, paths, labels)
    return Listing(paths, labels, splits, slots)


def _labels_from_folders(finder: ImageFinder, table: Table, paths: list[Path]) -> list[str | None]:
    labels = finder.classes_of(paths)
    names = sorted({label for label in labels if label})
    if len(names) < 2:
        raise DataError(
            f"{table.name}: none of {quote_all(table.names, 20)} is clearly the class, and the "
            "images are not in class folders. Name the column with label=."
        )
    warn(
        f"{table.name} has no label column, so the classes are the folders {quote_all(names, 5)}. "
        "If a column holds the class, name it with label=."
    )
    return labels


def _check_one_label_each(table: Table, paths: list[Path], labels: list[str | None]) -> None:
    first: dict[Path, int] = {}
    for row, (path, label) in enumerate(zip(paths, labels, strict=True)):
        earlier = row if label is None else first.setdefault(path, row)
        if earlier != row and key(labels[earlier]) != key(label):
            raise DataError(
                f"{table.where(row)} labels {path} {quote(label)}, but {table.where(earlier)} "
                f"labels it {quote(labels[earlier])}. Keep one row, or mend the image's name."
            )


def _per_class(
    finder: ImageFinder, table: Table, label: Column | None, slots: np.ndarray
) -> Listing:
    listing = from_folders(finder)
    folders = sorted({name for name in listing.labels if name})
    rows: dict[str, int] = {}
    names = label.cells if label else []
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
    listing.values = np.vstack([slots, unknown])[index]
    return listing
