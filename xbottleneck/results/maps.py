"""What `attribute` and `compare` hand back."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    """

    method: str
    maps: Tensor
    values: Tensor | None
    completeness_error: Tensor | None
    target: Tensor
    target_names: list[str]
    images: list[Any]
    crop_boxes: list[tuple[float, float, float, float] | None]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw up to eight images, each above its map."""
        from xbottleneck.reporting.map_plots import plot_attribution

        return plot_attribution(self, path)

    def __repr__(self) -> str:
        error = self.completeness_error
        missed = "" if error is None else f"; completeness error up to {float(error.max()):.2%}"
        return (
            f"Attribution({self.method!r}, maps of {'×'.join(map(str, self.maps.shape))}{missed})"
        )
