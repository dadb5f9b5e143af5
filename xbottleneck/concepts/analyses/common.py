"""What the analyses share: their inputs, and how their results are shown."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError, first_line
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.alignment import align
from xbottleneck.data.dataset import Data
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, INK, SERIES, PathLike, short
from xbottleneck.display.charts import tidy
from xbottleneck.features.cache import CacheLike

_MOST_BARS = 40


def as_array(values: Any, name: str) -> np.ndarray:
    """Convert to a numpy array: float64 if it was already, and otherwise float32."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values if values.dtype == torch.float64 else values.float()
    try:
        array = np.asarray(values)
        return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of numbers ({first_line(error)}).") from error


def require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise DataError(f"There is a NaN or an infinity in {name}.")


def require_concept_model(model: object, trained: bool = True) -> ConceptNetwork:
    if not isinstance(model, ConceptNetwork) or not model.concepts:
        raise UsageError(
            f"This needs a model with concepts, as from wrap_with_cem; got {type(model).__name__}."
        )
    if trained:
        model.require_trained("analyse")
    return model


def trial_on(
    model: ConceptNetwork,
    data: Data,
    rows: Tensor,
    cache: CacheLike,
    progress: bool,
    features: Tensor | None = None,
) -> Trial:
    aligned = align(data.read_by(model.backbone), model.concepts, model.classes, model.task)
    return Trial(model, aligned, rows, features, cache, progress)


class Analysis(ABC):
    """The result of an analysis, which prints as a table and can be plotted."""

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> Figure:
        """Draw the result, and write the picture to ``path`` if one is given."""
        return canvas.plot(self._draw, path, overwrite)

    @abstractmethod
    def _draw(self, figure: Figure) -> None: ...

    def to_dict(self) -> dict[str, Any]:
        """Everything but pictures, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "images"}
        return {n: v.tolist() if isinstance(v, Tensor) else v for n, v in fields.items()}


def draw_bars(
    figure: Figure,
    title: str,
    values: Mapping[str, float],
    marks: Mapping[str, Mapping[str, float]],
) -> None:
    """Draw a bar for each name, with reference marks. Of many, only the extremes are shown."""
    names = sorted(values, key=lambda name: -values[name])
    label = f"The highest and lowest of {len(names)}" if len(names) > _MOST_BARS else ""
    names = names[: _MOST_BARS // 2] + names[_MOST_BARS // 2 :][-_MOST_BARS // 2 :]
    figure.set_size_inches(8.5, 1.5 + 0.25 * len(names))
    axes, rows = figure.subplots(), range(len(names))
    axes.barh(rows, [values[name] for name in names], color=SERIES[5], height=0.7)
    for (kind, marked), colour, sign in zip(marks.items(), (INK, AGAINST), "|o", strict=False):
        axes.scatter([marked[name] for name in names], rows, color=colour, marker=sign, label=kind)
    axes.set_yticks(rows, [short(name, 40) for name in names], fontsize=9)
    axes.set(xlim=(0, 1.01), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes, title, label, "")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def spaced(count: int, most: int) -> list[int]:
    """Up to ``most`` evenly spaced indices below ``count``, with the first and the last."""
    return sorted({round(step * (count - 1) / (most - 1)) for step in range(most) if count})
