"""A concept model's accuracy, and that of simpler baselines on the same data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from xbottleneck.base.errors import NotApplicable, check_choice, check_count
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote_all
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.data.inputs import Inputs
from xbottleneck.data.schema import SlotLayout
from xbottleneck.data.splits import stratified
from xbottleneck.evaluation.trial import accuracy
from xbottleneck.models.task import UNKNOWN_CLASS, columns

MOST_TRAINING_ROWS = 50_000
_ROWS_AT_ONCE = 2048
_Rows = tuple[np.ndarray, np.ndarray]


def intervened_accuracy(trial: Trial) -> float:
    """Accuracy with every labelled concept set to its true value."""
    require_concepts(trial)
    return trial.accuracy_of(trial.task.decide(trial.corrected_logits(trial.concept_values)))


def concept_accuracy(trial: Trial) -> dict[str, float]:
    """How often each concept's likeliest value is the true one."""
    return {name: float(np.mean(p.argmax(1) == truth)) for name, truth, p in trial.once(_varying)}


def concept_f1(trial: Trial) -> dict[str, float]:
    """Each concept's F1, averaged over its values."""
    return {
        name: float(f1_score(truth, p.argmax(1), average="macro", zero_division=0))
        for name, truth, p in trial.once(_varying)
    }


def concept_auc(trial: Trial) -> dict[str, float]:
    """Each concept's area under the ROC curve, each value against the rest."""
    areas = {}
    for name, truth, p in trial.once(_varying):
        # In single precision 1 − p loses the order of small p, so "yes" stands for both.
        values = np.unique(truth)[1:] if p.shape[1] == 2 else np.unique(truth)
        areas[name] = float(np.mean([roc_auc_score(truth == v, p[:, v]) for v in values]))
    return areas


def concept_counts(trial: Trial) -> dict[str, list[float]]:
    """For each concept, the number of scored inputs and the share of its commonest value."""
    return {n: [len(t), float(np.bincount(t).max() / len(t))] for n, t, _ in trial.once(_varying)}


def require_concepts(trial: Trial, values: Tensor | None = None) -> None:
    if not trial.model.concepts:
        raise NotApplicable("the model has no concepts")
    if trial.given_values.isnan().all():
        raise NotApplicable("no input in this split has a concept label")
    if (trial.concept_values if values is None else values).isnan().all():
        raise NotApplicable("this split's concepts are all model-labelled, not ground truth")


def _varying(trial: Trial) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each scored concept's name, true value indices and predicted distributions, where known.

    A soft label counts as its likeliest value, and a tie as unknown.
    """
    require_concepts(trial)
    concepts, truths = trial.model.concepts, trial.value_indices.numpy()
    grid = SlotLayout(concepts).grid(trial.concept_probs).numpy()
    found, constant = [], []
    for at, concept in enumerate(concepts):
        known = truths[:, at] >= 0
        if len(np.unique(truths[known, at])) > 1:
            found.append((concept.name, truths[known, at], grid[known, at, : len(concept.choices)]))
        elif known.any():
            constant.append(concept.name)
    if not found:
        raise NotApplicable("no concept takes two values in this split")
    if constant:
        trial.notes.append(
            f"These concepts have only one value in this split, so they get no score: "
            f"{quote_all(constant, 5)}."
        )
    return found


def majority_accuracy(trial: Trial) -> float:
    """The accuracy of always predicting this split's commonest class, or value of each label."""
    commonest = torch.stack([_commonest(column) for column in columns(trial.labels).T])
    return trial.accuracy_of(commonest.expand_as(trial.labels))


def _commonest(column: Tensor) -> Tensor:
    return column[column != UNKNOWN_CLASS].bincount(minlength=1).argmax()


def plain_accuracy(trial: Trial) -> float:
    """The accuracy of logistic regression on the same features."""
    return trial.once(_plain_accuracy)


def _plain_accuracy(trial: Trial) -> float:
    if not trial.model.concepts:
        raise NotApplicable("the model has no concepts")
    width = trial.model.backbone.width  # this leaves out the places' features
    candidates = [LogisticRegression(C=c, max_iter=300) for c in (0.001, 0.01, 0.1, 1.0)]
    return trial.accuracy_of(
        _best_of(candidates, trial, lambda part: part.features[:, :width], scaled=True)
    )


def bottleneck_cost(trial: Trial) -> float:
    """The plain head's accuracy minus the model's. It is negative if the concepts helped."""
    return plain_accuracy(trial) - accuracy(trial)


def concept_ceiling(trial: Trial) -> float:
    """The accuracy of a predictor that sees the true concepts and nothing else."""
    require_concepts(trial)
    if trial.data.model_labels is not None:
        raise NotApplicable("some concepts are model-labelled, not ground truth")
    return trial.accuracy_of(trial.once(classes_from_concepts))


def word_accuracy(trial: Trial) -> float:
    """The accuracy of a linear predictor on an annotator's labels alone."""
    return _from_words(trial, "values")


def meaningless_accuracy(trial: Trial) -> float:
    """`word_accuracy` for meaningless words. It is the control for the real words."""
    return _from_words(trial, "control")


def _from_words(trial: Trial, which: str) -> float:
    values = getattr(trial.data.model_labels, which, None)
    if values is None or values.isnan().all():
        raise NotApplicable("the data does not come from annotate, with its control")
    trial = trial if trial.task.is_known(trial.labels).any() else trial.taught
    candidates = [LogisticRegression(C=c, max_iter=300) for c in (0.1, 1.0, 10.0)]
    logits = values.nan_to_num(0.5).logit(1e-4)
    return trial.accuracy_of(_best_of(candidates, trial, lambda part: logits[part.rows], True))


