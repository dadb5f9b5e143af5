"""Fitting a debate's surrogate to its classifier."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base import parallel
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import per_process_seed
from xbottleneck.data.dataset import Data
from xbottleneck.debate.evidence_surrogate import EvidenceSurrogate
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.debate.surrogate import Surrogate
from xbottleneck.training.batches import Batch, PositionBatches
from xbottleneck.training.loop import Stage, Tally, snapshot
from xbottleneck.training.settings import Plan, Settings

_SAMPLE_IMAGES = 1000
_SAMPLE_PLACES = 100_000
_PLACES_A_CLASS = 4000
_SHAPES = 20_000
# A linear reading that misses the logits by less than this share is exact but for rounding.
_EXACT = 0.01


class FeatureMaps(NamedTuple):
    """Some rows of a data set, with the classifier's logits and feature maps, on the CPU."""

    rows: Tensor
    logits: Tensor
    maps: Tensor


class _Distillation(nn.Module):
    def __init__(self, surrogate: Surrogate, train: FeatureMaps, val: FeatureMaps) -> None:
        super().__init__()
        self.surrogate, self._parts = surrogate, {True: train, False: val}

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        part, rows = self._parts[self.training], batch.x.cpu()
        logits = part.logits[rows].to(batch.x.device)
        with per_process_seed(), torch.autocast(batch.x.device.type, enabled=False):
            loss, own = self.surrogate.distil(self.surrogate.places(part.maps[rows]), logits)
        hits = own.argmax(1) == logits.argmax(1)
        return loss * batch.fraction, {"accuracy": (hits.sum(), torch.tensor(len(hits)))}


