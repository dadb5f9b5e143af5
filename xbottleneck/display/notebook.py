"""An explanation as a notebook shows it: a picture, with a table folded under it."""

import base64
from collections.abc import Callable

import jinja2
from matplotlib.figure import Figure

from xbottleneck.display import canvas


def notebook_html(
    draw: Callable[[Figure], object], headline: str, row: str, rows: list[list[str]]
) -> str:
    picture = base64.b64encode(canvas.render(canvas.drawn(draw), "png")).decode()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return templates.get_template("explanation.html").render(
        headline=headline, picture=picture, row=row, rows=rows
    )
