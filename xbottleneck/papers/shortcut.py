"""A comparison with a known answer: a model that leans on a planted patch."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from xbottleneck.api.fitting import fit
from xbottleneck.api.loading import load
from xbottleneck.api.saving import save
from xbottleneck.backbone.probing import has_batch_norm
from xbottleneck.backbone.rebuild import create
from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import TrainingError
from xbottleneck.base.seeding import seeded
from xbottleneck.data.dataset import Data
from xbottleneck.datasets.drawn import planted
from xbottleneck.debate.model import Debater
from xbottleneck.debate.wrapping import wrap_with_debate
from xbottleneck.evaluation.runs import digest
from xbottleneck.papers.classifiers import train_whole
from xbottleneck.saliency.comparing import compare
from xbottleneck.saliency.comparison import Comparison

_SIZE, _LEAST_ACCURACY = 64, 0.9


@on_device
def compare_on_shortcut(
    backbone: str = "test_resnet",
    *,
    epochs: int = 4,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    device: DeviceLike = "auto",
    **settings: Any,
) -> Comparison:
    """Train a classifier on `datasets.planted`, fit its debate, and see who finds the patch.

    Nothing else in those images tells the class, so an accurate classifier must use the patch.

    Args:
        backbone: A timm name. It is trained from nothing, at 64 px.
        epochs: Of that training. A transformer needs about 12.
        settings: For `compare`, as are the other arguments.
    """
    data = planted(3000, size=_SIZE)
    folder = None if out is None else Path(out).expanduser() / digest([backbone, epochs, seed])
    if folder is not None and folder.exists():
        debater = load(folder)
    else:
        debater = _trained(backbone, data, epochs, seed, progress)
        if folder is not None:
            save(debater, folder, examples=0)
    assert data.boxes is not None
    test = data.rows("test")
    marked = dataclasses.replace(data, splits={"test": test[data.boxes[test].isfinite().all(1)]})
    return compare({backbone: debater}, marked, seed=seed, out=out, progress=progress, **settings)


def _trained(backbone: str, data: Data, epochs: int, seed: int, progress: bool) -> Debater:
    with seeded(seed):
        net = create(backbone, pretrained=False, size=_SIZE)
    rate = 3e-3 if has_batch_norm(net) else 1e-3
    model = train_whole(net, data, _SIZE, rate, epochs=epochs, seed=seed, progress=progress)
    if (accuracy := model.validation["accuracy"]) < _LEAST_ACCURACY:
        raise TrainingError(
            f"The classifier is right on only {accuracy:.0%}, so it has not learnt the patch and "
            "there is no known answer. Raise epochs."
        )
    debater = wrap_with_debate(model)
    fit(debater, data, seed=seed, cache=False, progress=progress)
    return debater
