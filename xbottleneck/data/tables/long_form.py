"""A long table, with a row for each image and attribute, turned into a row for each image."""

from dataclasses import replace

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import tidy
from xbottleneck.data.tables import headings
from xbottleneck.data.tables.formats import check_cells
from xbottleneck.data.tables.table import ABSENT, Column, Table


def pivoted(table: Table) -> Table:
    """Any other table is returned as it is. A pair that has no row becomes an empty cell."""
    name, value = (
        next((column for column in table.columns if pattern.fullmatch(column.words)), None)
        for pattern in (headings.ATTRIBUTE, headings.VALUE)
    )
    rest = [column for column in table.columns if column not in (name, value)]
    keys = [c for c in rest if c.named and not headings.ABOUT_ANSWER.fullmatch(c.words)] or rest
    if name is None or value is None or not keys:
        return table
    frame = pd.DataFrame({c.name: c.codes for c in keys}).assign(**{"": table.splits})
    owner = frame.groupby(list(frame), sort=False, dropna=False).ngroup()
    if owner.is_unique:
        return table
    if (name.ids < 0).any():
        raise DataError(f"{table.cell(name, name.cells[name.ids.argmin()])}; name the attribute.")
    # A second answer to one question gets a second row, as another annotator's would.
    turn = owner.groupby([owner, name.ids]).cumcount()
    rows = owner.groupby([owner, turn], sort=False).ngroup().to_numpy()
    firsts = np.unique(rows, return_index=True)[1]
    check_cells(table.name, len(firsts), name.ids.max() + 1)
    columns = [
        replace(Column.of(c.name, np.array(c.cells, object)[firsts]), unknown=c.unknown)
        for c in keys
    ]
    answers, unanswered = np.array(value.cells, object), np.where(turn[firsts], ABSENT, "")
    for own in pd.Series(rows).groupby(name.ids).indices.values():
        cells = unanswered.astype(object)
        cells[rows[own]] = answers[own]
        places = {
            t: table.where(row)
            for t, row in dict(zip(answers[own][::-1], own[::-1], strict=True)).items()
        }
        column = Column.of(tidy(name.cells[own[0]]), cells)
        columns.append(replace(column, unknown=value.unknown, places=places))
    splits = None if table.splits is None else table.splits[firsts]
    return Table(columns, [table.places[row] for row in firsts], splits, table.folders)
