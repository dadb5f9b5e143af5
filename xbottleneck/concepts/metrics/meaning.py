"""Metrics of steerability, concept leakage, and fidelity to a mimicked classifier."""

from contextlib import suppress

import numpy as np
import torch
from scipy import stats
from sklearn.feature_selection import mutual_info_classif
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mutual_info_score
from torch import Tensor

from xbottleneck.base.errors import NotApplicable, warn
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import rate
from xbottleneck.concepts.explain import LOW_STEERABILITY
from xbottleneck.concepts.inquiry import value_moves
from xbottleneck.concepts.metrics.scores import classes_from_concepts, require_concepts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.models.task import UNKNOWN_CLASS, columns

_MOST_ROWS, _LEAST_ROWS = 4000, 20
_MOST_FITTED, _MOST_CORRECTED = 20_000, 100


def _donors(trial: Trial) -> Tensor:
    """For each labelled row, a random row with other labels, and with all concepts if possible."""
    require_concepts(trial, trial.given_values)
    is_labelled, known = trial.task.is_known(trial.labels), ~trial.given_values.isnan()
    kinds = columns(trial.labels).unique(dim=0, return_inverse=True)[1]
    for usable in (known.all(1), known.any(1)):
        pool = (usable & is_labelled).nonzero().flatten()
        if len(kinds[pool].unique()) > 1:
            break
    else:
        raise NotApplicable("this split lacks two classes with concept labels")
    pool, own = pool[kinds[pool].argsort(stable=True)], kinds[is_labelled]
    start, stop = (torch.searchsorted(kinds[pool], own, side=side) for side in ("left", "right"))
    draws = torch.randint(2**62, own.shape, generator=torch.Generator().manual_seed(trial.seed))
    picks = draws % (len(pool) - (stop - start))
    return pool[picks + (picks >= start) * (stop - start)]


def _followed(trial: Trial, predicted: Tensor) -> float:
    """How often the predictions are the donors' labels, among the labels that differ."""
    own, wanted = trial.labels[trial.known()], trial.labels[trial.once(_donors)]
    differs = (own != wanted) & (own != UNKNOWN_CLASS) & (wanted != UNKNOWN_CLASS)
    if not differs.any():
        raise NotApplicable("no two inputs with concept labels were found to differ in a label")
    return rate(predicted == wanted, differs, trial.units[trial.known()])


def steered_share(trial: Trial) -> float:
    trial = trial.taught
    donors, known = trial.once(_donors), trial.known()
    corrections = torch.full_like(trial.given_values, torch.nan)
    corrections[known] = trial.given_values[donors]
    return _followed(trial, trial.task.decide(trial.corrected_logits(corrections))[known])


def steerability_ceiling(trial: Trial) -> float:
    """The steerability of a predictor that sees only the concepts."""
    trial = trial.taught
    donors = trial.once(_donors)
    return _followed(trial, trial.once(classes_from_concepts)[donors])


def steerability(trial: Trial) -> float:
    """How often the model predicts another input's class, when given that input's concepts."""
    value = steered_share(trial)
    if value >= LOW_STEERABILITY:
        return value
    test, answer = "another class's concepts, the model predicts that class", "class"
    if trial.task.many_labels:
        test, answer = "another input's concepts, a label that differs follows them", "labels"
    note = f"Steerability is low: given {test} {value:.0%} of the time."
    with suppress(NotApplicable):
        ceiling = steerability_ceiling(trial)
        if ceiling >= LOW_STEERABILITY:
            note += f" The concepts alone would give {ceiling:.0%}, so the input outweighs a "
            note += "correction. Train for longer, raise swap=, or use the fuzzy head."
        else:
            note += f" The concepts alone give only {ceiling:.0%}: they do not determine the "
            note += f"{answer}, so corrections cannot decide the answer."
    trial.notes.append(note)
    warn(note)
    return value


