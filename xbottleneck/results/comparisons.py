"""Explainers by metrics, with the intervals that say whether a difference is real."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from xbottleneck.errors import UsageError
from xbottleneck.names import quote, quote_all

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESAMPLES = 2000


class Interval(NamedTuple):
    """A mean over ``size`` images, with its 95% bootstrap interval."""

    mean: float
    low: float
    high: float
    size: int


def bootstrap(values: np.ndarray) -> Interval | None:
    """NaN is left out."""
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    generator = np.random.default_rng(0)
    means = [generator.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, (0.025, 0.975)).tolist()
    return Interval(float(values.mean()), low, high, len(values))


@dataclass(frozen=True, eq=False)
class Row:
    """One explainer on one model.

    Attributes:
        values: For each metric, a value for each image; NaN where there is none.
        failure: Why there are no values, if the explainer failed.
        notes: Why a metric failed, and what the explainer warned of.
        pictures: Its maps over the first few images.
    """

    model: str
    explainer: str
    values: dict[str, np.ndarray] = field(default_factory=dict)
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    pictures: list[tuple[Image.Image, np.ndarray]] = field(default_factory=list, repr=False)

    def summary(self, metric: str) -> Interval | None:
        return bootstrap(self.values.get(metric, np.empty(0)))


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table.

    Attributes:
        rows: One for each model and explainer.
        metrics: For each, whether higher is better; None if neither is.
        images: The rows of the data that were explained.
        reference: The explainer that the printed differences are taken from.
    """

    rows: list[Row]
    metrics: dict[str, bool | None]
    images: list[int]
    reference: str

    def row(self, explainer: str, model: str | None = None) -> Row:
        found = [r for r in self.rows if r.explainer == explainer and model in (None, r.model)]
        if len(found) != 1:
            known = quote_all(f"{row.explainer} of {row.model}" for row in self.rows)
            raise UsageError(f"{len(found)} rows match {quote(explainer)}. There are {known}.")
        return found[0]

    def difference(
        self, first: str, second: str, metric: str, model: str | None = None
    ) -> Interval | None:
        """The first explainer less the second, image by image, on one model."""
        a, b = (self.row(name, model).values.get(metric) for name in (first, second))
        return None if a is None or b is None else bootstrap(a - b)

    def records(self) -> list[dict[str, Any]]:
        """A line for each row and metric, with its difference from the reference's."""
        lines: list[dict[str, Any]] = []
        for row in self.rows:
            about = {"model": row.model, "explainer": row.explainer}
            lines += [about | {"failure": row.failure}] if row.failure else []
            is_paired = row.explainer != self.reference and any(
                (other.model, other.explainer) == (row.model, self.reference) for other in self.rows
            )
            for metric in self.metrics:
                if summary := row.summary(metric):
                    lines.append(about | {"metric": metric} | summary._asdict())
                    if is_paired and (
                        gap := self.difference(row.explainer, self.reference, metric, row.model)
                    ):
                        names = ("difference", "difference_low", "difference_high")
                        lines[-1] |= dict(zip(names, gap[:3], strict=True))
        return lines

    def to_dict(self) -> dict[str, Any]:
        notes = [
            {"model": r.model, "explainer": r.explainer, "note": n}
            for r in self.rows
            for n in r.notes
        ]
        about = {"metrics": self.metrics, "images": self.images, "reference": self.reference}
        return about | {"records": self.records(), "notes": notes}

    def to_csv(self) -> str:
        from xbottleneck.reporting.markdown import records_csv

        return records_csv(self.records())

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the first few images, with a row of maps for each explainer."""
        from xbottleneck.reporting.map_plots import plot_comparison

        return plot_comparison(self, path)

    def __repr__(self) -> str:
        from xbottleneck.reporting.comparison_text import comparison_text

        return comparison_text(self)
