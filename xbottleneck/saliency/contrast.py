"""A classifier cut down to a choice between two classes, so that any explainer maps the margin."""

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier

# No softmax gives this any weight, and half precision can hold it.
_RULED_OUT = -1e4


class Contrast(FrozenClassifier):
    """Scores the target by its logit less the rival's, the rival by 0, and rules out the rest.

    An explainer that reads the target's score gets the margin. One that takes a softmax first gets
    the target's probability, given that the answer is one of the two.
    """

    def __init__(self, classifier: FrozenClassifier, target: int, rival: int) -> None:
        vars(self).update(vars(classifier))  # the same model, and the same faster copies
        self.target, self.rival = target, rival

    def finish(self, outputs: Tensor) -> Tensor:
        logits = super().finish(outputs)
        margin, count = logits[:, self.target] - logits[:, self.rival], logits.shape[1]
        if self.concept is not None:  # each value's score is its lead over the mean of the others
            margin = margin * (count - 1) / count
        place = torch.arange(count, device=logits.device)
        rest = (place != self.rival).to(logits.dtype) * _RULED_OUT
        rest[self.target] = 0
        return margin[:, None] * (place == self.target) + rest

    def scores(self, outputs: Tensor) -> Tensor:
        return self.finish(outputs)
