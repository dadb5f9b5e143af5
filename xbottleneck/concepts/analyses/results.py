"""What the results of the analyses share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, INK, SERIES, PathLike, short
from xbottleneck.display.charts import tidy

_MOST_BARS = 40


class Analysis(ABC):
    """Prints as a table, and draws itself."""

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> Figure:
        """Draw it, and write the picture to ``path`` if one is given."""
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
    """A bar for each name, or for the highest and the lowest of many, with marks to read it by."""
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
