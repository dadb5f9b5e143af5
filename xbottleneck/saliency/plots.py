"""Saliency maps as pictures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from xbottleneck.display.canvas import FAINT, short

KEY = "Yellow speaks most for the class. Each map has its own scale; negatives are not drawn."


def visible(heat: np.ndarray) -> np.ndarray:
    """The positive part in 0..1. A few extreme pixels must not leave all the others dark."""
    heat = heat.clip(min=0)
    return (heat / (np.quantile(heat, 0.995) or heat.max() or 1)).clip(max=1)


def _fitted(text: str, width: int) -> str:
    return "\n".join(short(line, width) for line in text.split("\n"))


def draw_grid(
    figure: Figure, titles: Sequence[str], labels: Sequence[str], cells: Sequence[Sequence[object]]
) -> None:
    """A column for each title and a row for each label."""
    figure.set_size_inches(max(7, 1.55 * len(titles) + 1.5), 1.55 * len(labels) + 0.7)
    grid = figure.subplots(len(labels), len(titles), squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        axes.imshow(cells[row][column])
        axes.set(xticks=[], yticks=[], frame_on=False)
        if row == 0:
            axes.set_title(_fitted(titles[column], 20), fontsize=9)
        if column == 0:
            label = _fitted(labels[row], 22)
            axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    figure.supxlabel(KEY, fontsize=8, color=FAINT)
