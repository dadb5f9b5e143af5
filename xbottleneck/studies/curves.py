"""Accuracy as a person, right or wrong, answers more and more questions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xbottleneck.backbone.adapter import evaluating
from xbottleneck.bottlenecks.model import ConceptModel
from xbottleneck.checks import check_count, check_number, check_seed
from xbottleneck.choices import ChoiceLike, choose_all
from xbottleneck.concepts.questions import Questions
from xbottleneck.data.dataset import UNKNOWN_CLASS, Data, require_data
from xbottleneck.data.housekeeping import CacheLike
from xbottleneck.errors import DataError, UsageError
from xbottleneck.inquiry import Inquiry, policy_named
from xbottleneck.metrics.trial import Trial
from xbottleneck.names import quote
from xbottleneck.progress import Bar, progress_bar
from xbottleneck.results.analyses import Curve, Curves
from xbottleneck.studies.answers import answer_sheets, rows_answered
from xbottleneck.studies.trials import require_concept_model, trials_sharing_features

_CHUNK = 512


def intervention_curves(
    models: ConceptModel | Mapping[str, ConceptModel],
    data: Data,
    *,
    policies: ChoiceLike | Sequence[ChoiceLike] = "random",
    answers: str | Data | Sequence[str | Data] = "true",
    by: str = "group",
    noise: float = 0.2,
    split: str = "test",
    repeats: int = 1,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Curves:
    """Accuracy after each number of corrections. Each backbone sees each image once, in all.

    Args:
        models: One, or several of the same concepts by name. All get the same random orders and
            the same wrong answers.
        data: With classes and concepts.
        policies: Names from ``xb.available("policies")``, or pairs of a name and its options.
        answers: ``"true"``; ``"wrong"``, where every concept gets another value; ``"noisy"``, where
            some do; or a second opinion, as data over the same images. With that, every curve is
            measured on the images that it covers. An unknown answer still costs its question.
        by: Ask about a ``"group"`` at a time, or a ``"concept"``.
        noise: The chance that a noisy answer about a concept is wrong.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        repeats: Average over this many draws.
        seed: For the draws.
        cache: As for `fit`.
        progress: Show progress bars on standard error.
    """
    named = models if isinstance(models, Mapping) else {require_concept_model(models).kind: models}
    chosen = choose_all("policies", policies)
    sources = [answers] if isinstance(answers, str | Data) else list(answers)
    if not (named and chosen and sources):
        raise UsageError("A curve needs a model, a policy and a kind of answer.")
    first = require_concept_model(next(iter(named.values())))
    for name, model in named.items():
        if set(require_concept_model(model).concepts) != set(first.concepts):
            raise UsageError(
                f"{quote(name)} has other concepts, so it cannot get the same answers."
            )
    for policy in chosen:
        policy_named(policy)
    Questions.of(first.concepts, by)
    rows = rows_answered(require_data(data), data.rows(split), sources)
    rows = rows[data.labels[rows] != UNKNOWN_CLASS]
    if not len(rows):
        raise DataError(f"No input in the {split} split has a class, and answers about it.")
    seeds = range(check_seed(seed), seed + check_count("repeats", repeats))
    check_number("noise", noise, 0, 1)
    sheets = [answer_sheets(data, rows, first.concepts, sources, noise, one) for one in seeds]

    trials, curves = trials_sharing_features(named, data, rows, cache, progress), []
    total = len(trials) * len(chosen) * len(sources) * repeats * len(rows)
    with progress_bar("Asking questions", total, progress) as bar:
        for name, trial in trials.items():
            order = [first.concepts.slots.index(slot) for slot in trial.model.concepts.slots]
            for policy, source in ((p, s) for p in chosen for s in sheets[0]):
                runs = [
                    accuracy_curve(trial, sheet[source][:, order], policy, by, one, bar)
                    for one, sheet in zip(seeds, sheets, strict=True)
                ]
                accuracy = torch.stack(runs).mean(0).tolist()
                curves.append(Curve(str(name), policy.label, source, accuracy))
    return Curves(curves, by, len(rows))


def accuracy_curve(
    trial: Trial, answers: Tensor, policy: ChoiceLike, by: str, seed: int, bar: Bar | None = None
) -> Tensor:
    model, choose = trial.model, policy_named(policy)
    questions, device = Questions.of(model.concepts, by), model.backbone.device
    generator, slots = torch.Generator().manual_seed(seed), questions.slots.to(device)
    hits = torch.zeros(len(questions) + 1, dtype=torch.double)
    with torch.no_grad(), evaluating(model):
        for rows in torch.arange(len(answers)).split(_CHUNK):
            encoding = model.encode(trial.features[rows])
            truth = given, labels = answers[rows].to(device), trial.labels[rows].to(device)
            is_open = slots.new_ones(len(rows), len(questions))
            corrections = torch.full_like(given, torch.nan)
            for asked in range(len(questions) + 1):
                state = is_open.clone(), corrections.clone()
                inquiry = Inquiry(model.head, encoding, questions, *state, generator, truth)
                hits[asked] += int((inquiry.logits.argmax(1) == labels).sum())
                if asked < len(questions):
                    chosen = choose(inquiry)
                    is_open.scatter_(1, chosen[:, None], False)
                    corrections = torch.where(slots[chosen], given, corrections)
            if bar is not None:
                bar.advance(len(rows))
    return hits / (trial.labels != UNKNOWN_CLASS).sum()
