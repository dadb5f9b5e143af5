"""Unwrap loaders, subsets and concatenations into parts: some rows of one data set each.

Hugging Face data sets are recognised by their attributes, so that library is never imported.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils import data as torch_data
from torchvision.datasets import folder as vision

from xbottleneck.base.errors import DataError, UsageError, XBottleneckError, first_line
from xbottleneck.base.text import distinct
from xbottleneck.data.dataset import Rows

_NOT_DATA_SETS = (str, bytes, Mapping, Tensor, np.ndarray, pd.DataFrame)
_STOCK = ("builtins", "torch", "torchvision", "datasets", "xbottleneck")


@dataclass(frozen=True, eq=False)
class Part:
    """Some rows of one data set.

    Attributes:
        indices: Which rows; None for a stream, which can only be read in order.
        collate: A loader's own ``collate_fn``, which may be where the inputs are preprocessed.
        has_workers: Whether the user's own loader reads it in worker processes.
        stand_ins: The copies that this process reads, as `stand_in` keeps them.
    """

    dataset: Any
    indices: Sequence[int] | None
    collate: Callable[[list[Any]], Any] | None = None
    has_workers: bool = False
    stand_ins: dict[int, Any] = field(default_factory=dict)

    def __getitem__(self, at: int) -> Any:
        assert self.indices is not None
        try:
            return self._collated(self.reader[self.indices[at]])
        except XBottleneckError:
            raise
        except Exception as error:
            raise DataError(
                f"Row {self.indices[at]} of the {type(self.dataset).__name__} cannot be read: "
                f"{type(error).__name__}: {first_line(error)}."
            ) from error

    def __iter__(self) -> Iterator[Any]:
        if self.indices is None:
            return map(self._collated, self.dataset)
        return (self[at] for at in range(len(self.indices)))

    @property
    def allows_workers(self) -> bool:
        """Whether forking is safe. The user's code may hold a connection that would be shared."""
        return self.has_workers or _is_stock(self.dataset)

    @property
    def reader(self) -> Any:
        """The data set to index. Only workers use the original, so each opens its own files."""
        is_worker = torch_data.get_worker_info() is not None
        if is_worker or _is_stock(self.dataset):
            return self.dataset
        return stand_in(self.dataset, self.stand_ins)

    def _collated(self, item: Any) -> Any:
        return item if self.collate is None else _first(self.collate([item]))

    @cached_property
    def classes(self) -> list[str] | None:
        """The class names, by torchvision's convention. None if they are uncertain."""
        source = self.dataset
        if getattr(source, "target_transform", None) is not None:
            return None
        names, indices = getattr(source, "classes", None), getattr(source, "class_to_idx", None)
        names = list(names) if isinstance(names, list | tuple | np.ndarray) else None
        if names and isinstance(names[0], tuple | list):  # ImageNet's synonyms
            return distinct([str(synonyms[0]) for synonyms in names])
        if isinstance(source, vision.DatasetFolder):
            # Its labels were fixed when it was made, whatever was done to its names since.
            root = Path(source.root)
            folders = {
                (index, Path(path).relative_to(root).parts[0])
                for path, index in source.samples
                if Path(path).parent.parent.is_relative_to(root)
            }
            if any(name in (indices or ()) for _, name in folders):
                unused = {(at, n) for n, at in indices.items() if n not in dict(folders).values()}  # type: ignore[union-attr]
                return _by_index(folders | unused)
        if isinstance(indices, Mapping) and indices:
            return _by_index({(index, name) for name, index in indices.items()})
        return names and list(map(str, names))

    @property
    def features(self) -> Mapping[str, Any]:
        """Hugging Face's description of each column."""
        features = getattr(self.dataset, "features", None)
        return features if isinstance(features, Mapping) else {}

    def stored_labels(self, column: str) -> list[Any] | None:
        """A Hugging Face column before any transform; None for a stream, which hides that."""
        if self.indices is None:
            return None
        stored = list(self.dataset.with_format(None)[column])
        return [stored[at] for at in self.indices]

    def as_files(self) -> "Part":
        """A plain ``ImageFolder`` gives paths, so that its files are known by name."""
        source = self.dataset
        is_plain = (
            _reads_like(source, vision.DatasetFolder)
            and source.loader is vision.default_loader
            and source.transform is source.target_transform is self.collate is None
        )
        return replace(self, dataset=Samples(source.samples, self.classes)) if is_plain else self


@dataclass(frozen=True)
class Samples:
    """The files of a plain ``ImageFolder``."""

    samples: list[tuple[str, int]]
    classes: list[str] | None

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.samples[index]


def _by_index(pairs: set[tuple[Any, Any]]) -> list[str] | None:
    """Folders that share an index are one class."""
    if {index for index, _ in pairs} != set(range(count := len(dict(pairs)))):
        return None
    return [" or ".join(sorted(str(n) for at, n in pairs if at == index)) for index in range(count)]


