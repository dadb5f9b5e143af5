"""Pictures and headline figures, in the form that the report's page takes them."""

import base64
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from xbottleneck.base.names import as_truth
from xbottleneck.data.pictures import decode_picture, encode_picture
from xbottleneck.data.schema import Concept

_MAP_SIDE = 112


class Headline(NamedTuple):
    """A large figure at the top of the overview. ``images`` says which it was measured on."""

    value: str
    title: str
    remark: str
    images: str = ""


def map_uri(heat: Tensor | np.ndarray, side: int = _MAP_SIDE) -> str:
    """An H×W map in 0..1, as a grey picture."""
    return picture_uri(Image.fromarray(np.rint(255 * np.asarray(heat)).astype(np.uint8)), side)


def picture_uri(picture: Image.Image, side: int = 384) -> str:
    """With no side over ``side``."""
    picture = picture.copy()
    picture.thumbnail((side, side))
    content = encode_picture(picture, 80)
    return f"data:{decode_picture(content).get_format_mimetype()};base64,{packed(content)}"


def packed(content: bytes) -> str:
    return base64.b64encode(content).decode()


def describe(concept: Concept) -> dict[str, Any]:
    """A concept, as the pages' scripts take it."""
    yes = next((at for at, v in enumerate(concept.choices) if as_truth(v) == 1), None)
    about = {"name": concept.name, "group": concept.group, "values": concept.choices}
    return about | {"yes": yes if concept.is_yes_no else None}
