"""Matching a model's outputs to the data's classes, and scoring them against the labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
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
from xbottleneck.models.task import UNKNOWN_CLASS, Task, are_unnamed, as_marks, binary_names

# For each of the data's classes, the index of its output.
Order = tuple[int, ...]

# The loss uses the best of these temperatures, so that lower confidence alone cannot reduce it.
_TEMPERATURES = (1.0, 1.5, 2.5, 4.0)
# With fewer images for each class, some order would fit any predictions.
_ROWS_FOR_ANY_ORDER = 2.5


class LabelScore(NamedTuple):
    """The accuracy of some predictions, and the accuracy of guessing.

    Attributes:
        correct: Whether each known label is predicted correctly.
        chance: The accuracy if the same predictions were assigned to the images at random.
    """

    correct: Tensor
    chance: float

    @property
    def accuracy(self) -> float:
        return float(self.correct.float().mean())

    def p_value(self) -> float:
        """The probability that guessing gets at least as many correct."""
        return binomial_test(int(self.correct.sum()), len(self.correct), self.chance)


class ComparableLabels:
    """The data's labels, restricted to the classes that the model has outputs for.

    Args:
        names: The names of the outputs, if they have any.
        count: The number of outputs, or 2 for a single logit.
        task: The model's task.

    Attributes:
        orders: The likely class orders, the likeliest first. Empty if the labels do not fit.
        is_open: Whether the outputs are unnamed, and will take their names from the data.
    """

    def __init__(self, data: Data, names: Sequence[str], count: int, task: Task) -> None:
        data = with_own_names(data, names)
        self.values, self.classes, self.task = data.labels, list(data.classes), data.task
        is_suited = self.task in (task, Task())
        if not is_suited and len(self.classes) == 1:  # a single label is a pair of classes
            self.values, self.classes = self.values[:, 0], binary_names(self.classes[0])
            self.task, is_suited = task, True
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
        if not is_suited:
            self.orders = []
        if self.orders:
            lacking = torch.tensor([*self.orders[0], UNKNOWN_CLASS]) == UNKNOWN_CLASS
            hidden = lacking[:-1] if self.values.ndim == 2 else lacking[self.values]
            self.values = self.values.masked_fill(hidden, UNKNOWN_CLASS)

    @cached_property
    def rows(self) -> list[int]:
        """The labelled rows, shuffled."""
        return sample(self.task.is_known(self.values).nonzero().flatten(), None, 0).tolist()

    @cached_property
    def balanced_rows(self) -> list[int]:
        """The labelled rows, taking each class in turn."""
        if self.values.ndim == 2:
            return self.rows
        rows = torch.tensor(self.rows, dtype=torch.long)
        labels, by_class = self.values[rows].sort(stable=True)
        return in_turns(rows[by_class], labels).tolist()

    def losses(self, logits: Tensor, rows: list[int], order: Order) -> Tensor:
        """Each row's cross-entropy."""
        labels, outputs = self.values[rows], torch.tensor(order)

        def at(temperature: float) -> Tensor:
            if labels.ndim == 1:
                softened = logits / temperature
                return functional.cross_entropy(softened, outputs[labels], reduction="none")
            each = functional.softplus((1 - 2 * labels) * logits[:, outputs] / temperature)
            return (each * (labels != UNKNOWN_CLASS)).sum(1)

        return min(map(at, _TEMPERATURES), key=lambda each: float(each.mean()))

    def names_in(self, order: Order) -> list[str]:
        return [name for _, name in sorted(zip(order, self.classes, strict=True))]

    def perfect(self, rows: list[int]) -> LabelScore:
        """The score of a model that is always correct."""
        logits = as_marks(self.values[rows], count := len(self.classes)).float()
        return self.score(logits, rows, tuple(range(count)))

    def any_order(self, logits: Tensor, rows: list[int]) -> Order | None:
        """The best of all possible class orders, or None if there are too few rows to tell."""
        labels, count = self.values[rows], len(self.classes)
        if len(rows) < _ROWS_FOR_ANY_ORDER * count or count > logits.shape[1]:
            return None
        if labels.ndim == 1:
            gains = torch.zeros(count, logits.shape[1]).index_add_(0, labels, logits.softmax(1))
        else:
            signs = (2 * labels - 1) * (labels != UNKNOWN_CLASS)
            gains = signs.T.float() @ (logits - logits.mean(0)).tanh()
        return tuple(linear_sum_assignment(gains.numpy(), maximize=True)[1].tolist())

    def best_order(self, logits: Tensor, rows: list[int], orders: Sequence[Order]) -> Order:
        return min(orders, key=lambda order: float(self.losses(logits, rows, order).mean()))

    def score(self, logits: Tensor, rows: list[int], order: Order) -> LabelScore:
        labels, outputs = self.values[rows], torch.tensor(order)
        if labels.ndim == 1:
            answers, truth = logits.argmax(1), outputs[labels]
            shares = (c.bincount(minlength=logits.shape[1]) / len(rows) for c in (answers, truth))
            return LabelScore(answers == truth, float(torch.dot(*shares)))
        # A rare label may never reach 50%, so each is predicted for as many images as have it.
        logits, known = logits[:, outputs], labels != UNKNOWN_CLASS
        ranks = logits.masked_fill(~known, -torch.inf).argsort(0, descending=True).argsort(0)
        present, sizes = (labels == 1).sum(0), known.sum(0).clamp(min=1)
        chance = float((present.square() / sizes).sum() / present.sum().clamp(min=1))
        return LabelScore((ranks < present)[labels == 1], chance)


def with_own_names(data: Data, names: Sequence[str]) -> Data:
    """Rename classes that are ImageNet's WordNet ids to the names of a model's 1,000 outputs."""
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
