"""How often a model is right: about classes, and about each concept."""

import numpy as np
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor

from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.names import quote_all
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.data.slots import SlotLayout


def intervened_accuracy(trial: Trial) -> float:
    """Accuracy with every labelled concept set to its true value."""
    require_concepts(trial)
    return trial.accuracy_of(trial.task.decide(trial.corrected_logits(trial.concept_values)))


def concept_accuracy(trial: Trial) -> dict[str, float]:
    """How often each concept's likeliest value is the true one."""
    return {name: float(np.mean(p.argmax(1) == truth)) for name, truth, p in _each_concept(trial)}


def concept_f1(trial: Trial) -> dict[str, float]:
    """Each concept's F1, averaged over its values."""
    return {
        name: float(f1_score(truth, p.argmax(1), average="macro", zero_division=0))
        for name, truth, p in _each_concept(trial)
    }


def concept_auc(trial: Trial) -> dict[str, float]:
    """Each concept's area under the ROC curve, each value against the rest."""
    areas = {}
    for name, truth, p in _each_concept(trial):
        # In single precision 1 − p loses the order of small p, so "yes" stands for both.
        values = np.unique(truth)[1:] if p.shape[1] == 2 else np.unique(truth)
        areas[name] = float(np.mean([roc_auc_score(truth == v, p[:, v]) for v in values]))
    return areas


def concept_counts(trial: Trial) -> dict[str, list[float]]:
    """On how many inputs each concept is scored, and how often its commonest value is right."""
    return {n: [len(t), float(np.bincount(t).max() / len(t))] for n, t, _ in _each_concept(trial)}


def require_concepts(trial: Trial, values: Tensor | None = None) -> None:
    if not trial.model.concepts:
        raise NotApplicable("the model has no concepts")
    if trial.given_values.isnan().all():
        raise NotApplicable("no input in this split has a concept label")
    if (trial.concept_values if values is None else values).isnan().all():
        raise NotApplicable("this split's concepts are all model-labelled, and so are no truth")


def _each_concept(trial: Trial) -> list[tuple[str, np.ndarray, np.ndarray]]:
    return trial.once(_varying_concepts)


def _varying_concepts(trial: Trial) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Name, true value indices and predicted distributions, over the rows where it is known.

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
