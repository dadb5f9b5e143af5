"""Finding every class's patterns in one pass over the images, in bounded memory.

A class's images are those that have its label, and those that are predicted as that class. The
first ones wait on disk until there are enough to cluster. The rest are only counted.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.progress import progress_bar
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import in_turns, sample
from xbottleneck.features.cache import mapped
from xbottleneck.models.task import as_marks
from xbottleneck.patterns.cells import CellReader, Cells, require_finite
from xbottleneck.patterns.dictionary import Dictionary, cluster_cells, overlap, strong
from xbottleneck.patterns.examples import ImageSource, Spot
from xbottleneck.patterns.pattern import Example, Pattern

EXAMPLES = 6
# An image has a pattern if it holds this much of the evidence that the pattern usually brings.
_PRESENT = 0.25
_REGION = 0.25

_LEAST_SAMPLE, _MOST_SAMPLE = 24, 100
_MOST_BYTES_WAITING = 4_000_000_000
_LEAST_REFERENCE, _MOST_REFERENCE = 48, 128


class Regions(NamedTuple):
    """N rows that have a pattern, and its N×h×w evidence in their cells."""

    rows: Tensor
    weights: Tensor

    @property
    def masks(self) -> Tensor:
        return region_of(self.weights.flatten(1)).view_as(self.weights)


class Search(NamedTuple):
    """The settings that are the same for every class.

    Attributes:
        most: The number of clusters for each class, before near-duplicates merge.
        mean: The features of an average cell.
    """

    most: int
    seed: int
    grid: tuple[int, int]
    mean: Tensor


def shares_of(cells: Cells, dictionary: Dictionary, class_index: int) -> tuple[Tensor, Tensor]:
    """The ids of a class's k patterns, and B×cells×k: the `strong` evidence that each takes."""
    (ids,) = (dictionary.class_indices.cpu() == class_index).nonzero(as_tuple=True)
    if not len(ids):
        return ids, torch.zeros(*cells.evidence.shape, 0)
    nearest, is_near = dictionary.nearest(cells.unit_features, class_index)
    return ids, (nearest[..., None] == ids) * (strong(cells.evidence) * is_near)[..., None]


def region_of(weights: Tensor) -> Tensor:
    """Where a pattern is, from its evidence at …×cells. A faint fringe is left out."""
    return weights >= _REGION * weights.amax(-1, keepdim=True)


def _spots(cells: Cells, weights: Tensor, centre: Tensor, grid: tuple[int, int]) -> list[Spot]:
    """A pattern's best examples, each centred on the evidence around its best cell.

    They are ranked by similarity alone. The cells with most evidence lie beside the subject,
    whatever the pattern is.
    """
    score, peaks = ((weights > 0) * (cells.unit_features @ centre).square()).max(1)
    return [
        Spot(int(cells.rows[image]), *centre_near(weights[image].view(grid), int(peaks[image])))
        for image in score.topk(min(EXAMPLES, int((score > 0).sum()))).indices
    ]


def centre_near(weights: Tensor, cell: int) -> tuple[float, float]:
    """The centre of h×w weights around one cell, as shares from the left and from the top."""
    peak = functional.one_hot(torch.tensor(cell), weights.numel()).view(1, *weights.shape)
    near = functional.max_pool2d(peak.float(), 3, 1, 1)[0] * weights.square()
    x, y = (
        float(profile @ (torch.arange(len(profile)) + 0.5) / profile.sum() / len(profile))
        for profile in (near.sum(0), near.sum(1))
    )
    return x, y


