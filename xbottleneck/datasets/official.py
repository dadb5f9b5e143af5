"""Reading the files of a published data set, and making `Data` of its arrays."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from xbottleneck.base.errors import DataError, UsageError, itemize
from xbottleneck.base.text import quote
from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.images import check_images
from xbottleneck.data.inputs import ImageFiles, Inputs
from xbottleneck.data.schema import Concepts, ConceptsLike
from xbottleneck.data.splits import stratified
from xbottleneck.data.tables.formats import read_file, read_text


def assemble(
    inputs: Inputs,
    labels: np.ndarray,
    classes: list[str],
    splits: np.ndarray,
    concepts: ConceptsLike = (),
    values: np.ndarray | None = None,
    boxes: np.ndarray | None = None,
) -> Data:
    """``splits`` has a name for each row, and ``values`` a column for each slot of ``concepts``."""
    values = np.empty((len(labels), 0)) if values is None else values
    return Data(
        inputs=inputs,
        labels=torch.from_numpy(labels).long(),
        concept_values=torch.tensor(values).float(),
        concepts=Concepts(concepts),
        classes=classes,
        splits=rows_by_split(splits),
        boxes=None if boxes is None else torch.tensor(boxes).float(),
    )


@dataclass(frozen=True)
class Lines:
    """The words on each non-empty line of a file, with the line's number."""

    path: Path
    rows: list[tuple[int, list[str]]]

    def problem(self, row: int, text: str) -> DataError:
        return DataError(f"{self.path}, line {self.rows[row][0]}: {text}.")

    def words(self, start: int) -> list[str]:
        """Each line's text from one word on, since a name may hold spaces."""
        self._require(start + 1)
        return [" ".join(words[start:]) for _, words in self.rows]

    def numbers(self, start: int, stop: int) -> np.ndarray:
        """Some columns, as a matrix."""
        self._require(stop)
        values = np.empty((len(self.rows), stop - start))
        for row, (_, words) in enumerate(self.rows):
            try:
                values[row] = words[start:stop]
            except ValueError:
                values[row] = np.nan
        if len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
            words = self.rows[bad[0]][1][start:stop]
            raise self.problem(bad[0], f"{quote(' '.join(words))} should be numbers")
        return values

    def within(self, values: np.ndarray, allowed: Sequence[float], what: str) -> np.ndarray:
        """Check that values read from this file are all allowed, and return them."""
        if len(bad := np.argwhere(~np.isin(values, allowed))):
            raise self.problem(bad[0][0], f"{values[tuple(bad[0])]:g} is not {what}")
        return values

    def ids(self, column: int, allowed: range, what: str) -> np.ndarray:
        """One column of whole numbers, each of which must be allowed."""
        return self.within(self.numbers(column, column + 1), allowed, what)[:, 0].astype(np.int64)

    def by_key(self, keys: Sequence[str]) -> "Lines":
        """The lines that begin with these words, in their order."""
        found = {row[1][0]: row for row in self.rows}
        if missing := [key for key in keys if key not in found]:
            raise DataError(f"{self.path} has no line for {quote(missing[0])}. Is it cut short?")
        return Lines(self.path, [found[key] for key in keys])

    def _require(self, count: int) -> None:
        for row, (_, words) in enumerate(self.rows):
            if len(words) < count:
                raise self.problem(row, f"it has {len(words)} fields, and needs {count}")


class Download:
    """A folder that holds a data set, in one of the places that unpacking it leads to.

    Args:
        places: Folders to look in, relative to the given one.
        source: A sentence that says where people get the data.
    """

    def __init__(self, folder: str | os.PathLike[str], places: Sequence[str], source: str) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"folder must be a path; got {type(folder).__name__}.")
        self.folder, self.source = Path(folder).expanduser().absolute(), source
        self._places = [self.folder / place for place in places]

    def look(self, *names: str) -> Path | None:
        paths = (place / name for name in names for place in self._places)
        return next((path for path in paths if path.exists()), None)

    def find(self, *names: str) -> Path:
        path = self.look(*names)
        if path is None:
            state = f"has no {names[0]}" if self.folder.is_dir() else "is not a folder"
            raise DataError(f"{self.folder} {state}. {self.source}")
        return path

    def lines(self, *names: str) -> Lines:
        path = self.find(*names)
        numbered: Iterable[tuple[int, list[str]]]
        if path.suffix == ".csv" and isinstance(table := read_file(path), list):
            cells = ((number, map(str.strip, row)) for number, row in table)
            numbered = ((number, list(filter(None, row))) for number, row in cells)
        else:
            numbered = enumerate(map(str.split, read_text(path).splitlines()), 1)
        rows = [(number, words) for number, words in numbered if words]
        if not rows:
            raise DataError(f"{path} is empty. {self.source}")
        return Lines(path, rows)

    def images(self, paths: Sequence[Path], verify: bool, progress: bool) -> ImageFiles:
        if problems := check_images(paths, progress).broken if verify else []:
            raise DataError(
                f"{len(problems):,} of {len(paths):,} images are missing or broken. {self.source}"
                f"{itemize(problems, 5)}"
            )
        return ImageFiles(paths)


def with_validation(labels: np.ndarray, is_train: np.ndarray, seed: int) -> np.ndarray:
    """Split names for an official train/test split, with a tenth of training for validation."""
    names = np.full(len(labels), "test", dtype=object)
    if is_train.any():
        names[is_train] = stratified(labels[is_train], seed, test=0.0)
    return names
