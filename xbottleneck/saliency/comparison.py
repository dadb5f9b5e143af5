"""The result of `compare`: a table of explainers by metrics, with intervals and tests."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import UsageError, check_count
from xbottleneck.base.statistics import (
    UNLIMITED,
    Estimate,
    Limits,
    holm,
    mean_difference,
    sign_flip_test,
    skewed_mean,
)
from xbottleneck.base.text import printable, quote, quote_all
from xbottleneck.display import canvas
from xbottleneck.display.canvas import PathLike
from xbottleneck.display.markdown import records_csv
from xbottleneck.evaluation.trial import MetricTraits
from xbottleneck.models.declaration import Setup
from xbottleneck.saliency.presenting import Summary
from xbottleneck.saliency.results import draw_grid

_SUMMARY = ("mean", "low", "high", "size")
_IMAGES = 6
# Fewer explainers than this give a rank correlation no meaning.
_LEAST_RANKED = 4


@dataclass(frozen=True, eq=False)
class Row:
    """One explainer on one model.

    Attributes:
        values: Each metric's value for each image, as a mean over the seeds, or NaN.
        failure: Why there are no values, if the explainer failed or is not applicable.
        notes: Why a metric failed, and what the explainer warned of.
        pictures: The first hundred images, each with its map.
        units: A group number for each image. The images of one patient or lesion share a number.
        limits: Each metric's lowest and highest possible values.
        by_seed: Each metric's values, with a row for each seed.
        targets: The name of the class that is explained in each image.
        applies: False if the explainer is not applicable to this model.
        is_control: Whether the explainer is a control, such as a random map.
        is_reused: Whether any values were read from an earlier run of the same code.
    """

    model: str
    explainer: str
    values: dict[str, np.ndarray] = field(default_factory=dict)
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    pictures: list[tuple[Image.Image, np.ndarray]] = field(default_factory=list, repr=False)
    units: Tensor | None = field(default=None, repr=False)
    limits: dict[str, Limits] = field(default_factory=dict, repr=False)
    by_seed: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    targets: list[str] = field(default_factory=list, repr=False)
    applies: bool = True
    is_control: bool = False
    is_reused: bool = False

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

    def overlays(self, positions: Sequence[int] | None = None) -> list[Any]:
        """The pictures, or those at some positions, with their maps laid over them."""
        chosen = self.pictures if positions is None else [self.pictures[at] for at in positions]
        smooth = Image.Resampling.BILINEAR
        return [
            canvas.overlay(
                image, Image.fromarray(heat.astype("float32")).resize(image.size, smooth)
            )
            for image, heat in chosen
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
        accuracy: Each model's accuracy on the split, or None if the data has no labels for it.
        notes: What holds for the whole table.
        traits: Each metric's traits, such as its description.
    """

    rows: list[Row]
    metrics: dict[str, bool | None]
    images: list[int]
    reference: str
    setups: dict[str, Setup] = field(default_factory=dict)
    accuracy: dict[str, Estimate | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    traits: dict[str, MetricTraits] = field(default_factory=dict)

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

    @property
    def _qualities(self) -> list[str]:
        """The metrics that judge a map, and not its cost."""
        return [name for name in self.metrics if not self.traits.get(name, MetricTraits()).is_cost]

    def records(self) -> list[dict[str, Any]]:
        """A record for each row and metric, with its difference from the reference.

        A difference is ``significant`` if its ``p_value`` is under 5% and its interval excludes
        zero, both after Holm's correction for all the differences in the table. Costs are not
        tested. With several seeds, ``seed_deviation`` is the standard deviation of their means.
        """
        return copy.deepcopy(self._records)

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        references = {row.model: row for row in self.rows if row.explainer == self.reference}
        lines: list[dict[str, Any]] = []
        tests: list[tuple[dict[str, Any], tuple[np.ndarray, Tensor | None, float]]] = []
        for row in self.rows:
            about = {"model": row.model, "explainer": row.explainer}
            lines += [about | {"failure": row.failure, "applies": row.applies}] * bool(row.failure)
            for metric in self.metrics:
                if (summary := row.summary(metric)) is None:
                    continue
                line: dict[str, Any] = (
                    about | {"metric": metric} | {n: getattr(summary, n) for n in _SUMMARY}
                )
                lines.append(line)
                if len(seeds := row.by_seed.get(metric, ())) > 1:
                    line["seed_deviation"] = float(np.ma.masked_invalid(seeds).mean(1).std(ddof=1))
                reference = references.get(row.model, row)
                gaps, units, most = row._gaps(reference, metric)
                if reference is not row and len(gaps) and metric in self._qualities:
                    gap = mean_difference(gaps, units, most)
                    line |= {"difference": gap.mean, "difference_low": gap.low}
                    line |= {"difference_high": gap.high, "p_value": sign_flip_test(gaps, units)}
                    tests.append((line, (gaps, units, most)))

        def excludes_zero(at: int, tail: float) -> bool:
            gap = mean_difference(*tests[at][1], tail)
            return not gap.low <= 0 <= gap.high

        found = holm([line["p_value"] for line, _ in tests], excludes_zero)
        for (line, _), is_significant in zip(tests, found, strict=True):
            line["significant"] = is_significant
        # One patient's images can give an unbounded interval, and JSON has no infinity.
        return [{n: None if v in UNLIMITED else v for n, v in line.items()} for line in lines]

    def ranks(self) -> pd.DataFrame:
        """Each explainer's rank on its model under each metric, from 1 for the best.

        The rows are sorted by the last column, ``mean rank``. That leaves out costs, and any metric
        that some explainer has no value for.
        """
        signs = {n: 1 - 2 * wins for n, wins in self.metrics.items() if wins is not None}
        means = pd.DataFrame(self._records, columns=["model", "explainer", "metric", "mean"])
        means["mean"] = (
            means["mean"].astype(float) * [signs.get(n, 0) for n in means.metric]
        ).round(12)
        table = means.pivot_table("mean", ["model", "explainer"], "metric", sort=False)
        table = table[[name for name in signs if name in table]].groupby("model").rank()
        is_whole = table.notna().groupby("model").transform("all")
        table["mean rank"] = table.where(is_whole).filter(self._qualities).mean(axis=1)
        parts = [own.sort_values("mean rank") for _, own in table.groupby("model", sort=False)]
        return pd.concat(parts or [table]).rename_axis(columns=None)

    def agreement(self) -> pd.DataFrame:
        """Spearman's correlation between the ranks under each pair of metrics, for each model.

        Controls are left out, since every metric agrees on them. It needs four other explainers.
        """
        controls = [(row.model, row.explainer) for row in self.rows if row.is_control]
        ranks = self.ranks().filter(self._qualities)
        parts = {
            model: own.corr("spearman", _LEAST_RANKED)
            for model, own in ranks[~ranks.index.isin(controls)].groupby("model", sort=False)
        }
        table = pd.concat(parts, names=["model", "metric"]) if parts else pd.DataFrame()
        return table.dropna(how="all").dropna(axis=1, how="all")

    def to_dict(self) -> dict[str, Any]:
        notes = [
            {"model": r.model, "explainer": r.explainer, "note": n}
            for r in self.rows
            for n in r.notes
        ]
        notes += [{"model": "", "explainer": "", "note": note} for note in self.notes]
        about = {"metrics": self.metrics, "images": self.images, "reference": self.reference}
        return about | {
            "records": self.records(),
            "notes": notes,
            "setups": {model: setup.to_dict() for model, setup in self.setups.items()},
            "accuracy": {
                model: None if own is None else {name: getattr(own, name) for name in _SUMMARY}
                for model, own in self.accuracy.items()
            },
            "reused": [[row.model, row.explainer] for row in self.rows if row.is_reused],
        }

    def to_csv(self) -> str:
        return records_csv(self._records)

    def to_latex(self, intervals: bool = False) -> str:
        """The means as a ``tabular``, for the package ``booktabs``. Each model's best is bold.

        Args:
            intervals: Give each mean with its 95% interval.
        """
        return self._summary.latex(intervals)

    def to_html(self) -> str:
        """One page with every table and picture."""
        figures = []
        if any("mean" in line for line in self._records) and any(r.pictures for r in self.rows):
            figures = [
                canvas.drawn(self._summary.draw_scores),
                canvas.drawn(self._grid(None, _IMAGES)),
            ]
        return self._summary.page(figures, {n: one.description for n, one in self.traits.items()})

    def plot_scores(self, path: PathLike | None = None, *, overwrite: bool = False) -> Figure:
        """Draw each mean with its interval, in a panel for each model and metric."""
        if not any("mean" in line for line in self._records):
            raise UsageError("No explainer has a score, so there is nothing to draw.")
        return canvas.plot(self._summary.draw_scores, path, overwrite)

    def plot(
        self,
        path: PathLike | None = None,
        *,
        rows: Sequence[str | tuple[str, str]] | None = None,
        images: int | Sequence[int] = _IMAGES,
        overwrite: bool = False,
    ) -> Figure:
        """Draw a grid of maps. Each image is titled by the class that its maps explain.

        Args:
            rows: Explainers' names, or pairs of an explainer and a model. By default all.
            images: How many images to draw, or their positions in `images`.
        """
        return canvas.plot(self._grid(rows, images), path, overwrite)

    def _grid(self, names: Any, images: int | Sequence[int]) -> Any:
        rows = [row for row in self.rows if row.pictures] if names is None else []
        for name in [names] if isinstance(names, str) else names or ():
            matches = [row for row in self.rows if row.explainer == name]
            matches = matches or [self.row(*([name] if isinstance(name, str) else name))]
            if not any(row.pictures for row in matches):
                raise UsageError(f"{quote(matches[0].explainer)} has no maps: {matches[0].failure}")
            rows += [row for row in matches if row.pictures]
        if not rows:
            raise UsageError("Every explainer failed, so there are no maps to draw.")
        kept = range(len(rows[0].pictures))
        chosen = kept[: check_count("images", images)] if isinstance(images, int) else list(images)
        if not chosen or any(at not in kept for at in chosen):
            raise UsageError(f"images must be positions from 0 to {kept[-1]}; got {images!r}.")
        titles, labels, cells = {}, [], list[list[Any]]()
        for model in dict.fromkeys(row.model for row in rows):
            own = [row for row in rows if row.model == model]
            titles[len(cells)] = [own[0].targets[at] for at in chosen]
            labels += [model, *(row.explainer for row in own)]
            cells += [[own[0].pictures[at][0] for at in chosen], *(r.overlays(chosen) for r in own)]
        return lambda figure: draw_grid(figure, titles, labels, cells)

    @cached_property
    def _summary(self) -> Summary:
        notes = [
            f"{row.explainer} on {row.model}: {note}"
            for row in self.rows
            for note in filter(None, [row.failure, *row.notes])
        ]
        if any(row.is_reused for row in self.rows):
            notes.append(
                "Rows marked as reused were read from an earlier run of the same code. To measure "
                "them again, pass overwrite=True or --overwrite."
            )
        notes += [f"{model}. {setup}" for model, setup in self.setups.items()] + self.notes
        return Summary(
            self._records,
            self.metrics,
            len(self.images),
            self.reference,
            self.ranks(),
            self.agreement(),
            self.accuracy,
            {(row.model, row.explainer) for row in self.rows if row.is_control},
            {(row.model, row.explainer) for row in self.rows if row.is_reused},
            list(map(printable, notes)),
        )

    def __repr__(self) -> str:
        return self._summary.text()
