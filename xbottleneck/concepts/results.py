"""What a concept model makes of its inputs."""

import functools
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import UsageError, check_count
from xbottleneck.base.text import key, quote, suggest
from xbottleneck.concepts import display
from xbottleneck.display import canvas
from xbottleneck.display.canvas import notebook_html
from xbottleneck.evaluation.explanations import deferring
from xbottleneck.labelling.checks import Check
from xbottleneck.models.declaration import Setup
from xbottleneck.models.task import MultiLabel, task_of

SURE = 0.7
_IN_NOTEBOOK = 12


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a model makes of a batch.

    Attributes:
        logits: B×classes.
        concepts: B×k probabilities. Corrected concepts show their given values.
        embeddings: B×k×m, or None for a head without any.
        concept_logits: B×k, before any correction, for a loss of your own. A binary concept's goes
            through a sigmoid, and a categorical concept's slots share a softmax.
    """

    logits: Tensor
    concepts: Tensor
    embeddings: Tensor | None
    concept_logits: Tensor


@deferring("grid")
@dataclass(frozen=True, eq=False)
class ConceptReading:
    """One concept in one image.

    Attributes:
        name: The concept's name.
        value: Its likeliest value, after corrections; "no" or "yes" for a binary concept.
        probabilities: Of each of its values.
        contribution: Its term in the predicted class's logit; None if the predictor is not linear.
        corrected: Whether the user set it.
        predicted_value: What the model itself read.
        validation_accuracy: How often the model read this concept rightly on validation images.
        pushing_value: The value that the contribution comes from, which reasons show. Confirming it
            never reverses the contribution. It differs from `value` where a less likely one pushes
            harder, and is None if no value does.
        validation_size: On how many images the accuracy was measured, and
        validation_majority: how often the commonest value would be right on them.
        follows: The cues that an audit showed it to follow. See `ConceptModel.mark`.
        place: Where it is read, if anywhere in particular, and
        seen: whether that place was found. If not, its value is a guess.
        check: For a model-labelled concept, how it fared against a person's labels.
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
    pushing_value: str | None = None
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
        """Of `value`."""
        return self.probabilities[self.value]

    @property
    def map(self) -> Tensor | None:
        """Where the evidence for `value` lies: H×W in 0..1, over the model's input."""
        if self.grid is None:
            return None
        heat = functional.interpolate(self.grid[None, None], self.size, mode="bilinear")[0, 0]
        return heat / heat.max() if heat.any() else heat


@dataclass(frozen=True)
class Counterfactual:
    """Further corrections that would change the class.

    Attributes:
        corrections: Concept name to value, the most telling first. It suits ``intervene=``.
        prediction: The class that they give, with its `class_name` and `probability`. With many
            labels, 0 or 1 for the explained label's absence or presence.
    """

    corrections: dict[str, str]
    prediction: int
    class_name: str
    probability: float


