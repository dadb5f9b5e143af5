"""The result of `compare`: a table of explainers by metrics, with intervals and tests."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.statistics import (
    TAIL,
    UNLIMITED,
    Estimate,
    Limits,
    corrected,
    mean_difference,
    sign_flip_test,
    skewed_mean,
)
from xbottleneck.base.text import printable, quote, quote_all, table_text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import PathLike
from xbottleneck.display.markdown import records_csv
from xbottleneck.models.declaration import Setup
from xbottleneck.saliency.results import draw_grid

_SUMMARY = ("mean", "low", "high", "size")

_BETTER = {True: "higher wins", False: "lower wins", None: ""}
# Metrics in one printed table, so that it fits a terminal.
_COLUMNS = 3


@dataclass(frozen=True, eq=False)
class Row:
    """One explainer on one model.

    Attributes:
        values: Each metric's value for each image, or NaN where there is none.
        failure: Why there are no values, if the explainer failed.
        notes: Why a metric failed, and what the explainer warned of.
        pictures: The first few images, each with its map.
        units: A group number for each image. The images of one patient or lesion share a number.
        limits: Each metric's lowest and highest possible values.
    """

    model: str
    explainer: str
    values: dict[str, np.ndarray] = field(default_factory=dict)
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    pictures: list[tuple[Image.Image, np.ndarray]] = field(default_factory=list, repr=False)
    units: Tensor | None = field(default=None, repr=False)
    limits: dict[str, Limits] = field(default_factory=dict, repr=False)

    def summary(self, metric: str) -> Estimate | None:
        """The mean over the images that have a value, with its 95% interval."""
        values, units = self._known(self.values.get(metric, np.empty(0)))
        limits = self.limits.get(metric, UNLIMITED)
        return skewed_mean(values, units, limits) if len(values) else None

    def _known(self, values: np.ndarray) -> tuple[np.ndarray, Tensor | None]:
        (known,) = np.nonzero(~np.isnan(values))
        return values[known], None if self.units is None else self.units[known]

    def _gaps(self, other: "Row", metric: str) -> tuple[np.ndarray, Tensor | None, float]:
        """This row's values minus the other's, their groups, and the largest possible gap."""
        a, b = self.values.get(metric), other.values.get(metric)
        least, most = self.limits.get(metric, UNLIMITED)
        return *self._known(np.empty(0) if a is None or b is None else a - b), most - least

    def overlays(self) -> list[Any]:
        """Each picture, with its map laid over it."""
        smooth = Image.Resampling.BILINEAR
        return [
            canvas.overlay(
                image, Image.fromarray(heat.astype("float32")).resize(image.size, smooth)
            )
            for image, heat in self.pictures
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table.

    Attributes:
        rows: A row for each model and explainer.
        metrics: Whether higher is better for each metric, or None if neither direction is.
        images: The rows of the data that were explained.
        reference: The explainer that the printed differences are taken from.
        setups: How each model was run.
    """

    rows: list[Row]
    metrics: dict[str, bool | None]
    images: list[int]
    reference: str
    setups: dict[str, Setup] = field(default_factory=dict)

    def row(self, explainer: str, model: str | None = None) -> Row:
        """An explainer's row. ``model`` is needed only if several models were compared."""
        found = [r for r in self.rows if r.explainer == explainer and model in (None, r.model)]
        if len(found) != 1:
            known = quote_all(f"{row.explainer} of {row.model}" for row in self.rows)
            raise UsageError(f"{len(found)} rows match {quote(explainer)}. There are {known}.")
        return found[0]

    def difference(
        self, first: str, second: str, metric: str, model: str | None = None
    ) -> Estimate | None:
        """The first explainer minus the second, image by image, on one model."""
        gaps, units, most = self.row(first, model)._gaps(self.row(second, model), metric)
        return mean_difference(gaps, units, most) if len(gaps) else None

    def _test(self, model: str, explainer: str, metric: str, tests: int) -> dict[str, Any]:
        """Test against the reference. A sign-flip test alone mistakes skew for a shift."""
        rows = self.row(explainer, model), self.row(self.reference, model)
        (gaps, units, most), tail = Row._gaps(*rows, metric), corrected(TAIL, tests)
        p_value, gap = sign_flip_test(gaps, units), mean_difference(gaps, units, most, tail)
        is_significant = p_value <= 2 * tail and not gap.low <= 0 <= gap.high
        return {"p_value": p_value, "significant": is_significant}

    def records(self) -> list[dict[str, Any]]:
        """A record for each row and metric, with its difference from the reference.

        A difference is ``significant`` if its ``p_value`` is under 5% and its interval excludes
        zero, both after a correction for the number of explainers on that model and metric.
        """
        lines: list[dict[str, Any]] = []
        for row in self.rows:
            about = {"model": row.model, "explainer": row.explainer}
            lines += [about | {"failure": row.failure}] if row.failure else []
            is_paired = row.explainer != self.reference and any(
                (other.model, other.explainer) == (row.model, self.reference) for other in self.rows
            )
            for metric in self.metrics:
                if (summary := row.summary(metric)) is None:
                    continue
                lines.append(
                    about | {"metric": metric} | {n: getattr(summary, n) for n in _SUMMARY}
                )
                names = row.explainer, self.reference, metric, row.model
                if is_paired and (gap := self.difference(*names)) is not None:
                    ends = {"difference_low": gap.low, "difference_high": gap.high}
                    lines[-1] |= {"difference": gap.mean, **ends}
        paired = [line for line in lines if "difference" in line]
        counts = Counter((line["model"], line["metric"]) for line in paired)
        for line in paired:
            model, metric = line["model"], line["metric"]
            line |= self._test(model, line["explainer"], metric, counts[model, metric])
        # One patient's images can give an unbounded interval, and JSON has no infinity.
        return [{n: None if v in UNLIMITED else v for n, v in line.items()} for line in lines]

    def to_dict(self) -> dict[str, Any]:
        notes = [
            {"model": r.model, "explainer": r.explainer, "note": n}
            for r in self.rows
            for n in r.notes
        ]
        about = {"metrics": self.metrics, "images": self.images, "reference": self.reference}
        setups = {model: setup.to_dict() for model, setup in self.setups.items()}
        return about | {"records": self.records(), "notes": notes, "setups": setups}

    def to_csv(self) -> str:
        return records_csv(self.records())

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> Figure:
        """Draw the first few images, with a row of maps for each explainer."""
        rows = [row for row in self.rows if row.pictures]
        if not rows:
            raise UsageError("Every explainer failed, so there are no maps to draw.")
        cells = [[image for image, _ in rows[0].pictures], *(row.overlays() for row in rows)]
        labels = ["", *(f"{row.explainer}\n{row.model}" for row in rows)]
        titles = [f"row {row}" for row in self.images[: len(cells[0])]]
        return canvas.plot(lambda figure: draw_grid(figure, titles, labels, cells), path, overwrite)

    def __repr__(self) -> str:
        records = self.records()
        blocks = [
            f"Means over {len(self.images):,} images, with their 95% intervals:",
            self._tables(records, "mean"),
        ]
        if any("difference" in line for line in records):
            blocks.append(
                f"Minus {printable(self.reference)} on the same model, image by image. * is "
                "significant at 5%, corrected for the number of explainers:"
            )
            blocks.append(self._tables(records, "difference"))
        notes = [(row, row.failure) for row in self.rows if row.failure]
        notes += [(row, note) for row in self.rows for note in row.notes]
        said = [printable(f"{row.explainer} on {row.model}: {note}") for row, note in notes]
        said += [f"{printable(model)}. {setup}" for model, setup in self.setups.items()]
        return "\n\n".join(blocks + ["\n".join(said)] * bool(said))

    def _tables(self, records: list[dict[str, Any]], value: str) -> str:
        """The means or the differences, with a few metrics in each table."""
        lines = {(one["model"], one["explainer"], one.get("metric")): one for one in records}
        measured = [name for name in self.metrics if any(key[2] == name for key in lines)]
        tables = []
        for start in range(0, max(len(measured), 1), _COLUMNS):
            names = measured[start : start + _COLUMNS]
            rows = [["model", "explainer", *map(printable, names)]]
            rows.append(["", "", *(_BETTER[self.metrics[name]] for name in names)])
            for model, explainer in dict.fromkeys(key[:2] for key in lines):
                cells = [_cell(lines.get((model, explainer, name), {}), value) for name in names]
                failed = " (failed)" * ((model, explainer, None) in lines)
                if any(cells) or (failed and value == "mean"):
                    rows.append([printable(model), printable(explainer) + failed, *cells])
            tables.append(table_text(rows, range(2, len(rows[0]))))
        return "\n\n".join(tables)


def _cell(line: dict[str, Any], value: str) -> str:
    if value not in line:
        return ""
    prefix, sign = ("", "") if value == "mean" else ("difference_", "+")
    low, high = line[f"{prefix}low"], line[f"{prefix}high"]
    digits = 0 if abs(line[value]) >= 100 else 2 if abs(line[value]) >= 1 else 3
    span = "" if None in (low, high) else f" ({low:z.{digits}f} to {high:z.{digits}f})"
    star = "" if value == "mean" else "*" if line.get("significant") else " "
    return f"{line[value]:{sign}.{digits}f}{span}{star}"
