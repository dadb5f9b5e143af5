"""Measuring a repair on images that it did not learn from: swap tests, and real groups."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import in_turns
from xbottleneck.base.statistics import TAIL, Ranking, balanced_rate, corrected, sign_flip_test
from xbottleneck.base.text import key
from xbottleneck.confounds.data_check import DataCheck
from xbottleneck.confounds.groups import LEAST_FOR_WORST, guesser
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.results import ImageHistory, describe_history
from xbottleneck.models.task import UNKNOWN_CLASS, Task, as_marks, columns, has_class, task_of
from xbottleneck.repair.preparation import TESTED, Preparation
from xbottleneck.repair.verdict import (
    NO_BETTER,
    Change,
    RealGroup,
    RealImageResults,
    RepairVerdict,
    Retest,
    judge,
)
from xbottleneck.swaps.augmentation import Swaps, Target

# The training images on which the classifier of cues is fitted.
_GUESSED_FROM = 300
# If a property of the files predicts the class this well, each class has a source of its own.
_SAME_AS_CLASS = 0.98
# The real images on which the classes that are left alone are compared, before and after.
_MOST_SPARED = 600
_GUESSED = "the guessed groups"

# From a batch of the model's inputs to B×2×outputs scores: the original's and the repaired one's.
ScoreBoth = Callable[[Tensor], Tensor]


class HeldOutAnswers(NamedTuple):
    """Both models' outputs for N held-out images that have a label.

    Attributes:
        logits: 2×N×classes, for the original and the repaired model.
        units: N numbers, which the images of one patient or lesion share.
    """

    labels: Tensor
    logits: Tensor
    names: Sequence[str]
    units: Tensor | None = None

    @property
    def task(self) -> Task:
        return task_of(self.labels.ndim == 2)

    @property
    def is_binary(self) -> bool:
        """Whether there are two classes that exclude each other, and so share their groups."""
        return len(self.names) == 2 and not self.task.many_labels

    @property
    def hits(self) -> Tensor:
        """Where each model's predictions equal the labels."""
        return self.task.decide(self.logits) == self.labels

    def is_right(self, class_index: int) -> Tensor:
        """2×N: whether each model is correct in the decision about a class."""
        return torch.atleast_3d(self.hits)[..., self.task.decision_about(class_index)]

    def sides(self, class_index: int) -> tuple[Tensor, Tensor]:
        """N: the images of a class, and those that are known not to be."""
        own = has_class(self.labels, class_index)
        decision = columns(self.labels)[:, self.task.decision_about(class_index)]
        return own, ~own & (decision != UNKNOWN_CLASS)

    def ranking(self, title: str, class_index: int, groups: Tensor) -> Ranking:
        scores, (own, others) = self.logits[..., class_index], self.sides(class_index)
        if not self.task.many_labels:
            rest = self.logits.index_fill(2, torch.tensor(class_index), -torch.inf)
            scores = scores - rest.logsumexp(2)
        return Ranking(title, scores, own, groups.where(own | others, -1))

    @property
    def has_lost_all(self) -> bool:
        """Whether the repaired model is significantly less accurate, and may be only guessing."""
        if self.task.many_labels or not len(self.labels):
            return False
        chance = 1 / len(self.labels.unique())
        before, after = (balanced_rate(one, self.labels, self.units) for one in self.hits)
        return after.low <= chance and after.high < before.low

    def overall(self) -> Change:
        known, total = self.labels != UNKNOWN_CLASS, len(self.names)
        count = sum(bool(has_class(self.labels, at).any()) for at in range(total))
        which = "all classes" if count == total else f"only {count:,} of {total:,} classes"
        before, after = self.hits[:, known].float().mean(1).tolist()
        return Change(f"Accuracy, {which}", before, after, int(known.sum()))


class Grouping(NamedTuple):
    """One way to group the images, for one class. ``values`` maps each title to an N mask."""

    name: str
    class_index: int
    values: dict[str, Tensor]