@deferring("image")
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One prediction, taken apart. ``explanation["colour"]`` is that concept's reading.

    `logit` is `bias` + `residual` + the concepts' contributions.

    With many labels, it is about one of them, which may be absent: `prediction`, `class_name`,
    `logit`, `probability` and the contributions are then that label's, and speak for its presence.
    `present` says whether it is predicted, and `labels` lists all that are.

    Attributes:
        prediction: The predicted class's index, after corrections.
        classes: The class names.
        logits: Of every class, after corrections.
        concepts: A `ConceptReading` for each concept, in the model's order.
        bias: The predicted class's bias.
        residual: The part of the logit that bypasses the concepts, as in a Hybrid head.
        uncorrected_logits: What the model said by itself.
        validation_accuracy: The model's accuracy on validation images.
        image: The model's input, as a picture.
        crop_box: Left, top, right and bottom of that input on the original, upright image.
        notes: What to know before believing this.
        next_question: The concept or group that a person had best check next.
        counterfactual: The smallest correction found that would change the class, if any was.
        many_labels: Whether the model gives each input many labels.
        validation_f1: If so, the explained label's F1 on validation images.
        original_logits: For a mimic, the original classifier's. See `agrees` and `original_name`.
    """

    prediction: int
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
    many_labels: bool = False
    validation_f1: float | None = None
    original_logits: Tensor | None = None
    setup: Setup | None = None

    @property
    def class_name(self) -> str:
        return self.classes[self.prediction]

    @property
    def logit(self) -> float:
        return float(self.logits[self.prediction])

    @property
    def probability(self) -> float:
        return self.probabilities[self.class_name]

    @property
    def probabilities(self) -> dict[str, float]:
        """Of every class, or of every label's presence."""
        values = task_of(self.many_labels).probabilities(self.logits).tolist()
        return dict(zip(self.classes, values, strict=True))

    @property
    def labels(self) -> list[str]:
        """The labels that are predicted to be present, or else the one predicted class."""
        if not self.many_labels:
            return [self.class_name]
        decisions = MultiLabel().decide(self.logits).tolist()
        return [name for name, decision in zip(self.classes, decisions, strict=True) if decision]

    @property
    def present(self) -> bool:
        """Whether `class_name` is among the `labels`. Only one of many labels can be absent."""
        return self.class_name in self.labels

    @property
    def uncorrected_prediction(self) -> int:
        return self.prediction if self.many_labels else int(self.uncorrected_logits.argmax())

    @property
    def original_name(self) -> str | None:
        """For a mimic: the original classifier's own answer; with many labels, about this one."""
        if self.original_logits is None:
            return None
        task = task_of(self.many_labels)
        decision = task.decision_about(self.prediction)
        return task.options(self.classes)[decision][
            int(task.by_decision(self.original_logits)[decision].argmax())
        ]

    @property
    def agrees(self) -> bool | None:
        """For a mimic: whether, uncorrected, it decides this image as the original does."""
        if self.original_logits is None:
            return None
        task, both = task_of(self.many_labels), (self.original_logits, self.uncorrected_logits)
        theirs, ours = (task.by_decision(one)[task.decision_about(self.prediction)] for one in both)
        return bool(theirs.argmax() == ours.argmax())

    @property
    def contributions(self) -> dict[str, float]:
        """By concept name; empty if the predictor is not linear."""
        return {c.name: c.contribution for c in self.concepts if c.contribution is not None}

    @property
    def maps(self) -> dict[str, Tensor]:
        """By concept name, each H×W in 0..1; empty if the model has no spatial features."""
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
        context = ("uncorrected_prediction", "validation_accuracy", "notes", "next_question")
        original = ("original_name", "agrees")
        each = ("name", "value", "probability", "probabilities", "contribution", "corrected")
        each_context = ("predicted_value", "pushing_value", "unsure", "place", "seen")
        trust = ("validation_accuracy", "validation_size", "validation_majority", "follows")
        many = ("many_labels", "labels", "present", "validation_f1") if self.many_labels else ()
        return {
            **{
                name: getattr(self, name)
                for name in (*own, *many, *context, *original, "probabilities")
            },
            "counterfactual": self.counterfactual and asdict(self.counterfactual),
            "crop_box": self.crop_box and list(self.crop_box),
            "setup": self.setup and self.setup.to_dict(),
            "concepts": [
                {n: getattr(c, n) for n in each + each_context + trust}
                | {"check": c.check and asdict(c.check)}
                for c in self.concepts
            ],
        }

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, top: int = 12, overwrite: bool = False
    ) -> Figure:
        """Draw the image, the contributions and the maps of the ``top`` strongest concepts.

        Args:
            path: A file to write the picture to, such as ``why.png``.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        check_count("top", top)
        return canvas.plot(lambda figure: display.draw(figure, self, top), path, overwrite)

    def __repr__(self) -> str:
        return display.explanation_text(self)

    def _repr_html_(self) -> str:
        draw = functools.partial(display.draw, explanation=self, top=_IN_NOTEBOOK)
        rows = display.concept_rows(self, len(self.concepts))
        return notebook_html(draw, display.headline(self), "concept", rows)
