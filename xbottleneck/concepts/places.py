"""Finding named places, such as the beak, in a backbone's map, so that concepts are read there."""

import re
from collections.abc import Iterable, Mapping, Sequence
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
# The threshold for "seen" lies this far from the best score elsewhere to the score at the clicks.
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


def places_by_name(places: Sequence[str], concepts: Concepts) -> dict[str, list[str]]:
    """Each place's groups of concepts, where a group's name has that of the place in it.

    The longest name wins, so ``upper_tail_colour`` goes to "upper tail" and not to "tail".
    """
    found: dict[str, list[str]] = {}
    for group in concepts.groups:
        if named := [p for p in places if re.search(rf"\b{re.escape(key(p))}\b", key(group))]:
            found.setdefault(max(named, key=len), []).append(group)
    return found


def place_indices(places: Mapping[str, list[str]], concepts: Concepts) -> list[int]:
    """The index of each concept's place, or -1 if it is read from the whole image."""
    index = {name: at for at, names in enumerate(places.values()) for name in names}
    return [index.get(name, -1) for name in concepts.names]


class PlaceFinder(nn.Module):
    """Attention over the cells of a feature map, with one query for each of P places.

    Its output starts with the embedding and each place's pooled cells, each padded to ``width``.
    It ends with P scores, which are positive where the place is seen.

    Attributes:
        of_concept: For each concept, 1 + the index of its place, or 0 if it has none.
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
        self.of_concept = [1 + at for at in place_indices(places, concepts)]
        self.of_slot = tuple(self.of_concept[at] for at, c in enumerate(concepts) for _ in c.slots)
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
        """The embedding and each place's pooled cells: B×(1 + P)×width."""
        return features[:, : -self.count].unflatten(1, (self.count + 1, self.width))

    def is_seen(self, features: Tensor) -> Tensor:
        """B×P: whether each place was found."""
        return features[:, -self.count :] > 0

    def fit(self, maps: Tensor, images: Tensor, places: Tensor, xy: Tensor) -> None:
        """Fit the queries and thresholds to N feature maps and M clicked points.

        Args:
            images: The index of each point's map.
            places: The index of each point's place.
            xy: M×2 positions as fractions of the input's size, with NaN for "not seen".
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
        total = functional.cross_entropy(cells @ query, targets)
        total = total + _DECAY * query.square().sum() * len(query) / 100
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return query.detach()
