"""Intervention curves: accuracy as a person, who may be mistaken, answers more questions."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import (
    DataError,
    UsageError,
    check_choice,
    check_count,
    check_number,
    check_seed,
)
from xbottleneck.base.progress import Bar, progress_bar
from xbottleneck.base.registry import ChoiceLike, choose_all
from xbottleneck.base.text import printable, quote, quote_all, table_text
from xbottleneck.concepts.analyses.common import Analysis, require_concept_model, spaced, trial_on
from xbottleneck.concepts.inquiry import Inquiry, Questions, policy_named
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.data.interventions import with_errors
from xbottleneck.data.schema import Concepts, SlotLayout
from xbottleneck.display.charts import Panel, Series, draw_panels
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.probing import evaluating
from xbottleneck.models.task import UNKNOWN_CLASS

_CHUNK = 512


def _matching(data: Data, rows: Tensor, other: Data) -> Tensor:
    """Each row's place in another data set of the same inputs; -1 where it has none."""
    if data.paths is None or other.paths is None:
        if len(data) != len(other):
            raise DataError(
                "A second opinion on tensors must have the same rows as the data; "
                f"it has {len(other):,}, not {len(data):,}. Use NaN where it says nothing."
            )
        return rows
    place = {path.resolve(): row for row, path in enumerate(other.paths)}
    return torch.tensor([place.get(data.paths[row].resolve(), -1) for row in rows.tolist()])


def rows_answered(data: Data, rows: Tensor, sources: Sequence[str | Data]) -> Tensor:
    for other in (source for source in sources if isinstance(source, Data) and len(rows)):
        places = _matching(data, rows, other)
        rows = rows[(places >= 0) & ~other.person_values[places].isnan().all(1)]
    return rows


def answer_sheets(
    data: Data,
    rows: Tensor,
    concepts: Concepts,
    sources: Sequence[str | Data],
    noise: float,
    seed: int,
) -> dict[str, Tensor]:
    """N×k answers from each source, by name."""
    sheets, opinions = {}, 0
    for source in sources:
        if isinstance(source, Data):
            opinions += 1
            name = "second opinion" + (f" {opinions}" if opinions > 1 else "")
            answers = align_concepts(source, concepts, source.person_values)
            sheets[name] = answers[_matching(data, rows, source)]
        else:
            chances = {"true": 0.0, "wrong": 1.0, "noisy": noise}
            name = check_choice("answers", source, chances)
            truth = align_concepts(data, concepts, data.person_values)
            sheets[name] = with_errors(truth[rows], SlotLayout(concepts), chances[name], seed)
        if sheets[name].isnan().all():
            raise DataError(f"The {name} answers have no label for {quote_all(concepts.names)}.")
    return sheets


@dataclass(frozen=True)
class Curve:
    """One model's accuracy after each number of questions, starting from zero."""

    model: str
    policy: str
    answers: str
    accuracy: list[float]


@dataclass(frozen=True, repr=False)
class Curves(Analysis):
    """Accuracy as more and more concepts are corrected.

    Attributes:
        curves: One for each model, policy and kind of answer.
        by: What a question asks about: ``"group"`` or ``"concept"``.
        size: How many inputs were used.
    """

    curves: list[Curve]
    by: str
    size: int

    def accuracy(
        self, model: str | None = None, policy: str | None = None, answers: str | None = None
    ) -> list[float]:
        """The one curve that has these names."""
        wanted = {"model": model, "policy": policy, "answers": answers}
        found = [c for c in self.curves if all(v in (None, vars(c)[n]) for n, v in wanted.items())]
        if len(found) != 1:
            known = quote_all(f"{c.model}, {c.policy}, {c.answers}" for c in self.curves)
            raise UsageError(f"{len(found)} curves have those names. There are {known}.")
        return found[0].accuracy

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        count = len(self.curves[0].accuracy)
        steps = spaced(count, 13 if count <= 13 else 9)
        rows = [["model", "policy", "answers", *map(str, steps)]]
        for curve in self.curves:
            names = map(printable, (curve.model, curve.policy, curve.answers))
            rows.append([*names, *(f"{100 * curve.accuracy[step]:.1f}" for step in steps)])
        title = f"Accuracy (%) on {self.size:,} inputs, by the number of {self.by}s corrected:"
        return f"{title}\n\n{table_text(rows, range(3, len(rows[0])))}"

    def _draw(self, figure: Figure) -> None:
        panels: dict[str, list[Series]] = {}
        for curve in self.curves:
            steps = range(len(curve.accuracy))
            line = Series(f"{curve.model}, {curve.policy}", steps, curve.accuracy)
            panels.setdefault(curve.answers, []).append(line)
        axes = f"{self.by.capitalize()}s corrected", f"Accuracy on {self.size:,} inputs"
        draw_panels(figure, [Panel(f"Answers: {n}", *axes, lines) for n, lines in panels.items()])


