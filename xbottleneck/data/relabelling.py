"""Laying tables of corrections over a data set's own labels."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from xbottleneck.base.errors import DataError, itemize
from xbottleneck.base.names import key, quote, quote_all
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.listing import Listing, from_table
from xbottleneck.data.tables.corrections import read_corrections
from xbottleneck.data.tables.table import LABEL_NAMES, Table, TableLike, read_tables
from xbottleneck.data.task import UNKNOWN_CLASS, task_of


def corrected(listing: Listing, root: Path, tables: Sequence[TableLike]) -> Listing:
    """Each filled cell replaces the image's own. Of several tables, the later has the last word."""
    labels, values, rows = list(listing.labels), listing.values.copy(), defaultdict(list)
    matrix = None if listing.label_matrix is None else listing.label_matrix.copy()
    for row, path in enumerate(listing.paths):
        rows[path].append(row)
    classes = {key(name) for name in labels if name is not None}
    for given in tables:
        table, found = _read(listing, root, given)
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
                    said, shown = (
                        found.label_matrix[at],
                        cast(np.ndarray, listing.label_matrix)[row],
                    )
                    np.copyto(matrix[row], said, where=(said != UNKNOWN_CLASS) & (said != shown))
                for concept in found.concepts:
                    cells = found.values[at, found.concepts.span(concept.name)]
                    if not np.isnan(cells).all():
                        values[row, listing.concepts.span(concept.name)] = cells
    return dataclasses.replace(listing, labels=labels, values=values, label_matrix=matrix)


def _read(listing: Listing, root: Path, given: TableLike) -> tuple[Table, Listing]:
    """A table of corrections, with many labels in the order of the listing's."""
    table, many = read_tables(given, root), listing.label_matrix is not None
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
    finder, image = ImageFinder(root, table.folders), own.image if own else None
    found = from_table(finder, table, image, label, listing.concepts, many)
    if found.label_matrix is not None:
        position = {key(name): at for at, name in enumerate(names)}
        padded = np.pad(found.label_matrix, ((0, 0), (0, 1)), constant_values=UNKNOWN_CLASS)
        found.label_matrix = padded[:, [position.get(key(n), -1) for n in listing.label_names]]
    return table, found
