"""What was read, in words: the text of ``print(data)``."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xbottleneck.base.names import printable
from xbottleneck.base.text import table_text
from xbottleneck.data.points import Points
from xbottleneck.data.schema import Concepts
from xbottleneck.data.slots import SlotLayout
from xbottleneck.data.task import UNKNOWN_CLASS

_MOST_ROWS, _MOST_IN_A_CELL = 60, 12


def _table(rows: list[list[str]], right: Sequence[int] = ()) -> str:
    rest = len(rows) - 1 - _MOST_ROWS
    shown = [list(map(printable, row)) for row in rows[: _MOST_ROWS + 1]]
    return table_text(shown, right) + (f"\n  ... and {rest:,} more" if rest > 0 else "")


def _cell(parts: Sequence[str]) -> str:
    rest = len(parts) - _MOST_IN_A_CELL
    return ", ".join(parts[:_MOST_IN_A_CELL]) + (f" and {rest:,} more" if rest > 0 else "")


def columns_text(roles: Mapping[str, str]) -> str:
    by_role = defaultdict(list)
    for column, role in roles.items():
        by_role[role].append(column)
    return _table([["taken as", "columns"], *([r, _cell(names)] for r, names in by_role.items())])


def class_counts(
    classes: Sequence[str], labels: Tensor, splits: Mapping[str, Tensor]
) -> dict[str, dict[str, int]]:
    """By class, how many images of each split have it. Those with no label come last."""
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for split, rows in splits.items():
        own = labels[rows]
        if own.ndim == 2:
            totals = [*(own == 1).sum(0).tolist(), int((own == UNKNOWN_CLASS).all(1).sum())]
        else:
            totals = (own + 1).bincount(minlength=len(classes) + 1).roll(-1).tolist()
        for name, total in zip([*classes, "(no label)"], totals, strict=True):
            counts[name][split] = total
    return {name: own for name, own in counts.items() if name in classes or any(own.values())}


def classes_text(counts: Mapping[str, Mapping[str, int]]) -> str:
    splits = list(next(iter(counts.values())))
    rows = [[name, *(f"{count:,}" for count in own.values())] for name, own in counts.items()]
    return _table([["class", *splits], *rows], range(1, len(splits) + 1))


def concept_counts(concepts: Concepts, values: Tensor) -> dict[str, dict[str, int]]:
    """By concept, how many images have each value. A soft label counts as its likeliest."""
    counts = {}
    for concept, own in zip(concepts, SlotLayout(concepts).indices(values).T, strict=True):
        totals = (own + 1).bincount(minlength=len(concept.choices) + 1).roll(-1).tolist()
        counts[concept.name] = dict(zip([*concept.choices, "(unknown)"], totals, strict=True))
    return counts


def concepts_text(counts: Mapping[str, Mapping[str, int]], is_model_labelled: bool) -> str:
    rows = [["concept", "unknown", "values" + ", model-labelled too" * is_model_labelled]]
    for name, own in counts.items():
        *values, (_, unknown) = own.items()
        rows.append([name, f"{unknown:,}", _cell([f"{v} ({count:,})" for v, count in values])])
    return _table(rows, [1])


def points_text(points: Points) -> str:
    rows = [["place", "images with points", "not seen"]]
    for at, place in enumerate(points.places):
        own, hidden = points.indices == at, points.xy[:, 0].isnan()
        sizes = (len(torch.unique(points.rows[own & kind])) for kind in (~hidden, hidden))
        rows.append([place, *(f"{size:,}" for size in sizes)])
    return _table(rows, [1, 2])