def _first(batch: Any) -> Any:
    """The item in a batch of one."""
    if isinstance(batch, Mapping):
        return {name: part[0] for name, part in batch.items()}
    return [part[0] for part in batch] if isinstance(batch, list | tuple) else batch[0]


def _reads_like(source: object, kind: type[Any]) -> bool:
    return isinstance(source, kind) and type(source).__getitem__ is kind.__getitem__


def _is_stock(source: Any) -> bool:
    """Whether only code from torch, torchvision, Hugging Face or this library reads the rows."""
    if isinstance(source, Rows):
        return source.data.inputs.workers != 0
    module = getattr(type(source).__getitem__, "__module__", "builtins").partition(".")[0]
    is_loaded_as_usual = getattr(source, "loader", None) in (None, vision.default_loader)
    return module in _STOCK and is_loaded_as_usual and not hasattr(source, "dataset")


def parts_of(source: Any) -> list[Part]:
    if not isinstance(source, torch_data.DataLoader):
        return [part.as_files() for part in _unwrapped(source, None)]
    usual = (torch_data.default_collate, torch_data.default_convert)
    collate = None if source.collate_fn in usual else source.collate_fn
    parts = _unwrapped(source.dataset, None if _is_stream(source.dataset) else _sampled(source))
    has_workers = source.num_workers > 0
    return [replace(part, collate=collate, has_workers=has_workers).as_files() for part in parts]


def _is_stream(source: object) -> bool:
    has_columns = hasattr(source, "column_names") and isinstance(source, Iterable)
    return isinstance(source, torch_data.IterableDataset) or (
        has_columns and not isinstance(source, Sized)
    )


def _sampled(loader: torch_data.DataLoader[Any]) -> Sequence[int] | None:
    """The rows that a loader draws from, each once. None for all."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    # Accelerate wraps a batch sampler in another, which deals its batches out to the processes.
    sampler = getattr(sampler, "batch_sampler", sampler)
    sampler = sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler
    if isinstance(sampler, torch_data.DistributedSampler):
        return None
    if isinstance(sampler, torch_data.RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    return sorted({int(row) for drawn in sampler for row in np.ravel(drawn)})


def _unwrapped(source: Any, indices: Sequence[int] | None) -> list[Part]:
    if _is_stream(source):
        return [Part(source, None)]
    is_indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if not is_indexed or isinstance(source, _NOT_DATA_SETS):
        raise UsageError(
            "data must come from xb.load_images, xb.load_tensors or xb.datasets; or be a folder, "
            "a torch Dataset or DataLoader, a Hugging Face data set, or a dict of those sets by "
            f"split. Got {type(source).__name__}."
        )
    indices = range(len(source)) if indices is None else indices
    if _reads_like(source, torch_data.Subset):
        return _unwrapped(source.dataset, [int(source.indices[at]) for at in indices])
    if not _reads_like(source, torch_data.ConcatDataset):
        return [Part(source, indices)]
    # Each has class names of its own, so rows are taken one data set at a time.
    parts, start = [], 0
    for inner, stop in zip(source.datasets, source.cumulative_sizes, strict=True):
        parts += _unwrapped(inner, [at - start for at in indices if start <= at < stop])
        start = stop
    return parts


def _can_be_copied(dataset: Any) -> bool:
    """Whether an object keeps all of its state in attributes. A list does not."""
    kind: Any = type(dataset)
    is_plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    return is_plain and hasattr(dataset, "__dict__")


def stand_in(dataset: Any, made: dict[int, Any]) -> Any:
    """A shallow copy of a data set, and of the data sets, lists and dicts that it holds.

    Reading the copy leaves the original unchanged, even if it opens a file on first use.

    Args:
        made: The copies so far, by the id of their original. A database such as LMDB may be opened
            only once in a process, so splits of one data set share one copy.
    """
    kind = type(dataset)
    if not _can_be_copied(dataset):
        return dataset
    if id(dataset) in made:
        return made[id(dataset)]
    if hasattr(kind, "__del__"):
        # The copy must not close the files that it shares with the original.
        kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
    # copy.copy never returns for a wrapper whose __getattr__ asks the data set inside it.
    other = made[id(dataset)] = object.__new__(kind)
    for name, value in vars(dataset).items():
        if isinstance(value, torch_data.Dataset):
            value = stand_in(value, made)
        vars(other)[name] = copy.copy(value) if type(value) in (list, dict) else value
    return other


def callables(dataset: Any) -> Iterator[tuple[dict[str, Any], str, Callable[..., Any]]]:
    """Each callable attribute of a stand-in and of those inside it, with where it is kept."""
    attributes = vars(dataset) if _can_be_copied(dataset) else {}
    for name, value in list(attributes.items()):
        if isinstance(value, torch_data.Dataset):
            yield from callables(value)
        elif callable(value):
            yield attributes, name, value