class ClassPatterns:
    """A class's k patterns, found in a sample of its images. `add` counts them in any others.

    Attributes:
        dictionary: The dictionary of this class alone.
        least: k: the evidence at which an image counts as having the pattern.
        spots: For each pattern, its best examples.
        regions: For each pattern, where it is in the sample.
        seeds: k: each pattern's `overlap` with those found from another seed.
        halves: k: each pattern's `overlap` with those found in each half of the sample.
    """

    def __init__(self, class_index: int, sample: Cells, search: Search) -> None:
        unit_features, evidence = sample.unit_features, strong(sample.evidence)
        centres, min_cosine = cluster_cells(unit_features, evidence, search.most, search.seed)
        self.class_index, class_indices = class_index, torch.full((len(centres),), class_index)
        self.dictionary = Dictionary(search.mean, centres, class_indices, min_cosine)
        self._rows: list[Tensor] = []
        self._amounts: list[Tensor] = []
        self.total = 0.0
        weights = self.add(sample)
        amounts = weights.sum(1)
        self.least = _PRESENT * amounts.square().sum(0) / amounts.sum(0).clamp(min=1e-12)
        self.spots: list[list[Spot]] = []
        self.regions: list[Regions] = []
        for at, centre in enumerate(centres):
            own, has = weights[..., at], amounts[:, at] >= self.least[at]
            self.spots.append(_spots(sample, own, centre, search.grid))
            self.regions.append(
                Regions(sample.rows[has], own[has].unflatten(1, search.grid).bfloat16())
            )

        def again(part: slice, seed: int) -> Tensor:
            if not len(centres):
                return torch.zeros(0)
            found, _ = cluster_cells(unit_features[part], evidence[part], search.most, seed)
            return overlap(unit_features, evidence, centres, found)

        self.seeds = again(slice(None), (search.seed + 1) % 2**32)
        halves = [again(slice(start, None, 2), search.seed) for start in (0, 1)]
        self.halves = torch.stack(halves).mean(0)

    def add(self, cells: Cells) -> Tensor:
        _, weights = shares_of(cells, self.dictionary, self.class_index)
        self._rows.append(cells.rows)
        self._amounts.append(weights.sum(1))
        self.total += float(strong(cells.evidence).sum())
        return weights

    @property
    def rows(self) -> Tensor:
        """N: all the class's images."""
        return torch.cat(self._rows)

    @property
    def amounts(self) -> Tensor:
        """N×k: the evidence that each pattern brings in each of them."""
        return torch.cat(self._amounts)


@dataclass(frozen=True)
class FoundPatterns:
    """What `find_patterns` gives.

    Attributes:
        dictionary: The patterns' directions in feature space.
        image_source: Where the examples are cropped from.
        decisions: The model's predictions, in the form of labels. Rows that were not read have -1.
        scores: The model's rows×outputs scores. They are kept in a file if they are many.
        by_class: Each class that has a pattern, with its images and regions.
        patterns: Every pattern, in order of id.
        rows_with_pattern: For each pattern, the rows that have it, and its evidence in each.
    """

    dictionary: Dictionary
    image_source: ImageSource
    decisions: Tensor
    scores: Tensor
    by_class: list[ClassPatterns] = field(default_factory=list)
    patterns: list[Pattern] = field(default_factory=list)
    rows_with_pattern: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class _Waiting:
    """The cells of each class's first images, in bfloat16. If they are many, they go to a file.

    Attributes:
        enough: How many images a class waits for.
        slots: For each class, where each of its rows is.
    """

    def __init__(self, search: Search, classes: int, most_images: int) -> None:
        shape = math.prod(search.grid), len(search.mean) + 1
        affordable = _MOST_BYTES_WAITING // (2 * math.prod(shape) * classes)
        self.enough = min(max(affordable, _LEAST_SAMPLE), _MOST_SAMPLE)
        count = min(self.enough * classes, most_images)
        self._values = mapped((count, *shape), torch.bfloat16, Path(tempfile.gettempdir()))
        self._free = iter(range(count))
        self.slots: dict[int, dict[int, int]] = defaultdict(dict)

    def put(self, class_index: int, cells: Cells) -> None:
        packed = torch.cat([cells.unit_features, cells.evidence[..., None]], -1)
        for row, one in zip(cells.rows.tolist(), packed, strict=True):
            self._values[self.slots[class_index].setdefault(row, next(self._free))] = one

    def take(self, class_index: int) -> Cells:
        slots = self.slots.pop(class_index)
        packed = self._values[list(slots.values())].float()
        return Cells(torch.tensor(list(slots)), packed[..., :-1], packed[..., -1])


