"""The cells of a feature map: reading their features and evidence, and hiding them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError
from xbottleneck.data.filters import enlarged, filled, pooled
from xbottleneck.data.inputs import Inputs
from xbottleneck.data.schema import HasConcepts
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import Evidence, evidence
from xbottleneck.models.probing import probe_input
from xbottleneck.patterns.dictionary import directions

_MOST_SIDE = 16


class Cells(NamedTuple):
    """The feature maps of B images, each with the evidence for one class, on the CPU.

    Attributes:
        rows: The images' B rows in the data.
        unit_features: B×cells×C `directions`.
        evidence: B×cells: each cell's evidence minus that of an average cell.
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
    """The size of the grid of cells. Fine maps are pooled, since patterns are parts, not pixels."""
    return min(height, _MOST_SIDE), min(width, _MOST_SIDE)


def require_finite(*outputs: Tensor) -> None:
    if not math.isfinite(sum(one.sum() for one in outputs)):
        raise DataError("The model's output is NaN or infinite. Check the model and its inputs.")


def features_and_terms(found: Evidence, mean: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """B×cells×C `directions` from ``mean``, and B×cells evidence relative to ``origin``."""
    terms, mean = found.evidence, mean.to(found.evidence)
    require_finite(found.scores, terms)
    if found.gradient is not None:
        terms = terms - torch.einsum("bchw,c->bhw", found.gradient, origin.to(mean))
    grid = grid_of(*terms.shape[1:])
    terms = pooled(terms, grid).flatten(1) * (terms[0].numel() / math.prod(grid))
    return directions(pooled(found.features, grid), mean), terms


class CellReader(Runner):
    """Runs a classifier over some inputs, and reads its feature map cell by cell.

    `outputs`, `scores` and `embeddings` also work for a model with no spatial map.

    Args:
        count: About how many inputs will be read.
        mean: The features of an average cell. Without it, call `calibrate` first.
    """

    def __init__(
        self, classifier: FrozenClassifier, inputs: Inputs, count: int, mean: Tensor | None = None
    ) -> None:
        super().__init__(classifier.backbone, inputs, count, own_logits=classifier.has_own_head)
        self.classifier, self._mean = classifier, None if mean is None else mean.cpu()

    @cached_property
    def has_map(self) -> bool:
        return self.backbone.tap(probe_input(self.shape)) is not None

    @cached_property
    @torch.no_grad()
    def _probed(self) -> tuple[Tensor, Tensor]:
        return self.classifier.logits_and_map(probe_input(self.shape).to(self.backbone.device))

    @cached_property
    @torch.no_grad()
    def outputs(self) -> int:
        """How many scores the classifier gives."""
        x = probe_input(self.shape).to(self.backbone.device)
        return (self._probed[0] if self.has_map else self.classifier(x)).shape[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The height and width of the grid of cells."""
        return grid_of(*self._probed[1].shape[2:])

    @property
    def mean(self) -> Tensor:
        return torch.zeros(self._probed[1].shape[1]) if self._mean is None else self._mean

    def scores(self, x: Tensor, with_concepts: bool = False) -> Tensor:
        """B×outputs scores, then any concept logits. Only a large job may use lower precision."""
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
        """B×C: the feature map's mean, or the backbone's embedding if there is no map."""
        with torch.no_grad(), self.rounding():
            if not self.has_map:
                return torch.cat([*map(self.backbone, x.split(self.batch_size))]).float().cpu()
            maps = [self.classifier.logits_and_map(part)[1] for part in x.split(self.batch_size)]
        return torch.cat([one.float().mean((2, 3)) for one in maps]).cpu()

    def calibrate(self, rows: Tensor) -> None:
        """Estimate the average cell from a sample of rows."""
        self._mean = torch.cat(list(self.each(rows, lambda _, x: self.embeddings(x)))).mean(0)

    def read(
        self, rows: Tensor, x: Tensor, target: Tensor | None = None, rival: Tensor | None = None
    ) -> tuple[Cells, Tensor]:
        """The cells and the B×outputs scores. The target is by default the predicted class."""
        with self.rounding():
            found = evidence(self.classifier, x, target, rival)
        parts = features_and_terms(found, self.mean, self.mean)
        return Cells(rows, *(part.cpu() for part in parts)), found.scores.cpu()

    def read_all(self, rows: Tensor, target: int, rival: int | None = None) -> Cells:
        """The cells of a few rows, with the evidence for one class."""

        def read(part: Tensor, x: Tensor) -> Cells:
            against = None if rival is None else torch.full_like(part, rival)
            return self.read(part, x, torch.full_like(part, target), against)[0]

        return Cells.joined(list(self.each(rows, read)))


def hidden(x: Tensor, masks: Tensor) -> Tensor:
    """A batch in which each image's h×w mask of cells is `filled`."""
    return filled(x, enlarged(masks, x))


def moved_apart(masks: Tensor, seed: int) -> Tensor:
    """Shift each of B×h×w regions at random, with the least overlap with its old position."""
    generator, moved = torch.Generator().manual_seed(seed), []
    for mask in masks:
        (height, width), shifts = mask.shape, torch.randperm(mask.numel(), generator=generator)
        rows = (torch.arange(height) - shifts[:, None] // width) % height
        columns = (torch.arange(width) - shifts[:, None]) % width
        places = mask[rows[:, :, None], columns[:, None]]
        moved.append(places[(places & mask).sum((1, 2)).argmin()])
    return torch.stack(moved)


def drops(
    reader: CellReader, class_index: int, rows: Tensor, masks: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """How far a class's score falls when each region is hidden, and when a shifted copy is.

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
