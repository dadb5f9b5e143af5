"""The result of `attribute`, and drawing saliency maps."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.base.text import shape_text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import FAINT, PathLike, short
from xbottleneck.evaluation.explanations import deferring
from xbottleneck.models.declaration import Setup
from xbottleneck.saliency.request import MOST_ERROR

_KEY = "Yellow is the strongest evidence. Each map has its own scale. Negatives are not drawn."

_MOST_IMAGES = 8
# A sampled sum is wrong only beyond this many standard errors, because its tails are heavy.
_STANDARD_ERRORS = 4


def visible(heat: np.ndarray) -> np.ndarray:
    """The positive part in 0..1. A few extreme pixels must not leave all the others dark."""
    heat = heat.clip(min=0)
    return (heat / (np.quantile(heat, 0.995) or heat.max() or 1)).clip(max=1)


def _fitted(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(short(line, 2 * width - 4), width) for line in text.split("\n"))


def draw_grid(
    figure: Figure,
    titles: Mapping[int, Sequence[str]],
    labels: Sequence[str],
    cells: Sequence[Sequence[object]],
) -> None:
    """A row of cells for each label. ``titles`` has the titles above some rows, by their index."""
    figure.set_size_inches(max(7, 1.55 * len(cells[0]) + 1.5), 1.55 * len(labels) + 0.7)
    grid = figure.subplots(len(labels), len(cells[0]), squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        axes.imshow(cells[row][column])
        axes.set(xticks=[], yticks=[], frame_on=False)
        if row in titles:
            axes.set_title(_fitted(titles[row][column], 20), fontsize=9)
        if column == 0:
            label = _fitted(labels[row], 22)
            axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    figure.supxlabel(_KEY, fontsize=8, color=FAINT)


class Maps(NamedTuple):
    """An explainer's checked result. The fields are as in `Attribution`."""

    maps: Tensor
    values: Tensor | None = None
    completeness_error: Tensor | None = None
    standard_error: Tensor | None = None

    @property
    def misses(self) -> list[float]:
        """Each input's completeness error if it breaks the sum rule, and otherwise zero."""
        if (error := self.completeness_error) is None:
            return [0.0] * len(self.maps)
        noise = 0 if self.standard_error is None else _STANDARD_ERRORS * self.standard_error
        return (error * ((error > MOST_ERROR) & (error > noise))).tolist()


@deferring("images")
@dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """Saliency maps for a batch.

    Attributes:
        maps: B×H×W, on the method's own scale. Positive values are evidence for the target.
        values: B×C×H×W, if the method attributes to each input element. `maps` sums its channels.
        completeness_error: How far each input's values miss the change in the score, as a share of
            that change. None for a method with no sum rule.
        target: B indices of the outputs explained. `target_names` has their names.
        images: The model's inputs, as pictures.
        crop_boxes: Left, top, right and bottom of each input on its original, upright image.
        rival: B indices of the outputs that the targets are contrasted with, or None.
            `rival_names` has their names.
        paths: Each input's file, or None.
        setup: How the model was run.
        standard_error: The standard error of each sum of values, as a share of the change in the
            score. None unless the method draws random samples.
    """

    method: str
    maps: Tensor
    values: Tensor | None
    completeness_error: Tensor | None
    target: Tensor
    target_names: list[str]
    images: list[Any]
    crop_boxes: list[tuple[float, float, float, float] | None]
    rival: Tensor | None = None
    rival_names: list[str] | None = None
    paths: list[Path | None] = field(default_factory=list)
    setup: Setup | None = None
    standard_error: Tensor | None = None

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> Figure:
        """Draw up to eight images, each above its map."""
        images, maps = self.images[:_MOST_IMAGES], self.maps[:_MOST_IMAGES].cpu().numpy()
        cells = [images, [canvas.overlay(i, visible(m)) for i, m in zip(images, maps, strict=True)]]
        titles, labels = self.target_names[:_MOST_IMAGES], ["", self.method]
        if self.rival_names is not None:
            pairs = zip(titles, self.rival_names, strict=False)
            titles = [f"{target}\nnot {rival}" for target, rival in pairs]
        return canvas.plot(
            lambda figure: draw_grid(figure, {0: titles}, labels, cells), path, overwrite
        )

    def __repr__(self) -> str:
        error = self.completeness_error
        missed = "" if error is None else f"; completeness error up to {float(error.max()):.2%}"
        if self.standard_error is not None:
            missed += f", with a standard error of up to {float(self.standard_error.max()):.0%}"
        return f"Attribution({self.method!r}, maps of {shape_text(self.maps.shape)}{missed})"
