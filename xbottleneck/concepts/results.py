"""The results of a concept model: predictions and explanations, with their printed form."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from xbottleneck.base.errors import UsageError, check_count
from xbottleneck.base.text import key, percent, printable, quote, signed, suggest, table_text
from xbottleneck.concepts.display import ExplanationChart
from xbottleneck.concepts.reading import ConceptReading, certainty, reliability_of
from xbottleneck.display import canvas
from xbottleneck.display.canvas import notebook_html
from xbottleneck.evaluation.explanations import SummaryRow, deferring
from xbottleneck.models.declaration import Setup
from xbottleneck.models.task import Task, as_marks, binary_names

_IN_NOTEBOOK, _IN_TEXT, _REASONS = 12, 20, 2


@dataclass(frozen=True, eq=False)
class Prediction:
    """The output of a concept model for a batch.

    Attributes:
        logits: The class logits, B×classes.
        concepts: B×k probabilities. Corrected concepts show their given values.
        embeddings: The B×k×m concept embeddings, or None for a head without any.
        concept_logits: B×k, before any correction, for a loss of your own. A binary concept's logit
            goes through a sigmoid, and a categorical concept's slots share a softmax.
    """

    logits: Tensor
    concepts: Tensor
    embeddings: Tensor | None
    concept_logits: Tensor


@dataclass(frozen=True)
class Counterfactual:
    """Further corrections that would change the predicted class.

    Attributes:
        corrections: Concept name to value, the strongest first. It can be passed as ``intervene=``.
        prediction: The resulting class, with its `class_name` and `probability`. For a multi-label
            model it is 1 if the explained label becomes present, and 0 if it becomes absent.
    """

    corrections: dict[str, str]
    prediction: int
    class_name: str
    probability: float


@deferring("image")
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One prediction, split up by concept. ``explanation["colour"]`` is that concept's reading.

    `reasons` are the concepts that matter most for the prediction rather than the `rival`. Each is
    measured by reversing it.

    `logit` is `bias` + `residual` + the concepts' contributions.

    A multi-label model explains one label, which may be absent. `prediction` and `class_name` then
    name that label. `logit`, `probability` and the contributions measure its presence. `present`
    says whether it is predicted, and `labels` lists all the predicted labels.

    Attributes:
        prediction: The predicted class's index, after corrections.
        rival: The index of the class that the reasons are set against. It is None for a multi-label
            model, whose reasons are for the label's predicted state rather than the opposite.
        classes: The class names.
        logits: The logit of every class, after corrections.
        concepts: A `ConceptReading` for each concept, in the model's order.
        bias: The predicted class's bias.
        residual: The part of the logit that bypasses the concepts, as in a Hybrid head.
        uncorrected_logits: The logit of every class, before corrections.
        validation_accuracy: The model's accuracy on the validation split.
        image: The model's input, as a picture.
        crop_box: Left, top, right and bottom of that input on the original, upright image.
        notes: Caveats about the model and this explanation.
        next_question: The concept or group that a person should check next.
        counterfactual: The smallest correction found that would change the class, or None.
        validation_f1: For a multi-label model, the explained label's F1 on the validation split.
        original_logits: The mimicked classifier's logits. See `agrees` and `original_name`.
    """

    prediction: int
    rival: int | None
    classes: list[str]
    logits: Tensor
    concepts: list[ConceptReading]
    bias: float | None
    residual: float | None
    uncorrected_logits: Tensor
    validation_accuracy: float | None
    image: Image.Image | None
    crop_box: tuple[float, float, float, float] | None
    notes: list[str]
    next_question: str | None = None
    counterfactual: Counterfactual | None = None
    task: Task = field(default_factory=Task)
    validation_f1: float | None = None
    original_logits: Tensor | None = None
    setup: Setup | None = None

    @property
    def class_name(self) -> str:
        return self.classes[self.prediction]

    @property
    def rival_name(self) -> str:
        """The rival's name. For a multi-label model, that of the state that was not predicted."""
        if self.rival is None:
            return binary_names(self.class_name)[not self.present]
        return self.classes[self.rival]

    @property
    def margin(self) -> float:
        """The prediction's logit minus the rival's."""
        weights = self.task.margin_weights(self.logits, self.prediction, self.rival)
        return float(self.logits @ weights)

    @property
    def reasons(self) -> list[ConceptReading]:
        """The concepts' readings, the largest ``effect`` first."""
        return sorted(self.concepts, key=lambda reading: -reading.effect)

    @property
    def logit(self) -> float:
        return float(self.logits[self.prediction])

    @property
    def probability(self) -> float:
        return self.probabilities[self.class_name]

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of every class, or of every label's presence."""
        values = self.task.probabilities(self.logits).tolist()
        return dict(zip(self.classes, values, strict=True))

    @property
    def many_labels(self) -> bool:
        """Whether the model is multi-label."""
        return self.task.many_labels

    @property
    def labels(self) -> list[str]:
        """The labels that are predicted to be present, or else the one predicted class."""
        marks = as_marks(self.task.decide(self.logits[None]), len(self.classes))[0]
        return list(itertools.compress(self.classes, marks.tolist()))

    @property
    def present(self) -> bool:
        """Whether `class_name` is among the `labels`. It is always true unless multi-label."""
        return self.class_name in self.labels

    @property
    def uncorrected_prediction(self) -> int:
        return self.task.explained(self.uncorrected_logits, self.prediction)

    @property
    def original_name(self) -> str | None:
        """The mimicked classifier's prediction, or None if the model is not a mimic."""
        if self.original_logits is None:
            return None
        options = self.task.options(self.classes)[self.task.decision_about(self.prediction)]
        return options[self._choice(self.original_logits)]

    @property
    def agrees(self) -> bool | None:
        """Whether the uncorrected prediction is the mimicked classifier's, or None with none."""
        if self.original_logits is None:
            return None
        return self._choice(self.original_logits) == self._choice(self.uncorrected_logits)

    def _choice(self, logits: Tensor) -> int:
        return int(self.task.choice(logits[None], torch.tensor([self.prediction])))

    @property
    def contributions(self) -> dict[str, float]:
        """Each concept's contribution, by name. It is empty if the predictor is not linear."""
        return {c.name: c.contribution for c in self.concepts if c.contribution is not None}

    @property
    def maps(self) -> dict[str, Tensor]:
        """Each concept's H×W heat map in 0..1. It is empty if the model has no spatial map."""
        return {c.name: heat for c in self.concepts if (heat := c.map) is not None}

    def __getitem__(self, name: str) -> ConceptReading:
        for reading in self.concepts:
            if key(reading.name) == key(name):
                return reading
        names = [reading.name for reading in self.concepts]
        raise UsageError(f"There is no concept {quote(name)}.{suggest(name, names)}")

    def __contains__(self, name: object) -> bool:
        return any(key(reading.name) == key(name) for reading in self.concepts)

    def __iter__(self) -> Iterator[ConceptReading]:
        return iter(self.concepts)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the picture and the maps, ready for JSON."""
        own = ("prediction", "class_name", "probability", "logit", "bias", "residual")
        against = ("rival", "rival_name", "margin")
        many = ("many_labels", "labels", "present", "validation_f1") if self.many_labels else ()
        context = ("uncorrected_prediction", "validation_accuracy", "notes", "next_question")
        names = (*own, *against, *many, *context, "original_name", "agrees", "probabilities")
        return {name: getattr(self, name) for name in names} | {
            "counterfactual": self.counterfactual and asdict(self.counterfactual),
            "crop_box": self.crop_box and list(self.crop_box),
            "setup": self.setup and self.setup.to_dict(),
            "reasons": [reading.name for reading in self.reasons],
            "concepts": [reading.to_dict() for reading in self.concepts],
        }

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, top: int = 12, overwrite: bool = False
    ) -> Figure:
        """Draw the image, and the effects and the maps of the ``top`` strongest reasons.

        Args:
            path: A file to write the picture to, such as ``why.png``.
            overwrite: Replace any file at ``path``. Otherwise only our unedited output is replaced.
        """
        return canvas.plot(_chart(self, check_count("top", top)).draw, path, overwrite)

    def __repr__(self) -> str:
        title = "Explaining" if self.many_labels else "Prediction:"
        lines = [*_all_labels(self), f"{title} {_headline(self)}", *_before_correction(self)]
        if self.concepts:
            lines += ["", _against(self), table_text(_concept_rows(self, _IN_TEXT), {2, 5}), ""]
        return "\n".join(lines + _suggestions(self) + _remarks(self)).rstrip()

    def _repr_html_(self) -> str:
        rows = _concept_rows(self, len(self.concepts))
        return notebook_html(_chart(self, _IN_NOTEBOOK).draw, _headline(self), "concept", rows)


def _strongest(explanation: Explanation, top: int) -> list[ConceptReading]:
    """The corrected concepts and those with the largest effects, in the order of `reasons`."""
    by_size = sorted(explanation.concepts, key=lambda c: -abs(c.effect))
    # Correcting a whole group must not crowd out the concepts that decided.
    corrected = sorted(
        (c for c in by_size if c.corrected), key=lambda c: c.value == c.predicted_value
    )
    shown = list(dict.fromkeys(corrected[: max(1, top // 3)] + by_size))[:top]
    return sorted(shown, key=lambda c: -c.effect)


def _other_terms(explanation: Explanation, shown: list[ConceptReading]) -> list[tuple[str, str]]:
    """The rows that complete the sum of the contributions."""
    rest = [reading for reading in explanation if reading not in shown]
    if explanation.bias is None:
        return [(f"({len(rest)} other concepts)", "")] * bool(rest)
    terms = [(f"{len(rest)} other concepts", sum(c.contribution or 0 for c in rest))] * bool(rest)
    terms += [("not through a concept", explanation.residual)] if explanation.residual else []
    return [(f"({name})", signed(term)) for name, term in [*terms, ("bias", explanation.bias)]]


def _against(explanation: Explanation) -> str:
    return (
        f"It leads {printable(explanation.rival_name)} by {explanation.margin:.2f} logits. "
        "A concept's effect is how far that lead falls if it is reversed."
    )


def _headline(explanation: Explanation, uncorrected: bool = False) -> str:
    logits = explanation.uncorrected_logits if uncorrected else explanation.logits
    index = explanation.uncorrected_prediction if uncorrected else explanation.prediction
    task, name = explanation.task, printable(explanation.classes[index])
    probability = percent(float(task.probabilities(logits)[index]))
    if not task.many_labels:
        return f"{name} ({probability})"
    state = "present" if task.decide(logits)[index] else "absent"
    return f"{name}: {state} (probability {probability})"


def _before_correction(explanation: Explanation) -> list[str]:
    if not any(reading.corrected for reading in explanation):
        return []
    return [f"Before the correction: {_headline(explanation, uncorrected=True)}"]


def _likeliest(explanation: Explanation, top: int) -> list[tuple[str, float]]:
    return sorted(explanation.probabilities.items(), key=lambda pair: -pair[1])[:top]


def _all_labels(explanation: Explanation) -> list[str]:
    """For a multi-label model, a line that lists the predicted labels."""
    found = _likeliest(explanation, len(explanation.labels))
    names = ", ".join(f"{printable(name)} ({percent(chance)})" for name, chance in found)
    return [f"Labels present: {names or 'none'}."] if explanation.many_labels else []


def _suggestions(explanation: Explanation) -> list[str]:
    lines = []
    if explanation.next_question is not None:
        scope = ", for all labels" if explanation.many_labels else ""
        lines.append(f"Check next{scope}: {printable(explanation.next_question)}.")
    if (other := explanation.counterfactual) is not None:
        changes = [printable(f"{name} = {value}") for name, value in other.corrections.items()]
        rest = f", and {len(changes) - 4} more" if len(changes) > 4 else ""
        outcome = f"{printable(other.class_name)} ({percent(other.probability)})"
        if explanation.many_labels:
            chance = other.probability if other.prediction else 1 - other.probability
            state = "present" if other.prediction else "absent"
            outcome = f"{state} (probability {percent(chance)})"
        lines.append(f"It would be {outcome} with {', '.join(changes[:4])}{rest}.")
    return lines


def _remarks(explanation: Explanation) -> list[str]:
    f1, name = explanation.validation_f1, printable(explanation.class_name)
    lines = []
    if explanation.agrees is False:
        theirs = printable(explanation.original_name)
        lines += [f"Your classifier disagrees here: it says {theirs}. These are not its reasons."]
    if f1 is not None:
        lines += [f"On the validation split, the F1 of {name} is {percent(f1)}."]
    return lines + shared_remarks(explanation)


def shared_remarks(explanation: Explanation) -> list[str]:
    """The remarks that hold for every image that the model explains."""
    lines = [printable(note) for note in explanation.notes]
    if explanation.validation_accuracy is not None:
        scope = ", over all labels" if explanation.many_labels else ""
        accuracy = percent(explanation.validation_accuracy)
        lines.insert(0, f"The model's accuracy on the validation split is {accuracy}{scope}.")
    return lines


def _concept_rows(explanation: Explanation, top: int) -> list[list[str]]:
    """A table with its header first. The last column sums to the logit in the last row."""
    shown = _strongest(explanation, top)
    rows = [["concept", "value", "effect", "probability", "validation accuracy", "contribution"]]
    for c in shown:
        term = "" if c.contribution is None else signed(c.contribution)
        is_binary = len(c.probabilities) == 2
        value = printable(c.value if is_binary else f"{c.value}, not {c.alternative}")
        rows.append(
            [printable(c.name), value, signed(c.effect), certainty(c), reliability_of(c), term]
        )
    total = f"logit of {printable(explanation.class_name)}", signed(explanation.logit)
    ends = [*_other_terms(explanation, shown), total]
    return rows + [[name, "", "", "", "", term] for name, term in ends]


def _chart(explanation: Explanation, top: int) -> ExplanationChart:
    return ExplanationChart(
        _headline(explanation),
        "".join(_before_correction(explanation)),
        _all_labels(explanation) + _suggestions(explanation) + _remarks(explanation),
        explanation.image,
        _strongest(explanation, top),
        _against(explanation),
        _likeliest(explanation, top),
    )


def table_row(explanation: Explanation) -> SummaryRow:
    """The explanation's row in a table. Its reasons support the answer, even "absent"."""
    brief: dict[str, Any] = {"class": explanation.class_name}
    rest: dict[str, Any] = {}
    if explanation.many_labels:
        brief = {"labels": "; ".join(explanation.labels), "explained": explanation.class_name}
        rest = {f"probability: {name}": p for name, p in explanation.probabilities.items()}
    brief["probability"] = explanation.probability
    if explanation.agrees is not None:
        brief["your classifier"] = explanation.original_name
    if explanation.concepts:
        reasons = [c for c in explanation.reasons[:_REASONS] if c.effect > 0]
        brief["reasons"] = "; ".join(f"{c.name} = {c.value}" for c in reasons)
        rest["rival"] = explanation.rival_name
        rest["check next"] = explanation.next_question
    rest |= {f"value: {c.name}": c.value for c in explanation.concepts}
    rest |= {f"effect: {c.name}": c.effect for c in explanation.concepts}
    return SummaryRow(
        brief, rest | {f"contribution: {n}": c for n, c in explanation.contributions.items()}
    )
