"""Each row's class, or its many labels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import as_truth, key, natural_order, quote, quote_all, tidy
from xbottleneck.data.classes import class_names
from xbottleneck.data.tables import lists
from xbottleneck.data.tables.meanings import Meanings
from xbottleneck.data.tables.roles import Roles
from xbottleneck.data.tables.slips import find_slip
from xbottleneck.data.tables.table import Column, Table
from xbottleneck.data.task import UNKNOWN_CLASS


@dataclass
class Labels:
    """As in `Listing`."""

    cells: list[str | None]
    names: list[str] = field(default_factory=list)
    matrix: np.ndarray | None = None


def read_classes(
    table: Table, roles: Roles, meanings: Meanings, many: bool | None, folders: Collection[str]
) -> Labels:
    """From one column of classes. A word that names a folder is a class, even "Na" or "-1"."""
    column = roles.labels[0]
    are_folders = all(key(text) in folders for text in column.known)
    if many is None and not are_folders and lists.holds_lists(column):
        example = max(column.known, key=len)
        raise DataError(
            f"{table.cell(column, example)}, which could be several labels, or one class's name. "
            "Say which with many_labels=True or many_labels=False."
        )
    if not are_folders:
        meanings.ask_about_minus_one(table, [column])
    # An image that has no class yet must not become a "no" because the concepts' blanks do.
    is_named = isinstance(meanings.blank, Mapping) and meanings.of_blank(column) == "no"
    column = meanings.applied(column, yes_no=is_named)
    if slip := find_slip(column):
        warn(f"{table.cell(column, slip[0])}, which is a class of its own. Is it {quote(slip[1])}?")
    texts = [tidy(t) if t in column.known or key(t) in folders else None for t in column.texts]
    labels = Labels([texts[code] for code in column.codes])
    words = next((c for c in roles.twins if not (c.is_numeric or c.is_yes_no)), None)
    if words is None or not column.is_numeric:
        return labels
    # The numbers keep their order, which a model trained on them has too.
    both = np.flatnonzero((column.ids >= 0) & (words.ids >= 0))
    firsts = both[np.unique(column.ids[both], return_index=True)[1]]
    named = {key(column.cells[row]): tidy(words.cells[row]) for row in firsts}
    if len(named) <= column.ids.max():
        return labels
    renamed = [text and named.get(key(text), text) for text in texts]
    order = [named[number] for number in sorted(named, key=natural_order)]
    return Labels([renamed[code] for code in column.codes], order)


def read_label_columns(
    table: Table, columns: list[Column], meanings: Meanings, many: bool, ask: bool
) -> Labels:
    """From a 0/1 column for each label, or from one column that lists them."""
    names = [column.name for column in columns]
    if len(columns) == 1 and not (columns[0].is_yes_no or meanings.is_ticks(columns[0])):
        names = lists.item_names(columns[0])
        columns = lists.item_columns(columns[0], class_names(names))
    elif many:
        meanings.ask_about_blanks(table, columns if ask else [])
        meanings.ask_about_minus_one(table, columns)
    blocks = [_presence(table, meanings.applied(column)) for column in columns]
    if not blocks:
        raise DataError(f"{table.name} lists no label for any image.")
    matrix = np.stack(blocks, axis=1)
    if many:
        return Labels([None] * len(table), class_names(names), matrix)
    counts = (matrix == 1).sum(1)
    if len(several := np.flatnonzero(counts > 1)):
        both = [name for name, cell in zip(names, matrix[several[0]], strict=True) if cell == 1]
        raise DataError(
            f"{table.where(int(several[0]))} has the classes {quote_all(both)}. Keep one; or, if "
            "an image can have several labels, pass many_labels=True."
        )
    return Labels(
        [names[at] if n else None for at, n in zip(matrix.argmax(1), counts, strict=True)]
    )


def _presence(table: Table, column: Column) -> np.ndarray:
    for text in column.known:
        if as_truth(text) not in (0, 1):
            raise DataError(f"{table.cell(column, text)}; a column for one label takes 0 or 1.")
    truths = [as_truth(text) if text in column.known else UNKNOWN_CLASS for text in column.texts]
    return np.array(truths, dtype=np.int64)[column.codes]
