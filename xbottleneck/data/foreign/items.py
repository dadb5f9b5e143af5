"""Find the input, the label and the concepts in a data set's items, which are tuples or dicts."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import quote, quote_all, suggest
from xbottleneck.data.images import open_image
from xbottleneck.data.inputs import Item
from xbottleneck.models.preprocessing import Decoding

Order = Sequence[str | None]

_INPUT_KEYS = ("pixel_values", "image", "img", "images", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
_ROLES = ("input", "label", "concepts")
# In more rows than this, numbers that never repeat are ids rather than classes.
_LEAST_IDS = 100


class Keys(NamedTuple):
    """The position or field name of an item's input, labels and concepts."""

    input: int | str
    labels: list[int | str]
    concepts: int | str | None


def fields(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(enumerate(item if isinstance(item, list | tuple) else [item]))


def find_keys(
    item: Any,
    features: Mapping[str, Any],
    image: str | None,
    label: str | Sequence[str] | None,
    order: Order | None,
) -> Keys:
    found = fields(item)
    chosen = [label] if isinstance(label, str) else list(label or ())
    require_keys(item, [*chosen, *([] if image is None else [image])])
    if order is not None:
        at = _positions(order, item)
        return Keys(at["input"], [at["label"]] if "label" in at else [], at.get("concepts"))
    if not isinstance(item, Mapping):
        return Keys(0, [1] if 1 in found else [], 2 if is_vector(found.get(2)) else None)
    pictures = [name for name, value in found.items() if isinstance(value, Image.Image)]
    inputs = [image] if image else [name for name in _INPUT_KEYS if name in found][:1] or pictures
    if len(inputs) != 1:
        raise DataError(
            f"None of the fields {quote_all(found)} is clearly the input. "
            "Name it: xb.as_data(dataset, image=...)."
        )
    classes = [name for name in found if label_names(features.get(name))]
    labels = chosen or [name for name in _LABEL_KEYS if name in found] or classes
    if len(labels) > 1 and not chosen:
        raise DataError(
            f"Each of {quote_all(labels)} could be the class. "
            "Choose one: xb.as_data(dataset, label=...)."
        )
    return Keys(inputs[0], list(labels), "concepts" if "concepts" in found else None)


def require_keys(item: Any, names: Collection[str]) -> None:
    known = [name for name in fields(item) if isinstance(name, str)]
    for name in names:
        if name not in known:
            raise DataError(
                f"The data set's items have no field {quote(name)}.{suggest(name, known)} "
                f"Their named fields are: {quote_all(known)}."
            )


def label_names(feature: Any) -> list[str] | None:
    """The names of a Hugging Face ``ClassLabel``, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def as_input(value: Any) -> Item | Path:
    """A path, a PIL image or a preprocessed tensor. uint8 in the shape of an image is an image."""
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser().absolute()
    if isinstance(value, Image.Image):
        # The data set has decoded it, so an EXIF tag that is left on it was meant to be ignored.
        return open_image(value, Decoding("pillow", 16))
    try:
        x = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            "An input must be a PIL image, a path, a tensor or an array; "
            f"the data set gives {type(value).__name__}."
        ) from error
    if x.dtype == torch.uint8 and x.ndim in (2, 3):
        pixels = x.permute(1, 2, 0) if x.ndim == 3 and len(x) in (1, 3, 4) else x
        if pixels.ndim == 2 or pixels.shape[2] in (1, 3, 4):
            return open_image(Image.fromarray(pixels.squeeze(-1).numpy()))
    return x.as_subclass(Tensor)


def _positions(order: Order, item: Any) -> dict[str, int]:
    """The position of each role that ``order=`` names."""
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
    parts: Mapping[int | str, list[Any]],
    indices: Sequence[int] | None,
    class_count: int,
    slot_count: int,
    many_labels: bool | None,
) -> None:
    """Raise if the items could be (input, concepts, label) as well as (input, label, concepts).

    Args:
        parts: The values at position 1 and, if they are numbers, words or vectors, at position 2.
        indices: Each item's row in its data set.
        class_count: How many classes were named.
        slot_count: How many numbers the named concepts take.
    """
    seconds, thirds = parts[1], parts.get(2)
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
