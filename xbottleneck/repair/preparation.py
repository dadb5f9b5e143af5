"""Preparing a repair: splitting the images, scoring them, and building swaps and swap tests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import in_turns, sample, seeded
from xbottleneck.confounds.data_check import DataCheck, checked_data
from xbottleneck.confounds.groups import LEAST_FOR_WORST
from xbottleneck.data.alignment import check_names, match_labels
from xbottleneck.data.dataset import Data
from xbottleneck.data.splits import joined_groups, stratified
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import UNKNOWN_CLASS, as_marks, columns, has_class
from xbottleneck.patterns.cells import CellReader
from xbottleneck.repair.request import RepairRequest
from xbottleneck.swaps.augmentation import Locator, Sparing, Swaps, Target
from xbottleneck.swaps.cue import WHOLE_REGION
from xbottleneck.swaps.experiment import LEAST_DONORS, Experiment, Pairing, Test
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.spot import SpotFinder

# The training images of each class that are kept for the swap tests, or a fifth if that is fewer.
TESTED = 48
_MOST_JUDGED = 600
# The images on which the model's predictions are compared with the labels' names.
_NAMES_CHECKED_ON = 200
# The last layer learns from this many images, or from 10 for each class if that is more.
_MOST_LEARNED, _A_CLASS = 2000, 10


class Parts(NamedTuple):
    """The three sets of rows that a repair uses, each shuffled.

    Attributes:
        learned: The training rows that the repair learns from.
        tested: Held-out training rows. Swap tests need these, as their cues follow their class.
        judged: The rows with real counter-examples: the validation and test splits, or ``tested``.
    """

    learned: Tensor
    tested: Tensor
    judged: Tensor


def _strata(labels: Tensor, groups: Iterable[pd.Categorical]) -> Tensor:
    """A number for each row. Rows share it if they have the same class and the same groups."""
    classes = [labels.numpy()] if labels.ndim == 1 else [np.zeros(len(labels), int)]
    table = np.stack([*classes, *(one.codes for one in groups)], 1)
    return torch.from_numpy(np.unique(table, axis=0, return_inverse=True)[1].reshape(-1))


def parts_of(
    data: Data, labels: Tensor, strata: Tensor, check: DataCheck, classes: Sequence[int], seed: int
) -> Parts:
    """Split the rows. Duplicates of one image, and images of one patient, stay together."""
    train = data.rows("train" if "train" in data.splits else "all")
    cases = np.arange(len(data))
    for copies in check.copies:
        cases[copies.rows] = copies.rows[0]
    cases = joined_groups(cases.tolist(), *[] if data.groups is None else [data.groups.numpy()])
    others = torch.cat([train[:0], *(data.rows(n) for n in ("val", "test") if n in data.splits)])
    others = others[torch.from_numpy(~np.isin(cases[others], cases[train]))]
    sizes = [int(has_class(labels[train], at).sum()) for at in classes]
    fewest = min(*sizes, len(train) - max(sizes))
    share = min(TESTED / max(fewest, 1), 0.2) if len(others) else 0.2
    names = stratified(labels[train].numpy(), seed, cases[train].tolist(), test=share)
    is_held = torch.from_numpy(names == "test")
    if not is_held.any():
        raise DataError("remove needs enough images to hold some out, and measure the repair on.")
    learned, tested = (sample(train[at], None, seed) for at in (~is_held, is_held))
    judged = sample(others, None, seed) if len(others) else tested
    # Classes and groups take turns, so that a limit on the rows cuts only the large ones.
    learned, judged = (in_turns(rows, strata[rows]) for rows in (learned, judged))
    return Parts(learned, tested, judged[:_MOST_JUDGED])


class Preparation:
    """The images of a repair and the original model's view of them, for training and judging.

    Args:
        classifier: A copy of the audited classifier, already on its device.
        use_all: Learn from every training image, as fine-tuning does.

    Attributes:
        targets: What is being removed. A repair drops those that the model does not use.
        labels: The label of every row, in the model's order of classes.
        classes: The labels, with the original's predictions where they are unknown.
        marks: The same, as a rows×classes mask.
        scores: The original's scores, with NaN for the rows that are not scored yet.
        notes: What to tell the user. Each later step may add to it.
    """

    def __init__(
        self,
        classifier: FrozenClassifier,
        request: RepairRequest,
        seed: int = 0,
        progress: bool = False,
        use_all: bool = False,
    ) -> None:
        self.classifier, self.request, self.targets = classifier, request, request.targets
        self.seed, self.progress = seed, progress
        data, names, task = request.data, request.classes, classifier.task
        labels, self.notes = match_labels(data, names, task)
        if task.is_known(data.labels).any() and not task.is_known(labels).any():
            why = " ".join(self.notes)
            raise DataError(f"None of the data's labels is a class of the model. {why}")
        self.labels, rows = labels.long(), data.inputs.available()
        self.reader = CellReader(classifier, data.inputs, 2 * len(data), request.dictionary.mean)
        self.scores = torch.full((len(data), self.reader.outputs), torch.nan)
        self.score(rows[(columns(labels[rows]) == UNKNOWN_CLASS).any(1)])
        self.classes = self.labels.where(self.labels != UNKNOWN_CLASS, task.decide(self.scores))
        self.marks = as_marks(self.classes, len(names))
        self._strata = _strata(self.classes, request.columns.values())
        self.check = request.check or checked_data(data, [], seed, progress)
        parts = parts_of(data, self.classes, self._strata, self.check, self.repaired, seed)
        most = None if use_all else max(_MOST_LEARNED, _A_CLASS * len(names))
        self.learned, self.tested, self.judged = parts.learned[:most], parts.tested, parts.judged
        some = self.learned[:_NAMES_CHECKED_ON]
        check_names(names, self.labels[some], task.decide(self.score(some)))
        self.pixels = Pixels(self.reader, self.reader.scores, self.learned)
        if any(cue.takes_masks or cue.needs_subject for cue in request.cues):
            self._find_subject(rows)
        spots = SpotFinder(classifier, self.pixels, self.learned, self.classes)
        self._regions = Locator(self.reader, request.dictionary, self.pixels, spots, self.targets)

    def _find_subject(self, rows: Tensor) -> None:
        request, pixels = self.request, self.pixels
        if request.found_masks:
            pixels.reuse(request.found_masks)
            return
        notes = pixels.find_subject(
            request.subject, request.data, rows, request.has_distinct_subject
        )
        for cue in (one.cue for one in self.targets):
            if cue and cue.needs_subject and not pixels.has_subject:
                raise UsageError(f"The {cue.name} cannot be swapped with no subject. {notes[0]}")

    @property
    def repaired(self) -> list[int]:
        """The classes for which something is removed."""
        return self.request.classes_of(*self.targets)

    def score(self, rows: Tensor) -> Tensor:
        """The original's scores. Each row is scored only once."""
        if len(missing := rows[self.scores[rows, 0].isnan()]):
            self.scores[missing] = self.read(missing, self.reader.scores)
        return self.scores[rows]

    def read(self, rows: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function to the model's inputs for some rows."""
        title = "Reading images" if self.progress else None
        return torch.cat(list(self.reader.each(rows, lambda _, x: work(x), title)))

    def in_batches(self, title: str, count: int, work: Callable[[Tensor], Tensor]) -> Tensor:
        """Call ``work(positions)`` with a seed for each batch, as a cue may draw at random."""

        def run(at: Tensor) -> Tensor:
            with seeded((self.seed + int(at[0])) % 2**32):
                return work(at)

        batches, found = torch.arange(count).split(self.pixels.batch_size), []
        with progress_bar(title, count, self.progress) as bar:
            for part in parallel.shared_map(run, batches):
                found.append(part)
                bar.advance(len(part))
        return torch.cat(found)

    def weights(self) -> Tensor:
        """A weight for each learned row, which balances the classes and the groups within each.

        A group of a few images counts for less, so that no single image decides the repair.
        """
        strata, labels = self._strata[self.learned], self.classes[self.learned]
        weights = 1 / (strata.bincount()[strata] + LEAST_FOR_WORST)
        return weights if labels.ndim == 2 else weights / labels.bincount(weights)[labels].float()

    def swaps(self) -> Swaps:
        """The donors come from one pool for each repaired class, and one for all other images."""
        members = self.marks[self.learned][:, self.repaired].T
        pools = [self.learned[own] for own in (*members, ~members.any(0)) if own.any()]
        if len(pools) < 2:
            raise DataError("remove needs images of the class with the cue, and of other classes.")
        if not self.request.spared:
            return Swaps(self.targets, self.pixels, self._regions, pools)
        by_cue: dict[str, set[int]] = defaultdict(set)
        for one in self.targets:
            by_cue[one.cue_name].update(self.request.classes_of(one))

        def classify(x: Tensor) -> Tensor:
            scores = self.reader.scores(x.to(self.classifier.backbone.device))
            return as_marks(self.classifier.task.decide(scores), self.reader.outputs)

        sparing = Sparing(self.marks, self.request.spared, by_cue, pools, classify)
        return Swaps(self.targets, self.pixels, self._regions, sparing.pools, sparing)

    def pairing(self, rows: Tensor) -> Pairing:
        return Pairing(rows, self.classes, self.scores, self.request.data.units)

    def experiment(self) -> Experiment:
        request = self.request
        settings = request.classes, request.threshold, self.seed, request.data.units
        return Experiment(self.pixels, self.scores, self.classifier, *settings)

    def test(self, target: Target, pairing: Pairing, most: int) -> Test | None:
        """The swap test of a target on up to ``most`` images, or None if they are too few."""
        at, cue = target.class_index, target.cue or WHOLE_REGION
        if at is None:
            pairs = pairing.together(self.request.small_classes)
            return Test(cue, at, pairs).only(slice(most)) if len(pairs.hosts) > 1 else None
        donors = pairing.members(at)[: 2 * TESTED]
        if target.patterns and len(donors):
            donors = donors[self._regions.in_rows(donors, [target]).any((1, 2))]
        if not len(donors):
            return None
        self.score(donors[:LEAST_DONORS])
        pairs = pairing.towards(at, donors) if cue.has_donor else pairing.unpaired(at, donors)
        pairs = pairs.only(slice(most))
        if len(pairs.hosts) < 2:
            return None
        regions = self._regions.in_rows(pairs.donors, [target]) if target.is_local else None
        return Test(cue, at, pairs, regions, can_accuse=False)
