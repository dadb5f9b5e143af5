"""Accuracy for each class within groups, named by the user or guessed from backgrounds."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import in_turns
from xbottleneck.base.statistics import (
    TAIL,
    Estimate,
    balanced_rate,
    corrected,
    effective_size,
    gap_bounds,
    rate,
)
from xbottleneck.base.text import (
    and_more,
    as_number,
    key,
    printable,
    quote,
    quote_all,
    suggest,
    table_text,
)
from xbottleneck.data.dataset import Data
from xbottleneck.models.task import UNKNOWN_CLASS, has_class
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.subject import without_subject

ByLike: TypeAlias = str | Iterable[str] | Mapping[str, Sequence[Any]] | None

GUESSED, MISSING = "background (guessed)", "empty or NA"
# A first sample shows whether backgrounds predict the class. If they do, a larger one is used.
_GUESSED, _FOLDS, _LEAST_ACCURACY = (120, 600), 5, 0.6
# A numeric column with more distinct values is cut into quartiles.
_MOST_NUMBERS = 12
# A smaller group counts as the worst only if every group is that small.
LEAST_FOR_WORST = 10
_MOST_SHOWN = 12


def interval_text(rate: Estimate) -> str:
    return f"95% CI {100 * rate.low:z.0f} to {100 * rate.high:z.0f}"


class Answers(NamedTuple):
    """The label, the model's prediction and the unit of every row of the data."""

    labels: Tensor
    decisions: Tensor
    units: Tensor
    classes: Sequence[str]


class Group(NamedTuple):
    """The images of one class that have one value of a column.

    Attributes:
        accuracy: A float with the ``low`` and ``high`` ends of its 95% interval.
        rows: The group's rows in the data.
        mistakes: The rows that the model predicts incorrectly.
        is_held_out: Whether the rows exclude every image that may have been in the training set.
        behind: A lower bound on the gap to the accuracy of the class's other images. It is
            corrected for the number of groups.
    """

    by: str
    value: str
    class_name: str
    accuracy: Estimate
    rows: list[int]
    mistakes: list[int]
    is_held_out: bool = False
    behind: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        interval = [self.accuracy.low, self.accuracy.high]
        return self._asdict() | {"accuracy": float(self.accuracy), "interval": interval}

    def __repr__(self) -> str:
        images = f"{len(self.rows):,}{' held-out' * self.is_held_out} images"
        which = f"where {self.by} is {self.value}"
        if self.by == GUESSED:
            which = f"with {'an' if self.value == 'unusual' else 'a'} {self.value} background"
            which += " (guessed)"
        return printable(
            f"{self.class_name} {which}: accuracy {self.accuracy:.0%} "
            f"({interval_text(self.accuracy)}) on {images}"
        )


class Groups(list[Group]):
    """Every `Group`, the least accurate first."""

    @property
    def worst(self) -> Group | None:
        """The least accurate group. Groups of under ten images count only if all are so small."""
        large = [one for one in self if len(one.rows) >= LEAST_FOR_WORST]
        return min(large or self, key=lambda one: one.accuracy, default=None)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, pd.Categorical],
        answers: Answers,
        rows: Tensor,
        held_out: Tensor,
    ) -> Self:
        """Measure each group on its ``held_out`` rows, or on all its rows if those are too few."""
        found = []
        for by, values in columns.items():
            whole, apart = (_members(values, answers, own) for own in (rows, held_out))
            for name in whole:
                is_held_out = name in apart and len(apart[name][0]) >= LEAST_FOR_WORST
                found.append((by, name, is_held_out, apart if is_held_out else whole))
        tail, groups = corrected(2 * TAIL, len(found)), []
        for by, (value, index), is_held_out, members in found:
            own, correct = members[value, index]
            accuracy, mistakes = rate(correct, units=answers.units[own]), own[~correct].tolist()
            is_large = len(own) >= LEAST_FOR_WORST
            behind = _behind((value, index), members, answers.units, tail) if is_large else 0.0
            names = by, value, answers.classes[index]
            groups.append(Group(*names, accuracy, own.tolist(), mistakes, is_held_out, behind))
        return cls(sorted(groups, key=lambda one: one.accuracy))

    @classmethod
    def from_config(cls, config: Iterable[dict[str, Any]]) -> Self:
        def group(interval: list[float], accuracy: float, **rest: Any) -> Group:
            low, high = interval
            return Group(accuracy=Estimate(accuracy, low, high, len(rest["rows"])), **rest)

        return cls(group(**one) for one in config)

    def table(self) -> list[list[str]]:
        """The rows of a table, header first. Small groups are left out if there are many."""
        shown = sorted(self, key=lambda one: len(one.rows) < LEAST_FOR_WORST)[:_MOST_SHOWN]
        rows = [
            [
                *map(printable, one[:3]),
                f"{len(one.rows):,}{' held out' * one.is_held_out}",
                f"{one.accuracy:.0%}",
                one.accuracy.span,
            ]
            for one in shown
        ]
        return [["by", "value", "class", "images", "accuracy", "95% CI"], *rows]

    def __repr__(self) -> str:
        if not self:
            return "No groups."
        more = and_more(len(self) - _MOST_SHOWN, "groups")
        return f"The worst group is {self.worst}.\n{table_text(self.table(), {3, 4})}{more}"


# For each value and class: its rows, and whether each is predicted correctly.
_Members = dict[tuple[str, int], tuple[Tensor, Tensor]]


