"""Pictures and headline figures, in the form that the report's page takes them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

_MAP_SIDE = 112


class Headline(NamedTuple):
    """A large figure at the top of the overview."""

    value: str
    title: str
    remark: str


def map_uri(heat: Tensor | np.ndarray) -> str:
    """An H×W map in 0..1, as a grey picture."""
    picture = Image.fromarray(np.rint(255 * np.asarray(heat)).astype(np.uint8))
    picture.thumbnail((_MAP_SIDE, _MAP_SIDE))
    return picture_uri(picture, "JPEG" if max(picture.size) > 32 else "PNG")


def picture_uri(picture: Image.Image, form: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, form, quality=90, optimize=True)
    return f"data:image/{form.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
