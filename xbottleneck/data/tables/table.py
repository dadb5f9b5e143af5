"""A table as named columns of text, in which every row knows where it came from."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import as_number, as_truth, is_unknown, key, quote, quote_all, suggest

# Stands where a table has no cell at all, which is unknown whatever an empty cell means.
ABSENT = "(no such cell)"


@dataclass(frozen=True, eq=False)
class Column:
    """Cells as indices into their distinct texts, so that each text is parsed once.

    Attributes:
        unknown: The user's own words for unknown, in place of the usual ones.
        places: Where each text was written, if the rows have been rearranged since.
    """

    name: str
    codes: np.ndarray
    texts: list[str]
    named: bool = True
    unknown: frozenset[str] | None = None
    places: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, cells: Sequence[str] | np.ndarray, named: bool = True) -> "Column":
        codes, texts = pd.factorize(np.asarray(cells, dtype=object))
        return cls(name, codes, [text.strip() for text in texts], named)

    def is_unknown(self, text: str) -> bool:
        if text in ("", ABSENT):
            return True
        return is_unknown(text) if self.unknown is None else text in self.unknown

    def rewritten(self, changes: Mapping[str, str]) -> "Column":
        return replace(self, texts=[changes.get(text, text) for text in self.texts])

    @cached_property
    def cells(self) -> list[str]:
        return [self.texts[code] for code in self.codes]

    @cached_property
    def known(self) -> Counter[str]:
        """How often each text stands, leaving out those that mean unknown."""
        counts: Counter[str] = Counter()
        for text, count in zip(self.texts, np.bincount(self.codes).tolist(), strict=True):
            if not self.is_unknown(text):
                counts[text] += count
        return counts

    @cached_property
    def ids(self) -> np.ndarray:
        """For each row, a number that equal values share, whatever their case; -1 if unknown."""
        keys = [key(text) if text in self.known else None for text in self.texts]
        return pd.factorize(np.array(keys, dtype=object))[0][self.codes]

    @cached_property
    def is_numeric(self) -> bool:
        return all(as_number(text) is not None for text in self.known)

    @cached_property
    def is_yes_no(self) -> bool:
        """Whether every cell says how true something is."""
        return all(as_truth(text) is not None for text in self.known)

    @cached_property
    def words(self) -> str:
        """The name in lower case, with "PatientID" and "box.x" as two words each."""
        return " ".join(re.findall(r"[^\W_]+", key(re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name))))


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
        place = column.places.get(text) or self.where(column.cells.index(text))
        return f"{place}: column {quote(column.name)} has {quote(text)}"
