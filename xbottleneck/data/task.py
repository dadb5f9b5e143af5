"""The task that labels set: how logits become probabilities, decisions and a loss.

A model makes D decisions about an input, each among K options. With one class for each input, that
is one decision among the classes. With many labels, it is one for each label, between absent and
present. Code that works on `Task.by_decision` and `columns` therefore suits both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import key, quote, quote_all, suggest

UNKNOWN_CLASS = -1


@dataclass(frozen=True)
class Task:
    """Each input has one class. Labels are N class indices, with -1 where the class is unknown."""

    many_labels: ClassVar[bool] = False
    description: ClassVar[str] = "one class for each input"

    def unknown(self, size: int, n_classes: int) -> Tensor:
        """The labels of inputs about which nothing is known."""
        return torch.full((size,), UNKNOWN_CLASS)

    def is_known(self, labels: Tensor) -> Tensor:
        """N: whether each input has a label."""
        return (columns(labels) != UNKNOWN_CLASS).any(1)

    def renumbered(self, labels: Tensor, positions: Sequence[int], n_classes: int) -> Tensor:
        """The labels in another list of classes, where class i stands at ``positions[i]``."""
        return torch.tensor([*positions, UNKNOWN_CLASS])[labels]  # -1 lands on the last entry

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decide(self, logits: Tensor) -> Tensor:
        """The predictions, in the form of labels."""
        return logits.argmax(-1)

    def by_decision(self, logits: Tensor) -> Tensor:
        """…×D×K logits from …×classes, such that a softmax over the last gives probabilities."""
        return logits[..., None, :]

    def options(self, classes: Sequence[str]) -> list[list[str]]:
        """The names of the K options of each of the D decisions."""
        return [list(classes)]

    def decision_about(self, index: int) -> int:
        """Which decision a class belongs to."""
        return 0

    def count_right(self, predicted: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """How many of the known labels are predicted rightly, and how many are known."""
        known = labels != UNKNOWN_CLASS
        return (known & (predicted == labels)).sum(), known.sum()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over the known labels."""
        return functional.cross_entropy(logits, labels, ignore_index=UNKNOWN_CLASS, reduction="sum")


@dataclass(frozen=True)
class ManyLabels(Task):
    """Each input has any number of labels. They are N×C: 1 if present, 0 if not, -1 if unknown."""

    many_labels: ClassVar[bool] = True
    description: ClassVar[str] = "many labels for each input"

    def unknown(self, size: int, n_classes: int) -> Tensor:
        return torch.full((size, n_classes), UNKNOWN_CLASS)

    def renumbered(self, labels: Tensor, positions: Sequence[int], n_classes: int) -> Tensor:
        moved = self.unknown(len(labels), n_classes)
        moved[:, list(positions)] = labels
        return moved

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def by_decision(self, logits: Tensor) -> Tensor:
        return functional.pad(logits[..., None], (1, 0))

    def options(self, classes: Sequence[str]) -> list[list[str]]:
        return [[f"no {name}", name] for name in classes]

    def decision_about(self, index: int) -> int:
        return index

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.clamp(min=0).to(logits), reduction="none"
        )
        return (losses * (labels != UNKNOWN_CLASS)).sum()


def task_of(many_labels: bool) -> Task:
    return ManyLabels() if many_labels else Task()


def find_label(label: object, names: Sequence[str], many_labels: bool) -> int:
    """The index of the one of many labels that ``label=`` gives, by name or by index."""
    if not many_labels:
        raise UsageError(
            f"The label {quote(label)} was asked for, but this model gives one class for each "
            "input, and that class is what is explained. Leave the label out; or, if it is a "
            "model of your own whose logits are for sigmoids, use xb.declare(many_labels=True)."
        )
    return find_class(label, names, "label")


def find_class(given: object, names: Sequence[str], noun: str = "class") -> int:
    """A class's index, from its name or its index."""
    if isinstance(given, Integral | Tensor) and not isinstance(given, bool):
        if not 0 <= int(given) < len(names):
            raise UsageError(f"There is no {noun} {given}; they run from 0 to {len(names) - 1}.")
        return int(given)
    if key(given) not in (keys := list(map(key, names))):
        raise UsageError(
            f"There is no {noun} {quote(given)}; the model has {quote_all(names)}."
            f"{suggest(given, names)}"
        )
    return keys.index(key(given))


def columns(labels: Tensor) -> Tensor:
    """N×D from the labels of either task: the option taken in each decision, or -1."""
    return labels[:, None] if labels.ndim == 1 else labels
