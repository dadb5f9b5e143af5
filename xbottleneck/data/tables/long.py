"""Long tables, which have a row for each image and attribute, or for each image and label."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import key, quote, quote_all, repeated, tidy
from xbottleneck.data.tables import roles
from xbottleneck.data.tables.formats import check_cells
from xbottleneck.data.tables.table import ABSENT, Column, Table

# The share of a long table's rows that may be second answers to a question.
_MOST_REPEATED = 0.05


def _named(table: Table, pattern: re.Pattern[str]) -> Column | None:
    return next((column for column in table.columns if pattern.fullmatch(column.words)), None)


def pivoted(table: Table) -> Table:
    """Pivot a table whose headings show that it is long. Any other table is returned unchanged."""
    name, value = _named(table, roles.ATTRIBUTE), _named(table, roles.VALUE)
    rest = [column for column in table.columns if column not in (name, value)]
    keys = [c for c in rest if c.named and not roles.ABOUT_ANSWER.fullmatch(c.words)] or rest
    if name is None or value is None or not keys or _owners(table, keys).is_unique:
        return table
    return _wide(table, name, value, keys)


def pivoted_as_told(
    table: Table, image: Column, label: Column | None, attribute: str | None, value: str | None
) -> tuple[Table, list[str] | None]:
    """Pivot by the columns that the user named. Also returns the new columns if they are labels.

    Args:
        label: The column of classes or labels, if there is one.
    """
    answers = table.column(value) if value else _named(table, roles.VALUE)
    name = table.column(attribute) if attribute else _named(table, roles.ATTRIBUTE) or label
    if name is None or answers is None or len({image, name, answers}) < 3:
        raise UsageError(
            "A long table has three different columns: the images; what each row is about, which "
            "attribute= or label= names; and the answer, which value= names."
        )
    # Any other column that differs between an image's rows describes one answer.
    keys = [
        column
        for column in table.columns
        if column not in (name, answers)
        and (column is label or _is_annotator(column) or not _varies(table, column, image))
    ]
    wide = _wide(table, name, answers, keys)
    return wide, wide.names[len(keys) :] if name is label else None


def _owners(table: Table, keys: Sequence[Column]) -> "pd.Series[int]":
    """An id for each row, shared by the rows of one split that have the same keys."""
    frame = pd.DataFrame({c.name: c.codes for c in keys}).assign(**{"": table.splits})
    return frame.groupby(list(frame), sort=False, dropna=False).ngroup()


def _varies(table: Table, column: Column, image: Column) -> bool:
    return _owners(table, [image, column]).max() > _owners(table, [image]).max()


def _is_annotator(column: Column) -> bool:
    return bool(roles.ANNOTATOR.fullmatch(column.words))


def _wide(table: Table, name: Column, value: Column, keys: Sequence[Column]) -> Table:
    """Pivot the table. A pair of image and attribute that has no row becomes an empty cell."""
    owner = _owners(table, keys)
    if (name.ids < 0).any():
        raise DataError(f"{table.cell(name, name.cells[name.ids.argmin()])}; name the attribute.")
    # A second answer to one question gets a second row, as another annotator's would.
    turn = owner.groupby([owner, name.ids]).cumcount()
    rows = owner.groupby([owner, turn], sort=False).ngroup().to_numpy()
    firsts = np.unique(rows, return_index=True)[1]
    check_cells(table.name, len(firsts), name.ids.max() + 1)
    columns = [
        Column.of(c.name, np.array(c.cells, object)[firsts], named=c.named, unknown=c.unknown)
        for c in keys
    ]
    answers, unanswered = np.array(value.cells, object), np.where(turn[firsts], ABSENT, "")
    for own in pd.Series(rows).groupby(name.ids).indices.values():
        cells = unanswered.astype(object)
        cells[rows[own]] = answers[own]
        first_row = dict(zip(answers[own][::-1], own[::-1], strict=True))
        places = {text: table.where(row) for text, row in first_row.items()}
        title = tidy(name.cells[own[0]])
        columns.append(Column.of(title, cells, unknown=value.unknown, places=places))
    if (twice := repeated(column.name for column in columns)) is not None:
        raise DataError(
            f"{table.name}: {quote(twice)} is the name of a column, and also stands in the column "
            f"{quote(name.name)}. Rename the column."
        )
    splits = None if table.splits is None else table.splits[firsts]
    return Table(columns, [table.places[row] for row in firsts], splits, table.folders)


def ask_about_presence(table: Table, image: Column, label: Column, free: Sequence[Column]) -> None:
    """Raise if each row names a label, and another column could say that the label is absent.

    Args:
        free: The columns that the user has given no role.
    """
    # A row for each box says that its label is present, and one for each annotator likewise.
    has_reason = any(map(roles.is_box, free)) or _is_by_annotator(table, image)
    could_answer = [
        column
        for column in free
        if column.known
        and (column.is_yes_no or column.is_numeric)
        and not roles.why_bookkeeping(column)
        and column.named
        and len({key(text) for text in column.texts}) > 1
    ]
    found = [column for column in could_answer if roles.SCORE.fullmatch(column.words)]
    if not has_reason:
        found += [column for column in could_answer if _varies(table, column, image)]
    if found:
        raise DataError(
            f"{table.name} has a row for each image and label, and the column "
            f"{quote(found[0].name)} could say whether the label in {quote(label.name)} is "
            f"present. If it does, pass value={quote(found[0].name)}. If every row's label is "
            'present, pass value="".'
        )


def ask_about_attributes(
    table: Table, image: Column, concepts: Collection[Column], free: Sequence[Column]
) -> None:
    """Raise if a column never repeats for an image, so that it could name attributes.

    Args:
        concepts: The columns that look like concepts.
        free: The columns that have no other role, including ``concepts``.
    """
    is_repeated = _owners(table, [image]).duplicated(keep=False).mean() > 0.5
    if not is_repeated or _is_by_annotator(table, image) or any(map(roles.is_box, free)):
        return
    for column in concepts:
        is_key = roles.ATTRIBUTE.fullmatch(column.words) or (
            _owners(table, [image, column]).duplicated().mean() < _MOST_REPEATED
        )
        answers = [c.name for c in free if c is not column and _varies(table, c, image)]
        if is_key and answers and not column.is_yes_no:
            raise DataError(
                f"{table.name} has a row for each image and {quote(column.name)}, so it could be "
                f"a long table, with its answers in one of {quote_all(answers)}. If so, pass "
                f"attribute={quote(column.name)} and value={quote(answers[-1])}. If its rows are "
                "those of several annotators, name the concepts with concepts=."
            )


def _is_by_annotator(table: Table, image: Column) -> bool:
    """Whether an image has one row for each annotator."""
    people = list(filter(_is_annotator, table.columns))
    return bool(people) and _owners(table, [image, *people]).is_unique