@on_device
def intervention_curves(
    models: ConceptNetwork | Mapping[str, ConceptNetwork],
    data: DataLike,
    *,
    policies: ChoiceLike | Sequence[ChoiceLike] = "random",
    answers: str | Data | Sequence[str | Data] = "true",
    by: str = "group",
    noise: float = 0.2,
    split: str = "test",
    repeats: int = 1,
    propagate: bool | None = None,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Curves:
    """Accuracy after each number of interventions. Each backbone sees each image only once.

    Args:
        models: One model, or a dict of models with the same concepts. All get the same random
            orders and the same wrong answers.
        data: Data with classes and concepts.
        policies: Names from ``xb.available("policies")``, or pairs of a name and its options.
        answers: ``"true"``; ``"wrong"``, where every concept gets another value; ``"noisy"``, where
            some do; or a second opinion, as data over the same images. With that, every curve is
            measured on the images that it covers. An unknown answer still costs its question.
        by: Ask about a ``"group"`` at a time, or a ``"concept"``.
        noise: The chance that a noisy answer about a concept is wrong.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        repeats: Average over this many draws.
        propagate: Whether a correction updates the other concepts. By default as each model does.
        seed: Seeds the random orders and the wrong answers.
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
    data = as_data(data, split, progress=progress)
    rows = rows_answered(data, data.rows(split), sources)
    rows = rows[data.task.is_known(data.labels[rows])]
    if not len(rows):
        raise DataError(f"No input in the {split} split has a class, and answers about it.")
    seeds = range(check_seed(seed), seed + check_count("repeats", repeats))
    check_number("noise", noise, 0, 1)
    sheets = [answer_sheets(data, rows, first.concepts, sources, noise, one) for one in seeds]

    trials, curves = _trials(named, data, rows, cache, progress), []
    total = len(trials) * len(chosen) * len(sources) * repeats * len(rows)
    with progress_bar("Asking questions", total, progress) as bar:
        for name, trial in trials.items():
            order = [first.concepts.slots.index(slot) for slot in trial.model.concepts.slots]
            for policy, source in itertools.product(chosen, sheets[0]):
                runs = [
                    accuracy_curve(
                        trial,
                        sheet[source][:, order],
                        policy_named(policy),
                        by,
                        one,
                        bar,
                        None,
                        propagate,
                    )
                    for one, sheet in zip(seeds, sheets, strict=True)
                ]
                accuracy = torch.stack(runs).mean(0).tolist()
                curves.append(Curve(str(name), policy.label, source, accuracy))
    return Curves(curves, by, len(rows))


def _trials(
    models: Mapping[str, ConceptNetwork], data: Data, rows: Tensor, cache: CacheLike, progress: bool
) -> dict[str, Trial]:
    """A trial of each model. Models with the same backbone share one pass, even with no cache."""
    features: dict[object, Tensor] = {}
    trials = {}
    for name, model in models.items():
        backbone = model.backbone
        output = backbone.probe(data.inputs.shape(backbone.preprocessing)).numpy().tobytes()
        pixels = str(backbone.preprocessing), backbone.decoding
        identity = backbone.fingerprint(), pixels, output, model.finder
        trials[name] = trial_on(model, data, rows, cache, progress, features.get(identity))
        features[identity] = trials[name].features
    return trials


def accuracy_curve(
    trial: Trial,
    answers: Tensor,
    choose: Callable[[Inquiry], Tensor],
    by: str,
    seed: int,
    bar: Bar | None = None,
    most: int | None = None,
    propagate: bool | None = None,
) -> Tensor:
    """The accuracy after each number of questions, up to ``most``."""
    model, task, propagation = trial.model, trial.task, trial.model.propagation(propagate)
    questions, device = Questions.of(model.concepts, by), model.backbone.device
    generator, of_slot = torch.Generator().manual_seed(seed), questions.of_slot.to(device)
    steps = min(len(questions), most or len(questions))
    hits = torch.zeros(steps + 1, dtype=torch.double)
    with torch.no_grad(), evaluating(model):
        for rows in torch.arange(len(answers)).split(_CHUNK):
            encoding = model.encode(trial.features[rows])
            truth = given, labels = answers[rows].to(device), trial.labels[rows].to(device)
            is_open = given.new_ones(len(rows), len(questions), dtype=torch.bool)
            corrections = torch.full_like(given, torch.nan)
            for asked in range(steps + 1):
                state = is_open.clone(), corrections.clone()
                inquiry = Inquiry(
                    model.head, encoding, questions, *state, generator, truth, task, propagation
                )
                hits[asked] += int(task.count_right(task.decide(inquiry.logits), labels)[0])
                if asked < steps:
                    chosen = choose(inquiry)
                    is_open.scatter_(1, chosen[:, None], False)
                    corrections = torch.where(of_slot == chosen[:, None], given, corrections)
            if bar is not None:
                bar.advance(len(rows))
    return hits / (trial.labels != UNKNOWN_CLASS).sum()
