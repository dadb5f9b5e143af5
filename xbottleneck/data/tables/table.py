"""A table as named columns of text, in which every row knows where it came from."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.names import is_unknown, key, quote, quote_all, repeated, suggest, tidy
from xbottleneck.data.splits import SPLITS, require_split
from xbottleneck.data.tables.formats import Row, check_cells, read_file

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame

IMAGE_WORDS = frozenset(
    {"image", "img", "file", "filename", "path", "filepath", "photo", "picture"}
)
LABEL_NAMES = frozenset({"label", "labels", "class", "class name", "classname", "label name"})
_UNNAMED = re.compile(r"unnamed: \d+(\.\d+)?|index level \d+|")
_MOST_TITLE_ROWS = 30


@dataclass(frozen=True, eq=False)
class Column:
    """Cells as indices into their distinct texts, so that each text is parsed once."""

    name: str
    codes: np.ndarray
    texts: list[str]
    named: bool = True

    @classmethod
    def of(cls, name: str, cells: Sequence[str] | np.ndarray, named: bool = True) -> "Column":
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(cell, len(index)) for cell in cells], dtype=np.int32)
        return cls(name, codes, [text.strip() for text in index], named)

    @cached_property
    def cells(self) -> list[str]:
        return [self.texts[code] for code in self.codes]

    @cached_property
    def known(self) -> Counter[str]:
        """How often each text stands, leaving out those that mean unknown."""
        counts: Counter[str] = Counter()
        for text, count in zip(self.texts, np.bincount(self.codes).tolist(), strict=True):
            if not is_unknown(text):
                counts[text] += count
        return counts

    def first_row(self, text: str) -> int:
        return int(np.argmax(self.codes == self.texts.index(text)))


@dataclass(frozen=True, eq=False)
class Table:
    """One table, or several joined.

    Attributes:
        columns: All of equal length.
        places: For each row, its source's name and its number there.
        splits: Each row's split, if the table came as a dict of splits.
        folders: Where the files lie, as image paths may be relative to them.
    """

    columns: list[Column]
    places: list[tuple[str, int]]
    splits: np.ndarray | None = None
    folders: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.places)

    @property
    def name(self) -> str:
        return self.places[0][0]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def where(self, row: int) -> str:
        return "{}, row {}".format(*self.places[row])

    def find(self, name: str) -> Column | None:
        return self._by_key.get(key(name))

    @cached_property
    def _by_key(self) -> dict[str, Column]:
        return {key(column.name): column for column in self.columns}

    def column(self, name: str) -> Column:
        found = self.find(name)
        if found is None:
            raise DataError(
                f"{self.name} has no column {quote(name)}.{suggest(name, self.names)} "
                f"Its columns are {quote_all(self.names, 20)}."
            )
        return found

    def cell(self, column: Column, text: str) -> str:
        """The start of a message about the first cell that holds a text."""
        return (
            f"{self.where(column.first_row(text))}: column {quote(column.name)} has {quote(text)}"
        )


def read_tables(given: TableLike | Mapping[str, TableLike], folder: Path) -> Table:
    """One table, or a dict of them by split, joined by column name."""
    if not isinstance(given, Mapping):
        return _read(given, "the table", folder)
    if not given:
        raise UsageError('table is an empty dict. Give a table for "train", "val" or "test".')
    named = [
        (require_split(split, f"table has the key {quote(split)}"), one)
        for split, one in given.items()
    ]
    named.sort(key=lambda pair: SPLITS.index(pair[0]))
    tables = [_read(one, f"the {split} table", folder) for split, one in named]
    columns: dict[str, Column] = {}
    for column in (column for table in tables for column in table.columns):
        columns.setdefault(key(column.name), column)
    for table in tables:
        lacking = [c.name for c in columns.values() if c.named and not table.find(c.name)]
        if lacking:
            warn(
                f"{table.name} lacks {quote_all(lacking)}, which another split has, so its rows "
                f"count as unknown there. Its columns are {quote_all(table.names, 20)}."
            )
    return Table(
        [_join(column, tables) for column in columns.values()],
        [place for table in tables for place in table.places],
        np.repeat([split for split, _ in named], [len(table) for table in tables]),
        tuple(dict.fromkeys(path for table in tables for path in table.folders)),
    )


def _join(like: Column, tables: list[Table]) -> Column:
    cells: list[str] = []
    for table in tables:
        column = table.find(like.name)
        cells += [column.texts[code] for code in column.codes] if column else [""] * len(table)
    return Column.of(like.name, cells, like.named)


def _read(given: object, name: str, folder: Path) -> Table:
    if isinstance(given, pd.DataFrame):
        return _from_frame(given, name, ())
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            'table must be a file, a DataFrame, or a dict of them under "train", "val" and '
            f'"test"; got {type(given).__name__}.'
        )
    path = Path(given).expanduser()
    if not path.exists() and (folder / path).is_file():
        path = folder / path
    content, folders = read_file(path), (path.absolute().parent,)
    if isinstance(content, list):
        return _from_rows(content, str(path), folders)
    return _from_frame(content, str(path), folders)


def _from_frame(frame: pd.DataFrame, name: str, folders: tuple[Path, ...]) -> Table:
    check_cells(name, *frame.shape)
    header = [str(column) for column in frame.columns]
    series = [frame.iloc[:, position] for position in range(frame.shape[1])]
    for level, title in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        if title not in header and (title or not pd.api.types.is_integer_dtype(index)):
            header.append(str(title or ""))
            series.append(index.to_series())
    columns = [one.astype(object).where(one.notna(), "").map(str).tolist() for one in series]
    filled = [row for row, cells in enumerate(zip(*columns, strict=True)) if _filled(cells)]
    cells = [[column[row] for row in filled] for column in columns]
    return _table(header, cells, [(name, row + 1) for row in filled], name, folders)


def _filled(cells: Sequence[str]) -> bool:
    return bool("".join(cells).strip())


def _from_rows(rows: list[Row], name: str, folders: tuple[Path, ...]) -> Table:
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
        cells += [""] * (width - len(cells))
    columns = [[cells[position] for _, cells in body] for position in range(width)]
    return _table(header, columns, [(name, number) for number, _ in body], name, folders)


def _header_position(rows: list[Row]) -> int:
    """Titles above a header leave most columns empty, or lack the words that headers use."""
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
    suffixes = ("", " name", " id", " path", " file")
    usual = LABEL_NAMES | {word + suffix for word in IMAGE_WORDS for suffix in suffixes}
    return any(key(cell) in usual for cell in cells) and not any("." in cell[-5:] for cell in cells)


def _table(
    header: list[str],
    cells: list[list[str]],
    places: list[tuple[str, int]],
    name: str,
    folders: tuple[Path, ...],
) -> Table:
    if not places:
        raise DataError(f"{name} has no rows under its header. Add one for each image or class.")
    columns = []
    for position, (title, column) in enumerate(zip(header, cells, strict=True), start=1):
        if not _UNNAMED.fullmatch(key(title)):
            columns.append(Column.of(tidy(title), column))
        elif _filled(column):
            columns.append(Column.of(f"column {position}", column, named=False))
    if (twice := repeated(column.name for column in columns)) is not None:
        raise DataError(
            f"{name} has two columns named {quote(twice)}. Rename one; or, if that is a value, "
            "add a header row above it."
        )
    return Table(columns, places, None, folders)
