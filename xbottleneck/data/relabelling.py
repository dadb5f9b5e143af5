"""Reading the tables that we write, and laying them over a data set's own labels."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from xbottleneck.base.errors import DataError, itemize
from xbottleneck.base.text import key, quote, quote_all
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.listing import Columns, Listing, from_table
from xbottleneck.data.schema import Concepts
from xbottleneck.data.tables.corrections import CorrectionsTable, read_corrections
from xbottleneck.data.tables.reading import TableLike, read_tables
from xbottleneck.data.tables.roles import LABEL_NAMES
from xbottleneck.data.tables.table import Table
from xbottleneck.models.task import UNKNOWN_CLASS, task_of


def from_own_table(finder: ImageFinder, own: CorrectionsTable, said: Columns) -> Listing:
    """`from_table`, with the roles that the table gives itself, its points and its model labels."""
    said = dataclasses.replace(
        said,
        image=said.image or own.image,
        label=said.label or own.label,
        many_labels=bool(said.many_labels or own.label_names),
        concepts=own.concepts if said.concepts is None else said.concepts,
        is_sparse=True,
    )
    listing = from_table(finder, own.table, said)
    if listing.missing:
        return listing
    listing.clicks = own.clicks(listing.paths)
    if own.model:
        # -1 lands on a last column of NaN, for a slot that was asked for but not annotated.
        position = {key(slot): at for at, slot in enumerate(own.concepts.slots)}
        chosen = [position.get(key(slot), -1) for slot in listing.concepts.slots]
        listing.model_values, listing.control_values = (
            np.pad(own.values(columns), ((0, 0), (0, 1)), constant_values=np.nan)[:, chosen]
            for columns in (own.model, own.control)
        )
    return listing


def corrected(listing: Listing, root: Path, tables: Sequence[TableLike]) -> Listing:
    """Each filled cell replaces the image's own. Of several tables, the later has the last word."""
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
        problems = found.missing + [
            f"{p} is not in the data." for p in found.paths if p not in rows
        ]
        if problems:
            raise DataError(f"{table.name} corrects images that are absent:{itemize(problems)}")
        for at, (path, name) in enumerate(zip(found.paths, found.labels, strict=True)):
            if name is not None and classes and key(name) not in classes:
                raise DataError(f"{table.where(at)}: the data has no class {quote(name)}.")
            for row in rows[path]:
                # A table repeats the labels that it was shown, which must not undo another's.
                if name is not None and key(name) != key(listing.labels[row]):
                    labels[row] = name
                if not (matrix is None or found.label_matrix is None):
                    said = found.label_matrix[at]
                    shown = cast(np.ndarray, listing.label_matrix)[row]
                    np.copyto(matrix[row], said, where=(said != UNKNOWN_CLASS) & (said != shown))
                for concept in found.concepts:
                    cells = found.values[at, found.concepts.span(concept.name)]
                    if not np.isnan(cells).all():
                        values[row, listing.concepts.span(concept.name)] = cells
    changes = {"labels": labels, "values": values, "label_matrix": matrix, "clicks": clicks}
    return dataclasses.replace(listing, **changes)  # type: ignore[arg-type]


def _with_concepts(listing: Listing, tables: Sequence[Table]) -> Listing:
    """Class folders have no concepts of their own, so they take those that a person labelled."""
    named = {c.name: c for own in map(read_corrections, tables) if own for c in own.concepts}
    concepts = Concepts(named.values())
    values = np.full((len(listing.paths), len(concepts.slots)), np.nan, dtype=np.float32)
    return dataclasses.replace(listing, concepts=concepts, values=values)


def _read(listing: Listing, root: Path, table: Table) -> tuple[Table, Listing]:
    """A table of corrections, with many labels in the order of the listing's."""
    many = listing.label_matrix is not None
    label: str | list[str] | None
    if own := read_corrections(table):
        table, label, names = own.table, own.label, own.label_names
        if bool(names) != many:
            raise DataError(
                f"{table.name} comes from a model with {task_of(not many).description}, but the "
                f"data has {task_of(many).description}. Load the data as it was for that model."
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
    said = Columns(None, label, many, listing.concepts, classes=classes, is_sparse=True)
    found = from_own_table(finder, own, said) if own else from_table(finder, table, said)
    if found.label_matrix is not None:
        position = {key(name): at for at, name in enumerate(names)}
        padded = np.pad(found.label_matrix, ((0, 0), (0, 1)), constant_values=UNKNOWN_CLASS)
        found.label_matrix = padded[:, [position.get(key(n), -1) for n in listing.label_names]]
    return table, found
