"""What a debate makes of its inputs."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from xbottleneck.debate import display
from xbottleneck.display import canvas
from xbottleneck.display.canvas import notebook_html
from xbottleneck.evaluation.explanations import deferring
from xbottleneck.models.declaration import Setup


@dataclass(frozen=True, eq=False)
class Debates:
    """A batch of debates of n rounds. The 2n arguments are in order of play, the proponent's first.

    Attributes:
        logits: B×classes: the classifier's own.
        prediction: B: the classifier's decision.
        surrogate_prediction: B: the surrogate's decision, from all features.
        verdict: B: the surrogate's decision, from the argued features alone.
        claims: B×2: the proponent's and the opponent's.
        utilities: B×2, likewise.
        features: B×2n: each argument's feature.
        codes: B×2n: its codebook entry.
        argument_claims: B×2n: the class that its feature gives by itself.
        strengths: B×2n: +1 or −1.
        weights: B×2n: what it adds to the margin, in its player's favour.
        grids: B×2n×h×w: its feature's map, on the classifier's own grid.
        on_subject: B×2n: how surely that lies on the subject; 0.5 where nothing is known.
        peaks: B×2n: the place of that grid that shows it best, or -1 if it is unlike its pattern.
        contested, rival, margin, remainder, head_start, unexplained: B each, as in `Debate`.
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

    def __len__(self) -> int:
        return len(self.verdict)


@deferring("map")
@deferring("examples")
@deferring("crop")
@dataclass(frozen=True, eq=False)
class Argument:
    """One feature, put forward by one player.

    Attributes:
        player: ``"pro"`` or ``"con"``.
        round: From 1.
        feature: The feature's number, which means the same in every image.
        code: Its codebook entry: the id of its pattern, or -1 for a region that looks like none.
        claim: The class that the feature gives by itself.
        claim_name: That class's name.
        strength: The paper's: +1 or −1.
        weight: What it adds to the margin, in its player's favour. It is 0, and the map is blank,
            if the player had no evidence left.
        effect: What hiding its region costs its player, in the real model's margin.
        confirmed: Whether that is the way of its weight, and more than hiding does by chance.
        title: What it is called. No other argument of the debate is called the same.
        name: Its pattern's name, if it has one, and `name_is_guess`: whether a machine gave that.
        on_subject: Whether it lies on the subject; None if that is not clear.
        shortcut: The cue, ``"pattern"`` or ``"background"``, if it is one of the audit's shortcuts.
        map: Where it comes from: H×W in 0..1, over the model's input.
        crop: A close-up of this image, where it shows best, and
        box: its left, top, right and bottom, as shares of the model's input.
        examples: Crops of training images that show the same pattern or feature.
    """

    player: str
    round: int
    feature: int
    code: int
    claim: int
    claim_name: str
    strength: int
    weight: float
    effect: float
    confirmed: bool
    title: str
    name: str | None
    name_is_guess: bool
    on_subject: bool | None
    shortcut: str | None
    map: Tensor = field(repr=False)
    crop: Image.Image = field(repr=False)
    box: tuple[float, float, float, float] = field(repr=False)
    examples: list[Image.Image] = field(repr=False)


@deferring("image")
@dataclass(frozen=True, eq=False, repr=False)
class Debate:
    """One decision, argued for and against. Classes are indices into `classes`.

    `head_start`, plus the proponent's weights, less the opponent's, plus `remainder`, is `margin`.

    Attributes:
        prediction: The classifier's decision, which the proponent claims.
        rival: The class that the opponent argues for.
        margin: The classifier's logit for the one, less that for the other.
        remainder: The part of that which nobody argued.
        unexplained: The part of the remainder that no feature accounts for: a distilled judge's
            error.
        head_start: The starting score: the part of the margin that belongs to no place.
        true_class: The image's label, if it is known.
        verdict: The judge's decision from the starting score and the argued features.
        surrogate_prediction: Its decision from all features.
        contested: Whether the opponent came close enough not to concede.
        claims: The proponent's and the opponent's. With a distilled surrogate, a concession repeats
            the proponent's.
        utilities: Likewise. They sum to zero.
        arguments: In order of play.
        players: The names of the proponent and of the opponent.
        classes: The class names.
        logits: The classifier's own.
        validation: The debate's figures on held-out images, from its last `fit`.
        trusted: False unless the confirmed arguments carry the classifier's decision; and if the
            judge disagrees with the classifier here, or too often elsewhere.
        image: The model's input, as a picture.
        crop_box: Left, top, right and bottom of that input on the original, upright image.
        notes: What to know before believing this.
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
        """The classifier's, of its prediction."""
        return float(self.logits.softmax(0)[self.prediction])

    @property
    def rival_name(self) -> str:
        return self.classes[self.rival]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures and the maps, ready for JSON."""
        own = ("prediction", "class_name", "probability", "verdict", "verdict_name", "contested")
        trust = ("surrogate_prediction", "trusted", "true_class", "validation", "notes")
        pairs = ("players", "claims", "claim_names", "utilities")
        each = ("player", "round", "feature", "code", "claim", "claim_name", "strength", "weight")
        sums = ("rival", "rival_name", "margin", "remainder", "head_start", "unexplained")
        named = ("effect", "confirmed", "title", "name", "name_is_guess", "on_subject", "shortcut")
        return {
            **{name: getattr(self, name) for name in own + trust + sums},
            **{name: list(getattr(self, name)) for name in pairs},
            "crop_box": self.crop_box and list(self.crop_box),
            "setup": self.setup.to_dict(),
            "arguments": [
                {name: getattr(a, name) for name in each + named} for a in self.arguments
            ],
        }

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> Figure:
        """Draw both claims, the arguments with a running total, and who won and why.

        Args:
            path: A file to write the picture to, such as ``debate.png``.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        return canvas.plot(functools.partial(display.draw, debate=self), path, overwrite)

    def __repr__(self) -> str:
        return display.debate_text(self)

    def _repr_html_(self) -> str:
        draw = functools.partial(display.draw, debate=self)
        return notebook_html(draw, display.headline(self), "argument", display.argument_rows(self))
