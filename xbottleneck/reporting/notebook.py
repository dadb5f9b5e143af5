"""Explanations and debates as a notebook shows them."""

import base64
from collections.abc import Callable

import jinja2
from matplotlib.figure import Figure

from xbottleneck.reporting import canvas, debate_plots, plots, summary, transcript
from xbottleneck.results import Debate, Explanation

_MOST_CONCEPTS = 12


def explanation_html(explanation: Explanation) -> str:
    return _html(
        lambda figure: plots.draw(figure, explanation, _MOST_CONCEPTS),
        summary.headline(explanation),
        "concept",
        summary.concept_rows(explanation, len(explanation.concepts)),
    )


def debate_html(debate: Debate) -> str:
    return _html(
        lambda figure: debate_plots.draw(figure, debate),
        transcript.headline(debate),
        "argument",
        transcript.argument_rows(debate),
    )


def _html(draw: Callable[[Figure], object], headline: str, row: str, rows: list[list[str]]) -> str:
    picture = base64.b64encode(canvas.render(canvas.drawn(draw), "png")).decode()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return templates.get_template("explanation.html").render(
        headline=headline, picture=picture, row=row, rows=rows
    )
