"""Read classes or multi-label targets, from one column or from a column for each label."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xbottleneck.base.errors import DataError
from xbottleneck.base.text import as_number, as_truth, key, natural_order, quote, quote_all, tidy
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.tables.nested import Numbers, refuse_objects
from xbottleneck.data.tables.roles import Roles
from xbottleneck.data.tables.table import Column, Table, find_typo
from xbottleneck.data.tables.values import TableSpec, holds_measurements
from xbottleneck.models.task import UNKNOWN_CLASS, class_names

LIST_CLASSES = "list the classes with classes=[...]"


@dataclass
class Labels:
    """The ``labels``, ``label_names`` and ``label_matrix`` of a `Listing`."""

    cells: list[str | None]
    names: list[str] = field(default_factory=list)
    matrix: np.ndarray | None = None


def read_labels(finder: ImageFinder, table: Table, roles: Roles, spec: TableSpec) -> Labels:
    if spec.many_labels and not roles.labels:
        raise DataError(f"{table.name} needs one or more columns of labels. Name them with label=.")
    if not roles.labels:
        return Labels([None] * len(table))
    # A class folder or a listed class is real, even if it is "Na", "-1" or looks like a typo.
    real = {key(name) for name in (*finder.classes_of(finder.files), *spec.classes) if name}
    is_one_hot = spec.many_labels is False and _holds_vectors(roles.labels[0])
    if spec.many_labels or len(roles.labels) > 1 or is_one_hot:
        return _from_label_columns(table, roles.labels, spec, real)
    return _from_class_column(table, roles, spec, real)


def _from_class_column(table: Table, roles: Roles, spec: TableSpec, real: set[str]) -> Labels:
    column, meanings = roles.labels[0], spec.meanings
    refuse_objects(table, column)
    are_real = all(key(text) in real for text in column.known)
    if spec.many_labels is None and not are_real and (column.holds_lists or Numbers.of(column)):
        example = max(column.known, key=len)
        raise DataError(
            f"{table.cell(column, example)}, which could be several labels, or one class's name. "
            "Say which with many_labels=True or many_labels=False."
        )
    if not are_real:
        meanings.ask_about_minus_one(table, [column])
        _refuse_measurements(table, column)
    # An image that has no class yet must not become a "no" because the concepts' blanks do.
    is_named = isinstance(meanings.blank, Mapping) and meanings.of_blank(column) == "no"
    column = meanings.applied(column, yes_no=is_named)
    table.refuse_typos(column, real, LIST_CLASSES)
    texts = [tidy(t) if t in column.known or key(t) in real else None for t in column.texts]
    labels = Labels([texts[code] for code in column.codes])
    in_words = (c for c in roles.twins if not (c.is_numeric or c.is_yes_no or Numbers.of(c)))
    if (words := next(in_words, None)) is None or not column.is_numeric:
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


def _refuse_measurements(table: Table, column: Column) -> None:
    # Whole numbers may well be the ids of classes that have few images each.
    fractions = [text for text in column.known if (as_number(text) or 0) % 1]
    if fractions and holds_measurements(column):
        raise DataError(
            f"{table.cell(column, fractions[0])}, so it seems to hold continuous measurements, or "
            "means of grades. Round or bin them into classes; or, if each is a class, "
            f"{LIST_CLASSES}."
        )


def _holds_vectors(column: Column) -> bool:
    """Whether each cell has a position for each class."""
    return (numbers := Numbers.of(column)) is not None and numbers.is_vector


def _column_for_each(
    table: Table, column: Column, listed: Sequence[str], real: Collection[str]
) -> tuple[list[str], list[Column]]:
    """The labels that a column's cells list, or the positions of its vectors."""
    refuse_objects(table, column)
    numbers = Numbers.of(column)
    if numbers is not None and (numbers.is_vector or not numbers.are_ids):
        columns = numbers.columns(table)
        if listed and len(listed) != len(columns):
            raise DataError(
                f"{table.name}: column {quote(column.name)} holds vectors of {len(columns):,} "
                f"numbers, but classes=[...] names {len(listed):,}."
            )
        return list(listed) or class_names(len(columns)), columns
    if typo := find_typo(column.item_counts, real):
        cell = next(text for text in column.known if typo[0] in text)
        raise DataError(
            f"{table.cell(column, cell)}. Did you mean {quote(typo[1])} for {quote(typo[0])}? "
            f"Correct it; or, if both are real, {LIST_CLASSES}."
        )
    names = class_names(column.item_names)
    return names, column.item_columns(names)


def _from_label_columns(
    table: Table, columns: list[Column], spec: TableSpec, real: set[str]
) -> Labels:
    """Read a 0/1 column for each label, or one column of lists or vectors."""
    meanings, many = spec.meanings, spec.many_labels
    names, is_listing = [column.name for column in columns], False
    if len(columns) == 1 and not (columns[0].is_yes_no or meanings.is_ticks(columns[0])):
        is_listing = not _holds_vectors(columns[0])
        names, columns = _column_for_each(table, columns[0], spec.classes, real)
    if many and not is_listing:
        meanings.ask_about_blanks(table, [] if spec.is_sparse else columns)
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
    cells = [names[at] if n else None for at, n in zip(matrix.argmax(1), counts, strict=True)]
    zeros = np.flatnonzero((matrix == 0).all(1))
    if len(zeros) and meanings.zeros is None:
        raise DataError(
            f"{table.where(int(zeros[0]))} is one of {len(zeros):,} rows with no 1 in "
            f"{quote_all(names)}. They could be of a further class, or have no label. Name that "
            'class, as in zeros="other"; or pass zeros="unknown".'
        )
    for row in zeros if meanings.zeros != "unknown" else ():
        cells[row] = meanings.zeros
    return Labels(cells)


def _presence(table: Table, column: Column) -> np.ndarray:
    for text in column.known:
        if as_truth(text) not in (0, 1):
            raise DataError(f"{table.cell(column, text)}; a column for one label takes 0 or 1.")
    truths = [as_truth(text) if text in column.known else UNKNOWN_CLASS for text in column.texts]
    return np.array(truths, dtype=np.int64)[column.codes]
