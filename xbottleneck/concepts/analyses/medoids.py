"""k-medoids by alternating updates, for many cluster counts on one matrix of distances.

A count of k starts from the first k points of one shared order. Each pass revisits only the
clusters and the points that the previous pass could have changed.
"""

from collections.abc import Iterator, Sequence

import numpy as np

_MOST_PASSES = 300
_VALUES_AT_ONCE = 2**20


def central_first(distances: np.ndarray) -> np.ndarray:
    """Points in order of their summed distance, which is how scikit-learn-extra starts."""
    return distances.sum(1).argsort(kind="stable")


def spread_out(distances: np.ndarray, weights: np.ndarray, seed: int) -> np.ndarray:
    """Points in the order that k-means++ would seed them, from the most central."""
    generator, order = np.random.default_rng(seed), np.empty(len(distances), dtype=np.intp)
    order[0] = (distances @ weights).argmin()
    nearest, left = np.full(len(order), np.inf), weights.astype(float)
    for step in range(1, len(order)):
        np.minimum(nearest, distances[order[step - 1]], out=nearest)
        left[order[step - 1]] = 0
        running = (left * (nearest**2 + 1e-300)).cumsum()
        order[step] = running.searchsorted(generator.random() * running[-1], side="right")
    return order


def clusterings(
    distances: np.ndarray, order: np.ndarray, counts: Sequence[int], weights: np.ndarray | None
) -> Iterator[np.ndarray]:
    """Each point's cluster, for each of the counts, which must be in increasing order."""
    size, started = len(distances), 0
    labels, nearest = np.zeros(size, dtype=np.intp), np.full(size, np.inf, dtype=distances.dtype)
    for count in counts:
        _offer(distances, order, np.arange(started, count), labels, nearest)
        started = count
        yield _settle(distances, order[:count].copy(), labels.copy(), nearest.copy(), weights)


def _offer(
    distances: np.ndarray,
    medoids: np.ndarray,
    clusters: np.ndarray,
    labels: np.ndarray,
    nearest: np.ndarray,
) -> None:
    """Move points to any of these clusters that is nearer. A tie goes to the lower number."""
    step = max(1, _VALUES_AT_ONCE // len(distances))
    for part in (clusters[at : at + step] for at in range(0, len(clusters), step)):
        rows = distances[medoids[part]]
        least = rows.min(0)
        points = np.flatnonzero(least <= nearest)
        offered = part[rows[:, points].argmin(0)]
        better = (least[points] < nearest[points]) | (offered < labels[points])
        labels[points[better]], nearest[points] = offered[better], least[points]


def _settle(
    distances: np.ndarray,
    medoids: np.ndarray,
    labels: np.ndarray,
    nearest: np.ndarray,
    weights: np.ndarray | None,
) -> np.ndarray:
    changed = np.ones(len(medoids), dtype=bool)
    for _ in range(_MOST_PASSES):
        moved = _recentre(distances, medoids, labels, changed, weights)
        if not moved.any():
            break
        before, orphans = labels.copy(), np.flatnonzero(moved[labels])
        # Only a point whose medoid moved away can now be nearer to one that stayed.
        orphans = orphans[distances[medoids[labels[orphans]], orphans] > nearest[orphans]]
        _offer(distances, medoids, np.flatnonzero(moved), labels, nearest)
        step = max(1, _VALUES_AT_ONCE // len(distances))
        for part in (orphans[at : at + step] for at in range(0, len(orphans), step)):
            reach = _block(distances, part, medoids)
            labels[part], nearest[part] = reach.argmin(1), reach.min(1)
        changed[:] = False
        changed[labels[labels != before]] = changed[before[labels != before]] = True
    return labels


def _block(distances: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if 8 * len(columns) > len(distances):
        return distances[rows].take(columns, axis=1)
    return distances.take(rows[:, None] * len(distances) + columns)


def _recentre(
    distances: np.ndarray,
    medoids: np.ndarray,
    labels: np.ndarray,
    changed: np.ndarray,
    weights: np.ndarray | None,
) -> np.ndarray:
    """Move each changed cluster's medoid to its most central member. Returns which ones moved."""
    sizes, by_cluster = np.bincount(labels, minlength=len(medoids)), labels.argsort(kind="stable")
    starts, moved = sizes.cumsum() - sizes, np.zeros(len(medoids), dtype=bool)
    for size in np.unique(sizes[changed & (sizes > 1)]):
        clusters = np.flatnonzero(changed & (sizes == size))
        members = by_cluster[starts[clusters, None] + np.arange(size)]
        rows = np.arange(len(clusters))
        costs = _costs(distances, members, weights)
        best, present = costs.argmin(1), (members == medoids[clusters, None]).argmax(1)
        better = costs[rows, best] < costs[rows, present]
        medoids[clusters[better]], moved[clusters] = members[rows, best][better], better
    return moved


def _costs(distances: np.ndarray, members: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """For g×s members of g clusters, each one's summed distance to the others."""
    size = len(distances)
    if members.shape[1] <= max(64, size // 8):
        # In a pair, rounding alone makes one the better medoid. Reading the matrix by columns, as
        # scikit-learn-extra does, makes the same choice.
        pairs = distances.take(members[:, None] * size + members[:, :, None])
        return (pairs if weights is None else pairs * weights[members][:, None]).sum(2)
    step, costs = max(1, _VALUES_AT_ONCE // size), np.empty(members.shape, dtype=distances.dtype)
    for own, cost in zip(members, costs, strict=True):
        for at in range(0, len(own), step):
            pairs = _block(distances, own[at : at + step], own)
            cost[at : at + step] = pairs.sum(1) if weights is None else pairs @ weights[own]
    return costs
