"""The built-in metrics of classification, which suit every method."""

from collections.abc import Callable

import numpy as np
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.base.text import quote_all
from xbottleneck.evaluation.trial import BaseTrial, MetricTraits, accuracy, registering
from xbottleneck.models.task import UNKNOWN_CLASS


def exact_match(trial: BaseTrial) -> float:
    """The share of inputs on which every known label is predicted correctly."""
    right = (trial.task.decide(trial.logits) == trial.labels) | (trial.labels == UNKNOWN_CLASS)
    return trial.rate(right.all(1), trial.known())


def label_f1(trial: BaseTrial) -> dict[str, float]:
    """Each label's F1: the harmonic mean of its precision and its recall."""
    return _each_label(trial, lambda truth, logits: f1_score(truth, logits > 0))


def label_auc(trial: BaseTrial) -> dict[str, float]:
    """Each label's area under the ROC curve."""
    return _each_label(trial, roc_auc_score)


def label_average_precision(trial: BaseTrial) -> dict[str, float]:
    """Each label's average precision. Their mean is known as mAP."""
    return _each_label(trial, average_precision_score)


def _each_label(
    trial: BaseTrial, score: Callable[[np.ndarray, np.ndarray], float]
) -> dict[str, float]:
    return {
        name: float(score(truth, logits)) for name, (truth, logits) in trial.once(_varying).items()
    }


def _varying(trial: BaseTrial) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The known true values and the logits of each label that is both present and absent."""
    trial.known()
    found = {}
    for name, truth, logits in zip(
        trial.model.classes, trial.labels.numpy().T, trial.logits.numpy().T, strict=True
    ):
        if (truth == 0).any() and (truth == 1).any():
            found[name] = truth[truth != UNKNOWN_CLASS], logits[truth != UNKNOWN_CLASS]
    if not found:
        raise NotApplicable("no label is both present and absent in this split")
    if constant := [name for name in trial.model.classes if name not in found]:
        trial.notes.append(
            f"The means over labels leave out {quote_all(constant)}: a label must be known to be "
            "present in one input of this split, and absent in another."
        )
    return found


@hookimpl
def register_metrics(register: Register) -> None:
    add = registering(register, MetricTraits(default=True, many_labels=True, controlled=False))
    add(accuracy, "the class, or each label, is predicted correctly", models=("classes",))
    add(exact_match, "all of an input's labels are predicted correctly", models=("labels",))
    add = registering(register, MetricTraits(models=("labels",), default=True, per_label=True))
    add(label_f1, "F1, mean over labels")
    add(label_auc, "ROC AUC, mean over labels")
    add(label_average_precision, "average precision, mean over labels")
