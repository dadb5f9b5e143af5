"""Read a user's data sets once to collect their labels, and read single inputs again later."""

import bisect
import itertools
import math
import pickle
import random
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, first_line, warn
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.text import shape_text
from xbottleneck.data.foreign.items import (
    Keys,
    Order,
    as_input,
    fields,
    find_keys,
    is_single,
    require_keys,
)
from xbottleneck.data.foreign.parts import Part, Samples
from xbottleneck.data.foreign.transforms import find_transform
from xbottleneck.data.images import open_image
from xbottleneck.data.inputs import ImageFiles, Inputs, Item, digest
from xbottleneck.data.workers import read_batches
from xbottleneck.models.preprocessing import IMAGE_FOLDER, OPEN, Decoding

# A data set is written for worker processes, and may share a file handle between threads.
ONE_READER = threading.RLock()

_ROWS_READ_TWICE = _ROWS_IN_A_BATCH = 16
# A step that is taken for one image in a hundred shows up within this many reads.
_MOST_READS = 512
_RANDOM = """\
The data set's transform is random, so a row does not give the same input twice, and scores and \
explanations would be of distorted images. Pass the same data set with your validation transform, \
such as Resize, CenterCrop, ToTensor and Normalize; or with none, and the model's own \
preprocessing is used. To augment while training, give the random steps to fit: \
xb.fit(model, dataset_with_no_transform, finetune=True, augment=your_training_transform). \
To use one random draw on purpose, pass list(dataset)."""


def opened(given: Item | Path) -> Item:
    """Open a path as ``ImageFolder`` would, to match the other images of its data set."""
    return open_image(given, IMAGE_FOLDER) if isinstance(given, Path) else given


def plain(value: Any) -> Any:
    """Convert to Python's own numbers. A tensor's view would keep its whole batch in memory."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def stamp_of(item: Item) -> bytes:
    if isinstance(item, Tensor):
        return digest("tensor", item)
    return digest("pixels", torch.from_numpy(np.array(item)))


class DatasetInputs(Inputs):
    """A data set's inputs. Each is stamped by its content, to detect a changed transform.

    Args:
        shape: The shape of every input, if they are tensors.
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
    """Reads one row of the concatenated parts."""

    def __init__(self, parts: Sequence[Part], keys: Sequence[Keys]) -> None:
        self._parts, self._keys = parts, keys
        self._starts = [0, *itertools.accumulate(len(part.indices or ()) for part in parts)]

    def __call__(self, row: int) -> Item:
        at = bisect.bisect_right(self._starts, row) - 1
        item = self._parts[at][row - self._starts[at]]
        return opened(as_input(fields(item)[self._keys[at].input]))


class SpooledInputs:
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
                "a length."
            ) from error

    def __call__(self, row: int) -> Item:
        if self._bytes is None:
            self._bytes = np.memmap(self._file, mode="r")
        return pickle.loads(self._bytes[self._ends[row] : self._ends[row + 1]].data)


@dataclass
class Read:
    """The result of reading one part: a list of values for each wanted field but the input."""

    part: Part
    keys: Keys
    count: int = 0
    values: dict[int | str, list[Any]] = field(default_factory=dict)

    def row(self, item: Any) -> tuple[Item | Path, list[Any]]:
        """An item's input, and its value for each of those fields."""
        found = fields(item)
        return as_input(found[self.keys.input]), [plain(found.get(name)) for name in self.values]


class _Summary(NamedTuple):
    """What the first pass keeps of an input. The range is NaN for an empty or scalar tensor."""

    stamp: bytes
    shape: tuple[int, ...] | None = None
    least: float = 0.0
    most: float = 0.0

    @classmethod
    def of(cls, item: Item) -> Self:
        if not isinstance(item, Tensor):
            return cls(stamp_of(item))
        ends = map(float, item.aminmax()) if item.ndim and item.numel() else (math.nan,) * 2
        return cls(stamp_of(item), tuple(item.shape), *ends)


def _in_workers(read: Read) -> Iterator[tuple[_Summary | Path, list[Any]]]:
    def summarise(at: int) -> tuple[_Summary | Path, list[Any]]:
        with ONE_READER:
            given, cells = read.row(read.part[at])
        return given if isinstance(given, Path) else _Summary.of(given), cells

    rows = range(len(read.part.indices or ()))
    batches = [rows[start : start + _ROWS_IN_A_BATCH] for start in rows[::_ROWS_IN_A_BATCH]]
    workers = None if read.part.allows_workers else 0
    summaries = read_batches(summarise, lambda _, each: list(each), batches, workers)
    return itertools.chain.from_iterable(summaries)


