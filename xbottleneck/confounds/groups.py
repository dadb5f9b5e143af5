"""Accuracy for each class within groups of images: the user's own, or guessed from backgrounds."""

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
from xbottleneck.models.task import UNKNOWN_CLASS
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.subject import without_subject

ByLike: TypeAlias = str | Iterable[str] | Mapping[str, Sequence[Any]] | None

GUESSED, MISSING = "background (guessed)", "empty or NA"
# The first so many images show whether backgrounds tell the class. If they do, more are guessed.
_GUESSED, _FOLDS, _LEAST_RIGHT = (120, 600), 5, 0.6
# A column of numbers with more values is cut into quarters.
_MOST_NUMBERS = 12
# A smaller group is the worst only if there are no others.
LEAST_FOR_WORST = 10
_MOST_SHOWN = 12


class Group(NamedTuple):
    """The images of one class that have one value of a column.

    Attributes:
        accuracy: With the ``low`` and ``high`` ends of its 95% interval.
        rows: In the data, and
        mistakes: those of them that the model gets wrong.
        is_held_out: Whether those leave out the images that the model may have been trained on.
        behind: The least by which its accuracy is under that of its class's other images. The
            confidence is corrected for the number of groups.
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
        return printable(
            f"{self.class_name} where {self.by} is {self.value}: {self.accuracy:.0%} of "
            f"{images} are right ({self.accuracy.span})"
        )


class Groups(list[Group]):
    """Every `Group`, the least accurate first."""

    @property
    def worst(self) -> Group | None:
        """Among those with ten images or more, if there are any."""
        large = [one for one in self if len(one.rows) >= LEAST_FOR_WORST]
        return min(large or self, key=lambda one: one.accuracy, default=None)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, pd.Categorical],
        answers: "Answers",
        rows: Tensor,
        held_out: Tensor,
    ) -> Self:
        """Each group is measured on its ``held_out`` rows if it has enough, and else on all."""
        found = []
        for by, values in columns.items():
            whole, apart = (_members(values, answers, own) for own in (rows, held_out))
            for name in whole:
                is_held_out = name in apart and len(apart[name][0]) >= LEAST_FOR_WORST
                found.append((by, name, is_held_out, apart if is_held_out else whole))
        tail, groups = corrected(2 * TAIL, len(found)), []
        for by, (value, index), is_held_out, members in found:
            own, right = members[value, index]
            accuracy, mistakes = rate(right, units=answers.units[own]), own[~right].tolist()
            is_large = len(own) >= LEAST_FOR_WORST
            behind = _behind((value, index), members, answers.units, tail) if is_large else 0.0
            names = by, value, answers.classes[index]
            groups.append(Group(*names, accuracy, own.tolist(), mistakes, is_held_out, behind))
        return cls(sorted(groups, key=lambda one: one.accuracy))

    @classmethod
    def from_config(cls, config: Iterable[dict[str, Any]]) -> Self:
        def group(interval: list[float], accuracy: float, **rest: Any) -> Group:
            return Group(accuracy=Estimate(accuracy, *interval, len(rest["rows"])), **rest)  # type: ignore[call-arg,arg-type]

        return cls(group(**one) for one in config)

    def table(self) -> list[list[str]]:
        """With its header first. Small groups are left out if there are many."""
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
        return [["by", "value", "class", "images", "right", "95% interval"], *rows]

    def __repr__(self) -> str:
        if not self:
            return "No groups."
        more = and_more(len(self) - _MOST_SHOWN, "groups")
        return f"The worst group is {self.worst}.\n{table_text(self.table(), {3, 4})}{more}"


class Answers(NamedTuple):
    """For every row of the data: its label, the model's decision and its unit."""

    labels: Tensor
    decisions: Tensor
    units: Tensor
    classes: Sequence[str]


# For each value and class: its rows, and whether the model is right on each.
_Members = dict[tuple[str, int], tuple[Tensor, Tensor]]


