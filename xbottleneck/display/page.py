"""Pictures and headline figures, in the form that the report's page takes them."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from xbottleneck.base.names import as_truth
from xbottleneck.data.schema import Concept

_MAP_SIDE = 112


class Headline(NamedTuple):
    """A large figure at the top of the overview."""

    value: str
    title: str
    remark: str


def map_uri(heat: Tensor | np.ndarray, side: int = _MAP_SIDE) -> str:
    """An H×W map in 0..1, as a grey picture."""
    return picture_uri(Image.fromarray(np.rint(255 * np.asarray(heat)).astype(np.uint8)), side)


def picture_uri(picture: Image.Image, side: int = 384) -> str:
    """A JPEG with no side over ``side``. A very small picture keeps every pixel, as a PNG."""
    buffer, picture = io.BytesIO(), picture.convert("L" if picture.mode == "F" else picture.mode)
    picture.thumbnail((side, side))
    form = "JPEG" if max(picture.size) > 32 else "PNG"
    picture.save(buffer, form, quality=80, optimize=True)
    return f"data:image/{form.lower()};base64,{packed(buffer.getvalue())}"


def packed(content: bytes) -> str:
    return base64.b64encode(content).decode()


def describe(concept: Concept) -> dict[str, Any]:
    """A concept, as the pages' scripts take it."""
    yes = next((at for at, v in enumerate(concept.choices) if as_truth(v) == 1), None)
    about = {"name": concept.name, "group": concept.group, "values": concept.choices}
    return about | {"yes": yes if concept.is_yes_no else None}
