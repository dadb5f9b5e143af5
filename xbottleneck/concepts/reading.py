"""One concept in one explanation, and how it is put into words."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import functional

from xbottleneck.base.text import joined, percent, printable
from xbottleneck.evaluation.explanations import deferring
from xbottleneck.labelling.checks import Check, Checks

SURE, WEAK_F1 = 0.7, 0.7
# A concept is shown as inferred if a probability moved this far, or its value changed.
MOVED = 0.05


@deferring("grid")
@dataclass(frozen=True, eq=False)
class ConceptReading:
    """One concept in one image.

    Attributes:
        name: The concept's name.
        value: Its likeliest value, after corrections. A binary concept's is "no" or "yes".
        probabilities: The probability of each of its values.
        contribution: Its term in the predicted class's logit; None if the predictor is not linear.
        corrected: Whether the user set it.
        predicted_value: The value that the model predicted, before corrections.
        validation_accuracy: The model's accuracy for this concept on the validation split.
        effect: How far the margin over the rival falls, in logits, if this concept alone is
            corrected to `alternative`. If the explanation propagates corrections, so does that one.
        alternative: Its next likeliest value.
        inferred: Whether a correction to other concepts moved it.
        weak: Whether the model reads it badly, by the validation split or by a person's check.
        validation_size: The number of images that the accuracy was measured on.
        validation_majority: The accuracy of always predicting the commonest value on those images.
        follows: The cues that an audit found it to depend on. See `ConceptModel.mark`.
        place: The place where it is read, or None.
        seen: Whether that place was found. If not, the value is a guess.
        check: For a model-labelled concept, its score against a person's labels.
    """

    name: str
    value: str
    probabilities: dict[str, float]
    contribution: float | None
    corrected: bool
    predicted_value: str
    validation_accuracy: float | None
    grid: Tensor | None = field(default=None, repr=False)
    size: tuple[int, int] | None = field(default=None, repr=False)
    effect: float = 0.0
    alternative: str = ""
    inferred: bool = False
    weak: bool = False
    validation_size: int | None = None
    validation_majority: float | None = None
    follows: list[str] = field(default_factory=list)
    place: str | None = None
    seen: bool = True
    check: Check | None = None

    @property
    def unsure(self) -> bool:
        return self.probability < SURE

    @property
    def probability(self) -> float:
        """The probability of `value`."""
        return self.probabilities[self.value]

    @property
    def map(self) -> Tensor | None:
        """Where the evidence for `value` lies: H×W in 0..1, over the model's input."""
        if self.grid is None:
            return None
        heat = functional.interpolate(self.grid[None, None], self.size, mode="bilinear")[0, 0]
        return heat / heat.max() if heat.any() else heat

    def to_dict(self) -> dict[str, Any]:
        """Everything but the map, ready for JSON."""
        own = ("name", "value", "probability", "probabilities", "contribution", "corrected")
        context = (
            "predicted_value",
            "effect",
            "alternative",
            "inferred",
            "weak",
            "unsure",
            "place",
            "seen",
        )
        trust = ("validation_accuracy", "validation_size", "validation_majority", "follows")
        record = {name: getattr(self, name) for name in own + context + trust}
        return record | {"check": self.check and asdict(self.check)}


def is_weak(validation: Mapping[str, Any], checks: Checks, name: str) -> bool:
    """Whether a concept failed a person's check, has a low F1, or does no better than guessing."""
    if name in checks.failed:
        return True
    if name in validation.get("concept_f1", {}):
        return bool(validation["concept_f1"][name] < WEAK_F1)
    accuracy, counts = (validation.get(n, {}) for n in ("concept_accuracy", "concept_counts"))
    return name in accuracy and name in counts and accuracy[name] <= counts[name][1]


def certainty(reading: ConceptReading) -> str:
    was = f"; was {printable(reading.predicted_value)}" * (reading.value != reading.predicted_value)
    if reading.corrected:
        return f"given{was}"
    unseen = f"{printable(reading.place)} not seen" * (not reading.seen)
    doubt = f"inferred{was}" if reading.inferred else unseen or "unsure" * reading.unsure
    return ", ".join(filter(None, [percent(reading.probability), doubt]))


def reliability(
    check: Check | None,
    accuracy: float | None,
    size: float | None = None,
    majority: float | None = None,
) -> str:
    """A concept's validation accuracy as text, with its sample size and the majority baseline."""
    if check is not None:
        return f"model-labelled, {check}"
    if accuracy is None or size is None:
        return percent(accuracy)
    return f"{accuracy:.0%} of {size:,} images (guessing {majority:.0%})"


def following(cues: Sequence[str]) -> str:
    return printable(f"follows the {joined(list(cues))}") if cues else ""


def reliability_of(one: ConceptReading) -> str:
    own = reliability(
        one.check, one.validation_accuracy, one.validation_size, one.validation_majority
    )
    return "; ".join(filter(None, ["weak" * one.weak, own, following(one.follows)]))
