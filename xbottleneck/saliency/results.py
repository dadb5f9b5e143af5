"""What `attribute` hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.backbone.setup import Setup
from xbottleneck.display import canvas
from xbottleneck.display.canvas import PathLike
from xbottleneck.saliency.plots import draw_grid, visible

_MOST_IMAGES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """Saliency maps for a batch.

    Attributes:
        maps: B×H×W, on the method's own scale. Positive speaks for the target.
        values: B×C×H×W, where the method has a value for each input element. `maps` is their sum.
        completeness_error: B: how far those miss the change in the score, as a share of it; None
            for a method with no sum rule.
        target: B indices of the outputs explained, and `target_names`.
        images: The model's inputs, as pictures.
        crop_boxes: Left, top, right and bottom of each input on its original, upright image.
        rival: B indices of the outputs that the targets were set against, and `rival_names`.
        paths: Each input's file, or None.
        setup: How the model was run.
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

    def plot(self, path: PathLike | None = None) -> Figure:
        """Draw up to eight images, each above its map."""
        images, maps = self.images[:_MOST_IMAGES], self.maps[:_MOST_IMAGES].cpu().numpy()
        cells = [images, [canvas.overlay(i, visible(m)) for i, m in zip(images, maps, strict=True)]]
        titles, labels = self.target_names[:_MOST_IMAGES], ["", self.method]
        if self.rival_names is not None:
            pairs = zip(titles, self.rival_names, strict=False)
            titles = [f"{target}\nnot {rival}" for target, rival in pairs]
        return canvas.plot(lambda figure: draw_grid(figure, titles, labels, cells), path)

    def __repr__(self) -> str:
        error = self.completeness_error
        missed = "" if error is None else f"; completeness error up to {float(error.max()):.2%}"
        return (
            f"Attribution({self.method!r}, maps of {'×'.join(map(str, self.maps.shape))}{missed})"
        )