def _given_groupings(
    given: Mapping[str, pd.Categorical], rows: Tensor, classes: Sequence[int]
) -> list[Grouping]:
    found = []
    for name, values in given.items():
        codes = torch.tensor(values.codes)[rows]
        each = {f"{name} is {value}": codes == at for at, value in enumerate(values.categories)}
        found += [Grouping(f"the groups of {name}", at, each) for at in classes if each]
    return found


def _guessed_groupings(
    job: Preparation, swaps: Swaps, judged: Tensor, classes: list[int]
) -> list[Grouping]:
    """Group the judged images by whether their cues look like those of each class.

    The cues are learned from training images, one class against the rest. An audit's
    `guessed_column` has no training images, so it cross-validates on the images that it groups.
    """

    def embed(rows: Tensor) -> Tensor:
        def read(at: Tensor) -> Tensor:
            return job.reader.embeddings(job.pixels.as_inputs(swaps.alone(rows[at])))

        return job.in_batches("Guessing groups", len(rows), read)

    members = job.marks[job.learned][:, classes].T
    pool = torch.cat([members, torch.ones_like(members[:1])]).byte().argmax(0)
    rows = in_turns(job.learned, pool)[:_GUESSED_FROM]
    features, checked = embed(rows), torch.arange(len(rows)) // len(pool.unique()) % 4 == 0
    # All of a patient's images go to the same side of the split as the first one.
    units = job.request.data.units[rows]
    _, firsts, which = np.unique(units, return_index=True, return_inverse=True)
    checked, models = checked[firsts[which]], {}
    for at, own in zip(classes, job.marks[rows][:, classes].T, strict=True):
        if any(len(own[part].unique()) < 2 for part in (checked, ~checked)):
            continue
        with quiet_fitting():
            model = guesser().fit(features[~checked], own[~checked])
            is_right = torch.from_numpy(model.predict(features[checked])) == own[checked]
            if balanced_rate(is_right, own[checked], units[checked]).low > 0.5:
                models[at] = guesser().fit(features, own)
    features, found = embed(judged) if models else features, []
    for at, model in models.items():
        has, name = torch.from_numpy(model.predict(features)), job.request.classes[at]
        values = {f"the {name} shortcut is present": has, f"the {name} shortcut is absent": ~has}
        found.append(Grouping(_GUESSED, at, values))
    return found


def evidence_of(answers: HeldOutAnswers, groupings: Sequence[Grouping]) -> RealImageResults:
    groups: dict[str, RealGroup] = {}
    across, within = [], []
    for name, at, values in groupings:
        sizes = torch.tensor([[(m & s).sum() for s in answers.sides(at)] for m in values.values()])
        if (sizes >= LEAST_FOR_WORST).sum(0).max() < 2:
            continue  # it has no counter-examples, so the shortcut is correct on nearly every image
        counted, own = torch.full((len(answers.labels),), -1), answers.names[at]
        rest = "other classes" if name == _GUESSED else f"classes other than {own}"
        rest = answers.names[1 - at] if answers.is_binary else rest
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
    """A clause that says that each class has its own source, if the files show that."""
    facts = [c.title for c in check.confounds if c.kind == "file" and c.accuracy >= _SAME_AS_CLASS]
    if not facts:
        return ""
    return f"the {facts[0]} alone tells the class, so each class has a source of its own"


