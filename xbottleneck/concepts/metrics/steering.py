"""Whether a model follows corrections that contradict the image."""

from contextlib import suppress

import torch
from torch import Tensor

from xbottleneck.base.errors import NotApplicable, warn
from xbottleneck.concepts.explain import LOW_STEERABILITY
from xbottleneck.concepts.metrics.controls import classes_from_concepts
from xbottleneck.concepts.metrics.scores import require_concepts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.data.task import UNKNOWN_CLASS
from xbottleneck.evaluation.intervals import rate


def _donors(trial: Trial) -> Tensor:
    """For each row with a class, a random row of another class, with all concepts if possible."""
    require_concepts(trial)
    labels, known = trial.labels, ~trial.concept_values.isnan()
    for usable in (known.all(1), known.any(1)):
        pool = (usable & (labels != UNKNOWN_CLASS)).nonzero().flatten()
        if len(labels[pool].unique()) > 1:
            break
    else:
        raise NotApplicable("this split lacks two classes with concept labels")
    pool, own = pool[labels[pool].argsort(stable=True)], labels[labels != UNKNOWN_CLASS]
    start, stop = (torch.searchsorted(labels[pool], own, side=side) for side in ("left", "right"))
    draws = torch.randint(2**62, own.shape, generator=torch.Generator().manual_seed(trial.seed))
    picks = draws % (len(pool) - (stop - start))
    return pool[picks + (picks >= start) * (stop - start)]


def steered_share(trial: Trial) -> float:
    donors, known = trial.once(_donors), trial.labels != UNKNOWN_CLASS
    corrections = torch.full_like(trial.concept_values, torch.nan)
    corrections[known] = trial.concept_values[donors]
    return rate(trial.corrected_logits(corrections).argmax(1)[known] == trial.labels[donors])


def steerability_ceiling(trial: Trial) -> float:
    """How often a predictor that sees those concepts alone names that other class."""
    donors = trial.once(_donors)
    return rate((trial.once(classes_from_concepts) == trial.labels)[donors])


def steerability(trial: Trial) -> float:
    """Given all concepts of an input of another class, how often the model names that class."""
    value = steered_share(trial)
    if value >= LOW_STEERABILITY:
        return value
    note = f"Steerability is low: told another class's concepts, the model names it {value:.0%} "
    note += "of the time."
    with suppress(NotApplicable):
        ceiling = steerability_ceiling(trial)
        if ceiling >= LOW_STEERABILITY:
            note += f" The concepts alone would give {ceiling:.0%}, so it heeds the input more "
            note += "than a correction. Train for longer, raise swap=, or use the fuzzy head."
        else:
            note += f" The concepts alone give only {ceiling:.0%}: they do not determine the "
            note += "class, so corrections cannot decide it."
    trial.notes.append(note)
    warn(note)
    return value
