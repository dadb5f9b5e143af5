"""Training all of a classifier's layers on swapped images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from xbottleneck.base.devices import in_bfloat16, trains_in_bfloat16
from xbottleneck.base.seeding import seeded
from xbottleneck.data.inputs import digest
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import has_batch_norm
from xbottleneck.models.task import as_marks
from xbottleneck.patterns.cells import CellReader
from xbottleneck.repair.judging import ScoreBoth
from xbottleneck.repair.preparation import Preparation
from xbottleneck.swaps.augmentation import Swaps
from xbottleneck.swaps.experiment import LEAST_DONORS
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.training.batches import Batch, Batches
from xbottleneck.training.loop import Stage, Tally, run_stage, training
from xbottleneck.training.settings import Plan, Settings

_BATCH, _STEPS, _MOST_EPOCHS = 16, 300, 12
# The learning rates with batch norm and without it. A ResNet's rate would wreck a transformer.
_RATES = 5e-4, 3e-5
# The share of images that are left as they are, so that the model still knows real ones.
_UNCHANGED = 0.1


@dataclass(eq=False)
class SwappedBatches(Batches):
    """Each epoch samples rows in proportion to their shares, and draws a new donor for each."""

    pixels: Pixels
    swaps: Swaps
    shares: Tensor

    def __post_init__(self) -> None:
        self._all = self.rows

    def __iter__(self) -> Iterator[Batch]:
        count, ends = len(self._all), self.shares.double().cumsum(0)
        marks = (torch.arange(count) + torch.rand(())).double() * ends[-1] / count
        self.rows = self._all[torch.searchsorted(ends, marks).clamp(max=count - 1)]
        self._donors = self.swaps.random_donors(count)
        self._is_kept, self._seed = torch.rand(count) < _UNCHANGED, int(torch.randint(2**31, ()))
        return super().__iter__()

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        for at in parts:
            with seeded(self._seed + int(at[0])):  # a user's cue may draw at random
                swapped = self.swaps.between(self.rows[at], self._donors[at])
            is_kept = self._is_kept[at, None, None, None].to(swapped.device)
            yield self.pixels.as_inputs(self.pixels.images(self.rows[at]).where(is_kept, swapped))


class _Objective(nn.Module):
    def __init__(self, classifier: FrozenClassifier, uses_bfloat16: bool) -> None:
        super().__init__()
        self.classifier, self._uses_bfloat16 = classifier, uses_bfloat16

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        classifier = self.classifier
        with in_bfloat16(batch.x.device, self._uses_bfloat16):
            scores = classifier(batch.x)
        logits = classifier.as_logits(scores.float())
        targets = as_marks(batch.labels[batch.own], logits.shape[1]).float()
        return classifier.task.soft_losses(logits, targets).sum() / len(batch.labels), {}


def finetune(
    classifier: FrozenClassifier, job: Preparation, swaps: Swaps, settings: Settings
) -> ScoreBoth:
    """Train in evaluation mode, so that batch norm keeps the statistics of real images."""
    data, rows, shares = replace(job.request.data, labels=job.classes), job.learned, job.weights()
    # A run is resumed under a name made from these. Cues and masks are code that cannot be
    # compared, so a few of their swaps stand in for them.
    titles = [(job.request.title(t), [one.id for one in t.patterns]) for t in job.targets]
    shown = swaps.between(rows[:LEAST_DONORS], rows[:LEAST_DONORS].roll(1))
    about = titles, digest("", (16 * shown).round()), rows.tolist(), shares.tolist()
    backbone, size = classifier.backbone, settings.batch_size or _BATCH
    epochs = settings.epochs or min(math.ceil(_STEPS * size / len(rows)), _MOST_EPOCHS)
    rate = _RATES[backbone.source.is_known and not has_batch_norm(backbone.net)]
    plan = Plan(epochs, epochs, size, rate, rate, 0.0, 0.0, one_cycle=True, keep_last=True)
    plan, dtype = settings.over(plan), backbone.dtype
    weights = [one for one in classifier.float().parameters() if one.is_floating_point()]
    group = {"params": weights, "lr": plan.learning_rate, "weight_decay": plan.weight_decay}
    batches = SwappedBatches(data, rows, size, True, job.pixels, swaps, shares)
    is_mixed = trains_in_bfloat16(backbone.device, job.pixels.shape, plan.epochs * len(rows))
    stage = Stage(
        "repair", _Objective(classifier, is_mixed), classifier, [group], batches, None, plan
    )
    with training(settings, classifier, backbone, data, *about) as trainer, torch.enable_grad():
        for weight in weights:
            weight.requires_grad_()
        run_stage(stage, trainer)
    after = CellReader(classifier.requires_grad_(False).to(dtype), data.inputs, 0)
    return lambda x: torch.stack([job.reader.scores(x), after.scores(x)], 1)
