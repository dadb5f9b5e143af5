"""Which part of a tuple is the input, which the label, and which the concepts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError

Order = Sequence[str | None]

_ROLES = ("input", "label", "concepts")
# In so many rows, numbers that never repeat are ids and not classes.
_LEAST_IDS = 100


def positions(order: Order, item: Any) -> dict[str, int]:
    """Where an item keeps each role that ``order=`` names."""
    roles = [role for role in order if role is not None]
    if "input" not in roles or sorted(map(str, roles)) != sorted(set(roles) & set(_ROLES)):
        raise UsageError(
            'order names each part of an item: "input", and at most one each of "label" and '
            f'"concepts", with None for a part to leave out. Got {order!r}.'
        )
    if not isinstance(item, list | tuple):
        raise UsageError(
            f"order= describes items that are tuples, but these are of type {type(item).__name__}. "
            "For a dict, name its fields with image=, label= and concepts=."
        )
    if len(order) != len(item):
        raise DataError(f"order names {len(order)} parts, but an item has {len(item)}.")
    return {role: at for at, role in enumerate(order) if role is not None}


def is_vector(value: object) -> bool:
    if isinstance(value, list):
        return not any(isinstance(one, list | tuple) or getattr(one, "ndim", 0) for one in value)
    return isinstance(value, Tensor | np.ndarray) and value.ndim == 1


def is_single(value: object) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def require_usual_order(
    seconds: list[Any],
    thirds: list[Any] | None,
    indices: Sequence[int] | None,
    class_count: int,
    slot_count: int,
    many_labels: bool | None,
) -> None:
    """Ask about items that could be (input, concepts, label) as well as (input, label, concepts).

    Args:
        seconds: Each item's second part.
        thirds: Each item's third part, if it is a number, a word or a vector.
        indices: Each item's row in its data set.
        class_count: How many classes were named.
        slot_count: How many numbers the named concepts take.
    """
    if not is_vector(seconds[0]) or (width := len(seconds[0])) < 2:
        return
    third_width = len(thirds[0]) if thirds and is_vector(thirds[0]) else None
    if slot_count not in (0, width) or (slot_count and slot_count == third_width):
        return
    if third_width == 0 or (class_count == width and class_count != third_width):
        return
    has_label = thirds is not None and _could_be_labels(thirds, indices, many_labels)
    if not (has_label or slot_count):
        return
    swapped, usual = ['"input"', '"concepts"'], ['"input"', '"label"']
    if thirds is not None:
        swapped.append('"label"' if has_label else "None")
        usual.append("None" if third_width is None else '"concepts"')
    raise DataError(
        f"The second part of each item holds {width:,} numbers, which could be its labels or its "
        f"concepts. Say which with xb.as_data(dataset, order=[{', '.join(swapped)}]) or "
        f"order=[{', '.join(usual)}]."
    )


def _could_be_labels(values: list[Any], indices: Sequence[int] | None, many: bool | None) -> bool:
    flat = [one for value in values for one in (value if is_vector(value) else [value])]
    if any(isinstance(one, float) and one % 1 > 0 for one in flat):
        return False
    if len(flat) > len(values):
        several = any(value.count(1) > 1 for value in values)
        return not (many is False and several)
    is_id = len(flat) > _LEAST_IDS or isinstance(flat[0], str) or flat == list(indices or ())
    return not (is_id and len(set(flat)) == len(flat))
