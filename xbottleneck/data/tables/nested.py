"""Cells that hold more than one value: a vector of numbers, or a JSON object."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError, parse_json
from xbottleneck.base.text import as_number, as_truth, is_unknown, quote, repeated
from xbottleneck.data.tables.formats import check_cells
from xbottleneck.data.tables.table import ABSENT, Column, Table

_OBJECT = re.compile(r"""\[?\s*\{\s*["'].*:""", re.DOTALL)
# What Python, NumPy and torch write round a vector. "(0, 10]" is an interval, and no vector.
_BRACKETED = re.compile(r"(?:(?:tensor|array)\()?\[(.*)\](?:(?:,\s*dtype=.*)?\))?|\((.*)\)", re.S)
_CELLS_JUDGED = 200
_SCALAR_TYPE = re.compile(r"np\.\w+\(([^()]*)\)")


def cell_text(cell: Any) -> str:
    """A DataFrame's cell, as it would be written in a CSV file. A bar alone is an empty list."""
    if isinstance(cell, str):
        return cell
    if getattr(cell, "ndim", 0) or hasattr(cell, "detach"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return json.dumps({str(name): one for name, one in cell.items()}, default=cell_text)
    if isinstance(cell, list | tuple | set):
        return "|".join("nan" if one is None else cell_text(one) for one in cell) or "|"
    return str(cell)


def flattened(table: Table) -> Table:
    """Each column of JSON objects becomes a column for each key, called ``column::key``."""
    columns = [one for column in table.columns for one in _by_key(table, column)]
    if (twice := repeated(column.name for column in columns)) is not None:
        raise DataError(f"{table.name} has two columns or keys named {quote(twice)}. Rename one.")
    return replace(table, columns=columns)


def _by_key(table: Table, column: Column) -> list[Column]:
    if not all(text.startswith("{") or column.is_unknown(text) for text in column.texts):
        return [column]
    objects = {text: _parsed(text) for text in column.known}
    if not any(objects.values()) or None in objects.values():
        return [column]
    frame = pd.json_normalize([objects.get(text) or {} for text in column.texts], sep="::")
    check_cells(table.name, len(table), frame.shape[1])
    is_known = [text in objects for text in column.texts]
    columns = []
    for name, cells in frame.items():
        texts = np.where(is_known, texts_of(cells), ABSENT).astype(object)[column.codes]
        title = f"{column.name}::{name}"
        columns.append(Column.of(title, texts, named=column.named, unknown=column.unknown))
    return columns


def texts_of(cells: "pd.Series[Any]") -> list[str]:
    return list(map(cell_text, cells.astype(object).where(cells.notna(), "").tolist()))


def _parsed(text: str) -> dict[Any, Any] | None:
    """JSON, or a dict as pandas writes it into a CSV file."""
    for parse in (parse_json, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(text), dict) else None
    return None


def holds_objects(column: Column) -> bool:
    """Whether a column has JSON that `flattened` could not turn into columns."""
    return any(_OBJECT.match(text) for text in column.known)


def refuse_objects(table: Table, column: Column) -> None:
    if text := next(filter(_OBJECT.match, column.known), None):
        raise DataError(
            f"{table.cell(column, text)}. JSON is read only where each cell of a column is one "
            "whole object. Give each value a column of its own."
        )


@dataclass(frozen=True)
class Numbers:
    """A column whose cells are lists of numbers. A few cells may be mistakes.

    Attributes:
        items: For each distinct cell, its numbers as they are written.
    """

    column: Column
    items: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, column: Column) -> Self | None:
        if column.is_numeric:
            return None
        usual = [_split(text) for text, _ in column.known.most_common(_CELLS_JUDGED)]
        if sum(all(map(_is_number, items)) for items in usual) <= len(usual) / 2:
            return None
        found = cls(column, {text: _split(text) for text in column.known})
        has_brackets = any(_BRACKETED.fullmatch(text) or "|" in text for text in found.items)
        is_listed = found.is_vector or has_brackets or column.holds_lists
        return found if is_listed and max(map(len, usual)) > 1 else None

    @cached_property
    def _truths(self) -> set[float | None]:
        texts = {one for items in self.items.values() for one in items}
        return {as_truth(text) for text in texts if not _is_missing(text)}

    @property
    def is_vector(self) -> bool:
        """Whether all cells have the same length, and each item is yes, no or a probability."""
        return len(set(map(len, self.items.values()))) == 1 and None not in self._truths

    @property
    def is_binary(self) -> bool:
        return self.is_vector and self._truths <= {0, 1}

    @property
    def is_one_hot(self) -> bool:
        ones = (sum(as_truth(one) == 1 for one in items) for items in self.items.values())
        return self.is_binary and all(count <= 1 for count in ones)

    @property
    def are_ids(self) -> bool:
        """Whether a cell could list the things that are present, by their numbers."""
        lists = self.items.values()
        is_whole = not any((as_number(one) or 0) % 1 for items in lists for one in items)
        return is_whole and all(len(set(items)) == len(items) for items in lists)

    def columns(self, table: Table) -> list[Column]:
        """A column for each position, called ``column::0`` and so on."""
        self._require_vector(table)
        width = len(next(iter(self.items.values())))
        check_cells(table.name, len(table), width)
        cells = (
            {text: ABSENT if _is_missing(own[at]) else own[at] for text, own in self.items.items()}
            for at in range(width)
        )
        return [self.column.part(at, changes) for at, changes in enumerate(cells)]

    def _require_vector(self, table: Table) -> None:
        if self.is_vector:
            return
        lengths = {text: len(items) for text, items in self.items.items()}
        usual = max(set(lengths.values()), key=list(lengths.values()).count)
        for text, items in self.items.items():
            odd = [one for one in items if as_truth(one) is None and not _is_missing(one)]
            if odd or len(items) != usual:
                cause = (
                    f"has {quote(odd[0])} in it"
                    if odd
                    else (f"does not have the usual length of {usual}")
                )
                raise DataError(
                    f"{table.cell(self.column, text)}, a vector that {cause}. A vector is read if "
                    "every cell has the same count of numbers, each from 0 to 1. Otherwise give "
                    "each position a column of its own."
                )


def _split(text: str) -> list[str]:
    if match := _BRACKETED.fullmatch(text):
        text = match[1] or match[2] or ""
    text = re.sub(r"[\[\]'\"]", " ", _SCALAR_TYPE.sub(r"\1", text))
    separator = next((mark for mark in "|;," if mark in text), None)
    return [item.strip() for item in text.split(separator) if item.strip()]


def _is_missing(item: str) -> bool:
    return item == "None" or is_unknown(item)


def _is_number(item: str) -> bool:
    """NumPy writes "..." for the middle of a long vector."""
    is_word = item in ("True", "False", "true", "false", "...")
    return is_word or _is_missing(item) or as_number(item) is not None
