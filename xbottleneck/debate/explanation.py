"""What a debate's `explain` hands back."""

import functools
import os

from matplotlib.figure import Figure

from xbottleneck.debate import plots, text
from xbottleneck.debate.results import DebateData
from xbottleneck.display import canvas
from xbottleneck.display.notebook import notebook_html


class Debate(DebateData):
    """One decision, argued for and against. Classes are indices into `classes`.

    Attributes:
        prediction: The classifier's decision.
        verdict: The surrogate's decision from the argued features alone.
        surrogate_prediction: Its decision from all features.
        claims: The proponent's and the opponent's. A concession repeats the proponent's.
        utilities: Likewise. They sum to zero.
        arguments: In order of play.
        players: The names of the proponent and of the opponent.
        classes: The class names.
        logits: The classifier's own.
        validation: The debate's figures on held-out images, from its last `fit`.
        trusted: False if the surrogate disagrees with the classifier here, or too often elsewhere.
        image: The model's input, as a picture.
        crop_box: Left, top, right and bottom of that input on the original, upright image.
        notes: What to know before believing this.
    """

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the image, each player's arguments with their training crops, and the verdict.

        Args:
            path: A file to write the picture to, such as ``debate.png``.
        """
        return canvas.plot(functools.partial(plots.draw, debate=self), path)

    def __repr__(self) -> str:
        return text.debate_text(self)

    def _repr_html_(self) -> str:
        draw = functools.partial(plots.draw, debate=self)
        return notebook_html(draw, text.headline(self), "argument", text.argument_rows(self))
