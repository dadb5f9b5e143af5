"""One item of a user's data set, taken apart into its input, its label and its concepts."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone.decoding import Decoding
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import quote, quote_all, suggest
from xbottleneck.data.images import open_image
from xbottleneck.data.inputs import Item

_INPUT_KEYS = ("pixel_values", "image", "img", "images", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")


class Keys(NamedTuple):
    """Where an item keeps each thing: at a position, or under a name."""

    input: int | str
    labels: list[int | str]
    concepts: int | str | None


def fields(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    return dict(enumerate(item if isinstance(item, list | tuple) else [item]))


def find_keys(
    item: Any, features: Mapping[str, Any], image: str | None, label: str | Sequence[str] | None
) -> Keys:
    found = fields(item)
    chosen = [label] if isinstance(label, str) else list(label or ())
    require_keys(item, [*chosen, *([] if image is None else [image])])
    if not isinstance(item, Mapping):
        return Keys(0, [1] if 1 in found else [], 2 if _is_concept_vector(found.get(2)) else None)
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


def _is_concept_vector(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | list) and np.ndim(value) == 1


def label_names(feature: Any) -> list[str] | None:
    """The names of a Hugging Face ``ClassLabel``, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def plain(value: Any) -> Any:
    """Python's own numbers, which keep no batch alive as a tensor's view would."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def as_input(value: Any) -> Item | Path:
    """A file, a picture, or a preprocessed tensor. Bytes in the shape of an image are a picture."""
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