def classes_from_concepts(trial: Trial) -> Tensor:
    require_concepts(trial, trial.given_values)
    usual = trial.other("train").given_values.nanmean(0).nan_to_num(0.5)
    # The tree is there for classes that no linear rule gives, such as XOR.
    candidates = [LogisticRegression(C=10, max_iter=300), DecisionTreeClassifier(random_state=0)]
    return _best_of(
        candidates, trial, lambda part: part.given_values.where(~part.given_values.isnan(), usual)
    )


def _best_of(
    candidates: Sequence[Any], trial: Trial, inputs: Callable[[Trial], Tensor], scaled: bool = False
) -> Tensor:
    """Fit on the training split, choose on validation rows, and predict the trial's own."""
    trial.accuracy_of(trial.labels)  # refuses a split with no classes before any fitting
    x, y = _labelled(trial.other("train"), inputs)
    try:
        val_x, val_y = _labelled(trial.other("val"), inputs)
    except NotApplicable:
        held = stratified(y, 0, test=0.0) == "val"
        fitted, checked = (~held, held) if held.any() else (~held, ~held)
        x, y, val_x, val_y = x[fitted], y[fitted], x[checked], y[checked]
    if y.ndim == 1 and len(np.unique(y)) < 2:
        raise NotApplicable("the training split has only one class")
    new_x = trial.copied(inputs(trial), torch.arange(len(trial.labels))).numpy()
    if scaled:
        # In place and in parts, since a pipeline would hold three more copies of the features.
        scaler = StandardScaler(copy=False)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            scaler.partial_fit(x[start : start + _ROWS_AT_ONCE])
        x, val_x, new_x = map(scaler.transform, (x, val_x, new_x))
    predicted = [
        _predicted(candidates, _known(x, column), _known(val_x, val_column), new_x)
        for column, val_column in zip(*(a.reshape(len(a), -1).T for a in (y, val_y)), strict=True)
    ]
    return torch.from_numpy(np.stack(predicted, 1)).view_as(trial.labels)


def _known(x: np.ndarray, y: np.ndarray) -> _Rows:
    known = y != UNKNOWN_CLASS
    return (x, y) if known.all() else (x[known], y[known])


def _predicted(
    candidates: Sequence[Any], train: _Rows, val: _Rows, new_x: np.ndarray
) -> np.ndarray:
    """The best candidate's answers to one decision: the class, or one label."""
    if len(seen := np.unique(train[1])) < 2:
        return np.full(len(new_x), seen.max(initial=0))
    checked = val if len(val[1]) else train
    with quiet_fitting():
        best = max((one.fit(*train) for one in candidates), key=lambda one: one.score(*checked))
    return best.predict(new_x)


def _labelled(trial: Trial, inputs: Callable[[Trial], Tensor]) -> _Rows:
    rows = trial.task.is_known(trial.labels).nonzero().flatten()
    if not len(rows):
        raise NotApplicable("no input in the training split has a class")
    rows = sample(rows, MOST_TRAINING_ROWS, 0)
    return trial.copied(inputs(trial), rows).numpy(), trial.labels[rows].numpy()


def _noise(image: Image.Image, row: int) -> Image.Image:
    """Add Gaussian noise in grains of one 224th of the side, which survive resizing."""
    grains = np.random.default_rng(row).normal(0, 40, (224, 224)).astype(np.float32)
    noise = np.asarray(Image.fromarray(grains).resize(image.size, Image.Resampling.NEAREST))
    return Image.fromarray((np.asarray(image) + noise[..., None]).clip(0, 255).astype(np.uint8))


SHIFTS: dict[str, Callable[[Image.Image, int], Image.Image]] = {
    "noise": _noise,
    "blur": lambda image, _: image.filter(ImageFilter.GaussianBlur(min(image.size) / 56)),
    "colour": lambda image, _: Image.merge("RGB", [image.getchannel(band) for band in "GBR"]),
}


class _Shifted(Inputs):
    def __init__(self, inputs: Inputs, shift: str) -> None:
        self._inputs, self._shift, self.workers = inputs, shift, inputs.workers

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, row: int) -> Image.Image:
        image = self._inputs[row]
        assert isinstance(image, Image.Image)
        return SHIFTS[self._shift](image.convert("RGB"), row)

    def stamp(self, row: int) -> bytes:
        return self._inputs.stamp(row) + self._shift.encode()


class ShiftedAccuracy:
    """accuracy with every concept corrected, on corrupted images; random is with none corrected

    Args:
        shift: ``"noise"``, ``"blur"`` or ``"colour"``.
        images: The largest number of images to measure on.
    """

    many_labels = True

    def __init__(self, shift: str = "noise", images: int = 500) -> None:
        self._shift = check_choice("shift", shift, SHIFTS)
        self._images = check_count("images", images)

    def __call__(self, trial: Trial) -> float:
        return intervened_accuracy(trial.once(self._shifted))

    def control(self, trial: Trial) -> float:
        shifted = trial.once(self._shifted)
        return shifted.accuracy_of(shifted.task.decide(shifted.logits))

    def _shifted(self, trial: Trial) -> Trial:
        require_concepts(trial)
        if trial.data.inputs.tensor_shape is not None:
            raise NotApplicable("the inputs are tensors, and not pictures")
        data = dataclasses.replace(trial.data, inputs=_Shifted(trial.data.inputs, self._shift))
        return trial.on(data, sample(trial.rows, self._images, trial.seed))
