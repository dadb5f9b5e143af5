"""Class names, labels, and the task that they set: from logits to probabilities, decisions, loss.

A model makes D decisions about an input, each among K options. With one class for each input, that
is one decision among the classes. With many labels, it is one for each label, between absent and
present. Code that works on `Task.by_decision` and `columns` therefore suits both.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import MAX_CLASSES, UsageError, check_count
from xbottleneck.base.text import (
    as_number,
    key,
    natural_order,
    quote,
    quote_all,
    repeated,
    suggest,
    tidy,
)

UNKNOWN_CLASS = -1

ClassLike = str | int
ClassesLike = int | Iterable[str]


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

    def choice(self, logits: Tensor, classes: Tensor) -> Tensor:
        """N: the option that each input takes, in the decision about the class given for it."""
        return self.decide(logits)

    def is_predicted(self, logits: Tensor, classes: Tensor) -> Tensor:
        """N: whether each input is predicted as the class that is given for it."""
        return has_class(self.decide(logits), classes)

    def is_own(self, logits: Tensor, own: Tensor, other: Tensor) -> Tensor:
        """N: whether each input is predicted as its ``own`` class rather than the ``other``."""
        return self.is_predicted(logits, own)

    def margin(self, logits: Tensor, classes: Tensor, rivals: Tensor) -> Tensor:
        """N: how far each class leads its rival. A multi-label output's rival is its absence."""
        rows = torch.arange(len(logits))
        return logits[rows, classes] - logits[rows, rivals]

    def answer(self, chances: Tensor, classes: Sequence[str], index: int) -> tuple[str, float]:
        """The name and probability of one input's answer, in the decision about a class."""
        return classes[int(chances.argmax())], float(chances.max())

    def soft_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """N cross-entropies, against N×classes probabilities."""
        return functional.cross_entropy(logits, targets, reduction="none")

    def count_right(self, predicted: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """How many of the known labels are predicted rightly, and how many are known."""
        known = labels != UNKNOWN_CLASS
        return (known & (predicted == labels)).sum(), known.sum()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over the known labels, which may also be N×classes probabilities."""
        if labels.is_floating_point():
            return functional.cross_entropy(logits, labels, reduction="sum")
        return functional.cross_entropy(logits, labels, ignore_index=UNKNOWN_CLASS, reduction="sum")


@dataclass(frozen=True)
class MultiLabel(Task):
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
        return [binary_names(name) for name in classes]

    def decision_about(self, index: int) -> int:
        return index

    def choice(self, logits: Tensor, classes: Tensor) -> Tensor:
        return self.is_predicted(logits, classes).long()

    def is_own(self, logits: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return ~self.is_predicted(logits, other)

    def margin(self, logits: Tensor, classes: Tensor, rivals: Tensor) -> Tensor:
        return logits[torch.arange(len(logits)), classes]

    def answer(self, chances: Tensor, classes: Sequence[str], index: int) -> tuple[str, float]:
        (absent, present), chance = binary_names(classes[index]), float(chances[index])
        return (present, chance) if chance > 0.5 else (absent, 1 - chance)

    def soft_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.clamp(min=0).to(logits), reduction="none"
        )
        return (losses * (labels != UNKNOWN_CLASS)).sum()


def binary_names(name: str) -> list[str]:
    """The two class names of a yes-or-no output: its absence, then its presence."""
    return [f"no {name}", name]


def task_of(many_labels: bool) -> Task:
    return MultiLabel() if many_labels else Task()


def find_label(label: object, names: Sequence[str], task: Task) -> int:
    """The index of the one of many labels that ``label=`` gives, by name or by index."""
    if not task.many_labels:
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


def has_class(labels: Tensor, index: int | Tensor) -> Tensor:
    """N: whether each label, or decision, holds the class: one for all, or one for each."""
    return labels == index if labels.ndim == 1 else labels[torch.arange(len(labels)), index] == 1


def as_marks(labels: Tensor, count: int) -> Tensor:
    """`has_class` for every class: N×count."""
    return labels[:, None] == torch.arange(count) if labels.ndim == 1 else labels == 1


def columns(labels: Tensor) -> Tensor:
    """N×D from the labels of either task: the option taken in each decision, or -1."""
    return labels[:, None] if labels.ndim == 1 else labels


def class_names(classes: ClassesLike) -> list[str]:
    """Names from a list of names, or "0", "1", ... from a count."""
    if isinstance(classes, Integral | int):
        count = check_count("classes", classes)
        names = [str(index) for index in range(min(count, MAX_CLASSES + 1))]
    elif isinstance(classes, str | set | dict) or not isinstance(classes, Iterable):
        raise UsageError(f"classes must be a list of names or a count; got {classes!r}.")
    else:
        names = [
            str(name) for name in (classes.tolist() if hasattr(classes, "tolist") else classes)
        ]
    if len(names) > MAX_CLASSES:
        raise UsageError(f"There are more classes than the limit of {MAX_CLASSES:,}.")
    if (name := repeated(names)) is not None:
        raise UsageError(f"The class {quote(name)} is named twice. Give each class its own name.")
    return names


def are_unnamed(classes: Sequence[str]) -> bool:
    """Whether these came from a count, so that only their positions mean anything."""
    return all(name == str(index) for index, name in enumerate(classes))


def spellings(counts: Counter[str]) -> dict[str, str]:
    """The commonest spelling of each distinct word, by key, in natural order."""
    best: dict[str, str] = {}
    for text, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        best.setdefault(key(text), tidy(text) if as_number(text) is None else key(text))
    return dict(sorted(best.items(), key=lambda item: natural_order(item[0])))


def index_labels(
    labels: Sequence[str | None], order: Sequence[str] = ()
) -> tuple[list[str], Tensor]:
    """The class names among written labels, and each label's index. None is unknown.

    Those in ``order`` come first, and the rest in natural order.
    """
    counts = Counter(label for label in labels if label is not None)
    names = {key(name): name for name in order} | spellings(counts)
    position = {word: index for index, word in enumerate(names)}
    index: dict[str | None, int] = {text: position[key(text)] for text in counts}
    indices = [index.get(label, UNKNOWN_CLASS) for label in labels]
    return class_names(names.values()), torch.tensor(indices, dtype=torch.long)
