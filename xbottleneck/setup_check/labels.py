"""Labels beside a model's outputs: which output is which class, and how well they fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.seeding import in_turns, sample
from xbottleneck.base.statistics import binomial_test
from xbottleneck.base.text import key
from xbottleneck.data.dataset import Data
from xbottleneck.models.sources.timm import imagenet_synsets
from xbottleneck.models.task import UNKNOWN_CLASS, Task, are_unnamed, binary_names

# For each of the data's classes, the index of its output.
Order = tuple[int, ...]

# Logits are softened by the best of these, so that a set-up gains nothing by being less sure.
_TEMPERATURES = (1.0, 1.5, 2.5, 4.0)
# With fewer images for each class, some order would fit any answers.
_ROWS_FOR_ANY_ORDER = 2.5


class Skill(NamedTuple):
    """Answers beside guessing.

    Attributes:
        right: Whether each known label is given rightly.
        chance: The share that would be, if the same answers were dealt to the images at random.
    """

    right: Tensor
    chance: float

    @property
    def accuracy(self) -> float:
        return float(self.right.float().mean())

    def p_value(self, count: int | None = None) -> float:
        """That guessing gets as many right; or ``count`` of them."""
        count = int(self.right.sum()) if count is None else count
        return binomial_test(count, len(self.right), self.chance)


class ComparableLabels:
    """Those that can be compared with a model's outputs.

    Args:
        names: Of the outputs, if they have any.
        count: Of the outputs; 2 for a single logit.

    Attributes:
        orders: The likely ones, the likeliest first. It is empty if the labels do not fit.
        is_open: Whether the outputs are to take their names from the data.
    """

    def __init__(self, data: Data, names: Sequence[str], count: int, task: Task) -> None:
        self.values, self.classes = data.labels, list(data.classes)
        if self.values.ndim == 2 and len(self.classes) == 1 and not task.many_labels:
            self.values, self.classes = self.values[:, 0], binary_names(self.classes[0])
        # A table with a 0/1 column for each class may have some that no image has.
        columns = [name for name, role in data.roles.items() if role == "class"]
        unused = [name for name in columns if name not in self.classes] * (len(columns) > 1)
        is_for_all = are_unnamed(names) and len(self.classes) + len(unused) == count
        self.classes += unused * is_for_all
        self.orders, self.is_open = _likely_orders(self.classes, names, count)
        if self.is_open and len(columns) > 1 and set(columns) <= set(self.classes):
            in_table = list(dict.fromkeys([*columns, *self.classes]))
            by_column = tuple(map(in_table.index, self.classes))
            orders = [by_column, *self.orders] if unused else [*self.orders, by_column]
            self.orders = list(dict.fromkeys(orders))
        if self.values.ndim == 2 and not task.many_labels:
            self.orders = []
        if self.orders:
            lacking = torch.tensor([*self.orders[0], UNKNOWN_CLASS]) == UNKNOWN_CLASS
            hidden = lacking[:-1] if self.values.ndim == 2 else lacking[self.values]
            self.values = self.values.masked_fill(hidden, UNKNOWN_CLASS)

    def rows(self) -> list[int]:
        """The labelled rows, shuffled."""
        known = (self.values != UNKNOWN_CLASS).view(len(self.values), -1).any(1)
        return sample(known.nonzero().flatten(), None, 0).tolist()

    def balanced_rows(self) -> list[int]:
        """The same, taking each class in turn."""
        rows = torch.tensor(self.rows(), dtype=torch.long)
        if self.values.ndim == 2:
            return rows.tolist()
        labels, by_class = self.values[rows].sort(stable=True)
        return in_turns(rows[by_class], labels).tolist()

    def losses(self, logits: Tensor, rows: Sequence[int], order: Order) -> Tensor:
        """Each row's cross-entropy."""
        labels, outputs = self.values[list(rows)], torch.tensor(order)

        def at(temperature: float) -> Tensor:
            if labels.ndim == 1:
                return functional.cross_entropy(
                    logits / temperature, outputs[labels], reduction="none"
                )
            each = functional.softplus((1 - 2 * labels) * logits[:, outputs] / temperature)
            return (each * (labels != UNKNOWN_CLASS)).sum(1)

        return min(map(at, _TEMPERATURES), key=lambda each: float(each.mean()))

    def names_in(self, order: Order) -> list[str]:
        return [name for _, name in sorted(zip(order, self.classes, strict=True))]

    def perfect(self, rows: Sequence[int]) -> Skill:
        """That of a model which is always right."""
        labels, count = self.values[list(rows)], len(self.classes)
        logits = functional.one_hot(labels, count) if labels.ndim == 1 else labels
        return self.skill(logits.float(), rows, tuple(range(count)))

    def decisions(self, logits: Tensor) -> Tensor:
        return logits.argmax(1) if self.values.ndim == 1 else logits > 0

    def any_order(self, logits: Tensor, rows: Sequence[int]) -> Order | None:
        """The one that fits best of all that there are, if there are enough rows to tell."""
        labels, count = self.values[list(rows)], len(self.classes)
        if len(rows) < _ROWS_FOR_ANY_ORDER * count or count > logits.shape[1]:
            return None
        if labels.ndim == 1:
            gains = torch.zeros(count, logits.shape[1]).index_add_(0, labels, logits.softmax(1))
        else:
            signs = (2 * labels - 1) * (labels != UNKNOWN_CLASS)
            gains = signs.T.float() @ (logits - logits.mean(0)).tanh()
        return tuple(linear_sum_assignment(gains.numpy(), maximize=True)[1].tolist())

    def best_order(self, logits: Tensor, rows: Sequence[int], orders: Sequence[Order]) -> Order:
        return min(orders, key=lambda order: float(self.losses(logits, rows, order).mean()))

    def skill(self, logits: Tensor, rows: Sequence[int], order: Order) -> Skill:
        labels, outputs = self.values[list(rows)], torch.tensor(order)
        if labels.ndim == 1:
            answers, truth = logits.argmax(1), outputs[labels]
            shares = (
                one.bincount(minlength=logits.shape[1]) / len(rows) for one in (answers, truth)
            )
            return Skill(answers == truth, float(torch.dot(*shares)))
        # A rare label may never pass 50%, so each is called present as often as it is.
        logits, known = logits[:, outputs], labels != UNKNOWN_CLASS
        ranks = logits.masked_fill(~known, -torch.inf).argsort(0, descending=True).argsort(0)
        present, sizes = (labels == 1).sum(0), known.sum(0).clamp(min=1)
        chance = float((present.square() / sizes).sum() / present.sum().clamp(min=1))
        return Skill((ranks < present)[labels == 1], chance)


def with_own_names(data: Data, names: Sequence[str]) -> Data:
    """Folders named by ImageNet's WordNet ids, under the names of a model's 1,000 outputs."""
    if len(names) != 1000 or not data.classes or set(data.classes) & set(names):
        return data
    by_synset = dict(zip(imagenet_synsets(), names, strict=True))
    is_imagenet = by_synset.keys() >= set(data.classes)
    return replace(data, classes=[by_synset[n] for n in data.classes]) if is_imagenet else data


def _likely_orders(
    classes: list[str], names: Sequence[str], count: int
) -> tuple[list[Order], bool]:
    as_listed = tuple(range(len(classes)))
    if are_unnamed(names) and len(classes) == count:
        # timm sorts folders as the data does, and torchvision by their characters.
        by_character = tuple(np.argsort(np.argsort(classes)).tolist())
        return list(dict.fromkeys([as_listed, by_character])), True
    position = {key(name): at for at, name in enumerate(names or map(str, range(count)))}
    by_name = tuple(position.get(key(name), UNKNOWN_CLASS) for name in classes)
    if max(by_name, default=UNKNOWN_CLASS) != UNKNOWN_CLASS:
        return [by_name], False
    return [as_listed] * (len(classes) == count), False
