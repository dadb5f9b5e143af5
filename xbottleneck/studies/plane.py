"""The information plane, recorded while a model trains."""

from typing import Any

import torch
from torch import Tensor

from xbottleneck.bottlenecks.model import ConceptModel
from xbottleneck.checks import check_count
from xbottleneck.data.alignment import align
from xbottleneck.data.dataset import Data
from xbottleneck.metrics.information import information
from xbottleneck.metrics.trial import Trial
from xbottleneck.results import Epoch
from xbottleneck.results.analyses import InformationPlane
from xbottleneck.studies.trials import require_concept_model, some_rows
from xbottleneck.training.fitting import fit


def information_plane(
    model: ConceptModel,
    data: Data,
    *,
    split: str = "test",
    max_samples: int = 1000,
    every: int = 1,
    variance: float | None = None,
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
            labels: Tensor = torch.cat([trial.labels[:, None], trial.value_indices], 1)
            total, each = information(trial.code, labels, variance)
            plane.epochs.append(count)
            plane.inputs.append(total)
            plane.labels.append(float(each[0]))
            plane.concepts.append(float(each[1:].nanmean()))
        if watcher is not None:
            watcher(epoch)

    fit(model, data, on_epoch=measure, **settings)
    return plane
