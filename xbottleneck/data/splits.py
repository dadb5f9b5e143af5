"""The train, validation and test splits: their names, and how they are made."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from xbottleneck.base.errors import DataError
from xbottleneck.base.text import key, quote, suggest

SPLITS = ("train", "val", "test")
_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(text: object) -> str | None:
    return _ALIASES.get(key(text))


def require_split(text: object, place: str) -> str:
    """The split that a text names. If there is none, ``place`` begins the error message."""
    split = split_named(text)
    if split is None:
        raise DataError(f'{place}; a split is "train", "val" or "test".{suggest(text, SPLITS)}')
    return split


def by_split(given: Mapping[str, Any], argument: str) -> list[tuple[str, Any]]:
    """The items of a dict whose keys name splits, in the order train, val, test."""
    named = [(require_split(n, f"{argument} has the key {quote(n)}"), given[n]) for n in given]
    return sorted(named, key=lambda pair: SPLITS.index(pair[0]))


def first_rows(identities: Iterable[Hashable]) -> np.ndarray:
    """For each row, the index of the first row with the same identity."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(one, row) for row, one in enumerate(identities)], dtype=int)


def stratified(
    labels: np.ndarray,
    seed: int,
    identities: Sequence[Hashable] | None = None,
    val: float = 0.1,
    test: float = 0.2,
) -> np.ndarray:
    """A split name for each row, with every class in about the same shares.

    Rows with one identity (copies of one image) stay together, and every class keeps a row in
    training. scikit-learn's splitters refuse classes of one or two images, which real folders have.
    Multi-label rows are stratified by their rarest label.
    """
    labels, leaders = _strata(labels), first_rows(identities or range(len(labels)))
    names = np.full(len(labels), "train", dtype=object)
    distinct = np.unique(leaders)
    by_label = distinct[np.argsort(labels[distinct], kind="stable")]
    for members in np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1):
        # A generator for each class, so that a change to one leaves the others' splits alone.
        generator = np.random.default_rng([seed, int(labels[members[0]]) + 1])
        rows, count = generator.permutation(members), len(members)
        n_test = max(round(count * test), int(test > 0 and count >= 3))
        n_val = max(round(count * val), int(count - n_test >= 3))
        names[rows[:n_test]] = "test"
        names[rows[n_test : n_test + n_val]] = "val"
    return names[leaders]


def kept_together(names: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Move each row to the split of its group's first row. No other row changes split.

    A group of over a tenth of the data, such as a video's frames, is not moved: no split could take
    it. A group goes to training if moving it would leave a class with no training image.
    """
    _, firsts, which, sizes = np.unique(groups, True, True, True)
    moved = np.where(sizes[which] <= max(len(names) // 10, 10), names[firsts[which]], names)
    labels = _strata(labels)
    is_lost = (names == "train") & ~np.isin(labels, labels[moved == "train"])
    return np.where(np.isin(groups, groups[is_lost]), "train", moved)


def joined_groups(identities: Sequence[Hashable], *columns: np.ndarray) -> np.ndarray:
    """A group id for each row. Rows that share an identity, or an id other than -1, are joined."""
    size, copies = len(identities), pd.factorize(np.array(identities, dtype=object))[0]
    ids = np.stack([copies, *columns])
    which, starts = np.nonzero(ids >= 0)
    ends = size + which * (ids.max() + 1) + ids[which, starts]
    links = sparse.coo_array((np.ones(len(starts)), (starts, ends)), (ends.max() + 1,) * 2)
    return csgraph.connected_components(links, directed=False)[1][:size].astype(np.int64)


def _strata(labels: np.ndarray) -> np.ndarray:
    """Each row's class. For multi-label rows: -1 if unknown, 0 if none, else 1 + the rarest."""
    if labels.ndim == 1:
        return labels
    present = labels == 1
    order = np.argsort(present.sum(0), kind="stable")
    without = np.where((labels == 0).any(1), 0, -1)
    return np.where(present.any(1), order[present[:, order].argmax(1)] + 1, without)
