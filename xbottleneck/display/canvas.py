"""The style and colours of every figure, and its output to a file or a notebook."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from PIL import Image

from xbottleneck.base.errors import UsageError
from xbottleneck.base.files import Output
from xbottleneck.base.text import printable, quote

PathLike = str | os.PathLike[str]

# Okabe and Ito's palette, which is legible with colour blindness.
FOR, AGAINST, OTHER, INK, FAINT = "#0072b2", "#d55e00", "#a0a0a0", "#222222", "#666666"
SERIES = (FOR, AGAINST, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK, OTHER)
_DPI = 130
_WIDE_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")


def _style() -> dict[Any, Any]:
    installed = font_manager.get_font_names()
    return {
        "font.family": ["DejaVu Sans", *(font for font in _WIDE_FONTS if font in installed)],
        "font.size": 10,
        "text.color": INK,
        # Names are the user's text: a "$" in one must not start mathematics.
        "text.parse_math": False,
        "text.usetex": False,
    }


def short(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def drawn(draw: Callable[[Figure], object], figure: Figure | None = None) -> Figure:
    figure = Figure() if figure is None else figure
    with matplotlib.rc_context(_style()):
        figure.set_layout_engine("constrained", h_pad=0.06, w_pad=0.06)
        draw(figure)
    return figure


def plot(
    draw: Callable[[Figure], object], path: PathLike | None, overwrite: bool = False
) -> Figure:
    """Draw a picture into a file or, with no path, for the screen."""
    if path is not None:
        output, figure = picture_output(path, overwrite), drawn(draw)
        output.write(lambda: render(figure, _form(path)))
        return figure
    # Only a figure that pyplot made can be shown by plt.show().
    from matplotlib import pyplot

    return drawn(draw, pyplot.figure())


def render(figure: Figure, form: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(_style()):
        figure.savefig(buffer, format=form, dpi=_DPI, facecolor="white")
    return buffer.getvalue()


def _form(path: PathLike) -> str:
    return Path(path).suffix.lower().lstrip(".") or "png"


def picture_output(path: PathLike, overwrite: bool) -> Output:
    if _form(path) not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(
            f"A picture cannot be saved as {quote(Path(path).suffix)}. Use .png, .pdf or .svg."
        )
    return Output(path, "picture", overwrite)


def overlay(image: Image.Image, heat: Any) -> np.ndarray:
    """An H×W map in 0..1 over an image in grey, so that every colour means evidence."""
    # By luminance alone, a blue object on a grey ground would vanish.
    light = np.asarray(image.convert("L"), dtype=float) + np.asarray(image.convert("RGB")).max(2)
    grey, heat = light[..., None] / 510, np.asarray(heat)
    colour = matplotlib.colormaps["plasma"](0.15 + 0.85 * heat)[..., :3]
    cover = 0.65 * np.sqrt(heat)[..., None]
    return (1 - cover) * 0.85 * grey + cover * colour


def notebook_html(
    draw: Callable[[Figure], object], headline: str, row: str, rows: list[list[str]]
) -> str:
    picture = base64.b64encode(render(drawn(draw), "png")).decode()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return templates.get_template("explanation.html").render(
        headline=headline, picture=picture, row=row, rows=rows
    )
