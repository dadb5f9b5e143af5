"""What a concept model's `explain` hands back."""

import functools
import os

from matplotlib.figure import Figure

from xbottleneck.base.checks import check_count
from xbottleneck.concepts import plots, text
from xbottleneck.concepts.results import ExplanationData
from xbottleneck.display import canvas
from xbottleneck.display.notebook import notebook_html

_IN_NOTEBOOK = 12


class Explanation(ExplanationData):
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

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, top: int = 12, overwrite: bool = False
    ) -> Figure:
        """Draw the image, the contributions and the maps of the ``top`` strongest concepts.

        Args:
            path: A file to write the picture to, such as ``why.png``.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        check_count("top", top)
        return canvas.plot(lambda figure: plots.draw(figure, self, top), path, overwrite)

    def __repr__(self) -> str:
        return text.explanation_text(self)

    def _repr_html_(self) -> str:
        draw = functools.partial(plots.draw, explanation=self, top=_IN_NOTEBOOK)
        rows = text.concept_rows(self, len(self.concepts))
        return notebook_html(draw, text.headline(self), "concept", rows)
