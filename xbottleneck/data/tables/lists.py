"""Cells that list several things, such as ``Mass|Nodule``."""

import re
from collections import Counter
from dataclasses import replace

from xbottleneck.base.names import as_number, key
from xbottleneck.data.classes import spellings
from xbottleneck.data.tables.table import Column


def _separator(column: Column) -> str | None:
    return next((mark for mark in "|;," if any(mark in text for text in column.known)), None)


def _items(column: Column) -> dict[str, list[str]]:
    """What each cell lists. Python's own brackets and quotes are what pandas writes for a list."""
    separator = _separator(column) or "|"
    cut = {text: re.sub(r"^\[(.*)\]$", r"\1", text).split(separator) for text in column.known}
    stripped = {text: [item.strip(" '\"") for item in items] for text, items in cut.items()}
    return {text: list(filter(None, items)) for text, items in stripped.items()}


def holds_lists(column: Column) -> bool:
    """Whether the cells are combinations of the same few things, and not plain values."""
    if (separator := _separator(column)) is None or column.is_numeric:
        return False
    cells = {tuple(map(key, items)) for items in _items(column).values()}
    shared = {x for x, count in Counter(x for items in cells for x in items).items() if count > 1}
    if separator != ",":
        return bool(shared) or () in cells
    # "bilobed, small" beside "bilobed, large" may well be two plain values.
    is_reordered = len(set(map(frozenset, cells))) < len(cells)
    return is_reordered or any((item,) in cells for item in shared)


def item_names(column: Column) -> list[str]:
    return list(spellings(Counter(x for items in _items(column).values() for x in items)).values())


def are_numbers(names: list[str]) -> bool:
    return all(as_number(name) is not None for name in names)


def item_columns(column: Column, names: list[str]) -> list[Column]:
    """A yes/no column for each name, called ``column::name``."""
    lists = {text: set(map(key, items)) for text, items in _items(column).items()}
    cells = (
        {text: str(int(word in has)) for text, has in lists.items()} for word in map(key, names)
    )
    return [
        replace(column.rewritten(changes), name=f"{column.name}::{name}")
        for name, changes in zip(names, cells, strict=True)
    ]
