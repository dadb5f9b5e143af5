"""An image that a table has on several rows, as when several people labelled it."""

import dataclasses

import numpy as np
import pandas as pd

from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import key, quote
from xbottleneck.data.listing import Listing
from xbottleneck.data.tables.table import Table


def merge_repeats(listing: Listing, table: Table) -> Listing:
    """One row for each image in each split. Its concepts are the mean of the answers given."""
    splits = [None] * len(listing.paths) if listing.splits is None else listing.splits
    first: dict[object, int] = {}
    pairs = enumerate(zip(listing.paths, splits, strict=True))
    leaders = np.array([first.setdefault(pair, row) for row, pair in pairs])
    labels, kept = _one_class_each(listing, table), np.unique(leaders)
    if len(kept) == len(leaders):
        return listing

    def mean(values: np.ndarray) -> np.ndarray:
        return pd.DataFrame(values).groupby(leaders).mean().to_numpy(np.float32, copy=True)

    again = int(np.flatnonzero(leaders != np.arange(len(leaders)))[0])
    sentence = (
        f"The table has {len(leaders):,} rows for {len(kept):,} images. Each image is used once, "
        "and where its rows differ on a concept, their mean is its soft label."
    )
    matrix = None if listing.label_matrix is None else _merged_labels(listing, table, leaders)
    warn(f"{sentence} For instance, {table.where(again)} repeats {listing.paths[again].name}.")
    return dataclasses.replace(
        listing,
        paths=[listing.paths[row] for row in kept],
        labels=[labels[row] for row in kept],
        splits=None if listing.splits is None else listing.splits[kept],
        values=mean(listing.values),
        label_matrix=matrix,
        model_values=None if listing.model_values is None else mean(listing.model_values),
        control_values=None if listing.control_values is None else mean(listing.control_values),
        subjects={name: ids[kept] for name, ids in listing.subjects.items()},
        left_out=[*listing.left_out, sentence],
    )


def _one_class_each(listing: Listing, table: Table) -> list[str | None]:
    first: dict[object, int] = {}
    labels = listing.labels
    for row, (path, label) in enumerate(zip(listing.paths, labels, strict=True)):
        earlier = row if label is None else first.setdefault(path, row)
        if earlier != row and key(labels[earlier]) != key(label):
            raise DataError(
                f"{table.where(row)} labels {path} {quote(label)}, but {table.where(earlier)} "
                f"labels it {quote(labels[earlier])}. Keep one row, or mend the image's name; or, "
                "if an image can have several labels, pass many_labels=True."
            )
    return [labels[first.get(path, row)] for row, path in enumerate(listing.paths)]


def _merged_labels(listing: Listing, table: Table, leaders: np.ndarray) -> np.ndarray:
    """Rows that each list some labels add up. Rows with a 0/1 column for each must agree."""
    assert listing.label_matrix is not None
    matrix = pd.DataFrame(listing.label_matrix).groupby(leaders).transform("max").to_numpy()
    clashes = np.argwhere((listing.label_matrix == 0) & (matrix == 1))
    if len(clashes) and all(name in listing.roles for name in listing.label_names):
        row, column = clashes[0]
        raise DataError(
            f"{table.where(row)} says that {listing.paths[row]} lacks "
            f"{quote(listing.label_names[column])}, but another row says that it has it. Keep one."
        )
    return matrix[np.unique(leaders)]
