"""Saliency maps as pictures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from xbottleneck.errors import UsageError
from xbottleneck.reporting import canvas
from xbottleneck.reporting.canvas import FAINT, PathLike, short
from xbottleneck.results.comparisons import Comparison
from xbottleneck.results.maps import Attribution

_MOST_IMAGES = 8
KEY = "Yellow speaks most for the class. Each map has its own scale; negatives are not drawn."


def visible(heat: np.ndarray) -> np.ndarray:
    """The positive part in 0..1. A few extreme pixels must not leave all the others dark."""
    heat = heat.clip(min=0)
    return (heat / (np.quantile(heat, 0.995) or heat.max() or 1)).clip(max=1)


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
            axes.set_title(short(titles[column], 20), fontsize=9)
        if column == 0:
            label = "\n".join(short(line, 22) for line in labels[row].split("\n"))
            axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    figure.supxlabel(KEY, fontsize=8, color=FAINT)


def plot_attribution(result: Attribution, path: PathLike | None) -> Figure:
    images: list[Image.Image] = result.images[:_MOST_IMAGES]
    maps = result.maps[:_MOST_IMAGES].cpu().numpy()
    cells: list[Sequence[object]] = [
        images,
        [canvas.overlay(i, visible(m)) for i, m in zip(images, maps, strict=True)],
    ]
    titles = result.target_names[:_MOST_IMAGES]
    return canvas.plot(lambda figure: draw_grid(figure, titles, ["", result.method], cells), path)


def plot_comparison(result: Comparison, path: PathLike | None) -> Figure:
    rows = [row for row in result.rows if row.pictures]
    if not rows:
        raise UsageError("Every explainer failed, so there are no maps to draw.")
    cells: list[list[object]] = [[image for image, _ in rows[0].pictures]]
    for row in rows:
        sized = (
            (i, Image.fromarray(m.astype("float32")).resize(i.size, Image.Resampling.BILINEAR))
            for i, m in row.pictures
        )
        cells.append([canvas.overlay(image, heat) for image, heat in sized])
    labels = ["", *(f"{row.explainer}\n{row.model}" for row in rows)]
    titles = [f"row {row}" for row in result.images[: len(cells[0])]]
    return canvas.plot(lambda figure: draw_grid(figure, titles, labels, cells), path)
