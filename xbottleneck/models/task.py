"""Class names, labels, and the task: how logits become probabilities, predictions and a loss.

A model makes D decisions about an input, each among K options. A single-label task has one
decision, among the classes. A multi-label task has one decision for each label, between absent and
present. Code that uses `Task.by_decision` and `columns` therefore works for both.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import MAX_CLASSES, DataError, UsageError, check_count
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
# How far probabilities in half precision may be from summing to 1.
_ROUNDING = 0.02

ClassLike = str | int
ClassesLike = int | Iterable[str]


@dataclass(frozen=True)
class Task:
    """Single-label classification. Labels are N class indices, with -1 where unknown."""

    many_labels: ClassVar[bool] = False
    description: ClassVar[str] = "one class for each input"

    def unknown(self, size: int, n_classes: int) -> Tensor:
        """Labels that are all unknown."""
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
        """Reshape …×classes logits to …×D×K, so that a softmax over K gives probabilities."""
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
        """The number of known labels that are predicted correctly, and the number known."""
        known = labels != UNKNOWN_CLASS
        return (known & (predicted == labels)).sum(), known.sum()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy, summed over known labels. They may be N×classes probabilities."""
        if labels.is_floating_point():
            return functional.cross_entropy(logits, labels, reduction="sum")
        return functional.cross_entropy(logits, labels, ignore_index=UNKNOWN_CLASS, reduction="sum")

    def count_known(self, labels: Tensor) -> Tensor:
        """The number of terms that `loss` sums over."""
        return (columns(labels)[:, 0] != UNKNOWN_CLASS).sum()

    def harden(self, targets: Tensor) -> Tensor:
        """The labels that are nearest to N×classes probabilities."""
        if ((targets.sum(1) - 1).abs() > _ROUNDING).any():
            raise DataError(
                "A row of labels must be probabilities that sum to 1, since this model gives one "
                "class for each input. For multi-label data, wrap with many_labels=True."
            )
        return targets.argmax(1)

    def centred(self, logits: Tensor) -> Tensor:
        """The logits without their common offset, which a softmax ignores."""
        return logits - logits.mean(-1, keepdim=True)

    def explained(self, logits: Tensor, label: int) -> int:
        """The output that one input's explanation is about: its class, or the selected label."""
        return int(logits.argmax())

    def rival(self, logits: Tensor, explained: int, wanted: int | None) -> int | None:
        """The class to set one input's explained class against: by default the runner-up."""
        if wanted not in (None, explained):
            return wanted
        return int(logits.index_fill(0, torch.tensor(explained), -torch.inf).argmax())

    def margin_weights(self, logits: Tensor, explained: int, rival: int | None) -> Tensor:
        """The weights whose product with one input's logits is the margin of its answer."""
        weights = torch.zeros_like(logits)
        weights[explained], weights[rival] = 1, -1
        return weights

    def truth_score(self, odds: Tensor, known: Tensor) -> Tensor:
        """A score that rises with the likelihood of the true labels, from their …×D log-odds."""
        return odds[..., 0]  # log-odds stay apart where the probabilities would all round to 1

    def label_columns(self, classes: Sequence[str]) -> list[str] | None:
        """The names of a table's label columns, or None if one column holds the class."""
        return None

    def cells(self, label: Tensor, classes: Sequence[str]) -> list[str]:
        """One input's label, as the cells of a table. An unknown label is an empty cell."""
        return [[*classes, ""][int(label)]]


@dataclass(frozen=True)
class MultiLabel(Task):
    """Multi-label classification. Labels are N×C: 1 if present, 0 if absent, -1 if unknown."""

    many_labels: ClassVar[bool] = True
    description: ClassVar[str] = "several labels for each input (multi-label)"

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

    def count_known(self, labels: Tensor) -> Tensor:
        return (labels != UNKNOWN_CLASS).sum()

    def harden(self, targets: Tensor) -> Tensor:
        return targets.round().long()

    def centred(self, logits: Tensor) -> Tensor:
        return logits

    def explained(self, logits: Tensor, label: int) -> int:
        return label

    def rival(self, logits: Tensor, explained: int, wanted: int | None) -> int | None:
        if wanted is not None:
            raise UsageError(
                "A multi-label model sets each label against its absence, so it takes no rival. "
                "Choose the label to explain with label=."
            )
        return None

    def margin_weights(self, logits: Tensor, explained: int, rival: int | None) -> Tensor:
        weights = torch.zeros_like(logits)
        weights[explained] = 1 if logits[explained] > 0 else -1
        return weights

    def truth_score(self, odds: Tensor, known: Tensor) -> Tensor:
        return (functional.logsigmoid(odds) * known).sum(-1)

    def label_columns(self, classes: Sequence[str]) -> list[str] | None:
        return list(classes)

    def cells(self, label: Tensor, classes: Sequence[str]) -> list[str]:
        return [["0", "1", ""][value] for value in label.tolist()]


def binary_names(name: str) -> list[str]:
    """The two class names of a yes-or-no output: its absence, then its presence."""
    return [f"no {name}", name]


def task_of(many_labels: bool) -> Task:
    return MultiLabel() if many_labels else Task()


def find_label(label: object, names: Sequence[str], task: Task) -> int:
    """The index of the multi-label output that ``label=`` selects, by name or by index."""
    if not task.many_labels:
        raise UsageError(
            f"The label {quote(label)} was asked for, but this model gives one class for each "
            "input, and always explains that class. Leave the label out. If it is your own "
            "multi-label model, say so with xb.declare(many_labels=True)."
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
    """N: whether each label or prediction includes a class. ``index`` is one class, or N."""
    return labels == index if labels.ndim == 1 else labels[torch.arange(len(labels)), index] == 1


def as_marks(labels: Tensor, count: int) -> Tensor:
    """`has_class` for every class: N×count."""
    return labels == 1 if labels.ndim > 1 else labels[:, None] == torch.arange(count).to(labels)


def columns(labels: Tensor) -> Tensor:
    """The labels of either task as N×D: the option taken in each decision, or -1."""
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
    """Whether the class names came from a count, so that only their positions matter."""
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
    """The class names that occur in written labels, and each label's index. None is unknown.

    The names in ``order`` come first, and the rest follow in natural order.
    """
    counts = Counter(label for label in labels if label is not None)
    names = {key(name): name for name in order} | spellings(counts)
    position = {word: index for index, word in enumerate(names)}
    index: dict[str | None, int] = {text: position[key(text)] for text in counts}
    indices = [index.get(label, UNKNOWN_CLASS) for label in labels]
    return class_names(names.values()), torch.tensor(indices, dtype=torch.long)