def _members(values: pd.Categorical, answers: Answers, rows: Tensor) -> _Members:
    """With many labels, a class's images are those that have that label."""
    labels, decisions = answers.labels, answers.decisions
    if labels.ndim == 2:
        positions, classes = (labels[rows] == 1).nonzero(as_tuple=True)
        rows = rows[positions]
        is_right = decisions[rows, classes] == 1
    else:
        rows = rows[labels[rows] != UNKNOWN_CLASS]
        classes, is_right = labels[rows], decisions[rows] == labels[rows]
    table = pd.DataFrame({"value": values[rows.numpy()], "class": classes.numpy()})
    each: Any = table.groupby(["value", "class"], observed=True).indices
    return {(str(value), index): (rows[at], is_right[at]) for (value, index), at in each.items()}


def _behind(name: tuple[str, int], members: _Members, units: Tensor, tail: float) -> float:
    """Beside the rest of its class; or beside all other images, if its class has too few others."""
    others = {one: own for one, own in members.items() if one != name}
    peers = [own for (_, index), own in others.items() if index == name[1]]
    peers = peers if sum(len(own) for own, _ in peers) >= LEAST_FOR_WORST else [*others.values()]
    if not peers:
        return 0.0
    rest, own = (
        (float(right.double().mean()), effective_size(right, units[rows]))
        for rows, right in (map(torch.cat, zip(*peers, strict=True)), members[name])
    )
    return max(gap_bounds(rest, own, tail)[0], 0.0)


def named_columns(by: ByLike, data: Data) -> dict[str, pd.Categorical]:
    """What ``by=`` gives: columns of the data's table, or the user's own values for every row."""
    if isinstance(by, Mapping):
        found = {str(name): pd.Categorical(np.asarray(values)) for name, values in by.items()}
        if odd := [name for name, values in found.items() if len(values) != len(data)]:
            raise UsageError(
                f"by[{quote(odd[0])}] must have {len(data):,} values, one for each image."
            )
    else:
        known, found = {key(name): name for name in data.columns}, {}
        for name in by if isinstance(by, Iterable) and not isinstance(by, str) else [by] * bool(by):
            if key(name) not in known:
                has = (
                    f"choose from {quote_all(data.columns)}" if known else "it has no table of them"
                )
                raise UsageError(
                    f"by names the column {quote(name)}, which the data lacks; {has}."
                    f"{suggest(name, list(data.columns))}"
                )
            found[known[key(name)]] = data.columns[known[key(name)]]
    return {name: _as_groups(values) for name, values in found.items()}


def _as_groups(values: pd.Categorical) -> pd.Categorical:
    """Many numbers are cut into quarters. Any other cell keeps its text, so no image is lost."""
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
    """With NaN for what is unknown; None if any value is not a number."""
    numbers = [as_number(str(text)) for text in values.categories]
    return None if None in numbers else np.array([*numbers, np.nan])[values.codes]


def guesser() -> Any:
    """A classifier of what a few hundred images' features look like."""
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.01, class_weight="balanced"))


def guessed_column(
    pixels: Pixels,
    embed: Callable[[Tensor], Tensor],
    rows: Tensor,
    labels: Tensor,
    decisions: Tensor,
) -> dict[str, pd.Categorical]:
    """Whether each image's background is that of its class; nothing if backgrounds tell no class.

    What a class's background looks like is learnt from the images that the model gives to that
    class. So it can be learnt from a test set too, where the labels do not follow the background.

    Args:
        embed: From the model's inputs to its features.
        rows: Shuffled.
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
        if found.low <= 1 / len(answers.unique()) or found < _LEAST_RIGHT:
            return {}
    rows = rows[used]
    codes = torch.full((len(labels),), -1).index_copy(0, rows, (guesses != labels[rows]).long())
    return {GUESSED: pd.Categorical.from_codes(codes.numpy(), pd.Index(["usual", "unusual"]))}
