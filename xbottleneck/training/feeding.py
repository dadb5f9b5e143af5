"""Decoding and augmenting images ahead of the model that is being fine-tuned."""

import itertools
import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from xbottleneck.backbone import Backbone
from xbottleneck.base.errors import UsageError, XBottleneckError
from xbottleneck.base.seeding import seeded
from xbottleneck.data.inputs import Augment, ImageFiles, Inputs, Item, as_tensor
from xbottleneck.features.prefetching import core_count, prefetched, reader_count
from xbottleneck.training.augmentation import flip_and_shift

# Fewer bytes of files than this are read before workers could start.
_LEAST_FOR_WORKERS = 4_000_000
_MOST_WORKERS = 8
# The rows of one batch, and the seed of their augmentation.
_Job = tuple[list[int], int]


@dataclass(frozen=True)
class Feed:
    """Each batch has a seed of its own, so a run does not depend on how many workers feed it."""

    inputs: Inputs
    backbone: Backbone
    augment: Augment | None
    workers: int | None

    def batches(self, parts: list[list[int]]) -> Iterator[Tensor]:
        start = int(torch.randint(2**31, ())) if self.augment else 0
        jobs = [(rows, (start + rows[0]) % 2**32) for rows in parts]
        workers = self._worker_count(parts) if self.workers is None else self.workers
        for x in self._in_workers(jobs, workers) if workers else self._in_threads(jobs):
            pinned = self.backbone.device.type == "cuda" and x.is_cpu
            yield self.backbone.arrange(x.pin_memory() if pinned else x)

    def _worker_count(self, parts: list[list[int]]) -> int:
        """None unless processes can be forked: spawning would run the user's script again."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if not (can_fork and isinstance(self.inputs, ImageFiles)):
            return 0
        files = (self.inputs.paths[row] for row in parts[0])
        size = len(parts) * sum(file.stat().st_size for file in files if file.exists())
        return min(core_count(), _MOST_WORKERS, len(parts)) * (size >= _LEAST_FOR_WORKERS)

    def _read(self, row: int) -> Item:
        # A user's augmentation may count in pixels, so it gets the whole image.
        if self.augment in (None, flip_and_shift):
            return self.inputs.reduced(row, self.backbone.preprocessing)
        return self.inputs[row]

    def _stacked(self, items: Iterable[Item], seed: int) -> Tensor:
        """One at a time, so that no batch of originals is ever in memory."""
        with seeded(seed):
            tensors = [
                as_tensor(self._augmented(item), self.backbone.preprocessing) for item in items
            ]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise UsageError("augment returned tensors of different shapes. Resize them to one.")
        return torch.stack(tensors)

    def _augmented(self, item: Item) -> Item:
        item = self.augment(item) if self.augment else item
        if not isinstance(item, Image.Image | Tensor):
            raise UsageError(
                "augment must return a PIL image or a preprocessed tensor; "
                f"it returned {type(item).__name__}."
            )
        return item

    def _in_threads(self, jobs: list[_Job]) -> Iterator[Tensor]:
        """Only decoding is in the threads, where the order of random draws would vary."""
        rows, threads = [row for own, _ in jobs for row in own], reader_count(self.backbone.device)
        is_slow = isinstance(self.inputs, ImageFiles)
        items = prefetched(self._read, rows, threads) if is_slow else map(self._read, rows)
        return (self._stacked(itertools.islice(items, len(own)), seed) for own, seed in jobs)

    def __getitem__(self, job: _Job) -> np.ndarray | XBottleneckError:
        """For a worker. An array needs no shared memory, of which a container has little."""
        try:
            return self._stacked(map(self._read, job[0]), job[1]).float().numpy()
        except XBottleneckError as error:
            return error  # DataLoader would bury its message in a traceback

    def _in_workers(self, jobs: list[_Job], workers: int) -> Iterator[Tensor]:
        dataset: Any = self
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=jobs,
            num_workers=workers,
            collate_fn=_as_it_is,
            prefetch_factor=2,
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, XBottleneckError):
                raise batch
            yield torch.from_numpy(batch)


def _as_it_is(batch: Any) -> Any:
    return batch
