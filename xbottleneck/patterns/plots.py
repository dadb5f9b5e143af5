"""Patterns as rows of crops."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from xbottleneck.base.errors import UsageError
from xbottleneck.display.canvas import AGAINST, FAINT, short
from xbottleneck.patterns import text
from xbottleneck.patterns.findings import EXAMPLES
from xbottleneck.patterns.labels import ClassLike
from xbottleneck.patterns.results import Pattern

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

_MOST_ROWS, _ROW = 12, 1.3


def draw(figure: Figure, audit: Audit, which: ClassLike | Iterable[Pattern] | None = None) -> None:
    title, patterns = "Patterns that the model relies on", audit.suspects
    if isinstance(which, str | int):
        patterns = audit[which]
    elif which is not None:
        patterns = list(map(audit.pattern, which))
    elif patterns:
        title = "Possible shortcuts: should the class depend on what these crops show?"
    else:
        patterns = sorted(audit.patterns, key=lambda pattern: -pattern.share)[:_MOST_ROWS]
    if not patterns:
        raise UsageError("There are no patterns to draw: that class was not audited.")
    figure.set_size_inches(12.4, _ROW * len(patterns) + 0.8)
    figure.suptitle(title, fontsize=14, fontweight="bold")
    key = "Each crop is from another image. A name with ? is a machine's guess."
    figure.supxlabel(key, fontsize=9, color=FAINT)
    ratios = [3.6] + [1] * EXAMPLES
    grid = figure.subplots(len(patterns), EXAMPLES + 1, squeeze=False, width_ratios=ratios)
    for (label, *cells), pattern in zip(grid, patterns, strict=True):
        for axes in (label, *cells):
            axes.set_axis_off()
        for axes, example in zip(cells, pattern.examples, strict=False):
            axes.imshow(example.image)
        heading = f"{short(pattern.class_name, 26)}: {short(pattern.title, 26)}"
        label.text(0, 0.98, heading, va="top", fontweight="bold", in_layout=False)
        label.text(0, 0.78, "\n".join(text.facts(pattern)), va="top", size=9, in_layout=False)
        if pattern.suspect:
            reason = textwrap.fill(f"Suspect: {pattern.suspect}.", 62)
            label.text(0, 0.44, reason, va="top", size=9, color=AGAINST, in_layout=False)
