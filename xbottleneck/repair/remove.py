"""One repair from start to end: what to remove, learning from its swaps, and judging the result."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import in_turns, seeded
from xbottleneck.base.statistics import TAIL, corrected, sign_flip_test
from xbottleneck.base.text import joined, key, quote_all
from xbottleneck.confounds.data_check import checked_data
from xbottleneck.data.alignment import check_names, match_labels
from xbottleneck.data.inputs import digest
from xbottleneck.evaluation.results import ImageHistory, describe_history, with_rows
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import copy_of
from xbottleneck.models.task import UNKNOWN_CLASS, as_marks
from xbottleneck.patterns.cells import CellReader
from xbottleneck.repair import judging, lessons
from xbottleneck.repair.finetuning import SwappedBatches, finetune
from xbottleneck.repair.last_layer import LastLayer
from xbottleneck.repair.model import Repaired
from xbottleneck.repair.request import RepairRequest
from xbottleneck.repair.verdict import NO_BETTER, Change, RepairVerdict, Retest, judge
from xbottleneck.swaps.augmentation import PatternLocator, Swaps, Target
from xbottleneck.swaps.cue import WHOLE_REGION
from xbottleneck.swaps.experiment import LEAST_DONORS, Experiment, Pairing, Test
from xbottleneck.swaps.findings import NO_SIGN
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.sparing import Sparing
from xbottleneck.training.settings import Settings

if TYPE_CHECKING:
    from xbottleneck.auditing.audit import Audit

# The images on which the model's answers are compared with the labels' names.
_NAMES_CHECKED_ON = 200
# The images that the last layer learns from; more if there are many classes.
_MOST_LEARNT, _A_CLASS = 2000, 10
# Images as they are keep what a swap damages, but teach the cue again. So together they count as
# only a few swaps, unless known groups balance them.
_MOST_REAL, _REAL_WORTH = 512, 150
# The real images on which the classes that are left alone are compared, before and after.
_MOST_SPARED = 600
# From a batch of the model's inputs to B×2×outputs scores: the original's and the repaired one's.
ScoreBoth = Callable[[Tensor], Tensor]


class Removal:
    """Make it once the classifier, a copy of the audited one, is on its device.

    Args:
        settings: Those of fine-tuning, or None for the last layer.
    """

    def __init__(
        self,
        audit: Audit,
        classifier: FrozenClassifier,
        request: RepairRequest,
        seed: int,
        progress: bool,
        settings: Settings | None = None,
    ) -> None:
        self._audit, self._request, self._seed, self._progress = audit, request, seed, progress
        self._data = data = request.data
        self._task, self._targets = audit.task, request.targets
        labels, notes = match_labels(data, audit.classes, audit.task)
        if self._task.is_known(data.labels).any() and not self._task.is_known(labels).any():
            raise DataError(f"None of the data's labels is a class of the model. {' '.join(notes)}")
        self._notes = notes
        count, self._labels = 2 * len(data), labels.long()
        self._reader = CellReader(classifier, data.inputs, count, audit.dictionary.mean)
        # The original's, where they are known.
        self._scores = torch.full((len(data), self._reader.outputs), torch.nan)
        rows = data.inputs.available()
        self._score(rows[~(labels[rows] != UNKNOWN_CLASS).reshape(len(rows), -1).all(1)])
        decisions = self._task.decide(self._scores)
        self._classes = self._labels.where(self._labels != UNKNOWN_CLASS, decisions)
        self._cells = lessons.cells_of(self._classes, request.columns.values())
        self._check = audit.data if request.is_audited else checked_data(data, [], seed, progress)
        parts = lessons.parts_of(
            data, self._classes, self._cells, self._check, self._repaired_classes, seed
        )
        self._settings, most = settings, max(_MOST_LEARNT, _A_CLASS * len(audit.classes))
        learnt = parts.learnt if settings else parts.learnt[:most]
        self._parts = parts._replace(learnt=learnt)
        some = learnt[:_NAMES_CHECKED_ON]
        check_names(audit.classes, self._labels[some], self._task.decide(self._score(some)))
        self._pixels = Pixels(self._reader, self._reader.scores, learnt)
        takes_masks = any(cue.takes_masks for cue in request.cues)
        where = request.subject, data, rows, audit.results.subject == "auto"
        notes = self._pixels.find_subject(*where) if takes_masks else []
        for cue in (one.cue for one in self._targets if one.cue and one.cue.needs_subject):
            if not self._pixels.has_subject:
                raise UsageError(f"The {cue.name} cannot be swapped with no subject. {notes[0]}")
        self._regions = PatternLocator(self._reader, audit.dictionary, self._pixels, self._targets)

    @property
    def _repaired_classes(self) -> list[int]:
        return sorted({at for one in self._targets for at in self._classes_of(one.class_index)})

    @property
    def _spared(self) -> set[int]:
        return {at for one in self._request.spared for at in self._classes_of(one)}

    def _classes_of(self, class_index: int | None) -> list[int]:
        if class_index is not None:
            return [class_index]
        record = self._audit.record
        sizes = as_marks(record.classes[record.rows], len(self._audit.classes)).sum(0)
        return ((sizes > 0) & (sizes < LEAST_DONORS)).nonzero()[:, 0].tolist()

    def _score(self, rows: Tensor) -> Tensor:
        """The original's scores, each worked out once."""
        missing = rows[self._scores[rows, 0].isnan()]
        if len(missing):
            self._scores[missing] = self._read(missing, self._reader.scores)
        return self._scores[rows]

    def _read(self, rows: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        title = "Reading images" if self._progress else None
        return torch.cat(list(self._reader.each(rows, lambda _, x: work(x), title)))

    def _in_batches(self, title: str, count: int, work: Callable[[Tensor], Tensor]) -> Tensor:
        """``work(positions)``. Each batch has a seed of its own, as a cue may draw at random."""

        def run(at: Tensor) -> Tensor:
            with seeded((self._seed + int(at[0])) % 2**32):
                return work(at)

        found = []
        with progress_bar(title, count, self._progress) as bar:
            for part in parallel.shared_map(
                run, torch.arange(count).split(self._pixels.batch_size)
            ):
                found.append(part)
                bar.advance(len(part))
        return torch.cat(found)

    def swaps(self) -> Swaps:
        pools = lessons.pools_of(self._parts.learnt, self._classes, self._repaired_classes)
        if not self._spared:
            return Swaps(self._targets, self._pixels, self._regions, pools)
        repaired: dict[str, set[int]] = defaultdict(set)
        for one in self._targets:
            repaired[one.cue_name].update(self._classes_of(one.class_index))
        count = len(self._audit.classes)
        sparing = Sparing(as_marks(self._classes, count), self._spared, repaired, pools)

        def classify(x: Tensor) -> Tensor:
            scores = torch.cat(list(map(self._reader.scores, x.split(self._reader.batch_size))))
            return as_marks(self._task.decide(scores), count)

        return Swaps(self._targets, self._pixels, self._regions, sparing.pools, sparing, classify)

    def _test(self, target: Target, pairing: Pairing, most: int | None = None) -> Test | None:
        """None if the images are too few."""
        at, cue = target.class_index, target.cue or WHOLE_REGION
        if at is None:
            pairs = pairing.together(self._classes_of(at))
            return Test(cue, at, pairs).only(slice(most)) if len(pairs.hosts) > 1 else None
        donors = pairing.members(at)[: 2 * lessons.TESTED]
        if target.patterns and len(donors):
            donors = donors[self._regions.in_rows(donors, target.patterns).any((1, 2))]
        if not len(donors):
            return None
        self._score(donors[:LEAST_DONORS])
        pairs = pairing.towards(at, donors) if cue.has_donor else pairing.unpaired(at, donors)
        pairs = pairs.only(slice(most))
        if len(pairs.hosts) < 2:
            return None
        regions = self._regions.in_rows(pairs.donors, target.patterns) if target.patterns else None
        return Test(cue, at, pairs, regions, can_accuse=False)

    def _experiment(self, tests: Iterable[Test]) -> Experiment:
        for test in tests:
            self._score(torch.cat([test.pairs.hosts, test.pairs.donors]).unique())
        audit, classifier = self._audit, self._reader.classifier
        threshold = audit.results.threshold
        return Experiment(
            self._pixels,
            self._scores,
            classifier,
            audit.classes,
            threshold,
            self._seed,
            self._data.units,
        )

    def _title(self, target: Target) -> str:
        at = target.class_index
        return f"{target.title} of {'the small classes' if at is None else self._audit.classes[at]}"

    def _drop_unused(self) -> None:
        """Refitting changes decisions even if there is nothing to mend, so that is tested first."""
        pairing, kept = (
            Pairing(self._parts.learnt, self._classes, self._scores, self._data.units),
            [],
        )
        for target in self._targets:
            if target.is_shown:
                kept.append(target)
                continue
            test = self._test(target, pairing, 2 * lessons.TESTED)
            if test is None:
                raise DataError(f"Too few images here have {self._title(target)} to remove it.")
            (found,) = self._experiment([test]).run([test], False)
            is_flipped = found.verdict != NO_SIGN and found.extra_flips.low > 0
            if is_flipped or (found.share and found.share.low > self._audit.results.threshold):
                kept.append(target)
            else:
                self._notes.append(f"Not removed, as it is not shown to be used: {found.sentence}")
        self._targets = kept

    def run(self) -> Repaired:
        audit, learnt, settings = self._audit, self._parts.learnt, self._settings
        present = as_marks(self._classes[learnt], len(audit.classes)).any(0).tolist()
        lacking = [name for name, has in zip(audit.classes, present, strict=True) if not has]
        if settings is not None and lacking:
            raise DataError(
                f"The training images have none of the model's class {quote_all(lacking, 5)}, "
                "which fine-tuning would forget. Give images of every class, under the model's "
                "names; or leave finetune out."
            )
        repaired = copy_of(self._reader.classifier)
        layer = LastLayer(repaired, self._reader) if settings is None else None
        titles = joined(list(map(self._title, self._targets[:3])))
        self._drop_unused()
        if not self._targets:
            reason = f"The model is not shown to use {titles}, so it is left as it was."
            verdict = RepairVerdict(NO_BETTER, reason)
            return Repaired(self._reader.classifier, audit.classes, verdict, [], self._notes)
        protected = self._protected(layer)
        swaps, shares = self.swaps(), lessons.balancing(learnt, self._classes, self._cells)
        with seeded(self._seed, self._reader.backbone.device):
            if layer is not None:
                score = self._refit(layer, swaps, shares, lacking, protected)
            else:
                score = self._finetune(repaired, swaps, shares, settings or Settings())
        parallel.sync_weights(repaired)
        repaired.trained_on = with_rows(repaired.trained_on, self._data.inputs, learnt)
        origins = repaired.backbone.origins
        repaired.backbone.origins = origins.updated(check=f"Before the repair: {origins.check}")
        verdict, changes, retests = self._judge(score, swaps)
        if harm := self._harm_to_spared(score):
            verdict = RepairVerdict(NO_BETTER, harm, True)
        return Repaired(repaired, audit.classes, verdict, changes, self._notes, retests)

    def _harm_to_spared(self, score: ScoreBoth) -> str:
        """Why the repair is worse, if a class that was to be left alone is less accurate."""
        names, rows = self._audit.classes, torch.cat(self._parts[::-1])
        spared = sorted(self._spared - set(self._repaired_classes))
        marks = as_marks(self._classes, len(names))
        rows = torch.tensor(list(dict.fromkeys(rows[marks[rows][:, spared].any(1)].tolist())))
        if not len(rows):
            return ""
        rows = in_turns(rows, marks[rows][:, spared].byte().argmax(1))[:_MOST_SPARED]
        with self._reader.unrounded():
            both = self._read(rows, score).unbind(1)
        hits = torch.stack([as_marks(self._task.decide(one), len(names)) for one in both]).float()
        for at in spared:
            own = marks[rows, at]
            before, after = hits[:, own, at]
            if after.sum() < before.sum():
                chance = sign_flip_test(after - before, self._data.units[rows[own]])
                if chance < corrected(2 * TAIL, len(spared)):
                    return (
                        f"It is worse: a cue is allowed for {names[at]}, but the accuracy on its "
                        f"{len(before):,} images fell from {before.mean():.0%} to "
                        f"{after.mean():.0%}. Remove fewer cues, or allow none for that class."
                    )
        return ""

    def _refit(
        self,
        layer: LastLayer,
        swaps: Swaps,
        shares: Tensor,
        lacking: list[str],
        protected: list[int],
    ) -> ScoreBoth:
        rows, classifier = self._parts.learnt, self._reader.classifier
        marks = as_marks(self._classes[rows], len(self._audit.classes))
        hosts, donors = lessons.pairs(swaps, rows, marks[:, self._repaired_classes].any(1))
        targets = marks.float()
        if lacking:
            # Labels alone would teach it never to name the other classes.
            targets = classifier.probabilities(self._score(rows))

        def swapped(at: Tensor) -> Tensor:
            images = swaps.between(rows[hosts[at]], donors[at])
            return layer.features(self._pixels.as_inputs(images))

        features = self._in_batches("Learning from swaps", len(hosts), swapped)
        counts = (shares / hosts.bincount())[hosts]
        real = torch.arange(len(rows))
        if not self._request.columns:
            real = real[:_MOST_REAL]
        worth = len(hosts) if self._request.columns else _REAL_WORTH
        real_counts = shares[real] / shares[real].sum() * counts.mean() * worth
        features = torch.cat([features, self._read(rows[real], layer.features)])
        hosts, counts = torch.cat([hosts, real]), torch.cat([counts, real_counts])
        before = [one.clone() for one in layer.weights]
        classes = self._repaired_classes, protected
        layer.refit(features, targets[hosts], counts, rows[hosts], *classes)

        def score(x: Tensor) -> Tensor:
            features = layer.features(x)
            return torch.stack([layer.scores(features, before), layer.scores(features)], 1)

        return score

    def _protected(self, layer: LastLayer | None) -> list[int]:
        """The classes with too few images to measure, unless the user has given them up.

        Args:
            layer: None for fine-tuning, which can protect none.
        """
        names, learnt = self._audit.classes, self._parts.learnt
        marks = as_marks(self._classes, len(names))
        is_scarce = marks[self._data.inputs.available()].sum(0) < LEAST_DONORS
        is_scarce[self._repaired_classes] = False
        if not (protected := (is_scarce | ~marks[learnt].any(0)).nonzero()[:, 0].tolist()):
            return []
        missing = (
            f"The model's class {quote_all((names[at] for at in protected), 3)} has no training "
            f"image, or fewer than {LEAST_DONORS} images in all"
        )
        if not self._request.protect_missing:
            self._notes.append(f"{missing}. The repair may have harmed any such class.")
            return []
        some = learnt[:_NAMES_CHECKED_ON]
        if layer is None or not layer.can_protect(self._read(some, layer.features), protected):
            raise DataError(
                f"{missing}, and this repair could make the model wrong on all such images. Give "
                "images of every class, under the model's names. If you never need those classes, "
                "pass protect_missing=False."
            )
        self._notes.append(
            f"{missing}. The repair was limited to changes that cannot lower the accuracy of such "
            "a class. With more images of every class, it may do more."
        )
        return protected

    def _finetune(
        self, repaired: FrozenClassifier, swaps: Swaps, shares: Tensor, settings: Settings
    ) -> ScoreBoth:
        data, rows = dataclasses.replace(self._data, labels=self._classes), self._parts.learnt
        batches = SwappedBatches(data, rows, 0, True, self._pixels, swaps, shares)
        titles = [(self._title(t), [one.id for one in t.patterns]) for t in self._targets]
        # Their swaps stand for the cues and the masks, whose code cannot be compared.
        shown = swaps.between(rows[:LEAST_DONORS], rows[:LEAST_DONORS].roll(1))
        finetune(repaired, batches, settings, titles, digest("", (16 * shown).round()))
        after = CellReader(repaired, data.inputs, 0)
        return lambda x: torch.stack([self._reader.scores(x), after.scores(x)], 1)

    def _retests(self, score: ScoreBoth, scores: Tensor) -> list[Retest]:
        """With the audit's loose masks, and with images and donors that it did not learn from."""
        removed = {(one.cue, one.class_index) for one in self._targets}
        fair = self._request.fair
        others = [
            Target(at, cue)
            for cue in self._request.cues
            for at in dict.fromkeys(one.class_index for one in self._targets)
            if cue.has_donor and (self._pixels.has_subject or not cue.needs_subject)
            if (cue, at) not in removed
            if (key(cue.name), "" if at is None else key(self._audit.classes[at])) not in fair
        ]
        pairing, tests = (
            Pairing(self._parts.tested, self._classes, self._scores, self._data.units),
            [],
        )
        for target in self._targets + others:
            if test := self._test(target, pairing, lessons.TESTED):
                tests.append((target, test))
            elif target in self._targets:
                self._notes.append(
                    f"Too few held-out images have {self._title(target)} to test it."
                )
        experiment, found = self._experiment([]), []

        def retest(pair: tuple[Target, Test]) -> Retest:
            is_removed = pair[0] in self._targets
            before, after = experiment.compare(pair[1], score, scores, not is_removed)
            return Retest(pair[0].title, before, after, is_removed)

        with progress_bar("Testing the repair", len(tests), self._progress) as bar:
            for one in parallel.shared_map(retest, tests):
                found.append(one)
                bar.advance()
        return found

    def _judge(
        self, score: ScoreBoth, swaps: Swaps
    ) -> tuple[RepairVerdict, list[Change], list[Retest]]:
        audit, (learnt, tested, judged) = self._audit, self._parts
        rows = torch.cat([tested, judged]).unique()
        scores = torch.zeros(len(self._scores), 2, self._scores.shape[1])
        with self._reader.unrounded():
            scores[rows] = self._read(rows, score)
        self._scores[rows] = scores[rows, 0]
        retests = self._retests(score, scores)
        changes = [c for t in retests if t.is_removed or t.after.is_shown for c in t.changes]
        same = torch.eq(*self._task.decide(scores[judged]).unbind(1)).float().mean()
        history = ImageHistory.of(audit.network, self._data.inputs, judged)
        self._notes += [
            f"Accuracy is from {len(judged):,} images that the repair did not learn from. For the "
            f"original model, they are {describe_history(history.counts)}.",
            "Where the cue helped, a fall in overall accuracy is the price of using it less.",
        ]
        last = Change("Decisions that are the original's", 1.0, float(same), len(judged))
        judged = judged[self._task.is_known(self._labels[judged])]
        logits = self._reader.classifier.as_logits(scores[judged].flatten(0, 1))
        logits = logits.view(len(judged), 2, scores.shape[2]).transpose(0, 1)
        units = self._data.units
        answers = judging.HeldOutAnswers(self._labels[judged], logits, audit.classes, units[judged])
        # With two classes, one's groups are the other's.
        is_pair = len(audit.classes) == 2 and not audit.task.many_labels
        classes = [1] if is_pair else self._repaired_classes
        columns, doubt = judging.given_columns(self._request.columns, judged, classes), ""
        if not len(judged):
            doubt = "no held-out image has a label"
        elif not columns and not (doubt := judging.one_source(self._check)):

            def embed(rows: Tensor) -> Tensor:
                def read(at: Tensor) -> Tensor:
                    return self._reader.embeddings(self._pixels.as_inputs(swaps.alone(rows[at])))

                return self._in_batches("Guessing groups", len(rows), read)

            names = {at: audit.classes[at] for at in classes}
            columns = judging.guessed_columns(embed, learnt, judged, self._classes, names, units)
        real = judging.evidence_of(answers, columns)
        changes += [*real.changes, *([answers.overall()] if len(judged) else []), last]
        if answers.has_lost_all:
            reason = "It is worse: on real images it no longer does better than guessing."
            return RepairVerdict(NO_BETTER, reason, True), changes, retests
        return judge(retests, real, doubt, audit.results.threshold), changes, retests