def find_patterns(
    reader: CellReader,
    rows: Tensor,
    labels: Tensor,
    names: Sequence[str],
    chosen: Sequence[int],
    most: int,
    seed: int,
    progress: bool,
) -> FoundPatterns:
    """Find up to ``most`` patterns for each of the ``chosen`` classes. It calibrates the reader."""
    if not reader.has_map:
        return _only_scores(reader, rows, labels, progress)
    rows, task = sample(rows, None, seed), reader.classifier.task
    reference = rows if labels.ndim == 2 else in_turns(rows, labels[rows])
    reader.calibrate(reference[: min(max(len(rows) // 12, _LEAST_REFERENCE), _MOST_REFERENCE)])
    search = Search(most, seed, reader.grid, reader.mean)
    decisions, every = _unread(labels, reader.outputs)
    is_chosen = torch.isin(torch.arange(reader.outputs), torch.tensor(chosen))
    found: dict[int, ClassPatterns] = {}

    def settle(class_index: int) -> None:
        found[class_index] = ClassPatterns(class_index, waiting.take(class_index), search)

    def file(cells: Cells, class_index: int) -> None:
        """A class's sample is its first images, whatever the size of a batch."""
        if class_index not in found:
            room = waiting.enough - len(waiting.slots[class_index])
            waiting.put(class_index, cells.only(slice(room)))
            if len(cells.rows) >= room:
                settle(class_index)
            cells = cells.only(slice(room, None))
        if len(cells.rows):
            found[class_index].add(cells)

    def read(part: Tensor, x: Tensor) -> tuple[Tensor, Tensor, list[tuple[Cells, Tensor]]]:
        # When every class is wanted, the pass that predicts can also give the evidence.
        is_one_pass = labels.ndim == 1 and bool(is_chosen.all())
        cells, scores = reader.read(part, x) if is_one_pass else (None, reader.scores(x))
        own = task.decide(scores)
        marks, filed = as_marks(own, reader.outputs), [] if cells is None else [(cells, own)]
        wanted = (as_marks(labels[part], reader.outputs) | marks) & is_chosen
        pairs = (wanted & ~marks if filed else wanted).nonzero()
        for at, class_indices in (some.T for some in pairs.split(len(part)) if len(some)):
            filed.append((reader.read(part[at], x[at], class_indices)[0], class_indices))
        return part, scores, filed

    # An image counts for its label and its predicted class, or for any multi-label output.
    waiting = _Waiting(search, len(chosen), len(rows) * (2 if labels.ndim == 1 else len(chosen)))
    turn = torch.zeros(len(labels), dtype=torch.long).index_copy(0, rows, torch.arange(len(rows)))
    with quiet_fitting(), reader.unrounded():
        for part, scores, filed in reader.each(rows, read, "Reading images" if progress else None):
            decisions[part], every[part] = task.decide(scores).to(decisions), scores.float()
            if filed:
                cells = Cells.joined([p for p, _ in filed])
                class_indices = torch.cat([o for _, o in filed])
                order = turn[cells.rows].argsort(stable=True)
                for class_index in class_indices.unique().tolist():
                    file(cells.only(order[class_indices[order] == class_index]), class_index)
        left = [class_index for class_index, own in waiting.slots.items() if len(own) > 1]
        with progress_bar("Finding patterns", len(left), progress) as bar:
            for class_index in left:
                settle(class_index)
                bar.advance()
    by_class = [found[at] for at in sorted(found) if len(found[at].dictionary)]
    source = ImageSource(reader.inputs, reader.backbone)
    dictionary = Dictionary.joined(reader.mean, [one.dictionary for one in by_class])
    result = FoundPatterns(dictionary, source, decisions, every, by_class)
    for own in by_class:
        _add_patterns(result, own, names[own.class_index])
    return result


def _only_scores(reader: CellReader, rows: Tensor, labels: Tensor, progress: bool) -> FoundPatterns:
    """The result for a model with no spatial map, which has predictions but no patterns."""
    decisions, scores = _unread(labels, reader.outputs)
    title = "Reading images" if progress else None
    with reader.unrounded():
        for part, own in reader.each(rows, lambda part, x: (part, reader.scores(x)), title):
            require_finite(own)
            decisions[part], scores[part] = reader.classifier.task.decide(own).to(decisions), own
    source = ImageSource(reader.inputs, reader.backbone)
    return FoundPatterns(Dictionary.blank(0, 0), source, decisions, scores)


def _unread(labels: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """Room for the predictions and the scores of every row."""
    scores = mapped((len(labels), outputs), torch.float32, Path(tempfile.gettempdir()))
    return torch.full_like(labels, -1), scores


def _add_patterns(found: FoundPatterns, own: ClassPatterns, class_name: str) -> None:
    for at, amounts in enumerate(own.amounts.T):
        order = amounts.argsort(descending=True, stable=True)
        order = order[amounts[order] >= own.least[at]]
        pattern = Pattern(
            id=len(found.patterns),
            class_name=class_name,
            share=float(amounts.sum()) / own.total,
            coverage=len(order) / len(amounts),
            examples=[Example(spot, found.image_source) for spot in own.spots[at]],
            seed_overlap=float(own.seeds[at]),
            half_overlap=float(own.halves[at]),
        )
        found.patterns.append(pattern)
        found.rows_with_pattern.append((own.rows[order], amounts[order]))
