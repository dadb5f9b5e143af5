"""The steps of a repair: check what the model uses, retrain it on swaps, and judge the result."""

import math

import torch
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError
from xbottleneck.base.seeding import seeded
from xbottleneck.base.text import joined, quote_all
from xbottleneck.evaluation.results import with_rows
from xbottleneck.models.probing import copy_of
from xbottleneck.repair.finetuning import finetune
from xbottleneck.repair.judging import ScoreBoth, assess, harm_to_spared
from xbottleneck.repair.last_layer import LastLayer
from xbottleneck.repair.model import OriginalPredictions, Repaired
from xbottleneck.repair.preparation import TESTED, Preparation
from xbottleneck.repair.verdict import NO_BETTER, RepairVerdict
from xbottleneck.swaps.augmentation import Swaps, Target
from xbottleneck.swaps.experiment import LEAST_DONORS
from xbottleneck.swaps.findings import NO_SIGN
from xbottleneck.training.settings import Settings

# The last layer learns from this many swaps of the repaired classes, and as many of the others.
_SWAPS, _MOST_TURNS = 1024, 16
# Unchanged images keep what a swap damages, but teach the cue again. So together they weigh only
# as much as a few swaps, unless known groups balance them.
_MOST_REAL, _REAL_WORTH = 512, 150
# The images on which `LastLayer.can_protect` is checked.
_PROTECTION_CHECKED_ON = 200


def repair(job: Preparation, finetuning: Settings | None, protect_missing: bool) -> Repaired:
    """Fine-tune a copy of the classifier with these settings, or with None refit its last layer."""
    names, original = job.request.classes, job.classifier
    absent = [names[at] for at in (~job.marks[job.learned].any(0)).nonzero()[:, 0].tolist()]
    if finetuning and absent:
        raise DataError(
            f"The training images have none of the model's class {quote_all(absent, 5)}, which "
            "fine-tuning would forget. Give images of every class, under the model's names, or "
            "leave finetune out."
        )
    repaired = copy_of(original)
    layer = None if finetuning else LastLayer(repaired, job.reader)
    titles = joined(list(map(job.request.title, job.targets[:3])))
    job.targets = [one for one in job.targets if one.is_shown or _is_used(job, one)]
    if not job.targets:
        reason = f"The model is not shown to use {titles}, so it is left as it was."
        return Repaired(original, names, RepairVerdict(NO_BETTER, reason), [], job.notes)
    protected, swaps = _protected(job, layer, protect_missing), job.swaps()
    with seeded(job.seed, original.backbone.device):
        if layer is None:
            score = finetune(repaired, job, swaps, finetuning or Settings())
        else:
            score = _refit(job, layer, swaps, protected, bool(absent))
    parallel.sync_weights(repaired)
    repaired.trained_on = with_rows(repaired.trained_on, job.request.data.inputs, job.learned)
    origins = repaired.backbone.origins
    repaired.backbone.origins = origins.updated(check=f"Before the repair: {origins.check}")
    verdict, changes, retests = assess(job, score, swaps)
    verdict = harm_to_spared(job, score) or verdict
    rows = job.judged[original.task.is_known(job.labels[job.judged])]
    identity, predictions = job.request.data.inputs.identity(), original.task.decide(job.scores)
    before = OriginalPredictions(identity, rows, job.labels[rows], predictions[rows])
    return Repaired(repaired, names, verdict, changes, job.notes, retests, before)


def _is_used(job: Preparation, target: Target) -> bool:
    """Test a target first, since retraining changes predictions even if there is nothing to fix."""
    test = job.test(target, job.pairing(job.learned), 2 * TESTED)
    if test is None:
        raise DataError(f"Too few images here have {job.request.title(target)} to remove it.")
    job.score(torch.cat([test.pairs.hosts, test.pairs.donors]).unique())
    (found,) = job.experiment().run([test], False)
    is_flipped = found.verdict != NO_SIGN and found.extra_flips.low > 0
    if is_flipped or (found.share and found.share.low > job.request.threshold):
        return True
    job.notes.append(f"Not removed, as it is not shown to be used: {found.sentence}")
    return False


def _protected(job: Preparation, layer: LastLayer | None, protect_missing: bool) -> list[int]:
    """The classes with too few images to measure. Fine-tuning has no layer, and protects none."""
    is_scarce = job.marks[job.request.data.inputs.available()].sum(0) < LEAST_DONORS
    is_scarce[job.repaired] = False
    if not (protected := (is_scarce | ~job.marks[job.learned].any(0)).nonzero()[:, 0].tolist()):
        return []
    missing = (
        f"The model's class {quote_all((job.request.classes[at] for at in protected), 3)} has no "
        f"training image, or fewer than {LEAST_DONORS} images in all"
    )
    if not protect_missing:
        job.notes.append(f"{missing}. The repair may have harmed any such class.")
        return []
    some = job.learned[:_PROTECTION_CHECKED_ON]
    if layer is None or not layer.can_protect(job.read(some, layer.features), protected):
        raise DataError(
            f"{missing}, and this repair could make the model wrong on all such images. Give "
            "images of every class, under the model's names. If you never need those classes, "
            "pass protect_missing=False."
        )
    job.notes.append(
        f"{missing}. The repair was limited to changes that cannot lower the accuracy of such a "
        "class. With more images of every class, it may do more."
    )
    return protected


def _swap_pairs(swaps: Swaps, is_repaired: Tensor) -> tuple[Tensor, Tensor]:
    """Positions among the learned rows, and a donor for each. A row takes the pools in turn."""
    turns = torch.zeros(len(is_repaired), dtype=torch.long)
    for own in (is_repaired, ~is_repaired):
        turns[own] = min(2 * math.ceil(_SWAPS / 2 / max(int(own.sum()), 1)), _MOST_TURNS)
    positions = torch.arange(len(turns)).repeat_interleave(turns)
    starts = torch.randint(len(swaps.pools), (len(turns),))
    return positions, swaps.donors(starts[positions] + torch.arange(len(positions)))


def _refit(
    job: Preparation, layer: LastLayer, swaps: Swaps, protected: list[int], lacks_classes: bool
) -> ScoreBoth:
    """Refit the last layer on swapped images, and on some unchanged ones."""
    rows, marks, weights = job.learned, job.marks[job.learned], job.weights()
    hosts, donors = _swap_pairs(swaps, marks[:, job.repaired].any(1))
    # If classes are missing, labels alone would teach the model never to predict them.
    targets = job.classifier.probabilities(job.score(rows)) if lacks_classes else marks.float()

    def swapped(at: Tensor) -> Tensor:
        return layer.features(job.pixels.as_inputs(swaps.between(rows[hosts[at]], donors[at])))

    features = job.in_batches("Learning from swaps", len(hosts), swapped)
    counts = (weights / hosts.bincount())[hosts]
    most, worth = (None, len(hosts)) if job.request.columns else (_MOST_REAL, _REAL_WORTH)
    real = torch.arange(len(rows))[:most]
    real_counts = weights[real] / weights[real].sum() * counts.mean() * worth
    features = torch.cat([features, job.read(rows[real], layer.features)])
    hosts, counts = torch.cat([hosts, real]), torch.cat([counts, real_counts])
    before = [one.clone() for one in layer.weights]
    layer.refit(features, targets[hosts], counts, rows[hosts], job.repaired, protected)

    def score(x: Tensor) -> Tensor:
        features = layer.features(x)
        return torch.stack([layer.scores(features, before), layer.scores(features)], 1)

    return score
