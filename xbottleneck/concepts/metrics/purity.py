"""Whether a concept carries more than its name says."""

import numpy as np
import torch
from scipy import stats
from sklearn.feature_selection import mutual_info_classif
from sklearn.metrics import mutual_info_score
from torch import Tensor

from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.seeding import sample
from xbottleneck.concepts.metrics.scores import require_concepts
from xbottleneck.concepts.metrics.trial import Trial

_MOST_ROWS, _LEAST_ROWS = 4000, 20


def _truth(trial: Trial) -> tuple[Tensor, Tensor, list[int]]:
    """Rows whose concepts are all known, their 0/1 slots, and the slots that vary."""
    require_concepts(trial)
    rows = sample(
        (~trial.concept_values.isnan().any(1)).nonzero().flatten(), _MOST_ROWS, trial.seed
    )
    truth = (trial.concept_values[rows] > 0.5).double()
    if len(rows) < _LEAST_ROWS or not (varying := truth.std(0).nonzero().flatten().tolist()):
        raise NotApplicable(
            f"it needs {_LEAST_ROWS} inputs with every concept known, and some that vary"
        )
    return rows, truth, varying


def leakage(trial: Trial) -> float:
    """What a slot's probability says of the class beyond its truth (Parisini et al., 2025)."""
    return _leakage(trial, trial.concept_probs[_truth(trial)[0]])


def leakage_floor(trial: Trial) -> float:
    """The estimator's own bias: the leakage of the true concepts, with a little noise."""
    truth, generator = _truth(trial)[1], torch.Generator().manual_seed(trial.seed)
    return _leakage(trial, truth + 0.01 * torch.randn(truth.shape, generator=generator))


def _leakage(trial: Trial, values: Tensor) -> float:
    rows, truth, varying = _truth(trial)
    known = trial.known()[rows]
    labels = trial.labels[rows][known].numpy()
    if not (entropy := stats.entropy(np.bincount(labels))):
        raise NotApplicable("this split has only one class")
    learnt = mutual_info_classif(
        values[known][:, varying].double(), labels, random_state=trial.seed
    )
    true = [mutual_info_score(truth[known, slot].long(), labels) for slot in varying]
    return float(np.maximum(learnt - true, 0).mean() / entropy)


def oracle_impurity(trial: Trial) -> float:
    """How much better or worse the slots predict each other than their truths do.

    After Espinosa Zarlenga et al. (2023), with a linear probe fitted on one half of the rows.
    """
    return _impurity(trial, _truth(trial)[0])


def impurity_of_chance(trial: Trial) -> float:
    """The same for representations that know nothing: those of other inputs."""
    return _impurity(trial, _truth(trial)[0].roll(1))


def _impurity(trial: Trial, rows: Tensor) -> float:
    _, truth, varying = _truth(trial)
    learnt = [
        _areas(trial.representation(slice(s, s + 1))[rows].double(), truth[:, varying])
        for s in varying
    ]
    true = [_areas(truth[:, slot, None], truth[:, varying]) for slot in varying]
    return float(2 * np.linalg.norm(np.array(learnt) - np.array(true)) / len(varying))


def _areas(x: Tensor, truth: Tensor) -> np.ndarray:
    """The ROC AUC with which x predicts each column, on the held-out half of the rows."""
    x = (x - x.mean(0)) / x.std(0).clamp(min=1e-9)
    (fitted, checked), (wanted, real) = x.tensor_split(2), truth.tensor_split(2)
    weights = torch.linalg.solve(
        fitted.T @ fitted + torch.eye(x.shape[1]), fitted.T @ (wanted - wanted.mean(0))
    )
    ranks, count = stats.rankdata(checked @ weights, axis=0), real.sum(0).numpy()
    pairs = count * (len(real) - count)
    wins = (ranks * real.numpy()).sum(0) - count * (count + 1) / 2
    return np.where(pairs > 0, wins / np.maximum(pairs, 1), 0.5)
