"""The information plane, recorded while a model trains."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xbottleneck.base.checks import check_count
from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.text import table_text
from xbottleneck.concepts.analyses.information import information
from xbottleneck.concepts.analyses.results import Analysis, spaced
from xbottleneck.concepts.analyses.trials import require_concept_model
from xbottleneck.concepts.fit import fit_concepts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.alignment import align
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import some_rows
from xbottleneck.data.task import columns
from xbottleneck.display.canvas import AGAINST, OTHER
from xbottleneck.display.charts import tidy
from xbottleneck.training.history import Epoch


@dataclass(frozen=True, repr=False)
class InformationPlane(Analysis):
    """What a bottleneck knows at each epoch, in bits. Each list has a value for each of `epochs`.

    Attributes:
        epochs: Counted over all stages.
        inputs: About the inputs. It cannot pass log₂ of `size`.
        labels: About the class; or about each of many labels, on average.
        concepts: About each concept, on average.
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
        for axes, name, bits in zip(
            grid, ("class", "concepts"), (self.labels, self.concepts), strict=True
        ):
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
    model: ConceptNetwork,
    data: DataLike,
    *,
    split: str = "test",
    max_samples: int = 1000,
    every: int = 1,
    variance: float | None = None,
    device: DeviceLike = "auto",
    **settings: Any,
) -> InformationPlane:
    """Train a model as `fit` does, and record what its bottleneck knows as it goes.

    Only three numbers an epoch are kept, and the model ends as it would have without them.

    Args:
        split: Where to measure. It has no effect on the training.
        max_samples: The most inputs to measure on. The time grows with their square.
        every: Measure the first epoch, and then one in so many.
        variance: Of the estimate's noise. By default the paper's: the code's width over 100.
        settings: For `fit`.
    """
    require_concept_model(model, trained=False)
    data = as_data(data, progress=settings.get("progress", True))
    rows = some_rows(data, split, check_count("max_samples", max_samples, 2), 0)
    plane, features, count = InformationPlane([], [], [], [], len(rows)), None, 0
    is_frozen, watcher = not settings.get("finetune"), settings.pop("on_epoch", None)
    check_count("every", every)

    def measure(epoch: Epoch) -> None:
        nonlocal features, count
        count += 1
        if (count - 1) % every == 0:
            aligned = align(data, model.concepts, model.classes)
            trial = Trial(model, aligned, rows, features, is_frozen and settings.get("cache", True))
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

    fit_concepts(model, data, ConceptSettings.of(settings | {"on_epoch": measure}))
    return plane
