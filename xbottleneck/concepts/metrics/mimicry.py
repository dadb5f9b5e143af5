"""How well a concept model stands for the classifier that it mimics."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.suggestions import value_moves
from xbottleneck.evaluation.intervals import rate

_MOST_FITTED, _MOST_CORRECTED = 20_000, 100


def agreement(trial: Trial) -> float:
    """How often the model decides as the original does."""
    return rate(trial.task.decide(trial.logits) == trial.task.decide(trial.original_logits))


def _centred(trial: Trial, logits: Tensor) -> Tensor:
    """A softmax sees only the gaps between logits."""
    return logits if trial.task.many_labels else logits - logits.mean(-1, keepdim=True)


def _regression(trial: Trial) -> RidgeCV:
    """The original's logits from the concepts' values alone, over the training split."""
    train = trial.other("train")
    rows = sample(torch.arange(len(train.labels)), _MOST_FITTED, 0)
    given = train.concept_probs[rows], _centred(trial, train.original_logits)[rows]
    with quiet_fitting():
        return RidgeCV(np.logspace(-1, 3, 5)).fit(*(part.double().numpy() for part in given))


def unexplained(trial: Trial) -> float:
    """The share of the variance of the original's logits that the concepts' values leave."""
    logits = _centred(trial, trial.original_logits).double().numpy()
    left = logits - trial.once(_regression).predict(trial.concept_probs.double().numpy())
    return min(
        float(np.square(left).sum() / max(np.square(logits - logits.mean(0)).sum(), 1e-12)), 1
    )


def effect_agreement(trial: Trial) -> dict[str, float]:
    """For each concept: whether changing it moves the classes as it does in the original.

    It is the cosine between the model's mean response to each value, and how the original's logits
    differ between images that differ in that concept and agree in the others.
    """
    model = trial.model
    with torch.no_grad():
        encoding = model.encode(trial.features[:_MOST_CORRECTED])
        moves = value_moves(
            model.head, encoding, torch.full_like(encoding.logits, torch.nan).float()
        )
    ours = _centred(trial, moves.mean(0).cpu())
    slopes, found = torch.from_numpy(trial.once(_regression).coef_).float().T, {}
    for at, concept in enumerate(model.concepts):
        theirs = slopes[model.concepts.span(concept.name)]
        theirs = theirs if concept.values else torch.cat([0 * theirs, theirs])
        pair = [(one - one.mean(0)).flatten() for one in (ours[at, : len(theirs)], theirs)]
        found[concept.name] = float(torch.cosine_similarity(pair[0], pair[1], 0))
    return found
