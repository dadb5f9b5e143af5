"""Whether a repair worked. Real images decide, since it passes the swaps that it trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xbottleneck.base.statistics import Estimate, Ranking, auc_gain, worst_gain
from xbottleneck.base.text import joined
from xbottleneck.confounds.groups import LEAST_FOR_WORST
from xbottleneck.swaps.findings import UNCLEAR, Finding

MENDED, PARTLY, NO_BETTER, CANNOT_TELL = "mended", "partly", "no better", "cannot tell"
HEADINGS = {
    MENDED: "Fixed",
    PARTLY: "Partly fixed",
    NO_BETTER: "No better",
    CANNOT_TELL: "Cannot tell",
}
_MOST_SHOWN = 8
# With fewer mistakes than this in its worst group, the original has met no counter-example, or
# has memorised them all. Any repair then looks worse.
_LEAST_MISTAKES = 5


class RepairVerdict(NamedTuple):
    verdict: str
    reason: str
    is_worse: bool = False


class Change(NamedTuple):
    """One figure from 0 to 1 before and after a repair, and how many cases it rests on."""

    what: str
    before: float
    after: float
    size: int


class Retest(NamedTuple):
    """One swap test, of the original and of the repaired model."""

    title: str
    before: Finding
    after: Finding
    is_removed: bool

    @property
    def changes(self) -> list[Change]:
        old, new, name = self.before, self.after, self.before.class_name or "a small class"
        if old.control_flips is None or new.control_flips is None:
            what = f"Predictions for {name} that change with {self.title}"
            return [Change(what, float(old.flips), float(new.flips), old.images)]
        what, control = (
            f"Images predicted as {name} after getting {self.title} of {name} images",
            "  The control",
        )
        return [
            Change(what, float(old.flips), float(new.flips), old.images),
            Change(control, float(old.control_flips), float(new.control_flips), old.images),
        ]


class RealGroup(NamedTuple):
    """Some of the N judged images.

    Attributes:
        members: An N mask of the images in the group.
        is_right: 2×N: whether the original and the repaired model are correct on each image.
    """

    title: str
    members: Tensor
    is_right: Tensor


class RealImageResults:
    """The changes in accuracy and AUC on real images. The intervals are paired by image.

    Args:
        groups: The groups of images. Any that is too small is left out.
        across: AUCs in which each group counts alike. Moving a threshold does not change them.
        within: AUCs within each value of a column.
        units: N numbers, which the images of one patient or lesion share.
    """

    def __init__(
        self,
        groups: Sequence[RealGroup],
        across: Sequence[Ranking],
        within: Sequence[Ranking],
        units: Tensor | None = None,
    ) -> None:
        self.groups = [one for one in groups if one.members.sum() >= LEAST_FOR_WORST]
        self.changes: list[Change] = []
        if not self.groups:
            return
        units = torch.arange(len(self.groups[0].members)) if units is None else units
        each = [(one.is_right[:, one.members], units[one.members]) for one in self.groups]
        self.accuracies = torch.stack([hits.double().mean(1) for hits, _ in each], 1)
        self.gain, self._sizes = worst_gain(each), [len(own) for _, own in each]
        for at in self.accuracies.amin(0).argsort(stable=True)[:_MOST_SHOWN].tolist():
            what, (before, after) = f"Accuracy on {self.groups[at].title}", self.accuracies[:, at]
            self.changes.append(Change(what, float(before), float(after), self._sizes[at]))
        self.across, self.within = (self._auc_gain(one, units) for one in (across, within))

    def _auc_gain(self, rankings: Sequence[Ranking], units: Tensor) -> Estimate:
        """The gain in the mean AUC. Rankings with the same title are shown and counted as one."""
        by_title: dict[str, list[Ranking]] = {}
        for one in (defined := [one for one in rankings if one.is_defined]):
            by_title.setdefault(one.title, []).append(one)
        for title, own in list(by_title.items())[:_MOST_SHOWN]:
            before, after = torch.stack([one.measured()[0] for one in own]).mean(0).tolist()
            size = int(torch.stack([one.groups >= 0 for one in own]).any(0).sum())
            self.changes.append(Change(title, before, after, size))
        if not defined:
            return Estimate(0, -1, 1)
        shares = [1 / len(by_title) / len(by_title[one.title]) for one in defined]
        return auc_gain(defined, shares, units)

    @property
    def has_room(self) -> bool:
        """Whether the original is wrong often enough in its worst group for a gain to show."""
        worst, at = self.accuracies[0].min(0)
        return round(float((1 - worst) * self._sizes[at])) >= _LEAST_MISTAKES

    @property
    def is_level(self) -> bool:
        """Whether the worst group's gap to the mean of the groups has halved."""
        before, after = self.accuracies.mean(1) - self.accuracies.amin(1)
        return bool(after <= before / 2)

    @property
    def sentence(self) -> str:
        before, after = self.accuracies.amin(1).tolist()
        return (
            f"On real images, the lowest accuracy of any group was {before:.0%} before the repair, "
            f"and is {after:.0%} after it. That is a change of {_points(self.gain)}."
        )


