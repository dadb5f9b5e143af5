"""Reading images cell by cell of the feature map: features, evidence, and hiding cells."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import DataError
from xbottleneck.data.inputs import Inputs, enlarged, filled
from xbottleneck.data.schema import HasConcepts
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import Evidence, evidence
from xbottleneck.models.probing import probe_input
from xbottleneck.patterns.dictionary import directions

_MOST_SIDE = 16


class Cells(NamedTuple):
    """B images, each read for one class. All is on the CPU.

    Attributes:
        rows: B, in the data.
        unit_features: B×places×C `directions`.
        evidence: B×places, beyond that of an average place.
    """

    rows: Tensor
    unit_features: Tensor
    evidence: Tensor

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


def features_and_terms(found: Evidence, mean: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """B×places×C `directions` from a mean, and B×places: the evidence beyond an origin's."""
    terms, mean = found.evidence, mean.to(found.evidence)
    if not math.isfinite(found.scores.sum() + terms.sum()):
        raise DataError("The model's output is NaN or infinite. Check it and its inputs.")
    if found.gradient is not None:
        terms = terms - torch.einsum("bchw,c->bhw", found.gradient, origin.to(mean))
    grid = grid_of(*terms.shape[1:])
    terms = pooled(terms, grid).flatten(1) * (terms[0].numel() / math.prod(grid))
    return directions(pooled(found.features, grid), mean), terms


class CellReader(Runner):
    """Runs a classifier over some inputs, and reads its feature map cell by cell.

    Args:
        count: About how many inputs will be read.
        mean: The features of an average place. Without it, call `calibrate` first.
    """

    def __init__(
        self, classifier: FrozenClassifier, inputs: Inputs, count: int, mean: Tensor | None = None
    ) -> None:
        super().__init__(classifier.backbone, inputs, count, own_logits=classifier.has_own_head)
        self.classifier, self._mean = classifier, None if mean is None else mean.cpu()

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

    def scores(self, x: Tensor, with_concepts: bool = False) -> Tensor:
        """Without gradients. Small data is scored exactly. Any concepts' logits come last."""
        classifier, is_quick = self.classifier, self.is_large and not self.classifier.reads_map

        def score(part: Tensor) -> Tensor:
            outputs = self.quickly(part) if is_quick else classifier.outputs(part)
            own = classifier.scores(outputs)
            if not (with_concepts and isinstance(classifier.wrapped, HasConcepts)):
                return own
            return torch.cat([own, classifier.wrapped.concept_logits(outputs)], 1)

        with torch.no_grad():
            return torch.cat([*map(score, x.split(self.batch_size))]).float().cpu()

    def embeddings(self, x: Tensor) -> Tensor:
        """B×C: the mean of each feature map."""
        with torch.no_grad(), self.rounding():
            maps = [self.classifier.logits_and_map(part)[1] for part in x.split(self.batch_size)]
        return torch.cat([one.float().mean((2, 3)) for one in maps]).cpu()

    def calibrate(self, rows: Tensor) -> None:
        """Take the average place from a sample."""
        self._mean = torch.cat(list(self.each(rows, lambda _, x: self.embeddings(x)))).mean(0)

    def read(
        self, rows: Tensor, x: Tensor, target: Tensor | None = None, rival: Tensor | None = None
    ) -> tuple[Cells, Tensor]:
        """The places, for the targets or else the predicted classes; and the B×outputs scores."""
        with self.rounding():
            found = evidence(self.classifier, x, target, rival)
        parts = features_and_terms(found, self.mean, self.mean)
        return Cells(rows, *(part.cpu() for part in parts)), found.scores.cpu()

    def read_all(self, rows: Tensor, target: int, rival: int | None = None) -> Cells:
        """The places of a few rows, for one class."""

        def read(part: Tensor, x: Tensor) -> Cells:
            against = None if rival is None else torch.full_like(part, rival)
            return self.read(part, x, torch.full_like(part, target), against)[0]

        return Cells.joined(list(self.each(rows, read)))


def hidden(x: Tensor, masks: Tensor) -> Tensor:
    """With each h×w mask of places `filled`."""
    return filled(x, enlarged(masks, x))


def moved_at_random(masks: Tensor, seed: int) -> Tensor:
    """Each of B×h×w regions, shifted at random. It may overlap where it was."""
    (height, width), generator = masks.shape[1:], torch.Generator().manual_seed(seed)
    shifts = torch.randint(1, height * width, (len(masks),), generator=generator).tolist()
    moved = [mask.roll(divmod(by, width), (0, 1)) for mask, by in zip(masks, shifts, strict=True)]
    return torch.stack(moved)


def moved_apart(masks: Tensor, seed: int) -> Tensor:
    """Each of B×h×w regions, at a random one of the places where it overlaps itself least."""
    generator, moved = torch.Generator().manual_seed(seed), []
    for mask in masks:
        shifts = torch.randperm(mask.numel(), generator=generator).tolist()
        places = torch.stack([mask.roll(divmod(by, mask.shape[1]), (0, 1)) for by in shifts])
        moved.append(places[(places & mask).sum((1, 2)).argmin()])
    return torch.stack(moved)


def drops(
    reader: CellReader, class_index: int, rows: Tensor, masks: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """The fall in a class's score when each region is hidden, and when it is first moved at random.

    Args:
        masks: An h×w region for each of the rows.
    """
    rows, positions = rows.unique(return_inverse=True)
    x = reader.load(rows)
    whole, found = reader.scores(x)[positions, class_index], []
    for each in (masks, moved_apart(masks, seed)):
        scores = [
            reader.scores(hidden(x[positions[at]], each[at]))
            for at in torch.arange(len(each)).split(reader.batch_size)
        ]
        found.append(whole - torch.cat(scores)[:, class_index])
    return found[0], found[1]