def assess(
    job: Preparation, score: ScoreBoth, swaps: Swaps
) -> tuple[RepairVerdict, list[Change], list[Retest]]:
    """Compare the original and the repaired model on the held-out images."""
    request, classifier, judged = job.request, job.classifier, job.judged
    rows, task = torch.cat([job.tested, judged]).unique(), classifier.task
    scores = torch.zeros(len(job.scores), 2, job.scores.shape[1])
    with job.reader.unrounded():
        scores[rows] = job.read(rows, score)
    job.scores[rows] = scores[rows, 0]
    retests = _retests(job, score, scores)
    changes = [c for t in retests if t.is_removed or t.after.is_shown for c in t.changes]
    same = torch.eq(*task.decide(scores[judged]).unbind(1)).float().mean()
    unchanged = Change("Predictions that are unchanged", 1.0, float(same), len(judged))
    original = BareClassifier(classifier, request.classes)
    history = describe_history(ImageHistory.of(original, request.data.inputs, judged).counts)
    job.notes += [
        f"Accuracy is measured on {len(judged):,} images that the repair did not train on. For the "
        f"original model, they are {history}.",
        "Overall accuracy can fall after a repair, because the shortcut was often right.",
    ]
    judged = judged[task.is_known(job.labels[judged])]
    logits = torch.stack([classifier.as_logits(one) for one in scores[judged].unbind(1)])
    answers = HeldOutAnswers(
        job.labels[judged], logits, request.classes, request.data.units[judged]
    )
    classes = [1] if answers.is_binary else job.repaired
    groupings, doubt = _given_groupings(request.columns, judged, classes), ""
    if not len(judged):
        doubt = "no held-out image has a label"
    elif not groupings and not (doubt := one_source(job.check)):
        groupings = _guessed_groupings(job, swaps, judged, classes)
    real = evidence_of(answers, groupings)
    changes += [*real.changes, *([answers.overall()] if len(judged) else []), unchanged]
    if answers.has_lost_all:
        reason = "It is worse: on real images it no longer does better than guessing."
        return RepairVerdict(NO_BETTER, reason, True), changes, retests
    return judge(retests, real, doubt, request.threshold), changes, retests


def _retests(job: Preparation, score: ScoreBoth, scores: Tensor) -> list[Retest]:
    """Test every cue of the repaired classes again, on held-out images and with loose masks."""
    request, removed = job.request, {(one.cue, one.class_index) for one in job.targets}
    others = [
        Target(at, cue)
        for cue in request.cues
        for at in dict.fromkeys(one.class_index for one in job.targets)
        if cue.has_donor and (job.pixels.has_subject or not cue.needs_subject)
        if (cue, at) not in removed
        if (key(cue.name), "" if at is None else key(request.classes[at])) not in request.allowed
    ]
    pairing, experiment, tests, found = job.pairing(job.tested), job.experiment(), {}, []
    for target in job.targets + others:
        if test := job.test(target, pairing, TESTED):
            tests[target] = test
        elif target in job.targets:
            job.notes.append(f"Too few held-out images have {request.title(target)} to test it.")

    def retest(target: Target) -> Retest:
        before, after = experiment.compare(tests[target], score, scores, target in others)
        return Retest(target.title, before, after, target not in others)

    with progress_bar("Testing the repair", len(tests), job.progress) as bar:
        for one in parallel.shared_map(retest, list(tests)):
            found.append(one)
            bar.advance()
    return found


def harm_to_spared(job: Preparation, score: ScoreBoth) -> RepairVerdict | None:
    """The verdict if a class that was to be left alone is significantly less accurate."""
    names, rows = job.request.classes, torch.cat([job.judged, job.tested, job.learned])
    spared = sorted(job.request.spared.difference(job.repaired))
    rows = torch.tensor(list(dict.fromkeys(rows[job.marks[rows][:, spared].any(1)].tolist())))
    if not len(rows):
        return None
    rows = in_turns(rows, job.marks[rows][:, spared].byte().argmax(1))[:_MOST_SPARED]
    with job.reader.unrounded():
        both = map(job.classifier.task.decide, job.read(rows, score).unbind(1))
    hits = torch.stack([as_marks(one, len(names)) for one in both]).float()
    for at in spared:
        own = job.marks[rows, at]
        (before, after), units = hits[:, own, at], job.request.data.units[rows[own]]
        tail = corrected(2 * TAIL, len(spared))
        if after.sum() < before.sum() and sign_flip_test(after - before, units) < tail:
            reason = (
                f"It is worse: a cue is allowed for {names[at]}, but the accuracy on its "
                f"{len(before):,} images fell from {before.mean():.0%} to {after.mean():.0%}. "
                "Remove fewer cues, or allow none for that class."
            )
            return RepairVerdict(NO_BETTER, reason, True)
    return None
