"""`declare`, `fit`, `evaluate` and `export`, for every method alike."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xbottleneck.api.protocol import Method, require_model
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import (
    DataError,
    TrainingError,
    UsageError,
    check_choice,
    check_options,
    check_seed,
)
from xbottleneck.base.files import Output
from xbottleneck.base.registry import ChoiceLike
from xbottleneck.base.text import quote_all
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.data.splits import split_named
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.results import (
    Evaluation,
    ImageHistory,
    choose_metrics,
    measure,
    with_rows,
)
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.declaration import Declared, PreprocessingLike
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.models.probing import probe_input
from xbottleneck.models.sources import unwrap
from xbottleneck.models.task import class_names
from xbottleneck.models.wrapped import WrappedModel, as_model, unwrapped
from xbottleneck.setup_check.check import check_classifier, take_setup
from xbottleneck.setup_check.labels import with_own_names
from xbottleneck.setup_check.normalisation import pixel_range, require_normalised
from xbottleneck.training.settings import Epoch, History


def declare(
    model: nn.Module,
    *,
    output: str | None = None,
    many_labels: bool | None = None,
    classes: Iterable[str] | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
    decoding: str | None = None,
    bit_depth: int | None = None,
    check: bool | None = None,
) -> nn.Module:
    """Attach preprocessing, class names and other facts to your model, without copying it.

    The result can be passed wherever a model is taken. A wrapped model that was trained on your
    own tensors is given its ``preprocessing`` in this way too, and is changed in place.

    Args:
        output: ``"logits"`` or ``"probabilities"``. By default they are probabilities if the model
            ends in a sigmoid or a softmax. ``"features"`` puts a new head on the output as it is.
        many_labels: Whether the model is multi-label, with an independent yes or no for each
            output. By default it is if the model ends in a sigmoid, or its config says so.
        classes: The names of the outputs, in order. For a single output, give the name of what it
            detects, or the names of "no" and "yes".
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: The transform that you evaluate with: any callable from a PIL image to a
            tensor, or a transformers processor. Or a dict of changes to ``mean``, ``std``,
            ``crop_pct``, ``crop_mode``, ``interpolation`` or ``channel_order``.
        decoding: ``"pillow"`` reads files as ``ImageFolder`` does, and is the default with a
            transform. ``"viewer"`` applies EXIF rotation, and makes transparent pixels white.
        bit_depth: How many bits of 16-bit files are in use, such as 12.
        check: False skips the check of the preprocessing against labelled images.
    """
    net, earlier = unwrap(model)
    if isinstance(net, WrappedModel):
        is_about_pixels = all(one is None for one in (output, many_labels, classes, check))
        if net.backbone.origins.reads_images or not is_about_pixels:
            raise UsageError("This model is from xbottleneck, which knows all this already.")
        if preprocessing is None:
            net.backbone.require_images()
        else:
            net.backbone.declare(input_size, preprocessing, Decoding(decoding, bit_depth))
        return model
    if output is not None:
        check_choice("output", output, ("logits", "probabilities", "features"))
    declaration = dataclasses.replace(
        earlier.with_preprocessing(input_size, preprocessing),
        output=output or earlier.output,
        many_labels=earlier.many_labels if many_labels is None else bool(many_labels),
        classes=earlier.classes if classes is None else class_names(classes),
        decoding=Decoding(decoding, bit_depth).over(earlier.decoding),
        check=earlier.check if check is None else bool(check),
    )
    return Declared(net, declaration)


def checked_model(
    model: Any, data: Data, device: DeviceLike, progress: bool, beside: Iterable[Any] = ()
) -> tuple[WrappedModel, Data]:
    """Check a model's preprocessing, and return a wrapped model with the data as it reads it.

    A user's own classifier is copied. A model that is already wrapped is returned as it is.

    Args:
        beside: Audits or debates. If one has the same weights, its preprocessing is used.
    """
    if isinstance(model := as_model(model), WrappedModel):
        if pixel_range(data) is not None:
            with torch.inference_mode(False):
                require_normalised(FrozenClassifier.copying(model), data, device)
        return model, with_own_names(data.read_by(model.backbone), model.classes)
    shape = data.inputs.tensor_shape
    with torch.inference_mode(False):
        classifier = FrozenClassifier.copying(model, shape if len(shape or ()) == 3 else None)
        for other in (as_model(one) for one in beside if one is not None):
            if classifier.has_weights_of(other.classifier) and other.label is None:
                take_setup(classifier, other)
        data, backbone = check_classifier(classifier, data, device, progress), classifier.backbone
        backbone.measure(shape := data.inputs.shape(backbone.preprocessing))
        with torch.no_grad():
            count = classifier(probe_input(shape).to(backbone.device)).shape[1]
    return BareClassifier(classifier, classifier.names or class_names(count)), data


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
    """Train a wrapped model in place.

    It keeps the weights with the lowest validation loss, or the last ones if it denoises features.
    An untrained head is initialised from ``seed``, and a trained one continues from its weights.
    Settings left at None are chosen from the size of the data and the kind of backbone.

    A debate always starts from scratch, and needs no labels. ``epochs``, ``patience``,
    ``batch_size``, ``learning_rate`` and ``weight_decay`` then apply to each of its stages.

    Args:
        model: A model from one of the ``wrap_`` functions, or from `load`.
        data: The ``train`` split is used for training, and the ``val`` split for early stopping.
        seed: Seeds the head, the batches, the augmentation and RandInt.
        epochs: The maximum number of epochs in each stage.
        patience: Stop after this many epochs with no improvement in the validation loss.
        batch_size: The number of inputs in each step.
        learning_rate: The head's learning rate.
        weight_decay: The optimiser's weight decay.
        optimizer: ``"adamw"``, ``"adam"``, or ``"sgd"`` with a momentum of 0.9.
        on_epoch: Called with each epoch's record, while the model has that epoch's weights.
        cache: False to cache no features, or a folder to cache them in.
        resume: A folder for checkpoints, from which the same call resumes if it is interrupted.
            True uses the default cache, and False keeps none. By default it follows ``cache``, but
            is off if ``augment`` or ``on_epoch`` is a function, whose changes cannot be detected.
        log_dir: A folder for TensorBoard's logs.
        progress: Show progress bars on standard error.
        device: The device to train on. ``"auto"`` keeps a model on its accelerator, or else picks
            the best one available. The model is moved back afterwards.
        settings: The method's own settings. A concept model or a plain classifier takes
            ``finetune``, ``recipe``, ``schedule``, ``backbone_learning_rate``, ``dropout``,
            ``denoise``, ``concept_weight``, ``randint``, ``swap``, ``balance``, ``augment``,
            ``ignore``, ``subject`` and ``workers``: ``help(model.settings_type)`` describes them.
    """
    model, started = unwrapped(model), time.monotonic()
    settings |= {"seed": seed, "epochs": epochs, "patience": patience, "batch_size": batch_size}
    settings |= {"learning_rate": learning_rate, "weight_decay": weight_decay}
    settings |= {"optimizer": optimizer, "on_epoch": on_epoch, "cache": cache, "resume": resume}
    settings |= {"log_dir": log_dir, "progress": progress, "device": device}
    chosen = require_model(model, "train_on").settings_type.of(model.fit_defaults | settings)
    data = as_data(data, "train", progress=progress)

    def remember() -> None:
        model.trained_on = with_rows(model.trained_on, data.inputs, data.rows("train"))

    try:
        history = model.train_on(data, chosen)
    except (KeyboardInterrupt, TrainingError):  # the model keeps its best weights so far
        remember()
        raise
    remember()
    history.seconds = time.monotonic() - started
    return history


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
    """Evaluate a trained model. The result is a dict of metric values, and prints as a table.

    Its ``intervals`` hold each rate's 95% interval, and its ``confusion`` the confusion matrix.

    Args:
        model: Your own classifier; or a trained concept model, plain head or debate.
        data: The data. Its classes and concepts are matched to the model's by name.
        metrics: Names from ``xb.available("metrics")``, or pairs of a name and its options. By
            default, every default metric that applies; the others are listed, with the reason, in
            the result's ``skipped``.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``. Images that the model is known to
            have been trained on are left out of ``"val"`` and ``"test"``.
        players: Other players for a debate, such as ``(None, "greedy")``. None keeps that player.
        seed: The seed for metrics that sample at random.
        cache: False to cache no features, or a folder to cache them in.
        progress: Show progress bars on standard error.
        device: As for `fit`.
    """
    if isinstance(model := unwrapped(model), WrappedModel):
        model.require_trained("evaluate")
    data = as_data(data, split, progress=progress)
    rows = data.rows(split)
    model, data = checked_model(model, data, device, progress)
    history, kept = ImageHistory.of(model, data.inputs, rows), torch.arange(len(rows))
    if split_named(split) in ("val", "test") and history.is_mixed:
        kept = kept[~history.seen]
    trial_type = require_model(model).trial_type
    chosen = choose_metrics(metrics, trial_type)
    given = {} if players is None else {"players": players}
    check_options(trial_type.subject, trial_type.of, given, skip=6)
    with placed(model, device):
        trial = trial_type.of(model, data, rows[kept], check_seed(seed), cache, progress, **given)
        result = measure(trial, chosen, split, metrics is not None, history.only(kept))
    if metrics is None and not result and data.is_labelled(split):
        raise DataError(
            f"The model has {len(model.classes):,} outputs, and none is known to be one of the "
            f"data's {len(data.classes):,} classes, {quote_all(data.classes)}. Name its outputs in "
            "order, with classes= in xb.declare."
        )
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


def export(
    model: Method,
    path: str | os.PathLike[str],
    *,
    corrections: bool = True,
    overwrite: bool = False,
) -> Path:
    """Export a trained model to one ONNX file, after checking its outputs with onnxruntime.

    Its inputs are ``input``, a preprocessed batch of any size, and optionally ``corrections``: B×k
    interventions, with NaN for none. Its outputs are ``logits`` and ``concepts``. Its metadata has
    the names, the preprocessing and ``many_labels`` (whether it is multi-label), as JSON.

    Args:
        corrections: False leaves that input out, for a runtime that has no optional inputs.
        overwrite: Replace the file even if it was edited, or is of another kind.
    """
    export_to = require_model(unwrapped(model), "to_onnx").to_onnx
    return Output(path, "ONNX model", overwrite).write(lambda: export_to(corrections))
