"""Repairing a classifier's last layer, so that it no longer relies on some patterns.

A pattern's region is swapped between an image that has it and one of another class. That gives the
other image the pattern and takes it from the first, and both images get the same paste edge. The
directions in which such swaps move the features are projected out. A refit alone would learn again
whatever trace of the pattern is left, and a projection alone teaches the class no better reason.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError
from xbottleneck.base.names import quote
from xbottleneck.base.seeding import sample
from xbottleneck.data.task import Task
from xbottleneck.patterns.dictionary import Dictionary, strong
from xbottleneck.patterns.effects import enlarged
from xbottleneck.patterns.labels import has_class
from xbottleneck.patterns.last_layer import LastLayer, logits_from
from xbottleneck.patterns.places import CellReader

# The most directions for a class, and the least size of one beside the first. A weaker one is as
# likely to carry the class's true evidence.
_DIRECTIONS, _LEAST_DIRECTION = 4, 0.2
# A narrow layer has fewer directions to spare.
_FEATURES_A_DIRECTION = 96
# The weights of staying near the model as it was, and of a pasted pattern not moving its class.
_ANCHOR, _INVARIANCE = 30.0, 1.0
# The weight of an image without its pattern. More restores its class, but also some of the pull.
_WITHOUT = 0.7


class Swaps(NamedTuple):
    """The last layer's features of N pairs of images, before and after a swap. Each is N×D.

    Attributes:
        class_index: The pattern's class.
        sources: The rows that have the pattern, and
        hosts: those of other classes.
    """

    class_index: int
    sources: Tensor
    hosts: Tensor
    source: Tensor
    without: Tensor
    host: Tensor
    pasted: Tensor


def find_regions(
    reader: CellReader, dictionary: Dictionary, ids: Sequence[int], rows: Tensor, title: str
) -> tuple[Tensor, Tensor]:
    """Those of a class's rows that have some of its patterns, and an h×w mask of each."""
    weights = masks = torch.zeros(0, 1)
    if len(rows):
        class_index = int(dictionary.class_indices[ids[0]])
        cells = reader.read_all(rows, class_index)
        nearest, is_near = dictionary.nearest(cells.unit_features, class_index)
        # Even where it brings little evidence, since any trace that is left would be learnt again.
        masks = is_near & torch.isin(nearest, torch.tensor(ids))
        weights = strong(cells.evidence) * masks
    if not weights.any():
        raise DataError(f"No image here has the pattern {quote(title)}, so it cannot be removed.")
    has = weights.sum(1) >= 0.25 * weights.sum(1).square().sum() / weights.sum()
    return rows[has], masks[has].unflatten(1, reader.grid)


def swap(
    reader: CellReader,
    layer: LastLayer,
    class_index: int,
    sources: Tensor,
    masks: Tensor,
    hosts: Tensor,
) -> Swaps:
    """Each host is paired with a source, which are taken in turn."""
    turns, parts = torch.arange(len(hosts)) % len(sources), []
    own = torch.cat(list(reader.each(sources, lambda _, x: layer.features(x))))
    for at in torch.arange(len(hosts)).split(reader.batch_size):
        source, host = reader.load(sources[turns[at]]), reader.load(hosts[at])
        cover = enlarged(masks[turns[at]], source)
        images = source.lerp(host, cover), host, host.lerp(source, cover)
        parts.append(list(map(layer.features, images)))
    return Swaps(
        class_index, sources[turns], hosts, own[turns], *map(torch.cat, zip(*parts, strict=True))
    )


def hosts_among(rows: Tensor, classes: Tensor, class_index: int, seed: int) -> Tensor:
    """The rows of other classes, shuffled."""
    return sample(rows[~has_class(classes[rows], class_index)], None, seed)


def _basis(swaps: Sequence[Swaps]) -> Tensor:
    """D×r orthonormal directions: the main ones in which each pattern moves the features."""
    found = []
    for one in swaps:
        changes = torch.cat([one.pasted - one.host, one.source - one.without])
        _, sizes, directions = torch.linalg.svd(changes, full_matrices=False)
        most = min(max(changes.shape[1] // _FEATURES_A_DIRECTION, 2), _DIRECTIONS)
        found.append(directions[sizes >= _LEAST_DIRECTION * sizes[0]][:most])
    return torch.linalg.qr(torch.cat(found).T).Q


def projected(weights: Tensor, swaps: Sequence[Swaps]) -> Tensor:
    """Outputs×(D + 1) weights that see those directions as they are in images with no pattern."""
    basis, usual = _basis(swaps), torch.cat([one.host for one in swaps]).median(0).values
    dropped = weights[:, :-1] @ basis @ basis.T
    return weights - torch.cat([dropped, -(dropped @ usual)[:, None]], 1)


def refitted(
    weights: Tensor,
    swaps: Sequence[Swaps],
    features: Tensor,
    rows: Tensor,
    labels: Tensor,
    task: Task,
    has_bias: bool,
) -> Tensor:
    """From `projected`, on the rows' features and the swapped ones, and never along the basis."""
    start, basis = projected(weights, swaps), _basis(swaps)
    # An image that has the pattern is replaced by its copies without it.
    kept = ~torch.isin(rows, torch.cat([one.sources for one in swaps]))
    x = torch.cat([features[kept], *(one.pasted for one in swaps)])
    y = labels[torch.cat([rows[kept], *(one.hosts for one in swaps)])]
    mean, spread = features.mean(0) * has_bias, features.std(0).mean()
    step = torch.zeros_like(weights, requires_grad=True)

    def moved() -> Tensor:
        slopes = step[:, :-1] / spread
        slopes = slopes - slopes @ basis @ basis.T
        return start + torch.cat([slopes, (step[:, -1] * has_bias - slopes @ mean)[:, None]], 1)

    def loss() -> Tensor:
        optimizer.zero_grad()
        now = moved()
        total = task.loss(logits_from(x, now), y) + _ANCHOR * step[:, :-1].square().sum()
        for one in swaps:
            total = total + _WITHOUT * task.loss(logits_from(one.without, now), labels[one.sources])
            moves = logits_from(one.pasted, now) - logits_from(one.host, now)
            moves = moves if task.many_labels else moves - moves.mean(1, keepdim=True)
            total = total + _INVARIANCE * moves[:, one.class_index].square().sum()
        (total / len(x)).backward()
        return total / len(x)

    optimizer = torch.optim.LBFGS(
        [step], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )
    with torch.enable_grad():
        optimizer.step(loss)
    return moved().detach()