def read_parts(
    parts: Sequence[Part],
    image: str | None,
    label: str | Sequence[str] | None,
    columns: Sequence[str],
    order: Order | None,
    progress: bool,
) -> tuple[Inputs, list[Read]]:
    """The inputs, and each part's other fields."""
    reads: list[Read] = []
    streams: list[Iterator[Any]] = []
    for part in parts:
        items = iter(part)
        if (first := next(items, None)) is None:
            raise DataError(f"The {type(part.dataset).__name__} has no rows.")
        keys = find_keys(first, part.features, image, label, order)
        named = columns if isinstance(first, Mapping) and keys.concepts is None else []
        require_keys(first, named)
        wanted = [*keys.labels, *named, *([] if keys.concepts is None else [keys.concepts])]
        if order is None and not isinstance(first, Mapping) and is_single(fields(first).get(2)):
            wanted.append(2)  # it may turn out to be the label
        reads.append(Read(part, keys, values={name: [] for name in wanted}))
        streams.append(itertools.chain([first], items))
    if any(map(_is_random, reads)):
        raise DataError(_RANDOM)
    has_stream = any(part.indices is None for part in parts)
    is_image_folder = all(isinstance(part.dataset, Samples) for part in parts)
    copies = SpooledInputs() if has_stream else None
    collector = _Collector(copies, IMAGE_FOLDER if is_image_folder else OPEN)
    total = sum(len(part.indices or ()) for part in parts)
    with progress_bar("Reading the data set", total, progress and not has_stream) as bar:
        for read, items in zip(reads, streams, strict=True):
            rows = map(read.row, items) if copies else _in_workers(read)
            for row, cells in rows:
                collector.add(row)
                for values, cell in zip(read.values.values(), cells, strict=True):
                    values.append(cell)
                read.count += 1
                bar.advance(1)
    inputs = collector.inputs(Rereader(parts, [read.keys for read in reads]))
    if copies is not None:
        if any(_has_new_inputs(read, inputs) for read in reads if read.part.indices is None):
            raise DataError(_RANDOM)
        return inputs, reads
    if isinstance(inputs, DatasetInputs) and not all(part.allows_workers for part in parts):
        inputs.workers = 0
    if inputs.tensor_shape:
        inputs.transform = find_transform([(read.part, read.keys.input) for read in reads])
    return inputs, reads


def _generators() -> tuple[object, ...]:
    _, keys, *rest = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), np.asarray(keys).tolist(), rest


def _stamps(read: Read, items: Iterable[Any]) -> list[object]:
    inputs = (as_input(fields(item)[read.keys.input]) for item in items)
    return [x if isinstance(x, Path) else stamp_of(x) for x in inputs]


def _is_random(read: Read) -> bool:
    """Whether reading a row twice gives different inputs.

    A rarely applied step still draws a random number, so a draw leads to more reads. A draw alone
    proves nothing: Albumentations makes one even for a step that is always applied.
    """
    rows = range(min(len(read.part.indices or ()), _ROWS_READ_TWICE))
    first = _stamps(read, map(read.part.__getitem__, rows))
    for _ in range(_MOST_READS // len(rows) if rows else 0):
        before = _generators()
        if _stamps(read, map(read.part.__getitem__, rows)) != first:
            return True
        if _generators() == before:
            break
    return False


def _has_new_inputs(read: Read, inputs: Inputs) -> bool:
    """Whether a stream, when it is started again, gives an input that it did not give before."""
    if not isinstance(inputs, DatasetInputs) or isinstance(read.part.dataset, Iterator):
        return False
    again = _stamps(read, itertools.islice(read.part, _ROWS_READ_TWICE))
    seen = set(map(inputs.stamp, range(len(inputs))))
    return any(stamp not in seen for stamp in again if not isinstance(stamp, Path))


class _Collector:
    """Checks each input as it is read, and builds the `Inputs` at the end."""

    def __init__(self, copies: SpooledInputs | None, decoding: Decoding) -> None:
        self._copies, self._decoding = copies, decoding
        self._paths: list[Path] = []
        self._stamps: list[bytes] = []
        self._shape: tuple[int, ...] | None = None
        self._least, self._most = 0.0, 0.0

    def add(self, given: Item | Path | _Summary) -> None:
        if isinstance(given, Path) and not self._stamps:
            self._paths.append(given)
            return
        # Files beside pictures, as when only one split has a transform.
        new: list[Item | Path | _Summary] = [*self._paths, given]
        for one in new:
            if not isinstance(one, _Summary):
                one = _Summary.of(item := opened(one))
                if self._copies is not None:
                    self._copies.add(item)
            self._check(one)
            self._stamps.append(one.stamp)
        self._paths.clear()

    def _check(self, item: _Summary) -> None:
        row, shape = len(self._stamps), item.shape
        if row and shape != self._shape:
            first, this = (
                "a picture" if one is None else f"a tensor of {shape_text(one)}"
                for one in (self._shape, shape)
            )
            raise DataError(
                f"Input {row} of the data set is {this}, but the first is {first}. Give every "
                "split a transform that ends in one size, or give none of them a transform."
            )
        if not math.isfinite(item.least + item.most):
            raise DataError(
                f"Input {row} of the data set is empty, a single number, or holds NaN or "
                "infinity. An item is an input, or a tuple of an input and its label."
            )
        self._shape = shape
        self._least, self._most = min(self._least, item.least), max(self._most, item.most)

    def inputs(self, reread: Rereader) -> Inputs:
        if self._paths:
            return ImageFiles(self._paths, stated=self._decoding)
        shape = self._shape
        if shape is not None and len(shape) == 3 and shape[0] == 3 and self._least >= 0:
            warn(
                f"The data set's tensors lie from 0 to {self._most:.3g}, so they seem not to be "
                "normalised, and the model gets them as they are. Unless it was trained on such "
                "values, add its Normalize step; or drop the transform, and the model's own "
                "preprocessing is used."
            )
        return DatasetInputs(self._copies or reread, self._stamps, shape)
