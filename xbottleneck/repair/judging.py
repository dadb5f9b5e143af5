"""Measuring a repair on images that it did not learn from: swap tests, and real groups."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import in_turns
from xbottleneck.base.statistics import Ranking, balanced_rate
from xbottleneck.confounds.data_check import DataCheck
from xbottleneck.confounds.groups import LEAST_FOR_WORST, guesser
from xbottleneck.models.task import UNKNOWN_CLASS, has_class, task_of
from xbottleneck.repair.verdict import Change, RealGroup, RealImageResults

# The training images from which it is learnt what each class's cues look like.
_GUESSED_FROM = 300
# A fact of the files that predicts the class so well leaves no image from another source.
_SAME_AS_CLASS = 0.98


class HeldOutAnswers(NamedTuple):
    """About N held-out images that have a label.

    Attributes:
        logits: 2×N×classes, of the original and of the repaired model.
        units: N numbers, which the images of one patient or lesion share.
    """

    labels: Tensor
    logits: Tensor
    names: Sequence[str]
    units: Tensor | None = None

    @property
    def decisions(self) -> Tensor:
        return task_of(self.labels.ndim == 2).decide(self.logits)

    def is_right(self, class_index: int) -> Tensor:
        """2×N. With many labels, about that one."""
        hits = self.decisions == self.labels
        return hits[..., class_index] if self.labels.ndim == 2 else hits

    def sides(self, class_index: int) -> tuple[Tensor, Tensor]:
        """N: the images of a class, and those that are known not to be."""
        own = has_class(self.labels, class_index)
        return own, ~own if self.labels.ndim == 1 else self.labels[:, class_index] == 0

    def ranking(self, title: str, class_index: int, groups: Tensor) -> Ranking:
        scores, (own, others) = self.logits[..., class_index], self.sides(class_index)
        if self.labels.ndim == 1:
            rest = self.logits.index_fill(2, torch.tensor(class_index), -torch.inf)
            scores = scores - rest.logsumexp(2)
        return Ranking(title, scores, own, groups.where(own | others, -1))

    @property
    def has_lost_all(self) -> bool:
        """Whether the repaired model is surely less accurate, and may be only guessing."""
        if self.labels.ndim == 2 or not len(self.labels):
            return False
        chance = 1 / len(self.labels.unique())
        hits = self.decisions == self.labels
        before, after = (balanced_rate(one, self.labels, self.units) for one in hits)
        return after.low <= chance and after.high < before.low

    def overall(self) -> Change:
        known, total = self.labels != UNKNOWN_CLASS, len(self.names)
        count = sum(bool(has_class(self.labels, at).any()) for at in range(total))
        which = "all classes" if count == total else f"only {count:,} of {total:,} classes"
        before, after = (self.decisions == self.labels)[:, known].float().mean(1).tolist()
        return Change(f"Accuracy, {which}", before, after, int(known.sum()))


class Grouping(NamedTuple):
    """A way to part the images, for one class: each value's title, and its N members."""

    name: str
    class_index: int
    values: dict[str, Tensor]


def given_columns(
    columns: Mapping[str, pd.Categorical], rows: Tensor, classes: Sequence[int]
) -> list[Grouping]:
    found = []
    for name, values in columns.items():
        codes = torch.tensor(values.codes)[rows]
        each = {f"{name} is {value}": codes == at for at, value in enumerate(values.categories)}
        found += [Grouping(f"the groups of {name}", at, each) for at in classes if each]
    return found


def guessed_columns(
    embed: Callable[[Tensor], Tensor],
    learnt: Tensor,
    judged: Tensor,
    labels: Tensor,
    names: Mapping[int, str],
    units: Tensor,
) -> list[Grouping]:
    """Whether each judged image has the cues of a class, if those can be told from others'.

    Args:
        embed: From rows to the features of their cues alone.
        labels: Of every row of the data.
        names: Of the classes that are repaired.
        units: Of every row of the data.
    """
    members = torch.stack([has_class(labels[learnt], at) for at in names])
    pool = torch.cat([members, torch.ones_like(members[:1])]).byte().argmax(0)
    rows = in_turns(learnt, pool)[:_GUESSED_FROM]
    features, checked = embed(rows), torch.arange(len(rows)) // len(pool.unique()) % 4 == 0
    # A patient's images are all fitted or all checked, as the first of them is.
    _, firsts, which = np.unique(units[rows], return_index=True, return_inverse=True)
    checked, models = checked[firsts[which]], {}
    for at in names:
        own = has_class(labels[rows], at)
        if any(len(own[part].unique()) < 2 for part in (checked, ~checked)):
            continue
        with quiet_fitting():
            model = guesser().fit(features[~checked], own[~checked])
            is_right = torch.from_numpy(model.predict(features[checked])) == own[checked]
            if balanced_rate(is_right, own[checked], units[rows][checked]).low > 0.5:
                models[at] = guesser().fit(features, own)
    features, found = embed(judged) if models else features, []
    for at, model in models.items():
        has = torch.from_numpy(model.predict(features))
        values = {f"the cue is like {names[at]}'s": has, f"the cue is unlike {names[at]}'s": ~has}
        found.append(Grouping("the guessed groups", at, values))
    return found


def evidence_of(answers: HeldOutAnswers, columns: Sequence[Grouping]) -> RealImageResults:
    groups: dict[str, RealGroup] = {}
    across, within, is_pair = [], [], len(answers.names) == 2 and answers.labels.ndim == 1
    for name, at, values in columns:
        sizes = torch.tensor([[(m & s).sum() for s in answers.sides(at)] for m in values.values()])
        if (sizes >= LEAST_FOR_WORST).sum(0).max() < 2:
            continue  # it has no counter-examples, and the shortcut is right on all the rest
        counted, own = torch.full((len(answers.labels),), -1), answers.names[at]
        rest = answers.names[1 - at] if is_pair else f"other than {own}"
        for number, (value, members) in enumerate(values.items()):
            sides = [members & side for side in answers.sides(at)]
            for who, side in zip((own, rest), sides, strict=True):
                title = f"{who} where {value}"
                groups[title] = RealGroup(title, side, answers.is_right(at))
                counted[side] = number if side.sum() >= LEAST_FOR_WORST else -1
            if min(side.sum() for side in sides) >= LEAST_FOR_WORST // 2:
                within.append(answers.ranking(f"AUC where {value}", at, members.long() - 1))
        across.append(answers.ranking(f"AUC across {name}", at, counted))
    return RealImageResults(list(groups.values()), across, within, answers.units)


def one_source(check: DataCheck) -> str:
    """Why guessed groups can hold no counter-example, if the files show that."""
    facts = [c.title for c in check.confounds if c.kind == "file" and c.accuracy >= _SAME_AS_CLASS]
    if not facts:
        return ""
    return f"the {facts[0]} alone tells the class, so each class has a source of its own"
