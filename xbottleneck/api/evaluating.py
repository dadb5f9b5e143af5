"""`evaluate`: measuring a model on one split."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from xbottleneck.api.holding import checked_model
from xbottleneck.api.protocol import require_model
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.checks import check_options, check_seed
from xbottleneck.base.choices import ChoiceLike
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import DataError
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.splits import split_named
from xbottleneck.evaluation.image_history import ImageHistory
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.scoring import choose_metrics, measure
from xbottleneck.features.cache import CacheLike


def evaluate(
    model: nn.Module,
    data: DataLike,
    metrics: ChoiceLike | Iterable[ChoiceLike] | None = None,
    *,
    split: str = "test",
    players: Sequence[ChoiceLike | None] | None = None,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Evaluation:
    """Measure a trained model. The result is a dict of metric name to value, and prints as a table.

    Its ``intervals`` hold each rate's 95% interval, and its ``confusion`` the confusion matrix.

    Args:
        model: Your own classifier; or a trained concept model, plain head or debate.
        data: Its classes and concepts are matched to the model's by name.
        metrics: Names from ``xb.available("metrics")``, or pairs of a name and its options. By
            default, every default metric that applies; the others are listed, with the reason, in
            the result's ``skipped``.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``. Images that the model is known to
            have been trained on are left out of ``"val"`` and ``"test"``.
        players: For a debate, another pairing, such as ``(None, "greedy")``. None keeps a seat.
        seed: For whatever a metric draws at random.
        cache: False to cache no features, or a folder to cache them in.
        progress: Show progress bars on standard error.
        device: As for `fit`.
    """
    if isinstance(model, WrappedModel):
        model.require_trained("evaluate")
    data = as_data(data, split, progress=progress)
    rows = data.rows(split)
    model, data = checked_model(model, data, device, progress)
    history, kept = ImageHistory.of(model, data.inputs, rows), torch.arange(len(rows))
    if split_named(split) in ("val", "test") and history.is_mixed:
        kept = kept[~history.seen]
    trial_type = require_model(model).trial_type
    chosen, options = choose_metrics(metrics, trial_type), {"players": players}
    given = {name: value for name, value in options.items() if value is not None}
    check_options(trial_type.subject, trial_type.of, given, skip=6)
    with placed(model, device):
        trial = trial_type.of(model, data, rows[kept], check_seed(seed), cache, progress, **given)
        result = measure(trial, chosen, split, metrics is not None, history.only(kept))
    if metrics is None and not result:
        raise DataError(f"The {split} split has no class or concept labels to measure against.")
    result.mistakes = kept[result.mistakes].tolist()
    if left_out := len(rows) - len(kept):
        result.notes.append(
            f"The model was trained on {left_out:,} of this split's {len(rows):,} images, so those "
            "are left out. To keep a split fixed, use a split column, or train and test folders."
        )
    result.notes += [note for note in data.notes if note not in result.notes]
    result.setup = model.setup_for(data.inputs.tensor_shape is not None)
    return result
