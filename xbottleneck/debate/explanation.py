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

    The proponent's weights, less the opponent's, plus `remainder`, are `margin`.

    Attributes:
        prediction: The classifier's decision, which the proponent claims.
        rival: The class that the opponent argues for.
        margin: The classifier's logit for the one, less that for the other.
        remainder: The part of that which nobody argued.
        unexplained: The part of the remainder that no feature accounts for. For patterns under
            average pooling and a linear layer it is zero.
        head_start: The judge's bias between the two classes. For patterns it is zero.
        verdict: The judge's decision from the argued features alone.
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
        trusted: False if the judge disagrees with the classifier here, or too often elsewhere.
        image: The model's input, as a picture.
        crop_box: Left, top, right and bottom of that input on the original, upright image.
        notes: What to know before believing this.
    """

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> Figure:
        """Draw both claims, the arguments with a running total, and who won and why.

        Args:
            path: A file to write the picture to, such as ``debate.png``.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        return canvas.plot(functools.partial(plots.draw, debate=self), path, overwrite)

    def __repr__(self) -> str:
        return text.debate_text(self)

    def _repr_html_(self) -> str:
        draw = functools.partial(plots.draw, debate=self)
        return notebook_html(draw, text.headline(self), "argument", text.argument_rows(self))
