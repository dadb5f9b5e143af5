"""A few images as a model sees them, with their labels."""

import math

import torch
from matplotlib.figure import Figure

from xbottleneck.backbone import Backbone
from xbottleneck.base.seeding import sample
from xbottleneck.data.dataset import Data
from xbottleneck.data.pictures import as_picture
from xbottleneck.data.slots import SlotLayout
from xbottleneck.data.task import columns
from xbottleneck.display import canvas
from xbottleneck.display.canvas import FAINT, PathLike, short

_IMAGES, _IMAGES_ACROSS, _CONCEPTS = 10, 5, 6


def plot_sample(data: Data, backbone: Backbone, path: PathLike, overwrite: bool = False) -> Figure:
    rows = sample(torch.arange(len(data)), _IMAGES, 0)
    indices = SlotLayout(data.concepts).indices(data.concept_values[rows]).tolist()
    x = data.read_by(backbone).inputs.batch(rows.tolist(), backbone.preprocessing)

    def draw(figure: Figure) -> None:
        down, lines = math.ceil(len(rows) / _IMAGES_ACROSS), min(len(data.concepts), _CONCEPTS + 1)
        figure.set_size_inches(12, down * (2.8 + 0.15 * lines) + 0.4)
        figure.suptitle("Random images as the model sees them, with the labels that were read")
        grid = figure.subplots(down, _IMAGES_ACROSS, squeeze=False).flatten()
        for axes in grid:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, row, one, values in zip(grid, rows.tolist(), x, indices, strict=False):
            axes.imshow(as_picture(backbone, one, True))
            name = data.paths[row].name if data.paths else f"row {row}"
            axes.set_title(f"{short(_label(data, row), 28)}\n{short(name, 28)}", fontsize=9)
            axes.set_xlabel(_concepts(data, values), fontsize=8, color=FAINT)

    return canvas.plot(draw, path, overwrite)


def _label(data: Data, row: int) -> str:
    options, taken = data.task.options(data.classes), columns(data.labels)[row].tolist()
    least = int(data.task.many_labels)
    names = [own[at] for own, at in zip(options, taken, strict=True) if at >= least]
    return ", ".join(names) or "(no label)"


def _concepts(data: Data, values: list[int]) -> str:
    lines = [
        f"{short(concept.name, 22)}: {short(concept.choices[at], 16) if at >= 0 else '(unknown)'}"
        for concept, at in zip(data.concepts, values, strict=True)
    ]
    rest = [f"and {len(lines) - _CONCEPTS} more"] if lines[_CONCEPTS:] else []
    return "\n".join(lines[:_CONCEPTS] + rest)
