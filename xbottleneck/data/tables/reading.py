"""Read a file, a DataFrame or a dict of them as one `Table`, and find its header."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.text import key, quote, quote_all, repeated, tidy
from xbottleneck.data.splits import by_split
from xbottleneck.data.tables.formats import Row, check_cells, read_file
from xbottleneck.data.tables.nested import texts_of
from xbottleneck.data.tables.roles import is_usual_heading
from xbottleneck.data.tables.table import ABSENT, Column, Table, is_typo

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_UNNAMED = re.compile(r"unnamed: \d+(\.\d+)?|index level \d+|")
_MOST_TITLE_ROWS = 30


def read_tables(
    given: TableLike | Mapping[str, TableLike], folder: Path, unknown: Collection[str] | None = None
) -> Table:
    """One table, or a dict of them by split, joined by column name."""
    table = _joined(given, folder) if isinstance(given, Mapping) else _read(given, folder)
    if unknown is None:
        return table
    words = frozenset(map(str, [unknown] if isinstance(unknown, str) else unknown))
    return replace(table, columns=[replace(column, unknown=words) for column in table.columns])


def _refuse_respelt(table: Table, lacking: Sequence[str], tables: Sequence[Table]) -> None:
    """One column with two spellings would become two, each unknown in some of the splits."""
    for name, own in itertools.product(lacking, table.names):
        if is_typo(key(own), key(name)) and not any(t.find(name) and t.find(own) for t in tables):
            raise DataError(
                f"{table.name} has the column {quote(own)}, where another split has {quote(name)}. "
                "Spell it in the same way in every table."
            )


def _joined(given: Mapping[str, TableLike], folder: Path) -> Table:
    if not given:
        raise UsageError('table is an empty dict. Give a table for "train", "val" or "test".')
    named = by_split(given, "table")
    tables = [_read(one, folder, f"the {split} table") for split, one in named]
    firsts: dict[str, Column] = {}
    for column in (column for table in tables for column in table.columns):
        firsts.setdefault(key(column.name), column)
    cells: dict[Column, list[str]] = {column: [] for column in firsts.values()}
    for table in tables:
        if lacking := [c.name for c in cells if c.named and not table.find(c.name)]:
            _refuse_respelt(table, lacking, tables)
            warn(
                f"{table.name} lacks {quote_all(lacking)}, which another split has, so its rows "
                f"count as unknown there. Its columns are {quote_all(table.names, 20)}."
            )
        for like, joined in cells.items():
            joined += own.cells if (own := table.find(like.name)) else [ABSENT] * len(table)
    return Table(
        [Column.of(like.name, joined, named=like.named) for like, joined in cells.items()],
        [place for table in tables for place in table.places],
        np.repeat([split for split, _ in named], [len(table) for table in tables]),
        tuple(dict.fromkeys(path for table in tables for path in table.folders)),
    )


def _read(given: object, folder: Path, name: str = "the table") -> Table:
    if isinstance(given, pd.DataFrame):
        return _table(*_from_frame(given, name), name)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            'table must be a file, a DataFrame, or a dict of them under "train", "val" and '
            f'"test"; got {type(given).__name__}.'
        )
    path = Path(given).expanduser()
    if not path.exists() and (folder / path).is_file():
        path = folder / path
    content, name = read_file(path), str(path)
    parts = _from_rows(content, name) if isinstance(content, list) else _from_frame(content, name)
    return replace(_table(*parts, name), folders=(path.absolute().parent,))


def _from_frame(frame: pd.DataFrame, name: str) -> tuple[list[str], list[Row]]:
    check_cells(name, *frame.shape)
    header = [
        "::".join(filter(None, map(str, c))) if isinstance(c, tuple) else str(c) for c in frame
    ]
    series = [frame.iloc[:, position] for position in range(frame.shape[1])]
    for level, title in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        if title not in header and (title or not pd.api.types.is_integer_dtype(index)):
            header.append(str(title or ""))
            series.append(index.to_series())
    columns = map(texts_of, series)
    rows = enumerate(map(list, zip(*columns, strict=True)), start=1)
    return header, [row for row in rows if _filled(row[1])]


def _filled(cells: Sequence[str]) -> bool:
    return bool("".join(cells).strip())


def _from_rows(rows: list[Row], name: str) -> tuple[list[str], list[Row]]:
    rows = [row for row in rows if _filled(row[1])]
    if not rows:
        raise DataError(f"{name} is empty. It needs a header, and a row for each image or class.")
    at = _header_position(rows)
    header = rows[at][1]
    # Joining two files repeats the header.
    body = [row for row in rows[at + 1 :] if row[1] != header]
    if body and all(len(cells) == len(header) + 1 and cells[-1].strip() for _, cells in body):
        header = ["", *header]  # R and CelebA leave the first column out of the header
    width = len(header)
    needed = max(position + 1 for position, title in enumerate(header) if title.strip())
    for number, cells in body:
        if len(cells) < needed or _filled(cells[width:]):
            raise DataError(
                f"{name}, row {number}: it has {len(cells)} cells, but the header in row "
                f"{rows[at][0]} has {needed}. Give each row a cell for each column, and put "
                "quotation marks round any text that holds the separator."
            )
        cells[width:] = []
        cells += [""] * (width - len(cells))
    return header, body


def _header_position(rows: list[Row]) -> int:
    """The index of the header. Title rows above it are mostly empty, or lack the usual headings."""
    top = [[cell for cell in cells if cell.strip()] for _, cells in rows[:_MOST_TITLE_ROWS]]
    usual = Counter(len(cells) for _, cells in rows[:200]).most_common(1)[0][0]
    widest = max(len(cells) for cells in top)
    wide = [
        at
        for at, cells in enumerate(top)
        if len(cells) > widest / 2 or (len(rows[at][1]) == usual and _reads_as_header(cells))
    ]
    return next(
        (at for at in wide[:10] if _reads_as_header(top[at]) and _is_full(rows[at][1])), wide[0]
    )


def _is_full(cells: list[str]) -> bool:
    """A header names its columns in an unbroken run, where a row of group names has gaps."""
    named = "".join("x" if cell.strip() else " " for cell in cells)
    return len(named.split()) <= 2 and (len(named.strip()) > len(cells) / 2 or named[0] == " ")


def _reads_as_header(cells: list[str]) -> bool:
    return any(map(is_usual_heading, cells)) and not any("." in cell[-5:] for cell in cells)


def _table(header: list[str], body: list[Row], name: str) -> Table:
    if not body:
        raise DataError(f"{name} has no rows under its header. Add one for each image or class.")
    columns, cells = [], np.array([cells for _, cells in body], dtype=object).T
    for position, (title, column) in enumerate(zip(header, cells, strict=True), start=1):
        if not _UNNAMED.fullmatch(key(title)):
            columns.append(Column.of(tidy(title), column))
        elif _filled(column):
            columns.append(Column.of(f"column {position}", column, named=False))
    if (twice := repeated(column.name for column in columns)) is not None:
        raise DataError(
            f"{name} has two columns named {quote(twice)}. Rename one. If the header takes two "
            'rows, join them into one, as in "wing::red"; if there is none, add it.'
        )
    return Table(columns, [(name, number) for number, _ in body])