def fit_surrogate(
    debater: DebateNetwork,
    data: Data,
    train: FeatureMaps,
    val: FeatureMaps,
    directions: Tensor | None,
    settings: Settings,
    run: Callable[[Stage], None],
) -> None:
    """Train the modulator, the codebook and the judge, which then stay as they are.

    Args:
        directions: From `class_directions`.
    """
    surrogate = debater.distilled
    count = min(_SAMPLE_IMAGES, max(1, _SAMPLE_PLACES // train.maps[0, 0].numel()))
    sample = train.maps[torch.randperm(len(train.rows))[:count]]
    surrogate.standardise(sample)
    if not isinstance(surrogate, EvidenceSurrogate):
        run(_stage(surrogate, data, train, val, settings, 3e-3))
    elif not parallel.gathered(lambda: _start(surrogate, train, directions))[0]:
        start, before = snapshot(surrogate), _held_out_loss(surrogate, val)
        run(_stage(surrogate, data, train, val, settings, 3e-3 if directions is None else 1e-3))
        if _held_out_loss(surrogate, val) > before:
            surrogate.load_state_dict(start)
    # A judge that trained with the players would learn their signals, not the classifier.
    surrogate.requires_grad_(False).eval()
    if isinstance(surrogate, EvidenceSurrogate):
        places = surrogate.places(sample)
        _find_kinds(surrogate, places)
        _fill_codebook(surrogate, places)
    parallel.sync_weights(surrogate)  # different machines may round differently


def _stage(
    surrogate: Surrogate,
    data: Data,
    train: FeatureMaps,
    val: FeatureMaps,
    given: Settings,
    rate: float,
) -> Stage:
    size = min(max(len(train.rows) // 16, 4), 64)
    epochs = min(max(math.ceil(1500 * size / len(train.rows)), 8), 60)
    plan = given.over(Plan(epochs, epochs, size, rate, 0.0, 0.01, 0.0, one_cycle=True))
    weights = list(surrogate.parameters())
    return Stage(
        "surrogate",
        _Distillation(surrogate, train, val),
        surrogate,
        [{"params": weights, "lr": plan.learning_rate, "weight_decay": plan.weight_decay}],
        PositionBatches(data, train.rows, plan.batch_size, True),
        PositionBatches(data, val.rows, 256, False) if len(val.rows) else None,
        plan,
    )


@torch.no_grad()
def _held_out_loss(surrogate: Surrogate, val: FeatureMaps) -> float:
    batches = zip(val.maps.split(256), val.logits.to(surrogate.mean).split(256), strict=True)
    surrogate.eval()
    return sum(
        float(surrogate.distil(surrogate.places(m), y)[0]) * len(m) for m, y in batches if len(m)
    )


@torch.no_grad()
def _start(surrogate: EvidenceSurrogate, train: FeatureMaps, directions: Tensor | None) -> bool:
    """Begin at the best linear reading of the pooled map. Returns whether that is exact."""
    pooled = torch.cat([surrogate.places(maps).mean(1) for maps in train.maps.split(64)])
    logits = (train.logits - train.logits.mean(1, keepdim=True)).to(pooled)
    weight = torch.zeros_like(surrogate.linear.weight)
    if directions is not None:
        weight = (directions - directions.mean(0)).to(weight) * surrogate.spread
    left = logits - pooled @ weight.T
    is_exact = bool((left - left.mean(0)).norm() <= _EXACT * (logits - logits.mean(0)).norm())
    if not is_exact:
        # Shrinks towards the classifier's own directions, which a few images could not reveal.
        ridge = RidgeCV(alphas=np.logspace(-4, 4, 9))
        ridge.fit(pooled.cpu().double().numpy(), left.cpu().double().numpy())
        weight = weight + torch.from_numpy(ridge.coef_).to(weight)
    surrogate.linear.weight.copy_(weight)
    surrogate.linear.bias.copy_((logits - pooled @ weight.T).mean(0))
    return is_exact


def _find_kinds(surrogate: EvidenceSurrogate, places: Tensor) -> None:
    """Cluster the places that hold each class's evidence by their looks."""
    vectors = (places - places.mean(1, keepdim=True)).flatten(0, 1)
    axes = torch.linalg.eigh((vectors.T @ vectors).cpu().double()).eigenvectors
    surrogate.looks.copy_(axes.flip(1)[:, : surrogate.looks.shape[1]])
    looks = surrogate.appearance(places)
    parts = zip(*map(surrogate.leading, places.split(64)), strict=True)
    classes, amounts, where = map(torch.cat, parts)
    weights = amounts[..., None] * where
    # A class that leads in no training image takes the kinds of all evidence together.
    surrogate.centres[:] = _kinds(looks, weights.sum(1), surrogate.kinds)
    for index in classes.unique().tolist():
        images, ranks = (classes == index).nonzero(as_tuple=True)
        surrogate.centres[index] = _kinds(looks[images], weights[images, ranks], surrogate.kinds)


def _kinds(looks: Tensor, weights: Tensor, count: int) -> Tensor:
    centres = _centres(looks.flatten(0, 1), weights.flatten(), count, _PLACES_A_CLASS)
    return functional.normalize(centres, dim=1)


def _fill_codebook(surrogate: EvidenceSurrogate, places: Tensor) -> None:
    """Entries are shapes with a mean of 1, so that an entry times an amount has that mean."""
    maps = torch.cat([surrogate.read(chunk)[1] for chunk in places.split(64)]).flatten(0, 1)
    amounts, codebook = maps.mean(1), surrogate.codebook
    shapes = maps / amounts[:, None].clamp(min=torch.finfo(maps.dtype).tiny)
    shapes = functional.normalize(shapes, dim=1) if codebook.is_cosine else shapes
    entries = _centres(shapes, amounts, len(codebook.entries), _SHAPES).clamp(min=1e-12)
    codebook.entries.copy_(entries / entries.mean(1, keepdim=True))


def _centres(points: Tensor, weights: Tensor, count: int, most: int) -> Tensor:
    """k-means on a sample of points, drawn by weight."""
    size = max(count, min(most, len(points)))
    drawn = torch.multinomial(weights.cpu().double() + 1e-300, size, replacement=True)
    means = KMeans(count, n_init=1, max_iter=20, random_state=int(torch.randint(2**31, ())))
    with quiet_fitting():  # a few images give few distinct points
        means.fit(points.cpu()[drawn].numpy())
    return torch.from_numpy(means.cluster_centers_).to(points)
