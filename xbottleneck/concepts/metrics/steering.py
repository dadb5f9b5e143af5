"""Whether a model follows corrections that contradict the image."""

from contextlib import suppress

import torch
from torch import Tensor

from xbottleneck.base.errors import NotApplicable, warn
from xbottleneck.concepts.explain import LOW_STEERABILITY
from xbottleneck.concepts.metrics.controls import classes_from_concepts
from xbottleneck.concepts.metrics.scores import require_concepts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.data.task import UNKNOWN_CLASS, columns
from xbottleneck.evaluation.intervals import rate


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
    """How often the answers are the donors'. Of many labels, only those that differ count."""
    own, wanted = trial.labels[trial.known()], trial.labels[trial.once(_donors)]
    differs = (own != wanted) & (own != UNKNOWN_CLASS) & (wanted != UNKNOWN_CLASS)
    if not differs.any():
        raise NotApplicable("no two inputs with concept labels were found to differ in a label")
    return rate(predicted == wanted, differs)


def steered_share(trial: Trial) -> float:
    trial = trial.taught
    donors, known = trial.once(_donors), trial.known()
    corrections = torch.full_like(trial.given_values, torch.nan)
    corrections[known] = trial.given_values[donors]
    return _followed(trial, trial.task.decide(trial.corrected_logits(corrections))[known])


def steerability_ceiling(trial: Trial) -> float:
    """How often a predictor that sees those concepts alone names that other class."""
    trial = trial.taught
    donors = trial.once(_donors)
    return _followed(trial, trial.once(classes_from_concepts)[donors])


def steerability(trial: Trial) -> float:
    """Given all concepts of an input of another class, how often the model names that class."""
    value = steered_share(trial)
    if value >= LOW_STEERABILITY:
        return value
    test, answer = "another class's concepts, the model names it", "class"
    if trial.task.many_labels:
        test, answer = "another input's concepts, a label that differs follows them", "labels"
    note = f"Steerability is low: told {test} {value:.0%} of the time."
    with suppress(NotApplicable):
        ceiling = steerability_ceiling(trial)
        if ceiling >= LOW_STEERABILITY:
            note += f" The concepts alone would give {ceiling:.0%}, so it heeds the input more "
            note += "than a correction. Train for longer, raise swap=, or use the fuzzy head."
        else:
            note += f" The concepts alone give only {ceiling:.0%}: they do not determine the "
            note += f"{answer}, so corrections cannot decide the answer."
    trial.notes.append(note)
    warn(note)
    return value
