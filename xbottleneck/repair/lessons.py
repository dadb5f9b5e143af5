"""What a repair learns from: which images, how much each counts, and the answers to give."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError
from xbottleneck.base.seeding import in_turns, sample
from xbottleneck.confounds.data_check import DataCheck
from xbottleneck.confounds.groups import LEAST_FOR_WORST
from xbottleneck.data.dataset import Data
from xbottleneck.data.splits import joined_groups, stratified
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import has_class
from xbottleneck.swaps.augmentation import Swaps

# The training images of each class that are kept for the swap tests, or a fifth if that is fewer.
TESTED = 48
_MOST_JUDGED = 600
# For the last layer: the swaps of the classes that are repaired, and as many of the others.
_SWAPS, _MOST_TURNS = 1024, 16


class Parts(NamedTuple):
    """Rows, each shuffled.

    Attributes:
        learnt: The training rows that the repair learns from.
        tested: Other training rows. A swap test needs those, since their cues follow their class.
        judged: For real counter-examples: the validation and test splits, or else ``tested``.
    """

    learnt: Tensor
    tested: Tensor
    judged: Tensor


def cells_of(labels: Tensor, columns: Iterable[pd.Categorical]) -> Tensor:
    """A number for each row, shared by those with one class and the same value in each column."""
    classes = [labels.numpy()] if labels.ndim == 1 else [np.zeros(len(labels), int)]
    table = np.stack([*classes, *(one.codes for one in columns)], 1)
    return torch.from_numpy(np.unique(table, axis=0, return_inverse=True)[1].reshape(-1))


def parts_of(
    data: Data, labels: Tensor, cells: Tensor, check: DataCheck, classes: Sequence[int], seed: int
) -> Parts:
    """Copies of one picture, and images of one patient, stay in one part."""
    train = data.rows("train" if "train" in data.splits else "all")
    cases = np.arange(len(data))
    for copies in check.copies:
        cases[copies.rows] = copies.rows[0]
    cases = joined_groups(cases.tolist(), *[] if data.groups is None else [data.groups.numpy()])
    others = torch.cat([train[:0], *(data.rows(n) for n in ("val", "test") if n in data.splits)])
    others = others[torch.from_numpy(~np.isin(cases[others], cases[train]))]
    sizes = [int(has_class(labels[train], at).sum()) for at in classes]
    fewest = min(*sizes, len(train) - max(sizes))
    share = min(TESTED / max(fewest, 1), 0.2) if len(others) else 0.2
    names = stratified(labels[train].numpy(), seed, cases[train].tolist(), test=share)
    is_held = torch.from_numpy(names == "test")
    if not is_held.any():
        raise DataError("remove needs enough images to hold some out, and measure the repair on.")
    learnt, tested = (sample(train[at], None, seed) for at in (~is_held, is_held))
    judged = sample(others, None, seed) if len(others) else tested
    # In turns, so that a limit leaves small classes and groups whole.
    learnt, judged = (in_turns(rows, cells[rows]) for rows in (learnt, judged))
    return Parts(learnt, tested, judged[:_MOST_JUDGED])


def pools_of(rows: Tensor, labels: Tensor, classes: Sequence[int]) -> list[Tensor]:
    """The donors: each of the classes that are repaired, and all other images together."""
    members = [has_class(labels[rows], at) for at in classes]
    pools = [rows[own] for own in (*members, ~torch.stack(members).any(0)) if own.any()]
    if len(pools) < 2:
        raise DataError("remove needs images of the class that has the cue, and of other classes.")
    return pools


def balancing(rows: Tensor, labels: Tensor, cells: Tensor) -> Tensor:
    """How much each row counts: each class as much as any other, and so each of its groups.

    A group of a few images counts for less, so that no single image decides the repair.
    """
    shares = 1 / (cells[rows].bincount()[cells[rows]] + LEAST_FOR_WORST)
    if labels.ndim == 2:
        return shares
    return shares / labels[rows].bincount(shares)[labels[rows]].float()


def pairs(swaps: Swaps, rows: Tensor, is_repaired: Tensor) -> tuple[Tensor, Tensor]:
    """Positions among the rows, and a donor for each. A row takes from the pools in turn."""
    turns = torch.zeros_like(rows)
    for own in (is_repaired, ~is_repaired):
        turns[own] = min(2 * math.ceil(_SWAPS / 2 / max(int(own.sum()), 1)), _MOST_TURNS)
    positions = torch.arange(len(rows)).repeat_interleave(turns)
    starts = torch.randint(len(swaps.pools), (len(rows),))
    return positions, swaps.donors(starts[positions] + torch.arange(len(positions)))


def losses(classifier: FrozenClassifier, scores: Tensor, targets: Tensor) -> Tensor:
    """N cross-entropies, against N×outputs probabilities."""
    return classifier.task.soft_losses(classifier.as_logits(scores), targets)
