"""One pass over a user's data sets, which finds their labels and stamps their inputs."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.backbone.decoding import IMAGE_FOLDER, OPEN, Decoding
from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import shape_text
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.foreign.inputs import Copies, DatasetInputs, Rereader, opened, stamp_of
from xbottleneck.data.foreign.items import Keys, as_input, fields, find_keys, plain, require_keys
from xbottleneck.data.foreign.rows import Part, Samples
from xbottleneck.data.inputs import ImageFiles, Inputs, Item

_ROWS_READ_TWICE = 16
RANDOM_NOTE = "The data set's transform is random, so one draw of each input is used throughout."


@dataclass
class Read:
    """What one part holds, besides its inputs: a list of values for each field that was wanted."""

    part: Part
    keys: Keys
    count: int = 0
    values: dict[int | str, list[Any]] = field(default_factory=dict)


def read_parts(
    parts: Sequence[Part],
    image: str | None,
    label: str | Sequence[str] | None,
    columns: Sequence[str],
    progress: bool,
) -> tuple[Inputs, list[Read], tuple[str, ...]]:
    """The inputs, each part's other fields, and notes for the reader of scores."""
    reads: list[Read] = []
    streams: list[Iterator[Any]] = []
    for part in parts:
        items = iter(part)
        if (first := next(items, None)) is None:
            raise DataError(f"The {type(part.dataset).__name__} has no rows.")
        keys = find_keys(first, part.features, image, label)
        named = columns if isinstance(first, Mapping) and keys.concepts is None else []
        require_keys(first, named)
        wanted = [*keys.labels, *named, *([] if keys.concepts is None else [keys.concepts])]
        reads.append(Read(part, keys, values={name: [] for name in wanted}))
        streams.append(itertools.chain([first], items))
    is_random = any(_is_random(read) for read in reads)
    if is_random:
        warn(
            f"{RANDOM_NOTE} Take the random steps out to measure or explain the whole images; "
            "to augment while fine-tuning, pass augment= to fit."
        )
    has_stream = any(part.indices is None for part in parts)
    is_image_folder = all(isinstance(part.dataset, Samples) for part in parts)
    copies = Copies() if is_random or has_stream else None
    collector = _Collector(copies, IMAGE_FOLDER if is_image_folder else OPEN)
    total = sum(len(part.indices or ()) for part in parts)
    with progress_bar("Reading the data set", total, progress and not has_stream) as bar:
        for read, items in zip(reads, streams, strict=True):
            for item in map(fields, items):
                collector.add(as_input(item[read.keys.input]))
                for name, values in read.values.items():
                    values.append(plain(item.get(name)))
                read.count += 1
                bar.advance(1)
    inputs = collector.inputs(Rereader(parts, [read.keys for read in reads]))
    return inputs, reads, (RANDOM_NOTE,) if is_random else ()


def _generators() -> tuple[object, ...]:
    _, keys, *rest = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), np.asarray(keys).tolist(), rest


def _is_random(read: Read) -> bool:
    """A step that is seldom taken still draws a number; one with its own generator shows itself."""
    rows, before = range(min(len(read.part.indices or ()), _ROWS_READ_TWICE)), _generators()

    def stamps() -> list[object]:
        inputs = (as_input(fields(read.part[at])[read.keys.input]) for at in rows)
        return [x if isinstance(x, Path) else stamp_of(x) for x in inputs]

    return stamps() != stamps() or _generators() != before


class _Collector:
    def __init__(self, copies: Copies | None, decoding: Decoding) -> None:
        self._copies, self._decoding = copies, decoding
        self._paths: list[Path] = []
        self._stamps: list[bytes] = []
        self._shape: tuple[int, ...] | None = None
        self._least, self._most = 0.0, 0.0

    def add(self, given: Item | Path) -> None:
        if isinstance(given, Path) and not self._stamps:
            self._paths.append(given)
            return
        # Files beside pictures, as when only one split has a transform.
        for item in map(opened, [*self._paths, given]):
            self._check(item)
            self._stamps.append(stamp_of(item))
            if self._copies is not None:
                self._copies.add(item)
        self._paths.clear()

    def _check(self, item: Item) -> None:
        row, shape = len(self._stamps), tuple(item.shape) if isinstance(item, Tensor) else None
        if row and shape != self._shape:
            first, this = (
                "a picture" if one is None else f"a tensor of {shape_text(one)}"
                for one in (self._shape, shape)
            )
            raise DataError(
                f"Input {row} of the data set is {this}, but the first is {first}. Give every "
                "split a transform that ends in one size, or give none of them a transform."
            )
        self._shape = shape
        if isinstance(item, Tensor):
            if not (item.ndim and item.numel() and item.isfinite().all()):
                raise DataError(
                    f"Input {row} of the data set is empty, a single number, or holds NaN or "
                    "infinity. An item is an input, or a tuple of an input and its label."
                )
            self._least = min(self._least, float(item.min()))
            self._most = max(self._most, float(item.max()))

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
