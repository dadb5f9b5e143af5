"""Labels that take more than one word: a 0/1 column for each, or a list in one cell."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import as_truth, is_unknown, key, quote_all
from xbottleneck.data.classes import class_names, spellings
from xbottleneck.data.tables.table import Column, Table
from xbottleneck.data.task import UNKNOWN_CLASS


def label_matrix(table: Table, columns: Sequence[Column]) -> tuple[list[str], np.ndarray]:
    """The labels' names, and N×C: 1 if present, 0 if not, -1 if unknown."""
    if len(columns) == 1 and any(as_truth(text) is None for text in columns[0].known):
        return _from_lists(columns[0])
    blocks = [_from_yes_no(table, column) for column in columns]
    return class_names([column.name for column in columns]), np.stack(blocks, axis=1)


def _from_yes_no(table: Table, column: Column) -> np.ndarray:
    for text in column.known:
        if as_truth(text) not in (0, 1):
            raise DataError(f"{table.cell(column, text)}; a column for one label takes 0 or 1.")
    truths = [UNKNOWN_CLASS if is_unknown(text) else as_truth(text) for text in column.texts]
    return np.array(truths, dtype=np.int64)[column.codes]


def _from_lists(column: Column) -> tuple[list[str], np.ndarray]:
    lists = {text: [x for x in re.split("[|;,]", text) if x.strip()] for text in column.known}
    names = spellings(Counter(item for items in lists.values() for item in items))
    position = {word: index for index, word in enumerate(names)}
    rows = np.zeros((len(column.texts), len(names)), dtype=np.int64)
    for row, text in zip(rows, column.texts, strict=True):
        if text in lists:
            row[[position[key(item)] for item in lists[text]]] = 1
        else:
            row[:] = UNKNOWN_CLASS
    return class_names(names.values()), rows[column.codes]


def one_label_each(table: Table, names: list[str], matrix: np.ndarray) -> list[str | None]:
    """Each row's class, from a 0/1 column for each class."""
    counts = (matrix == 1).sum(1)
    if len(several := np.flatnonzero(counts > 1)):
        both = [name for name, cell in zip(names, matrix[several[0]], strict=True) if cell == 1]
        raise DataError(
            f"{table.where(int(several[0]))} has the classes {quote_all(both)}. Keep one; or, if "
            "an image can have several labels, pass many_labels=True."
        )
    return [names[at] if n else None for at, n in zip(matrix.argmax(1), counts, strict=True)]
