"""The results of `Debater.predict` and `Debater.explain`."""

import os
from dataclasses import dataclass, fields
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from xbottleneck.debate.drawing import draw
from xbottleneck.debate.precedents import Precedent
from xbottleneck.debate.transcript import Argument, Transcript
from xbottleneck.display import canvas
from xbottleneck.evaluation.explanations import deferring
from xbottleneck.models.declaration import Setup


@dataclass(frozen=True, eq=False)
class Debates:
    """A batch of debates of n rounds. The 2n arguments are in order of play, the proponent's first.

    Attributes:
        logits: The classifier's own B×classes logits.
        prediction: The B classes that the classifier predicts.
        surrogate_prediction: The B classes that the judge predicts from all features.
        verdict: The B classes that the judge predicts from the argued features alone.
        claims: B×2 classes: the proponent's claim and the opponent's.
        utilities: B×2 utilities, in the same order.
        features: B×2n: each argument's feature.
        codes: B×2n: each argument's codebook entry.
        argument_claims: B×2n: the class that the judge predicts from that feature alone.
        strengths: B×2n: each argument's strength, +1 or −1.
        weights: B×2n: what each argument adds to the margin, in its player's favour.
        grids: B×2n×h×w: each argument's map, at the resolution of the judge's features.
        on_subject: B×2n: the probability that it lies on the subject, or 0.5 if that is unknown.
        peaks: B×2n: the map's cell that shows it best, or -1 if it does not match its pattern.
        contested, rival, margin, remainder, head_start, unexplained: B values each, as in `Debate`.
        doubt: B: the chance that each prediction is wrong, or NaN if `fit` had no labels.
        precedents: B×2×3: each side's precedents, as positions among those kept, or -1.
        similarities: B×2×3: their cosines with the image. With no precedents, both are B×2×0.
    """

    logits: Tensor
    prediction: Tensor
    surrogate_prediction: Tensor
    verdict: Tensor
    claims: Tensor
    utilities: Tensor
    features: Tensor
    codes: Tensor
    argument_claims: Tensor
    strengths: Tensor
    weights: Tensor
    grids: Tensor
    on_subject: Tensor
    peaks: Tensor
    contested: Tensor
    rival: Tensor
    margin: Tensor
    remainder: Tensor
    head_start: Tensor
    unexplained: Tensor
    doubt: Tensor
    precedents: Tensor
    similarities: Tensor

    def __len__(self) -> int:
        return len(self.verdict)


@deferring("precedents")
@deferring("image")
@dataclass(frozen=True, eq=False, repr=False)
class Debate:
    """One prediction, argued for and against. Classes are indices into `classes`.

    `margin` equals `head_start` plus the proponent's weights, minus the opponent's weights, plus
    `remainder`.

    Attributes:
        prediction: The class that the classifier predicts, and that the proponent argues for.
        rival: The class that the opponent argues for.
        margin: The classifier's logit for the prediction minus its logit for the rival.
        remainder: The part of the margin that nobody argued.
        unexplained: The part of the remainder that no feature accounts for. This is the error of a
            distilled judge.
        head_start: The starting score, the part of the margin that no single region accounts for.
        true_class: The image's label, if it is known.
        verdict: The class that the judge predicts from the starting score and the arguments.
        surrogate_prediction: The class that the judge predicts from all features.
        contested: Whether the opponent came close enough not to concede.
        claims: The classes that the proponent and the opponent claim. With a distilled judge, an
            opponent that concedes repeats the proponent's claim.
        utilities: The proponent's and the opponent's utilities, which sum to zero.
        arguments: The arguments, in order of play.
        players: The names of the proponent and of the opponent.
        classes: The class names.
        logits: The classifier's own logits.
        validation: The debate's metrics on the held-out images of its last `fit`.
        trusted: Whether the verdict is the prediction, and confirmed arguments support it. A
            one-pass judge must also agree with the classifier on most held-out images.
        image: The model's input, as a picture.
        crop_box: The left, top, right and bottom of that input in the original, upright image.
        notes: Warnings about this debate.
        precedents: Up to three labelled training images for each side, the most alike first.
        doubt: The calibrated chance that the prediction is wrong, or None if `fit` had no labels.
        doubt_basis: What that chance rests on, as a sentence.
    """

    prediction: int
    verdict: int
    surrogate_prediction: int
    claims: tuple[int, int]
    utilities: tuple[int, int]
    arguments: list[Argument]
    players: tuple[str, str]
    classes: list[str]
    logits: Tensor
    validation: dict[str, float]
    trusted: bool
    image: Image.Image
    crop_box: tuple[float, float, float, float] | None
    notes: list[str]
    contested: bool
    rival: int
    margin: float
    remainder: float
    head_start: float
    unexplained: float
    true_class: int | None
    setup: Setup
    precedents: list[Precedent]
    doubt: float | None
    doubt_basis: str

    @property
    def class_name(self) -> str:
        return self.classes[self.prediction]

    @property
    def verdict_name(self) -> str:
        return self.classes[self.verdict]

    @property
    def claim_names(self) -> tuple[str, str]:
        return self.classes[self.claims[0]], self.classes[self.claims[1]]

    @property
    def probability(self) -> float:
        """The classifier's probability for its prediction."""
        return float(self.logits.softmax(0)[self.prediction])

    @property
    def rival_name(self) -> str:
        return self.classes[self.rival]

    @property
    def reason(self) -> str:
        """The verdict in one sentence: what won, and against what."""
        return transcript_of(self).reason()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures and the maps, ready for JSON."""
        own = ("prediction", "class_name", "probability", "verdict", "verdict_name", "contested")
        trust = ("surrogate_prediction", "trusted", "true_class", "validation", "notes")
        doubt = ("reason", "doubt", "doubt_basis")
        pairs = ("players", "claims", "claim_names", "utilities")
        sums = ("rival", "rival_name", "margin", "remainder", "head_start", "unexplained")
        each = [field.name for field in fields(Argument) if field.repr]
        return {
            **{name: getattr(self, name) for name in own + doubt + trust + sums},
            **{name: list(getattr(self, name)) for name in pairs},
            "crop_box": self.crop_box and list(self.crop_box),
            "setup": self.setup.to_dict(),
            "arguments": [{name: getattr(one, name) for name in each} for one in self.arguments],
            "precedents": [
                {name: value for name, value in vars(one).items() if name != "image"}
                for one in self.precedents
            ],
        }

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> Figure:
        """Draw the verdict over one large map, with the precedents and the arguments.

        Args:
            path: A file to write the picture to, such as ``debate.png``.
            overwrite: Replace any existing file. By default only an unedited picture is replaced.
        """
        return canvas.plot(self._draw, path, overwrite)

    def _draw(self, figure: Figure) -> None:
        draw(figure, transcript_of(self), self.image, self.precedents)

    def __repr__(self) -> str:
        return str(transcript_of(self))

    def _repr_html_(self) -> str:
        words = transcript_of(self)
        return canvas.notebook_html(self._draw, words.reason(), "argument", words.table())


def transcript_of(debate: Debate) -> Transcript:
    same = ("arguments", "margin", "remainder", "head_start", "unexplained", "validation", "notes")
    return Transcript(
        sides=(debate.class_name, debate.rival_name),
        probabilities=debate.logits.softmax(0)[[debate.prediction, debate.rival]].tolist(),
        is_upheld=debate.verdict == debate.prediction,
        rival_is_label=debate.rival == debate.true_class,
        **{name: getattr(debate, name) for name in (*same, "doubt", "doubt_basis")},
    )
