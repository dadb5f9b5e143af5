"""How one concept's representation arranges the inputs: nearest neighbours, and a t-SNE."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import DataError, check_count, check_number, check_seed
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import natural_order, percent, printable, table_text
from xbottleneck.concepts.analyses.common import Analysis, require_concept_model, trial_on
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import some_rows
from xbottleneck.data.inputs import Item, as_batch, as_item
from xbottleneck.data.pictures import picture_of
from xbottleneck.data.schema import Concept
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, OTHER, SERIES, short
from xbottleneck.display.charts import tidy
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.probing import evaluating

_QUERIES = 4


@dataclass(frozen=True, eq=False, repr=False)
class Neighbours(Analysis):
    """The inputs nearest to some queries, in one concept's representation.

    Attributes:
        rows: Q×n rows of the data, nearest first.
        distances: The Q×n distances from each query to its neighbours.
        values: For each query, the concept's value in it and then in its neighbours; "?" if it is
            unknown.
        agreement: Over the whole split, how often a neighbour shares an input's true value.
        chance: How often two random inputs share their true value.
        images: The pictures, arranged like `values`. It is None if the inputs are not images.
    """

    concept: str
    rows: Tensor
    distances: Tensor
    values: list[list[str]]
    agreement: float | None
    chance: float | None
    images: list[list[Image.Image]] | None = None

    def __repr__(self) -> str:
        rows = []
        for (own, *rest), found in zip(self.values, self.rows.tolist(), strict=True):
            cells = (f"{printable(v)} (row {row})" for v, row in zip(rest, found, strict=True))
            rows.append([f"{printable(own)}:", *cells])
        title = f"Nearest in {printable(self.concept)}:"
        return "\n\n".join([title, table_text(rows), self._summary()])

    def _draw(self, figure: Figure) -> None:
        down, across = len(self.values), len(self.values[0])
        figure.set_size_inches(max(7, 1.6 * across), 1.75 * down + 0.8)
        figure.suptitle(f"Nearest in {short(self.concept, 50)}", fontweight="bold")
        figure.supxlabel(self._summary(), fontsize=9, color=FAINT)
        for (row, column), axes in np.ndenumerate(figure.subplots(down, across, squeeze=False)):
            value, asked = self.values[row][column], self.values[row][0]
            if self.images is not None:
                axes.imshow(self.images[row][column])
            elif column:
                axes.text(0.5, 0.5, f"row {int(self.rows[row, column - 1])}", ha="center")
            differs = value != asked and "?" not in (value, asked)
            colour = FOR if column == 0 else AGAINST if differs else INK
            title = short(value, 20) if column else f"Query\n{short(value, 20)}"
            axes.set_title(
                title, fontsize=9, color=colour, fontweight="normal" if column else "bold"
            )
            axes.set_axis_off()

    def _summary(self) -> str:
        if self.agreement is None:
            return "No true values are known."
        return (
            f"A neighbour shares the true value {percent(self.agreement)} of the time; "
            f"by chance, {percent(self.chance)}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Analysis):
    """A t-SNE of one concept's representation.

    Attributes:
        rows: N rows of the data.
        points: Their N×2 positions.
        values: Each row's true value; "?" if it is unknown.
    """

    concept: str
    rows: Tensor
    points: Tensor
    values: list[str]

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {value}" for value, count in Counter(self.values).items())
        return printable(f"A t-SNE of {self.concept} ({counts}). Draw it with .plot().")

    def _draw(self, figure: Figure) -> None:
        figure.set_size_inches(7, 5.5)
        axes, values = figure.subplots(), np.array(self.values)
        ordered = sorted(set(self.values), key=lambda v: (v == "?", natural_order(v)))
        for index, value in enumerate(ordered):
            colour = OTHER if value == "?" else SERIES[index % 7]
            x, y = self.points.numpy()[values == value].T
            sign = "os^D"[index // 7 % 4]
            axes.scatter(
                x, y, s=12, alpha=0.7, color=colour, marker=sign, label=f" {short(value, 24)}"
            )
        tidy(axes, f"t-SNE of {self.concept}", "", "")
        axes.set_axis_off()
        figure.legend(loc="outside right center", title="True value", frameon=False, markerscale=2)


def _read(trial: Trial, concept: Concept) -> tuple[Tensor, Tensor, list[str]]:
    """N×d points, the index of each one's true value (-1 if unknown), and that value."""
    concepts = trial.model.concepts
    truth = trial.value_indices[:, concepts.names.index(concept.name)]
    words = [(*concept.choices, "?")[index] for index in truth.tolist()]
    return trial.representation(concepts.span(concept.name)), truth, words