def _members(values: pd.Categorical, answers: Answers, rows: Tensor) -> _Members:
    """In a multi-label task, a class's images are those that have that label."""
    if answers.labels.ndim == 2:
        positions, classes = (answers.labels[rows] == 1).nonzero(as_tuple=True)
        rows = rows[positions]
    else:
        rows = rows[answers.labels[rows] != UNKNOWN_CLASS]
        classes = answers.labels[rows]
    is_correct = has_class(answers.decisions[rows], classes)
    table = pd.DataFrame({"value": values[rows.numpy()], "class": classes.numpy()})
    each: Any = table.groupby(["value", "class"], observed=True).indices
    return {(str(value), index): (rows[at], is_correct[at]) for (value, index), at in each.items()}


def _behind(name: tuple[str, int], members: _Members, units: Tensor, tail: float) -> float:
    """`Group.behind`. If the class has too few other images, all other images are used instead."""
    others = {one: own for one, own in members.items() if one != name}
    peers = [own for (_, index), own in others.items() if index == name[1]]
    peers = peers if sum(len(own) for own, _ in peers) >= LEAST_FOR_WORST else [*others.values()]
    if not peers:
        return 0.0
    rest, own = (
        (float(correct.double().mean()), effective_size(correct, units[rows]))
        for rows, correct in (map(torch.cat, zip(*peers, strict=True)), members[name])
    )
    return max(gap_bounds(rest, own, tail)[0], 0.0)


def named_columns(by: ByLike, data: Data) -> dict[str, pd.Categorical]:
    """The columns that ``by=`` names in the data's table, or supplies as values for every row."""
    if isinstance(by, Mapping):
        found = {str(name): pd.Categorical(np.asarray(values)) for name, values in by.items()}
        if odd := [name for name, values in found.items() if len(values) != len(data)]:
            raise UsageError(f"by[{quote(odd[0])}] must have {len(data):,} values, one per image.")
    else:
        known, found = {key(name): name for name in data.columns}, {}
        for name in by if isinstance(by, Iterable) and not isinstance(by, str) else [by] * bool(by):
            if key(name) not in known:
                has = f"choose from {quote_all(data.columns)}" if known else "it has no columns"
                raise UsageError(
                    f"by names the column {quote(name)}, which the data lacks; {has}."
                    f"{suggest(name, list(data.columns))}"
                )
            found[known[key(name)]] = data.columns[known[key(name)]]
    return {name: _as_groups(values) for name, values in found.items()}


def _as_groups(values: pd.Categorical) -> pd.Categorical:
    """Cut many numbers into quartiles. Any other cell keeps its text, so no image is lost."""
    texts = [*map(str, values.categories), MISSING]
    cells, numbers = (
        pd.Series(own, dtype=kind).iloc[values.codes].reset_index(drop=True)
        for own, kind in ((texts, object), (list(map(as_number, texts)), float))
    )
    if numbers.nunique() > _MOST_NUMBERS:
        quarters = pd.qcut(numbers.dropna(), 4, duplicates="drop")
        cells[quarters.index] = [f"up to {span.right:g}" for span in quarters]
    return pd.Categorical(cells)


def as_numbers(values: pd.Categorical) -> np.ndarray | None:
    """The values as numbers, with NaN for unknown ones. None if any value is not a number."""
    numbers = [as_number(str(text)) for text in values.categories]
    return None if None in numbers else np.array([*numbers, np.nan])[values.codes]


def guesser() -> Any:
    """A strongly regularised linear classifier, for the features of a few hundred images."""
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.01, class_weight="balanced"))


def guessed_column(
    pixels: Pixels,
    embed: Callable[[Tensor], Tensor],
    rows: Tensor,
    labels: Tensor,
    decisions: Tensor,
) -> dict[str, pd.Categorical]:
    """A column that says whether each image's background is usual for its class.

    The result is empty if backgrounds do not predict the class. The background classifier learns
    from the model's predictions rather than the labels. It therefore also works on a test set
    whose labels are independent of the background.

    Args:
        embed: Maps the model's inputs to its features.
        rows: The rows to use, shuffled.
    """
    if not len(rows := rows[labels[rows] != UNKNOWN_CLASS]):
        return {}
    rows = in_turns(rows, labels[rows])[: _GUESSED[-1]]
    features = [torch.zeros(0)]
    for start, end in itertools.pairwise((0, *_GUESSED)):
        sizes = decisions[rows[:end]].bincount(minlength=int(labels.max()) + 1)
        used = (sizes[decisions[rows[:end]]] >= _FOLDS) & (sizes[labels[rows[:end]]] >= _FOLDS)
        answers = decisions[rows[:end][used]]
        if (answers.bincount() >= _FOLDS).sum() < 2:
            return {}
        features += [
            embed(pixels.as_inputs(without_subject(pixels.images(part), pixels.masks(part))))
            for part in rows[start:end].split(pixels.batch_size)
            if len(part)
        ]
        with quiet_fitting():
            x, folds = torch.cat(features)[used].numpy(), StratifiedKFold(_FOLDS)
            guesses = torch.from_numpy(cross_val_predict(guesser(), x, answers.numpy(), cv=folds))
        # If most guesses were wrong, "unusual" would mean nothing.
        found = balanced_rate(guesses == answers, answers, is_cross_validated=True)
        if found.low <= 1 / len(answers.unique()) or found < _LEAST_ACCURACY:
            return {}
    rows = rows[used]
    codes = torch.full((len(labels),), -1).index_copy(0, rows, (guesses != labels[rows]).long())
    return {GUESSED: pd.Categorical.from_codes(codes.numpy(), pd.Index(["usual", "unusual"]))}
