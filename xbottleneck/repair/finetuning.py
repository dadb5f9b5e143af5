"""Training all of a classifier's layers on swapped images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from xbottleneck.base.seeding import seeded
from xbottleneck.data.dataset import Data
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import has_batch_norm
from xbottleneck.repair.lessons import losses
from xbottleneck.swaps.augmentation import Swaps
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.training.batches import Batch, Batches
from xbottleneck.training.loop import Stage, Tally, run_stage, training
from xbottleneck.training.settings import Plan, Settings

_BATCH, _STEPS, _MOST_EPOCHS = 16, 300, 12
# With batch norm, and without it: there a ResNet's rate would wreck the weights.
_RATES = 5e-4, 3e-5
# The share of images that are left as they are, so that the model still knows real ones.
_UNCHANGED = 0.1


@dataclass(eq=False)
class SwappedBatches(Batches):
    """Each epoch draws its rows by their shares, and a new donor for each."""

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
            is_kept = self._is_kept[at, None, None, None]
            yield self.pixels.as_inputs(self.pixels.images(self.rows[at]).where(is_kept, swapped))


class _Objective(nn.Module):
    def __init__(self, classifier: FrozenClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        scores, labels = self.classifier(batch.x).float(), batch.labels[batch.own]
        if labels.ndim == 1:
            labels = nn.functional.one_hot(labels, scores.shape[1])
        return losses(self.classifier, scores, labels.float()).sum() / len(batch.labels), {}


def finetune(
    classifier: FrozenClassifier,
    batches: SwappedBatches,
    settings: Settings,
    *about: object,
) -> None:
    """It stays in evaluation mode, so that batch norm keeps the statistics of real images.

    Args:
        about: What is removed, as part of the name under which the run is resumed.
    """
    data: Data = batches.data
    backbone, size = classifier.backbone, settings.batch_size or _BATCH
    epochs = settings.epochs or min(math.ceil(_STEPS * size / len(batches.rows)), _MOST_EPOCHS)
    rate = _RATES[backbone.source.is_known and not has_batch_norm(backbone.net)]
    plan = Plan(epochs, epochs, size, rate, rate, 0.0, 0.0, one_cycle=True, keep_last=True)
    plan, dtype = settings.over(plan), backbone.dtype
    weights = [one for one in classifier.float().parameters() if one.is_floating_point()]
    group = {"params": weights, "lr": plan.learning_rate, "weight_decay": plan.weight_decay}
    batches = replace(batches, size=size)
    stage = Stage("repair", _Objective(classifier), classifier, [group], batches, None, plan)
    about += batches.rows.tolist(), batches.shares.tolist()
    with training(settings, classifier, backbone, data, *about) as trainer, torch.enable_grad():
        for weight in weights:
            weight.requires_grad_()
        run_stage(stage, trainer)
    classifier.requires_grad_(False).to(dtype)
