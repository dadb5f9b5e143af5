"""Laying tables of corrections over a data set's own labels."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xbottleneck.base.errors import DataError, itemize
from xbottleneck.base.names import key, quote, quote_all
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.listing import Listing, from_table
from xbottleneck.data.tables.corrections import read_corrections
from xbottleneck.data.tables.table import LABEL_NAMES, TableLike, read_tables


def corrected(listing: Listing, root: Path, tables: Sequence[TableLike]) -> Listing:
    """Each filled cell replaces the image's own. Of several tables, the later has the last word."""
    labels, values, rows = list(listing.labels), listing.values.copy(), defaultdict(list)
    for row, path in enumerate(listing.paths):
        rows[path].append(row)
    classes = {key(name) for name in labels if name is not None}
    for given in tables:
        table = read_tables(given, root)
        if own := read_corrections(table):
            table = own.table
            lacking = (c.name for c in own.concepts if c not in listing.concepts)
            if used := [name for name in lacking if (c := table.find(name)) and c.known]:
                raise DataError(f"{table.name} corrects {quote_all(used)}, which the data lacks.")
        label = own.label if own else next((n for n in table.names if key(n) in LABEL_NAMES), None)
        if label is None:
            raise DataError(f'{table.name} needs a column "label", with the class of each image.')
        image = own.image if own else None
        found = from_table(ImageFinder(root, table.folders), table, image, label, listing.concepts)
        problems = found.missing + [
            f"{p} is not in the data." for p in found.paths if p not in rows
        ]
        if problems:
            raise DataError(f"{table.name} corrects images that are absent:{itemize(problems)}")
        for at, (path, name) in enumerate(zip(found.paths, found.labels, strict=True)):
            if name is not None and classes and key(name) not in classes:
                raise DataError(f"{table.where(at)}: the data has no class {quote(name)}.")
            for row in rows[path]:
                # A table repeats the label that it was shown, which must not undo another's.
                if name is not None and key(name) != key(listing.labels[row]):
                    labels[row] = name
                for concept in found.concepts:
                    cells = found.values[at, found.concepts.span(concept.name)]
                    if not np.isnan(cells).all():
                        values[row, listing.concepts.span(concept.name)] = cells
    return dataclasses.replace(listing, labels=labels, values=values)