def _truth(trial: Trial) -> tuple[Tensor, Tensor, list[int]]:
    """Rows whose concepts are all known, their 0/1 slots, and the slots that vary."""
    require_concepts(trial)
    is_complete = ~trial.concept_values.isnan().any(1)
    rows = sample(is_complete.nonzero().flatten(), _MOST_ROWS, trial.seed)
    truth = (trial.concept_values[rows] > 0.5).double()
    if len(rows) < _LEAST_ROWS or not (varying := truth.std(0).nonzero().flatten().tolist()):
        raise NotApplicable(
            f"it needs {_LEAST_ROWS} inputs with every concept known, and some that vary"
        )
    return rows, truth, varying


def leakage(trial: Trial) -> float:
    """The class information in a slot's probability, beyond its truth (Parisini et al., 2025)."""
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
    learned = mutual_info_classif(
        values[known][:, varying].double(), labels, random_state=trial.seed
    )
    true = [mutual_info_score(truth[known, slot].long(), labels) for slot in varying]
    return float(np.maximum(learned - true, 0).mean() / entropy)


def oracle_impurity(trial: Trial) -> float:
    """How much better or worse the slots predict each other than their true values do.

    After Espinosa Zarlenga et al. (2023), with a linear probe fitted on one half of the rows.
    """
    return _impurity(trial, _truth(trial)[0])


def impurity_of_chance(trial: Trial) -> float:
    """`oracle_impurity` of uninformative representations, which are taken from other inputs."""
    return _impurity(trial, _truth(trial)[0].roll(1))


def _impurity(trial: Trial, rows: Tensor) -> float:
    _, truth, varying = _truth(trial)
    learned = [
        _areas(trial.representation(slice(s, s + 1))[rows].double(), truth[:, varying])
        for s in varying
    ]
    true = [_areas(truth[:, slot, None], truth[:, varying]) for slot in varying]
    return float(2 * np.linalg.norm(np.array(learned) - np.array(true)) / len(varying))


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


def agreement(trial: Trial) -> float:
    """How often the model's prediction is the mimicked classifier's."""
    return trial.rate(trial.task.decide(trial.logits) == trial.task.decide(trial.original_logits))


def _regression(trial: Trial) -> RidgeCV:
    """Fit the mimicked classifier's logits to the concept probabilities, on the training split."""
    train = trial.other("train")
    rows = sample(torch.arange(len(train.labels)), _MOST_FITTED, 0)
    given = train.concept_probs[rows], trial.task.centred(train.original_logits)[rows]
    with quiet_fitting():
        return RidgeCV(np.logspace(-1, 3, 5)).fit(*(part.double().numpy() for part in given))


def unexplained(trial: Trial) -> float:
    """The share of the variance of the original's logits that the concepts do not explain."""
    logits = trial.task.centred(trial.original_logits).double().numpy()
    left = logits - trial.once(_regression).predict(trial.concept_probs.double().numpy())
    total = np.square(logits - logits.mean(0)).sum()
    return min(float(np.square(left).sum() / max(total, 1e-12)), 1)


def effect_agreement(trial: Trial) -> dict[str, float]:
    """For each concept: whether changing it moves the classes as it does in the original.

    It is the cosine between the model's mean response to each value, and how the original's logits
    differ between images that differ in that concept and agree in the others.
    """
    model = trial.model
    with torch.no_grad():
        encoding = model.encode(trial.features[:_MOST_CORRECTED])
        uncorrected = torch.full_like(encoding.logits, torch.nan).float()
        moves = value_moves(model.head, encoding, uncorrected)
    ours = trial.task.centred(moves.mean(0).cpu())
    slopes, found = torch.from_numpy(trial.once(_regression).coef_).float().T, {}
    for at, concept in enumerate(model.concepts):
        theirs = slopes[model.concepts.span(concept.name)]
        theirs = theirs if concept.values else torch.cat([0 * theirs, theirs])
        pair = [(one - one.mean(0)).flatten() for one in (ours[at, : len(theirs)], theirs)]
        found[concept.name] = float(torch.cosine_similarity(pair[0], pair[1], 0))
    return found
