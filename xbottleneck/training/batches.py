"""The batches that a stage trains on: cached features, or augmented images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

from xbottleneck.base import parallel
from xbottleneck.base.devices import CPU, moved, pinned
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import seeded
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Augment, Item, as_tensor
from xbottleneck.data.workers import RowList, read_batches
from xbottleneck.models import Backbone

_MOST_SHIFT = 0.06
# Larger features stay in their memory-mapped file, and are sent a batch at a time.
_MOST_BYTES_KEPT = 1_000_000_000


def flip_and_shift(image: Image.Image) -> Image.Image:
    """Mirror half of the images, and shift each a little.

    Colour, size and shape are left unchanged, because they are often the concepts.
    """
    flip, across, down = torch.rand(3).tolist()
    if flip < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    x, y = (
        round((2 * draw - 1) * _MOST_SHIFT * side)
        for draw, side in zip((across, down), image.size, strict=True)
    )
    # Pasting over the original fills the uncovered edge with its own border, rather than black.
    shifted = image.copy()
    shifted.paste(image, (x, y))
    return shifted


def flip_and_crop(image: Image.Image) -> Image.Image:
    """The augmentation of "Concept Embedding Models": a random resized crop and a flip."""
    square = transforms.RandomResizedCrop(min(image.size))
    return transforms.RandomHorizontalFlip()(square(image))


@dataclass(frozen=True, eq=False)
class Batch:
    """One batch. Every process holds all its labels, so random draws match a single process's.

    Attributes:
        x: The inputs of this process's rows only.
        own: The position of those rows in the batch.
        weight: Under 1 if the batch was too small to divide, so that every process has all of it.
    """

    x: Tensor
    labels: Tensor
    concepts: Tensor
    own: slice
    weight: float

    @property
    def fraction(self) -> float:
        return len(self.x) / len(self.labels)

    def to(self, device: torch.device) -> "Batch":
        x, labels, concepts = (moved(part, device) for part in (self.x, self.labels, self.concepts))
        return replace(self, x=x, labels=labels, concepts=concepts)


@dataclass(eq=False)
class Batches:
    """Iterates over the inputs, labels and concept values of some rows.

    In this base class, an input is its position in ``rows``. That suits an objective which holds
    its own tensors.
    """

    data: Data
    rows: Tensor
    size: int
    shuffle: bool

    def __len__(self) -> int:
        """Batches have nearly equal sizes. None has one row, which batch norm cannot train on."""
        return max(1, min(math.ceil(len(self.rows) / self.size), len(self.rows) // 2))

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.rows)) if self.shuffle else torch.arange(len(self.rows))
        labels, concepts = self.targets
        parts = order.to(labels.device).tensor_split(len(self))
        shares = [parallel.share(len(part)) for part in parts]
        inputs = self.inputs([part[own] for part, (own, _) in zip(parts, shares, strict=True)])
        for part, share, x in zip(parts, shares, inputs, strict=True):
            yield Batch(x, labels[part], concepts[part], *share)

    @property
    def targets(self) -> tuple[Tensor, Tensor]:
        """The labels and the concept values of ``rows``."""
        return self.data.labels[self.rows], self.data.concept_values[self.rows]

    def keep_on(self, device: torch.device) -> None:
        """Send to the device, once, whatever would otherwise go there with every batch."""

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        """The inputs for each batch of positions in ``rows``."""
        return iter(parts)


@dataclass(eq=False)
class FeatureBatches(Batches):
    """Batches whose inputs are the concatenated rows of some tensors."""

    features: Sequence[Tensor]
    _kept: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    @property
    def targets(self) -> tuple[Tensor, Tensor]:
        return self._kept or super().targets

    def keep_on(self, device: torch.device) -> None:
        if device != CPU and sum(one.nbytes for one in self.features) <= _MOST_BYTES_KEPT:
            self.features = [moved(one, device) for one in self.features]
            self._kept = moved(self.targets[0], device), moved(self.targets[1], device)

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        return (torch.cat([one[positions] for one in self.features], 1) for positions in parts)


@dataclass(eq=False)
class InputBatches(Batches):
    """Batches of images. Each has its own seed, so the number of workers does not change a run."""

    backbone: Backbone
    augment: Augment | None
    workers: int | None

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        start = int(torch.randint(2**31, ())) if self.augment else 0

        def collate(rows: RowList, items: Iterator[Item]) -> Tensor:
            with seeded((start + rows[0]) % 2**32):
                tensors = list(map(self._augmented, items))
            if len({tensor.shape for tensor in tensors}) > 1:
                raise UsageError("augment returned tensors of different shapes. Add a resize.")
            return torch.stack(tensors)

        batches = [self.rows[positions].tolist() for positions in parts]
        workers = self.data.inputs.workers if self.workers is None else self.workers
        for x in read_batches(self._read, collate, batches, workers):
            yield self.backbone.arrange(pinned(x, self.backbone.device))

    def _read(self, row: int) -> Item:
        # A user's augmentation may measure in pixels, so it gets the image at full size.
        if self.augment in (None, flip_and_shift):
            return self.data.inputs.reduced(row, self.backbone.preprocessing)
        return self.data.inputs[row]

    def _augmented(self, item: Item) -> Tensor:
        item = self.augment(item) if self.augment else item
        if not isinstance(item, Image.Image | Tensor):
            raise UsageError(
                "augment must return a PIL image or a preprocessed tensor; "
                f"it returned {type(item).__name__}."
            )
        return as_tensor(item, self.backbone.preprocessing)
