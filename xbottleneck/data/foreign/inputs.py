"""Inputs that stay in the user's data set, and are read from it when they are needed."""

import bisect
import itertools
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from xbottleneck.backbone.decoding import IMAGE_FOLDER
from xbottleneck.base.errors import DataError, first_line
from xbottleneck.data.foreign.items import Keys, as_input, fields
from xbottleneck.data.foreign.rows import Part
from xbottleneck.data.images import open_image
from xbottleneck.data.inputs import Inputs, Item, digest

# A data set is written for worker processes, and may share a file handle between threads.
ONE_READER = threading.RLock()


def opened(given: Item | Path) -> Item:
    """A file among pictures comes from an ``ImageFolder``, so it is read as they were."""
    return open_image(given, IMAGE_FOLDER) if isinstance(given, Path) else given


def stamp_of(item: Item) -> bytes:
    if isinstance(item, Tensor):
        return digest("tensor", item)
    return digest("pixels", torch.from_numpy(np.array(item)))


class DatasetInputs(Inputs):
    """Stamped by content, since nothing else shows that a transform has changed.

    Args:
        shape: That of every input, if they are tensors.
    """

    def __init__(
        self, read: Callable[[int], Item], stamps: list[bytes], shape: tuple[int, ...] | None
    ) -> None:
        self._read, self._stamps, self.tensor_shape = read, stamps, shape

    def __len__(self) -> int:
        return len(self._stamps)

    def __getitem__(self, row: int) -> Item:
        stamp = self._stamps[row]
        with ONE_READER:
            item = self._read(int(row) % len(self))
        if stamp_of(item) != stamp:
            raise DataError(
                f"Row {row} of the data set is not what it was when first read. If the data set "
                "has changed, pass it again; if its transform is random, take that step out."
            )
        # A copy, because an augmentation may work in place.
        return item.clone() if isinstance(item, Tensor) else item

    def stamp(self, row: int) -> bytes:
        return self._stamps[row]


class Rereader:
    """Reads a row of several parts, laid end to end."""

    def __init__(self, parts: Sequence[Part], keys: Sequence[Keys]) -> None:
        self._parts, self._keys = parts, keys
        self._starts = [0, *itertools.accumulate(len(part.indices or ()) for part in parts)]

    def __call__(self, row: int) -> Item:
        at = bisect.bisect_right(self._starts, row) - 1
        item = self._parts[at][row - self._starts[at]]
        return opened(as_input(fields(item)[self._keys[at].input]))


class Copies:
    """Inputs that cannot be read twice, kept in a temporary file that has no name."""

    def __init__(self) -> None:
        self._file, self._ends = tempfile.TemporaryFile(), [0]  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._bytes: np.ndarray | None = None

    def add(self, item: Item) -> None:
        # A view would bring all of its storage with it.
        content = pickle.dumps(item.clone() if isinstance(item, Tensor) else item)
        try:
            self._ends.append(self._ends[-1] + self._file.write(content))
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"A copy of the inputs does not fit in {tempfile.gettempdir()}: "
                f"{first_line(error)}. Set TMPDIR to a larger disk, or pass a data set that has "
                "a length and no random transform."
            ) from error

    def __call__(self, row: int) -> Item:
        if self._bytes is None:
            self._bytes = np.memmap(self._file, mode="r")
        return pickle.loads(self._bytes[self._ends[row] : self._ends[row + 1]].data)
