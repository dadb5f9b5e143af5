"""`fit`: from a wrapped model and a data set to a trained model."""

import os
import time
from collections.abc import Callable
from typing import Any

from xbottleneck.api.protocol import require_model
from xbottleneck.base.devices import DeviceLike
from xbottleneck.base.errors import TrainingError
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.evaluation.image_history import with_rows
from xbottleneck.features.cache import CacheLike
from xbottleneck.training.history import Epoch, History


def fit(
    model: Any,
    data: DataLike,
    *,
    seed: int = 0,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    optimizer: str | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    cache: CacheLike = True,
    resume: CacheLike | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
    device: DeviceLike = "auto",
    **settings: Any,
) -> History:
    """Train a wrapped model in place, and keep the weights with the lowest validation loss.

    An untrained head starts afresh from ``seed``; a trained one goes on from where it is. Settings
    left at None follow the size of the data and the kind of backbone.

    A debate always starts afresh, and needs no labels. ``epochs``, ``patience``, ``batch_size``,
    ``learning_rate`` and ``weight_decay`` then hold for each of its stages.

    Args:
        model: From one of the ``wrap_`` functions, or from `load`.
        data: Trained on its ``train`` split and stopped by its ``val`` split.
        seed: Seeds the head, the batches, the augmentation and RandInt.
        epochs: The most passes over the data, in each stage.
        patience: Stop after this many epochs with no gain in the validation loss.
        batch_size: Inputs in each step.
        learning_rate: For the head.
        weight_decay: The optimiser's.
        optimizer: ``"adamw"``, ``"adam"``, or ``"sgd"`` with a momentum of 0.9.
        on_epoch: Called with each epoch's record, while the model has that epoch's weights.
        cache: False to cache no features, or a folder to cache them in.
        resume: A folder for checkpoints, from which the same call goes on after a kill. True for
            the usual cache, and False for none. By default they go where ``cache`` does, unless
            ``augment`` or ``on_epoch`` is a function, since a change to that cannot be seen.
        log_dir: A folder for TensorBoard's logs.
        progress: Show progress bars on standard error.
        device: Where it trains. ``"auto"`` leaves a model on its accelerator, or else takes the
            best that there is. The model ends where it began.
        settings: Those of the model's own method. A concept model or a plain classifier takes
            ``finetune``, ``recipe``, ``schedule``, ``backbone_learning_rate``, ``dropout``,
            ``concept_weight``, ``randint``, ``swap``, ``balance``, ``augment`` and ``workers``:
            ``help(model.settings_type)`` describes them.
    """
    started = time.monotonic()
    settings |= {"seed": seed, "epochs": epochs, "patience": patience, "batch_size": batch_size}
    settings |= {"learning_rate": learning_rate, "weight_decay": weight_decay}
    settings |= {"optimizer": optimizer, "on_epoch": on_epoch, "cache": cache, "resume": resume}
    settings |= {"log_dir": log_dir, "progress": progress, "device": device}
    chosen = require_model(model, "train_on").settings_type.of(settings)
    data = as_data(data, "train", progress=progress)

    def remember() -> None:
        model.trained_on = with_rows(model.trained_on, data.inputs, data.rows("train"))

    try:
        history = model.train_on(data, chosen)
    except (KeyboardInterrupt, TrainingError):  # it keeps its best weights so far
        remember()
        raise
    remember()
    history.seconds = time.monotonic() - started
    return history
