"""An explanation as a notebook shows it."""

import base64

import jinja2
from matplotlib.figure import Figure

from xbottleneck.reporting import plots, summary
from xbottleneck.results import Explanation

_MOST_CONCEPTS = 12


def explanation_html(explanation: Explanation) -> str:
    picture = plots.render(plots.draw(Figure(), explanation, _MOST_CONCEPTS), "png")
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return templates.get_template("explanation.html").render(
        headline=summary.headline(explanation),
        picture=base64.b64encode(picture).decode(),
        rows=summary.concept_rows(explanation, len(explanation.concepts)),
    )
