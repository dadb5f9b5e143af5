"""The task that labels set: how logits become probabilities, decisions and a loss."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

UNKNOWN_CLASS = -1


@dataclass(frozen=True)
class Task:
    """Each input has one class. Labels are N class indices, with -1 where the class is unknown."""

    def is_known(self, labels: Tensor) -> Tensor:
        """N: whether each input has a label."""
        return labels != UNKNOWN_CLASS

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decide(self, logits: Tensor) -> Tensor:
        """The predictions, in the form of labels."""
        return logits.argmax(-1)

    def count_right(self, predicted: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """How many of the known labels are predicted rightly, and how many are known."""
        known = labels != UNKNOWN_CLASS
        return (known & (predicted == labels)).sum(), known.sum()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over the inputs that have a label."""
        return functional.cross_entropy(logits, labels, ignore_index=UNKNOWN_CLASS, reduction="sum")


@dataclass(frozen=True)
class ManyLabels(Task):
    """Each input has any number of labels. They are N×C: 1 if present, 0 if not, -1 if unknown."""

    def is_known(self, labels: Tensor) -> Tensor:
        return (labels != UNKNOWN_CLASS).any(-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.clamp(min=0).to(logits), reduction="none"
        )
        return (losses * (labels != UNKNOWN_CLASS)).sum()
