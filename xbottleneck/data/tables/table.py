"""A table as named columns of text. Each row keeps its source and number, for error messages."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rapidfuzz.distance import OSA

from xbottleneck.base.errors import DataError
from xbottleneck.base.text import as_number, as_truth, is_unknown, key, quote, quote_all, suggest
from xbottleneck.models.task import spellings

# Marks a cell that the table does not have. It is always unknown, whatever an empty cell means.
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
    def of(cls, name: str, cells: Sequence[str] | np.ndarray, **fields: Any) -> "Column":
        codes, texts = pd.factorize(np.asarray(cells, dtype=object))
        return cls(name, codes, [text.strip() for text in texts], **fields)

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
        """How often each text occurs, leaving out those that mean unknown."""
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

    def categorical(self) -> pd.Categorical:
        """Each value as it is first written; missing if it is unknown."""
        ids, firsts = np.unique(self.ids, return_index=True)
        texts = [self.texts[code] for code in self.codes[firsts[ids >= 0]]]
        return pd.Categorical.from_codes(self.ids, pd.Index(texts, dtype=object))

    @cached_property
    def is_numeric(self) -> bool:
        return all(as_number(text) is not None for text in self.known)

    @cached_property
    def is_yes_no(self) -> bool:
        """Whether every known cell is yes, no or a probability."""
        return all(as_truth(text) is not None for text in self.known)

    @cached_property
    def words(self) -> str:
        """The name in lower case, with "PatientID" and "box.x" as two words each."""
        return " ".join(re.findall(r"[^\W_]+", key(re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name))))

    @cached_property
    def _separator(self) -> str | None:
        return next((mark for mark in "|;," if any(mark in text for text in self.known)), None)

    @cached_property
    def _items(self) -> dict[str, list[str]]:
        """The items that each cell lists. pandas writes a list with brackets and quotes."""
        mark = self._separator or "|"
        cut = {text: re.sub(r"^\[(.*)\]$", r"\1", text).split(mark) for text in self.known}
        stripped = {text: [item.strip(" '\"") for item in items] for text, items in cut.items()}
        return {text: list(filter(None, items)) for text, items in stripped.items()}

    @property
    def holds_lists(self) -> bool:
        """Whether the cells combine the same few items, rather than being plain values."""
        if self._separator is None or self.is_numeric:
            return False
        cells = {tuple(map(key, items)) for items in self._items.values()}
        shared = {x for x, n in Counter(x for items in cells for x in items).items() if n > 1}
        if self._separator != ",":
            return bool(shared) or () in cells
        # "bilobed, small" beside "bilobed, large" may well be two plain values.
        is_reordered = len(set(map(frozenset, cells))) < len(cells)
        return is_reordered or any((item,) in cells for item in shared)

    @property
    def item_names(self) -> list[str]:
        return list(spellings(Counter(x for own in self._items.values() for x in own)).values())

    @property
    def item_counts(self) -> Counter[str]:
        """The number of rows that list each item."""
        counts: Counter[str] = Counter()
        for text, items in self._items.items():
            counts.update(dict.fromkeys(items, self.known[text]))
        return counts

    def item_columns(self, names: list[str]) -> list["Column"]:
        """A yes/no column for each name, called ``column::name``."""
        lists = {text: set(map(key, items)) for text, items in self._items.items()}
        return [
            self.part(name, {text: str(int(word in has)) for text, has in lists.items()})
            for name, word in zip(names, map(key, names), strict=True)
        ]

    def part(self, name: object, changes: Mapping[str, str]) -> "Column":
        """A column called ``column::name``, which holds one part of each cell."""
        return replace(self.rewritten(changes), name=f"{self.name}::{name}")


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

    def refuse_typos(self, column: Column, real: Collection[str] = (), cure: str = "") -> None:
        """Raise if `find_typo` finds a typo. ``cure`` says how to keep both spellings."""
        if typo := find_typo(column.known, real):
            advice = cure and f" Correct it; or, if both are real, {cure}."
            raise DataError(f"{self.cell(column, typo[0])}. Did you mean {quote(typo[1])}?{advice}")


def find_typo(texts: Mapping[str, int], real: Collection[str] = ()) -> tuple[str, str] | None:
    """Find a rare text that is one keystroke from a common one. Returns both.

    Args:
        texts: How often each text occurs.
        real: The keys of texts that are known not to be typos.
    """
    counts: Counter[str] = Counter()
    for text, count in texts.items():
        counts[key(text)] += count
    most = max(2, counts.total() / 500)
    rare = [word for word, count in counts.items() if count <= most and word not in real]
    common = counts.most_common(50)
    for word in rare[:1000]:
        for usual, count in common:
            if count >= 4 * counts[word] and is_typo(word, usual):
                written = {key(text): text for text in texts}
                return written[word], written[usual]
    return None


def one_typo_apart(first: str, second: str) -> bool:
    """Whether one letter dropped, added or changed, or two swapped, makes one the other."""
    return OSA.distance(first, second, score_cutoff=1) == 1


def is_typo(word: str, usual: str) -> bool:
    if re.sub(r"[\s.,;:!*'\"-]", "", word) == re.sub(r"[\s.,;:!*'\"-]", "", usual):
        return not re.search(r"\d|-$", word + " " + usual) and not word.endswith("-")
    # "type a" and "type b", or "grade 1" and "grade 2", differ on purpose.
    differing = [part for part in usual.split() if part not in word.split()]
    spelt_out = all(len(part) > 2 and part.isalpha() for part in "-".join(differing).split("-"))
    return spelt_out and not re.search(r"\d", word) and one_typo_apart(word, usual)
