"""Reading images place by place: how each place looks, and how much evidence it carries."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.fused import FusedCopy
from xbottleneck.backbone.probing import probe_input
from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError
from xbottleneck.data.inputs import Inputs
from xbottleneck.features.prefetching import prefetched, reader_count
from xbottleneck.patterns.dictionary import directions
from xbottleneck.saliency.evidence import Evidence, evidence

T = TypeVar("T")

_MOST_SIDE = 16
_VALUES_IN_A_BATCH = 8 * 3 * 224 * 224
# Less than about 200 images of 224 px is quick anyway, and is not worth any rounding.
_LEAST_ROUNDED = 30_000_000


class Places(NamedTuple):
    """B images, each read for one class. All is on the CPU.

    Attributes:
        rows: B, in the data.
        looks: B×places×C `directions`.
        evidence: B×places, beyond that of an average place.
        colours: B×places×channels: the mean input there.
    """

    rows: Tensor
    looks: Tensor
    evidence: Tensor
    colours: Tensor

    def only(self, chosen: Tensor | slice) -> Self:
        return type(self)(*(part[chosen] for part in self))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))


def grid_of(height: int, width: int) -> tuple[int, int]:
    """A finer map is pooled, since patterns are parts and not pixels."""
    return min(height, _MOST_SIDE), min(width, _MOST_SIDE)


def pooled(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    """…×H×W as means over a coarser grid, by products, which every device has."""
    maps = maps.float()
    for side in grid[::-1]:
        if maps.shape[-1] != side:
            maps = maps @ functional.adaptive_avg_pool1d(torch.eye(maps.shape[-1]), side).to(maps)
        maps = maps.mT
    return maps


def looks_and_terms(found: Evidence, mean: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """B×places×C `directions` from a mean, and B×places: the evidence beyond an origin's."""
    terms, mean = found.evidence, mean.to(found.evidence)
    if not math.isfinite(found.scores.sum() + terms.sum()):
        raise DataError("The model's output is NaN or infinite. Check it and its inputs.")
    if found.gradient is not None:
        terms = terms - torch.einsum("bchw,c->bhw", found.gradient, origin.to(mean))
    grid = grid_of(*terms.shape[1:])
    terms = pooled(terms, grid).flatten(1) * (terms[0].numel() / math.prod(grid))
    return directions(pooled(found.features, grid), mean), terms


class Reader:
    """A classifier and some inputs.

    Args:
        count: About how many inputs will be read.
        mean: The features of an average place. Without it, call `calibrate` first.
    """

    def __init__(
        self, classifier: FrozenClassifier, inputs: Inputs, count: int, mean: Tensor | None = None
    ) -> None:
        self.classifier, self.backbone, self.inputs = classifier, classifier.backbone, inputs
        self.shape = inputs.shape(self.backbone.preprocessing)
        room = _VALUES_IN_A_BATCH * (1 if self.backbone.device.type == "cpu" else 4)
        self.batch_size = min(max(room // math.prod(self.shape), 2), 128)
        self._mean = None if mean is None else mean.cpu()
        is_large = count * math.prod(self.shape) >= _LEAST_ROUNDED
        self._is_rounded = (
            is_large and FusedCopy(self.backbone, Backbone.__call__, self.shape, True).is_rounded
        )

    @cached_property
    def _probed(self) -> tuple[Tensor, Tensor]:
        """Only when needed, since a model with no feature map can still be scored."""
        with torch.no_grad():
            return self.classifier.logits_and_map(probe_input(self.shape).to(self.backbone.device))

    @property
    def outputs(self) -> int:
        """How many scores the classifier gives."""
        return self._probed[0].shape[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The height and width of the map of places."""
        return grid_of(*self._probed[1].shape[2:])

    @property
    def mean(self) -> Tensor:
        return torch.zeros(self._probed[1].shape[1]) if self._mean is None else self._mean

    def load(self, rows: Tensor) -> Tensor:
        x = self.inputs.batch(rows.tolist(), self.backbone.preprocessing)
        return self.backbone.accept(self.backbone.arrange(x))

    def scores(self, x: Tensor) -> Tensor:
        """Without gradients. Small data is scored exactly."""
        run = self.classifier.quickly if self._is_rounded else self.classifier
        with torch.no_grad():
            return torch.cat([run(part).float().cpu() for part in x.split(self.batch_size)])

    def rounding(self) -> AbstractContextManager[object]:
        """Run in bfloat16, if the data is large and both the hardware and the model bear it."""
        device = self.backbone.device.type
        return torch.autocast(device, torch.bfloat16) if self._is_rounded else nullcontext()

    def each(self, rows: Tensor, work: Callable[[Tensor, Tensor], T]) -> Iterator[T]:
        """``work(rows, inputs)`` for each batch, shared among the launched processes."""

        def run(parts: Sequence[Tensor]) -> Iterator[T]:
            return map(
                work, parts, prefetched(self.load, parts, reader_count(self.backbone.device))
            )

        return parallel.shared(run, rows.split(self.batch_size) if len(rows) else ())

    def calibrate(self, rows: Tensor) -> tuple[Places, Tensor]:
        """Take the average place from a sample. Returns its places, and its logits."""

        def look(_: Tensor, x: Tensor) -> list[Tensor]:
            with torch.no_grad(), self.rounding():
                logits, features = self.classifier.logits_and_map(x)
            return [
                one.cpu() for one in (pooled(features, self.grid), pooled(x, self.grid), logits)
            ]

        features, colours, logits = map(torch.cat, zip(*self.each(rows, look), strict=True))
        self._mean = features.mean((0, 2, 3))
        looks = directions(features, self.mean)
        return Places(rows, looks, torch.zeros(looks.shape[:2]), colours.flatten(2).mT), logits

    def read(
        self, rows: Tensor, x: Tensor, target: Tensor | None = None, rival: Tensor | None = None
    ) -> tuple[Places, Tensor]:
        """The places, for the targets or else the predicted classes; and the B×outputs scores."""
        with self.rounding():
            found = evidence(self.classifier, x, target, rival)
        parts = *looks_and_terms(found, self.mean, self.mean), pooled(x, self.grid).flatten(2).mT
        return Places(rows, *(part.cpu() for part in parts)), found.scores.cpu()

    def read_all(self, rows: Tensor, target: int, rival: int | None = None) -> Places:
        """The places of a few rows, for one class."""

        def read(part: Tensor, x: Tensor) -> Places:
            against = None if rival is None else torch.full_like(part, rival)
            return self.read(part, x, torch.full_like(part, target), against)[0]

        return Places.joined(list(self.each(rows, read)))