def _points(change: Estimate) -> str:
    return (
        f"{100 * change:+z.0f} points (95% CI {100 * change.low:z.0f} to {100 * change.high:z.0f})"
    )


def _what_swaps_show(retests: Sequence[Retest], threshold: float) -> str:
    def named(own: list[Retest]) -> str:
        each = (f"{one.title} of {one.after.class_name or 'a small class'}" for one in own)
        return joined(list(dict.fromkeys(each)))

    if left := [one for one in retests if one.after.is_shown]:
        return f"It relies on {named(left)}."
    large = [t for t in retests if t.after.verdict == UNCLEAR and t.after.extra_flips > threshold]
    if large := [one for one in large if one.is_removed]:
        most = max(one.after.extra_flips for one in large)
        return (
            f"It may still rely on {named(large)}, which flips up to {most:.0%} more images than "
            "the control. Too few images were tested to be sure. Fine-tuning (finetune=True or "
            "--finetune) may remove more of it."
        )
    return "The repeated tests do not show that it still relies on a shortcut."


def judge(
    retests: Sequence[Retest], real: RealImageResults, doubt: str, threshold: float
) -> RepairVerdict:
    """The verdict. If the groups hold no real counter-examples, ``doubt`` says why."""
    left = [one for one in retests if one.after.is_shown]
    swaps = _what_swaps_show(retests, threshold)
    if doubt or not (real.groups and real.has_room):
        return _unconfirmed(retests, swaps, doubt)
    if real.gain.high < 0:
        return RepairVerdict(NO_BETTER, f"It is worse. {real.sentence}", True)
    auc = f"The AUC across the groups changed by {_points(real.across)}"
    if real.across <= 0:
        is_worse = real.across.high < 0 and real.gain <= 0
        so = "it is worse" if is_worse else "moving the threshold would do as well"
        return RepairVerdict(NO_BETTER, f"{real.sentence} {auc}, so {so}.", is_worse)
    if real.gain.low <= 0:
        if real.gain.high < threshold:
            return RepairVerdict(NO_BETTER, f"{real.sentence} {swaps}")
        more = "That may be chance: hold out more images of the worst group to settle it."
        return RepairVerdict(CANNOT_TELL, f"{real.sentence} {more} {swaps}")
    if real.across.low <= 0:
        more = "so it may only have moved the threshold. More held-out images would settle it."
        return RepairVerdict(CANNOT_TELL, f"{real.sentence} {auc}, {more} {swaps}")
    faults = [swaps] * bool(left)
    faults += ["That is still far below the other groups."] * (not real.is_level)
    faults += ["Within the groups, the AUC fell."] * (real.within.high < 0)
    return RepairVerdict(
        PARTLY if faults else MENDED, " ".join([real.sentence, *(faults or [swaps])])
    )


def _unconfirmed(retests: Sequence[Retest], swaps: str, doubt: str) -> RepairVerdict:
    """Swaps alone can show that a repair failed, but not that it worked."""
    removed = [one for one in retests if one.is_removed]
    before = sum(one.before.extra_flips for one in removed)
    after = sum(one.after.extra_flips for one in removed)
    if any(one.after.is_shown for one in removed) and after > before / 2:
        return RepairVerdict(NO_BETTER, f"{swaps} Try finetune=True, or remove more cues together.")
    doubt = doubt or "the original is wrong on too few held-out images whose cue is unusual"
    return RepairVerdict(
        CANNOT_TELL,
        f"{swaps} But no real image can confirm it: {doubt}. To settle it, collect new images of "
        "each class that have another class's cue, for instance from its source. Add them to the "
        "test split, and name the column that identifies them with by= or --by.",
    )
