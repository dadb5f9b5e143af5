"""Read the corrections tables that this library writes, and apply them to a data set's labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from xbottleneck.base.errors import DataError, itemize
from xbottleneck.base.text import key, quote, quote_all
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.listing import Listing, from_table
from xbottleneck.data.schema import Concepts, select_columns
from xbottleneck.data.tables.corrections import CorrectionsTable, read_corrections
from xbottleneck.data.tables.reading import TableLike, read_tables
from xbottleneck.data.tables.roles import LABEL_NAMES
from xbottleneck.data.tables.table import Table
from xbottleneck.data.tables.values import TableSpec
from xbottleneck.models.task import UNKNOWN_CLASS, task_of


def from_own_table(finder: ImageFinder, own: CorrectionsTable, spec: TableSpec) -> Listing:
    """`from_table` for a corrections table, which also holds roles, points and model labels."""
    spec = replace(
        spec,
        image=spec.image or own.image,
        label=spec.label or own.label,
        many_labels=bool(spec.many_labels or own.label_names),
        concepts=own.concepts if spec.concepts is None else spec.concepts,
        is_sparse=True,
    )
    listing = from_table(finder, own.table, spec)
    if listing.missing:
        return listing
    listing.clicks = own.clicks(listing.paths)
    if own.model:
        listing.annotated = [
            select_columns(own.values(columns), own.concepts.slots, listing.concepts.slots, np.nan)
            for columns in (own.model, own.control)
        ]
    return listing


def corrected(listing: Listing, root: Path, tables: Sequence[TableLike]) -> Listing:
    """Replace labels with the tables' filled cells. Later tables override earlier ones."""
    read = [read_tables(given, root) for given in tables]
    if not listing.concepts:
        listing = _with_concepts(listing, read)
    clicks = dict(listing.clicks)
    labels, values, rows = list(listing.labels), listing.values.copy(), defaultdict(list)
    matrix = None if listing.label_matrix is None else listing.label_matrix.copy()
    for row, path in enumerate(listing.paths):
        rows[path].append(row)
    classes = {key(name) for name in (*labels, *listing.label_names) if name is not None}
    for given in read:
        table, found = _read(listing, root, given)
        clicks |= found.clicks
        absent = [f"{path} is not in the data." for path in found.paths if path not in rows]
        if problems := found.missing + absent:
            raise DataError(f"{table.name} corrects images that are absent:{itemize(problems)}")
        for at, (path, name) in enumerate(zip(found.paths, found.labels, strict=True)):
            if name is not None and classes and key(name) not in classes:
                raise DataError(f"{table.where(at)}: the data has no class {quote(name)}.")
            for row in rows[path]:
                # A table repeats the unchanged labels. They must not undo an earlier correction.
                if name is not None and key(name) != key(listing.labels[row]):
                    labels[row] = name
                if not (matrix is None or found.label_matrix is None):
                    new = found.label_matrix[at]
                    shown = cast(np.ndarray, listing.label_matrix)[row]
                    np.copyto(matrix[row], new, where=(new != UNKNOWN_CLASS) & (new != shown))
                for concept in found.concepts:
                    cells = found.values[at, found.concepts.span(concept.name)]
                    if not np.isnan(cells).all():
                        values[row, listing.concepts.span(concept.name)] = cells
    return replace(listing, labels=labels, values=values, label_matrix=matrix, clicks=clicks)


def _with_concepts(listing: Listing, tables: Sequence[Table]) -> Listing:
    """Class folders have no concepts of their own, so they take those that a person labelled."""
    named = {c.name: c for own in map(read_corrections, tables) if own for c in own.concepts}
    concepts = Concepts(named.values())
    values = np.full((len(listing.paths), len(concepts.slots)), np.nan, dtype=np.float32)
    return replace(listing, concepts=concepts, values=values)


def _read(listing: Listing, root: Path, table: Table) -> tuple[Table, Listing]:
    """List a table of corrections. Multi-label columns are put in the order of ``listing``."""
    many = listing.task.many_labels
    label: str | list[str] | None
    if own := read_corrections(table):
        table, label, names = own.table, own.label, own.label_names
        if bool(names) != many:
            raise DataError(
                f"{table.name} comes from a model with {task_of(not many).description}, but the "
                f"data has {listing.task.description}. Load the data as it was for that model."
            )
        lacking = [c.name for c in own.concepts if c not in listing.concepts]
        has = set(map(key, listing.label_names))
        lacking += [column for n, column in zip(names, label, strict=False) if key(n) not in has]
        if used := [name for name in lacking if (c := table.find(name)) and c.known]:
            raise DataError(f"{table.name} corrects {quote_all(used)}, which the data lacks.")
    elif many:
        label = names = [name for name in listing.label_names if table.find(name)]
        if not names:
            raise DataError(
                f"{table.name} needs a column of 0, 1 or blank for one or more of the labels "
                f"{quote_all(listing.label_names)}."
            )
    elif (label := next((n for n in table.names if key(n) in LABEL_NAMES), None)) is None:
        raise DataError(f'{table.name} needs a column "label", with the class of each image.')
    finder = ImageFinder(root, table.folders)
    classes = [name for name in dict.fromkeys(listing.labels) if name]
    spec = TableSpec(None, label, many, listing.concepts, classes=classes, is_sparse=True)
    found = from_own_table(finder, own, spec) if own else from_table(finder, table, spec)
    if found.label_matrix is not None:
        matrix = select_columns(found.label_matrix, names, listing.label_names, UNKNOWN_CLASS)
        found.label_matrix = matrix
    return table, found
