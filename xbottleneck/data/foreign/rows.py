"""The rows behind a torch or Hugging Face data set, and each one's input, label and concepts.

Hugging Face's sets are recognised by what they offer, so their library is never imported.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data
from torchvision.datasets import folder as vision

from xbottleneck.base.errors import DataError, UsageError, XBottleneckError, first_line
from xbottleneck.base.text import distinct, quote, quote_all, suggest
from xbottleneck.data.dataset import Rows
from xbottleneck.data.foreign.order import Order, is_vector, positions
from xbottleneck.data.foreign.stand_ins import stand_in
from xbottleneck.data.images import open_image
from xbottleneck.data.inputs import Item
from xbottleneck.models.preprocessing import Decoding

_INPUT_KEYS = ("pixel_values", "image", "img", "images", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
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
    def bears_workers(self) -> bool:
        """The user's own code may hold a connection, which forked workers would share."""
        return self.has_workers or _is_stock(self.dataset)

    @property
    def reader(self) -> Any:
        """Only workers read the original, so each opens for itself what it opens on first use."""
        is_worker = torch_data.get_worker_info() is not None
        if is_worker or _is_stock(self.dataset):
            return self.dataset
        return stand_in(self.dataset, self.stand_ins)

    def _collated(self, item: Any) -> Any:
        return item if self.collate is None else _first(self.collate([item]))

    @cached_property
    def classes(self) -> list[str] | None:
        """What the labels are called, in torchvision's convention; None if that is not sure."""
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
    """Whether it is read by the code of torch, torchvision or Hugging Face, or by ours."""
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
    if not is_indexed or isinstance(
        source, str | bytes | Mapping | Tensor | np.ndarray | pd.DataFrame
    ):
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


class Keys(NamedTuple):
    """Where an item keeps each thing: at a position, or under a name."""

    input: int | str
    labels: list[int | str]
    concepts: int | str | None


def fields(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(enumerate(item if isinstance(item, list | tuple) else [item]))


def find_keys(
    item: Any,
    features: Mapping[str, Any],
    image: str | None,
    label: str | Sequence[str] | None,
    order: Order | None,
) -> Keys:
    found = fields(item)
    chosen = [label] if isinstance(label, str) else list(label or ())
    require_keys(item, [*chosen, *([] if image is None else [image])])
    if order is not None:
        at = positions(order, item)
        return Keys(at["input"], [at["label"]] if "label" in at else [], at.get("concepts"))
    if not isinstance(item, Mapping):
        return Keys(0, [1] if 1 in found else [], 2 if is_vector(found.get(2)) else None)
    pictures = [name for name, value in found.items() if isinstance(value, Image.Image)]
    inputs = [image] if image else [name for name in _INPUT_KEYS if name in found][:1] or pictures
    if len(inputs) != 1:
        raise DataError(
            f"None of the fields {quote_all(found)} is clearly the input. "
            "Name it: xb.as_data(dataset, image=...)."
        )
    classes = [name for name in found if label_names(features.get(name))]
    labels = chosen or [name for name in _LABEL_KEYS if name in found] or classes
    if len(labels) > 1 and not chosen:
        raise DataError(
            f"Each of {quote_all(labels)} could be the class. "
            "Choose one: xb.as_data(dataset, label=...)."
        )
    return Keys(inputs[0], list(labels), "concepts" if "concepts" in found else None)


def require_keys(item: Any, names: Collection[str]) -> None:
    known = [name for name in fields(item) if isinstance(name, str)]
    for name in names:
        if name not in known:
            raise DataError(
                f"The data set's items have no field {quote(name)}.{suggest(name, known)} "
                f"Their named fields are: {quote_all(known)}."
            )


def label_names(feature: Any) -> list[str] | None:
    """The names of a Hugging Face ``ClassLabel``, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def plain(value: Any) -> Any:
    """Python's own numbers, which keep no batch alive as a tensor's view would."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def as_input(value: Any) -> Item | Path:
    """A file, a picture, or a preprocessed tensor. Bytes in the shape of an image are a picture."""
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser().absolute()
    if isinstance(value, Image.Image):
        # The data set has decoded it, so an EXIF tag that is left on it was meant to be ignored.
        return open_image(value, Decoding("pillow", 16))
    try:
        x = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            "An input must be a PIL image, a path, a tensor or an array; "
            f"the data set gives {type(value).__name__}."
        ) from error
    if x.dtype == torch.uint8 and x.ndim in (2, 3):
        pixels = x.permute(1, 2, 0) if x.ndim == 3 and len(x) in (1, 3, 4) else x
        if pixels.ndim == 2 or pixels.shape[2] in (1, 3, 4):
            return open_image(Image.fromarray(pixels.squeeze(-1).numpy()))
    return x.as_subclass(Tensor)
