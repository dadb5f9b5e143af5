"""What simpler predictors achieve on the same data, to read a model's accuracy against."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.concepts.metrics.scores import require_concepts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.data.splits import stratified
from xbottleneck.data.task import UNKNOWN_CLASS, columns
from xbottleneck.evaluation.trial import accuracy

MOST_TRAINING_ROWS = 50_000
_ROWS_AT_ONCE = 2048
_Rows = tuple[np.ndarray, np.ndarray]


def majority_accuracy(trial: Trial) -> float:
    """The accuracy of always naming this split's commonest class, or answer for each label."""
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
    width = trial.model.backbone.width  # what is read at places follows the embedding
    candidates = [LogisticRegression(C=c, max_iter=300) for c in (0.001, 0.01, 0.1, 1.0)]
    return trial.accuracy_of(
        _best_of(candidates, trial, lambda part: part.features[:, :width], scaled=True)
    )


def bottleneck_cost(trial: Trial) -> float:
    """The plain head's accuracy less the model's. Below zero, the concepts helped."""
    return plain_accuracy(trial) - accuracy(trial)


def concept_ceiling(trial: Trial) -> float:
    """The accuracy of a predictor that sees the true concepts and nothing else."""
    require_concepts(trial)
    if trial.data.model_labels is not None:
        raise NotApplicable("some concepts are model-labelled, and so are no truth")
    return trial.accuracy_of(trial.once(classes_from_concepts))


def word_accuracy(trial: Trial) -> float:
    """The accuracy of a linear predictor on an annotator's labels alone."""
    return _from_words(trial, "values")


def meaningless_accuracy(trial: Trial) -> float:
    """The same for meaningless words. If it is as high, accuracy says nothing for the real ones."""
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
        candidates,
        trial,
        lambda part: part.given_values.where(~part.given_values.isnan(), usual),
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
