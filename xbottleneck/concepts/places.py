"""Finding named places, such as the beak, in a backbone's map, so that concepts are read there."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import key, quote, repeated, tidy
from xbottleneck.data.schema import Concepts

PlacesLike: TypeAlias = Mapping[str, str | Iterable[str]]
# The spread of a click, and the distance beyond which a cell is another place, in cells.
_SPREAD, _FAR = 0.6, 2.0
_DECAY = 0.1
# A place is seen from this share of the way between its best score elsewhere and at its clicks.
_SEEN = 0.15


def resolve_places(places: PlacesLike | None, concepts: Concepts) -> dict[str, list[str]]:
    """Each place's concepts, from the names of concepts or of their groups."""
    if not isinstance(places, Mapping | None):
        raise UsageError(
            f'places must be a dict such as {{"beak": ["bill_shape"]}}; got {places!r}.'
        )
    groups = {key(group): names for group, names in concepts.groups.items()}
    found = {}
    for place, given in (places or {}).items():
        names = [given] if isinstance(given, str) else given
        each = (groups.get(key(name)) or [concepts[name].name] for name in names)
        found[tidy(place)] = list(dict.fromkeys(name for own in each for name in own))
    if (twice := repeated(name for own in found.values() for name in own)) is not None:
        raise UsageError(f"The concept {quote(twice)} is in two places. Keep it in one.")
    return {place: names for place, names in found.items() if names}


class PlaceFinder(nn.Module):
    """A query for each of P places, with a softmax over the cells of a map.

    It turns an embedding and a map into a model's features: the embedding and each place's pooled
    cells, side by side and padded to one ``width``; and then P numbers that are above zero where
    the place is seen.

    Attributes:
        of_concept: For each concept, 0 if it is global, and else 1 + its place's index.
    """

    mean: Tensor
    spread: Tensor
    queries: Tensor
    thresholds: Tensor

    def __init__(
        self, places: Mapping[str, list[str]], concepts: Concepts, embedding: int, channels: int
    ) -> None:
        super().__init__()
        self.count, self.width = len(places), max(embedding, channels)
        index = {name: 1 + at for at, names in enumerate(places.values()) for name in names}
        self.of_concept = [index.get(name, 0) for name in concepts.names]
        self.of_slot = tuple(index.get(c.name, 0) for c in concepts for _ in c.slots)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))
        self.register_buffer("queries", torch.zeros(len(places), channels))
        self.register_buffer("thresholds", torch.zeros(len(places)))

    @property
    def total_width(self) -> int:
        return (self.count + 1) * self.width + self.count

    def _cells(self, maps: Tensor) -> Tensor:
        return (maps.flatten(2).mT.to(self.mean) - self.mean) / self.spread

    def attention(self, maps: Tensor) -> Tensor:
        """B×P×h×w, each summing to 1: where each place is read."""
        return (self.queries @ self._cells(maps).mT).softmax(-1).unflatten(2, maps.shape[2:])

    def forward(self, embedding: Tensor, maps: Tensor) -> Tensor:
        cells = self._cells(maps)
        scores = self.queries @ cells.mT
        parts = embedding.to(cells)[:, None], scores.softmax(-1) @ cells
        padded = [functional.pad(part, (0, self.width - part.shape[2])) for part in parts]
        return torch.cat([torch.cat(padded, 1).flatten(1), scores.amax(-1) - self.thresholds], 1)

    def blocks(self, features: Tensor) -> Tensor:
        """B×(1 + P)×width."""
        return features[:, : -self.count].unflatten(1, (self.count + 1, self.width))

    def is_seen(self, features: Tensor) -> Tensor:
        """B×P."""
        return features[:, -self.count :] > 0

    def fit(self, maps: Tensor, images: Tensor, places: Tensor, xy: Tensor) -> None:
        """From N maps, and M points as shares of the input, with NaN for "not seen".

        Args:
            images: M: which map each point is in, and
            places: which place it is of.
        """
        vectors = maps.flatten(2).mT.flatten(0, 1).float()
        spread, mean = torch.std_mean(vectors, 0, correction=0)
        self.mean.copy_(mean)
        self.spread.copy_(spread.clamp(min=0.1 * spread.mean() + 1e-12))
        cells, (height, width) = self._cells(maps).float().cpu(), maps.shape[2:]
        centres = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5
        distances = torch.cdist(xy.nan_to_num(-1e3) * torch.tensor([width, height]), centres)
        for place in range(self.count):
            own = places == place
            is_seen = own & ~xy[:, 0].isnan()
            seen, position = images[is_seen].unique(return_inverse=True)
            bumps = (-0.5 * (distances[is_seen] / _SPREAD).square()).softmax(1)
            targets = torch.zeros(len(seen), len(centres)).index_add(0, position, bumps)
            query = _query(cells[seen], functional.normalize(targets, 1.0))
            scores, near = cells[seen] @ query, (distances[is_seen] < _FAR).float()
            is_near = torch.zeros_like(targets).index_add(0, position, near) > 0
            elsewhere = scores.masked_fill(is_near, float(scores.min())).amax(1)
            low = torch.cat([elsewhere, (cells[images[own & ~is_seen]] @ query).amax(1)]).mean()
            self.queries[place].copy_(query)
            self.thresholds[place].copy_(low.lerp(scores.amax(1).mean(), _SEEN))


def _query(cells: Tensor, targets: Tensor) -> Tensor:
    query = torch.zeros(cells.shape[2], requires_grad=True)
    optimizer = torch.optim.LBFGS([query], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = (
            functional.cross_entropy(cells @ query, targets)
            + _DECAY * query.square().sum() * len(query) / 100
        )
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return query.detach()