@on_device
def concept_neighbours(
    model: ConceptNetwork,
    data: DataLike,
    concept: str,
    images: Any = None,
    *,
    n: int = 5,
    split: str = "test",
    max_samples: int = 10_000,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Neighbours:
    """The inputs of a split that are nearest to some queries, in one concept's representation.

    Args:
        images: The queries, as for `predict`. By default four from the split, of varied values.
        n: The number of neighbours of each query.
        max_samples: The most inputs to search among.
    """
    chosen = require_concept_model(model).concepts[concept]
    data = as_data(data, split, progress=progress).read_by(model.backbone)
    rows = some_rows(data, split, check_count("max_samples", max_samples, 2), check_seed(seed))
    if check_count("n", n) >= len(rows):
        raise DataError(f"{n} neighbours need more inputs than the {len(rows)} in {split}.")
    points, truth, words = _read(trial_on(model, data, rows, cache, progress), chosen)
    index = NearestNeighbors(n_neighbors=n).fit(points.numpy())
    distances, nearest = map(torch.from_numpy, index.kneighbors())
    known = (truth >= 0)[:, None] & (truth[nearest] >= 0)
    agreement = chance = None
    if known.any():
        agreement = float((truth[nearest] == truth[:, None])[known].double().mean())
        chance = float((truth[truth >= 0].bincount() / (truth >= 0).sum()).square().sum())

    queries: list[Item]
    if images is None:
        picks = _varied(truth, seed)
        queries, own = [data.inputs[int(rows[at])] for at in picks], [words[at] for at in picks]
        distances, nearest = distances[picks], nearest[picks]
    else:
        shape = model.backbone.input_shape or ()
        is_batch = isinstance(images, Tensor) and images.ndim > len(shape)
        listed = images if is_batch or isinstance(images, list | tuple) else [images]
        queries, own = [as_item(one, model.backbone) for one in listed], ["?"] * len(listed)
        with torch.no_grad(), evaluating(model):
            encoding = model.encode(model.embed(as_batch(queries, model.backbone)))
            asked = model.head.representation(encoding, model.concepts.span(chosen.name))
        distances, nearest = map(torch.from_numpy, index.kneighbors(asked.float().cpu().numpy()))
    values = [
        [word, *(words[at] for at in found)] for word, found in zip(own, nearest, strict=True)
    ]
    pictures: Any = [
        [picture_of(model.backbone, item) for item in (query, *(data.inputs[row] for row in found))]
        for query, found in zip(queries, rows[nearest].tolist(), strict=True)
    ]
    pictures = None if pictures[0][0] is None else pictures
    return Neighbours(chosen.name, rows[nearest], distances, values, agreement, chance, pictures)


def _varied(truth: Tensor, seed: int) -> list[int]:
    """A few random positions, with each value once before any has a second turn."""
    order = sample(torch.arange(len(truth)), None, seed)
    turn = torch.empty_like(order)
    for value in truth.unique():
        own = truth[order] == value
        turn[own] = torch.arange(int(own.sum())) + (len(truth) if value < 0 else 0)
    return order[turn.argsort(stable=True)[:_QUERIES]].tolist()


@on_device
def concept_tsne(
    model: ConceptNetwork,
    data: DataLike,
    concept: str,
    *,
    split: str = "test",
    max_samples: int = 2000,
    perplexity: float = 30,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Projection:
    """A t-SNE of one concept's representation, with each input's true value.

    Args:
        max_samples: The most inputs to place.
        perplexity: The t-SNE's perplexity. It is capped at a third of the number of inputs.
    """
    chosen = require_concept_model(model).concepts[concept]
    data = as_data(data, split, progress=progress).read_by(model.backbone)
    rows = some_rows(data, split, check_count("max_samples", max_samples, 4), check_seed(seed))
    if len(rows) < 4:
        raise DataError(f"A t-SNE needs at least 4 inputs; {split} has {len(rows)}.")
    points, _, words = _read(trial_on(model, data, rows, cache, progress), chosen)
    perplexity = min(check_number("perplexity", perplexity, 1), (len(rows) - 1) / 3)
    start = "pca" if int((points.std(0) > 0).sum()) > 1 else "random"
    tsne = TSNE(perplexity=perplexity, init=start, random_state=seed)
    placed = torch.from_numpy(tsne.fit_transform(points.numpy()))
    return Projection(chosen.name, rows, placed, words)
