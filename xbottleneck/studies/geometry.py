"""How one concept's representation arranges the inputs: nearest neighbours, and a t-SNE."""

from typing import Any

import torch
from PIL import Image
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from xbottleneck.backbone.adapter import evaluating
from xbottleneck.bottlenecks.model import ConceptModel
from xbottleneck.checks import check_count, check_number, check_seed
from xbottleneck.concepts import Concept
from xbottleneck.data.dataset import Data
from xbottleneck.data.housekeeping import CacheLike
from xbottleneck.data.inputs import Item, as_batch, as_item, as_tensor
from xbottleneck.data.pictures import as_picture
from xbottleneck.errors import DataError
from xbottleneck.metrics.trial import Trial
from xbottleneck.results.analyses import Neighbours, Projection
from xbottleneck.studies.trials import require_concept_model, some_rows, trial_on

_QUERIES = 4


def _read(trial: Trial, concept: Concept) -> tuple[Tensor, Tensor, list[str]]:
    """N×d points, the index of each one's true value (-1 if unknown), and that value."""
    concepts = trial.model.concepts
    truth = trial.value_indices[:, concepts.names.index(concept.name)]
    words = [(*concept.choices, "?")[index] for index in truth.tolist()]
    return trial.representation(concepts.span(concept.name)), truth, words


def concept_neighbours(
    model: ConceptModel,
    data: Data,
    concept: str,
    images: Any = None,
    *,
    n: int = 5,
    split: str = "test",
    max_samples: int = 10_000,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Neighbours:
    """The inputs of a split that are nearest to some queries, in one concept's representation.

    Args:
        images: The queries, as for `predict`. By default four from the split, of varied values.
        n: Neighbours for each.
        max_samples: The most inputs to search among.
    """
    chosen = require_concept_model(model).concepts[concept]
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
        is_batch = isinstance(images, Tensor) and images.ndim > len(
            model.backbone.input_shape or ()
        )
        listed = images if is_batch or isinstance(images, list | tuple) else [images]
        queries, own = list(map(as_item, listed)), ["?"] * len(listed)
        with torch.no_grad(), evaluating(model):
            encoding = model.encode(model.embed(as_batch(queries, model.backbone)))
            asked = model.head.representation(encoding, model.concepts.span(chosen.name))
        distances, nearest = map(torch.from_numpy, index.kneighbors(asked.float().cpu().numpy()))
    values = [
        [word, *(words[at] for at in found)] for word, found in zip(own, nearest, strict=True)
    ]
    pictures: Any = [
        [_picture(model, item) for item in (query, *(data.inputs[row] for row in found))]
        for query, found in zip(queries, rows[nearest].tolist(), strict=True)
    ]
    pictures = None if pictures[0][0] is None else pictures
    return Neighbours(chosen.name, rows[nearest], distances, values, agreement, chance, pictures)


def _varied(truth: Tensor, seed: int) -> list[int]:
    """A few random positions, with each value once before any has a second turn."""
    order = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))
    turn = torch.empty_like(order)
    for value in truth.unique():
        own = truth[order] == value
        turn[own] = torch.arange(int(own.sum())) + (len(truth) if value < 0 else 0)
    return order[turn.argsort(stable=True)[:_QUERIES]].tolist()


def _picture(model: ConceptModel, item: Item) -> Image.Image | None:
    x = as_tensor(item, model.backbone.preprocessing)
    return as_picture(model.backbone, x, from_pixels=isinstance(item, Image.Image))


def concept_tsne(
    model: ConceptModel,
    data: Data,
    concept: str,
    *,
    split: str = "test",
    max_samples: int = 2000,
    perplexity: float = 30,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Projection:
    """A t-SNE of one concept's representation, with each input's true value.

    Args:
        max_samples: The most inputs to place.
        perplexity: It is lowered to a third of the inputs if there are few.
    """
    chosen = require_concept_model(model).concepts[concept]
    rows = some_rows(data, split, check_count("max_samples", max_samples, 4), check_seed(seed))
    if len(rows) < 4:
        raise DataError(f"A t-SNE needs at least 4 inputs; {split} has {len(rows)}.")
    points, _, words = _read(trial_on(model, data, rows, cache, progress), chosen)
    perplexity = min(check_number("perplexity", perplexity, 1), (len(rows) - 1) / 3)
    start = "pca" if int((points.std(0) > 0).sum()) > 1 else "random"
    placed = TSNE(perplexity=perplexity, init=start, random_state=seed).fit_transform(
        points.numpy()
    )
    return Projection(chosen.name, rows, torch.from_numpy(placed), words)
