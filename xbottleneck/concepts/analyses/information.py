"""Mutual information, after Kolchinsky and Tracey (2017), and its course over a training."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import DataError, NotApplicable, check_count, check_number
from xbottleneck.base.text import table_text
from xbottleneck.concepts.analyses.common import (
    Analysis,
    as_array,
    require_concept_model,
    require_finite,
    spaced,
    trial_on,
)
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import some_rows
from xbottleneck.display.canvas import AGAINST, OTHER
from xbottleneck.display.charts import tidy
from xbottleneck.models.task import columns
from xbottleneck.training.settings import Epoch

_VALUES_AT_ONCE = 2**21


def mutual_information(code: Any, labels: Any = None, *, variance: float | None = None) -> float:
    """The mutual information, in bits, between a noisy code and its inputs or some labels.

    Memory grows with N, not with N². The estimate cannot exceed log₂ N.

    Args:
        code: N×d, or N×k×m.
        labels: N class indices; or N×k concept values, for the mean over concepts. Rows with -1
            or NaN are left out.
        variance: The variance of the Gaussian noise. By default the code's width over 100.
    """
    points = as_array(code, "code")
    if not points.size or not points.ndim:
        raise DataError(f"code must be N×d; got {points.shape}.")
    require_finite(points, "code")
    columns = np.empty((len(points), 0)) if labels is None else as_array(labels, "labels")
    if columns.ndim not in (1, 2) or len(columns) != len(points):
        raise DataError(f"labels must be N or N×k, with N = {len(points)}; got {columns.shape}.")
    flat, table = (torch.tensor(a.reshape(len(points), a[0].size)) for a in (points, columns))
    total, each = information(flat, table, variance)
    if labels is not None and each.isnan().all():
        raise NotApplicable("no label is known")
    return total if labels is None else float(each.nanmean())


def information(
    code: Tensor, labels: Tensor, variance: float | None = None
) -> tuple[float, Tensor]:
    """Bits about the inputs, and about each column of N×k labels (NaN for an unknown column)."""
    if variance is None:
        variance = code.shape[1] / 100
    else:
        variance = check_number("variance", variance, 1e-30)
    code, known = code.double() - code.double().mean(0), labels >= 0
    values = labels.double().nan_to_num(-1).round()
    # Two columns for each concept. Classes are compared row by row, since there may be thousands.
    wide = (values > 1).any(0).nonzero().flatten().tolist()
    members = torch.cat([known, values == 1, values == 0], 1).double()
    everything, among_known, among_same = [], [], []
    for rows in torch.arange(len(code)).split(max(1, _VALUES_AT_ONCE // len(code))):
        kernel = torch.cdist(code[rows], code).square_().div_(-2 * variance).exp_()
        kernel[torch.arange(len(rows)), rows] = 1
        of_known, of_yes, of_no = (kernel @ members / members.sum(0)).tensor_split(3, dim=1)
        same = torch.where(values[rows] == 1, of_yes, of_no)
        for column in wide:
            alike = values[rows, column, None] == values[:, column]
            same[:, column] = (kernel * alike).sum(1) / alike.sum(1)
        everything.append(kernel.mean(1))
        among_known.append(of_known)
        among_same.append(same)
    gain = (torch.cat(among_same) / torch.cat(among_known)).log2().masked_fill(~known, torch.nan)
    return max(0.0, float(-torch.cat(everything).log2().mean())), gain.nanmean(0)


@dataclass(frozen=True, repr=False)
class InformationPlane(Analysis):
    """The mutual information in a bottleneck during training, in bits, for each of `epochs`.

    Attributes:
        epochs: The measured epochs, counted over all stages.
        inputs: The information about the inputs. It cannot exceed log₂ of `size`.
        labels: The information about the class. For multi-label data it is the mean over labels.
        concepts: The mean information about a concept.
        size: How many inputs were used.
    """

    epochs: list[int]
    inputs: list[float]
    labels: list[float]
    concepts: list[float]
    size: int

    def __repr__(self) -> str:
        rows = [["epoch", "inputs", "class", "concepts"]]
        for at in spaced(len(self.epochs), 10):
            bits = (f"{part[at]:.3f}" for part in (self.inputs, self.labels, self.concepts))
            rows.append([str(self.epochs[at]), *bits])
        title = f"Bits in the bottleneck, on {self.size:,} inputs:"
        return "\n\n".join([title, table_text(rows, range(4)), self._saturation()]).rstrip()

    def _draw(self, figure: Figure) -> None:
        figure.set_size_inches(9.5, 4)
        grid = figure.subplots(1, 2)
        panels = {"class": self.labels, "concepts": self.concepts}
        for axes, (name, bits) in zip(grid, panels.items(), strict=True):
            axes.plot(self.inputs, bits, color=OTHER, linewidth=0.8, zorder=1)
            dots = axes.scatter(self.inputs, bits, c=self.epochs, cmap="viridis")
            across = f"Bits about the inputs (at most {np.log2(self.size):.1f})"
            tidy(axes, f"The bottleneck and the {name}", across, f"Bits about the {name}")
            axes.ticklabel_format(useOffset=False)
            axes.locator_params(nbins=5)
        figure.supxlabel(self._saturation(), fontsize=9, color=AGAINST)
        figure.colorbar(dots, ax=grid, label="Epoch", ticks=MaxNLocator(integer=True))

    def _saturation(self) -> str:
        if min(self.inputs, default=0) < math.log2(self.size) - 0.25:
            return ""
        return "The estimate is at its ceiling, as it tells every input apart. Raise variance=."


@on_device
def information_plane(
    model: Any,
    data: DataLike,
    *,
    split: str = "test",
    max_samples: int = 1000,
    every: int = 1,
    variance: float | None = None,
    device: DeviceLike = "auto",
    **settings: Any,
) -> InformationPlane:
    """Train a model as `fit` does, and record the mutual information in its bottleneck.

    Only three numbers are kept for each epoch. Measuring them does not change the training.

    Args:
        split: Where to measure. It has no effect on the training.
        max_samples: The most inputs to measure on. The time grows with their square.
        every: The number of epochs between measurements, starting with the first epoch.
        variance: The variance of the estimator's noise. By default the code's width over 100.
        settings: The settings of `fit`.
    """
    require_concept_model(model, trained=False)
    data = as_data(data, progress=settings.get("progress", True))
    rows = some_rows(data, split, check_count("max_samples", max_samples, 2), 0)
    plane, features, count = InformationPlane([], [], [], [], len(rows)), None, 0
    settings = {**model.fit_defaults, **settings}
    is_frozen, watcher = not settings.get("finetune"), settings.pop("on_epoch", None)
    check_count("every", every)

    def measure(epoch: Epoch) -> None:
        nonlocal features, count
        count += 1
        if (count - 1) % every == 0:
            cache = is_frozen and settings.get("cache", True)
            trial = trial_on(model, data, rows, cache, False, features)
            features = trial.features if is_frozen else None
            labels = columns(trial.labels)
            truths = torch.cat([labels, trial.value_indices], 1)
            total, each = information(trial.code, truths, variance)
            plane.epochs.append(count)
            plane.inputs.append(total)
            plane.labels.append(float(each[: labels.shape[1]].nanmean()))
            plane.concepts.append(float(each[labels.shape[1] :].nanmean()))
        if watcher is not None:
            watcher(epoch)

    model.train_on(data, ConceptSettings.of(settings | {"on_epoch": measure}))
    return plane
