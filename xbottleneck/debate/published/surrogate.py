"""The paper's judge: quantized features, distilled from the classifier's predictions."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import per_process_seed
from xbottleneck.data.dataset import Data
from xbottleneck.data.pictures import encode_picture, picture_of
from xbottleneck.debate.judge import MOST_CROPS, Deals, Fitting, Hand, Judge, MapShape, wrong_size
from xbottleneck.debate.published import tracing
from xbottleneck.debate.recipe import DistilledRecipe
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import Board, Outcome
from xbottleneck.features.cache import CacheLike, cache_root, mapped
from xbottleneck.features.extraction import MAP_TYPE, stream_maps
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import evidence
from xbottleneck.patterns.examples import box_around
from xbottleneck.training.batches import Batch
from xbottleneck.training.loop import Stage, Tally
from xbottleneck.training.settings import Plan

_COMMITMENT, _PENALISED_PLACES = 0.25, 128
_MOST_MAP_VALUES = 2**30
_SAMPLE_IMAGES, _SAMPLE_PLACES = 1000, 100_000
# A feature is inactive below this fraction of the typical image's strongest activation.
_FAINT = 0.01


class Codebook(nn.Module):
    """Replaces a feature's whole map by one of ``size`` entries. They start uniform in ±1/size."""

    def __init__(self, size: int, places: int, distance: str) -> None:
        super().__init__()
        self.entries = nn.Parameter(torch.empty(size, places).uniform_(-1 / size, 1 / size))
        self.is_cosine = distance == "cosine"

    def nearest(self, maps: Tensor) -> Tensor:
        """The code of each of …×P maps."""
        maps, entries = maps.detach(), self.entries.detach()
        if self.is_cosine:
            return (maps @ functional.normalize(entries, dim=1).T).argmax(-1)
        return functional.linear(maps, 2 * entries, -entries.square().sum(1)).argmax(-1)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """The quantized maps, with straight-through gradients, and the quantization loss."""
        chosen = functional.embedding(self.nearest(maps), self.entries)
        loss = functional.mse_loss(chosen, maps.detach())
        loss = loss + _COMMITMENT * functional.mse_loss(maps, chosen.detach())
        return maps + (chosen - maps).detach(), loss


def hessian_penalty(
    function: Callable[[Tensor], Tensor], x: Tensor, directions: int = 2, step: float = 0.1
) -> Tensor:
    """Twice the summed squares of the Hessian's off-diagonal terms, for the worst output.

    After "The Hessian Penalty" (Peebles et al., 2020): the variance of the second difference along
    random ±1 directions. It is zero if the function is a sum of functions of one input each.
    """
    signs = torch.randint(2, (directions, *x.shape)).to(x) * 2 - 1
    curvature = function(x + step * signs) - 2 * function(x) + function(x - step * signs)
    return (curvature / step**2).var(0).amax(-1).mean()


class Surrogate(Judge):
    """A judge that reads the classifier's feature map through its own weights and a codebook."""

    spread: Tensor
    crop_side = 64

    def __init__(
        self, shape: MapShape, n_classes: int, recipe: DistilledRecipe, rounds: int
    ) -> None:
        super().__init__(n_classes)
        self.shape, self.n_places = shape, shape.height * shape.width
        self.n_codes = recipe.codebook_size or 256
        self.codebook = Codebook(self.n_codes, self.n_places, recipe.distance)
        self.register_buffer("mean", torch.zeros(shape.channels))
        self.register_buffer("spread", torch.ones(()))

    @classmethod
    def start(cls, job: Fitting) -> Self:
        return cls(job.shape, job.n_classes, cast(DistilledRecipe, job.recipe), job.rounds)

    @classmethod
    def blank(cls, config: dict[str, Any]) -> Self:
        shape, recipe = MapShape(*config["map_shape"]), DistilledRecipe(**config["recipe"])
        return cls(shape, len(config["classes"]), recipe, config["rounds"])

    def places(self, maps: Tensor) -> Tensor:
        """A B×C×H×W map as standardised B×P×C vectors, rounded as in the cache."""
        return (maps.to(MAP_TYPE).flatten(2).mT.to(self.mean) - self.mean) / self.spread

    @abstractmethod
    def read(self, places: Tensor) -> Hand: ...

    def deal(
        self, classifier: FrozenClassifier, x: Tensor, rivals: Tensor | None = None
    ) -> tuple[Tensor, Hand]:
        if rivals is not None:
            raise UsageError(
                "rival= needs a debate over regions or patterns, but this judge is distilled. "
                "Wrap the classifier with the default recipe, and fit again."
            )
        logits, maps = classifier.logits_and_map(x)
        if not (logits.isfinite().all() and math.isfinite(maps.sum(dtype=torch.float32))):
            raise DataError("The classifier's output is NaN or infinite. Check the input.")
        if maps.shape[1:] != self.shape:
            raise wrong_size(classifier)
        with self.full_precision():
            return logits, self.read(self.places(maps))

    def _stream(
        self,
        classifier: FrozenClassifier,
        data: Data,
        rows: Tensor,
        cache: CacheLike,
        progress: bool,
        exact: bool = False,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Positions in ``rows``, their logits and their maps. One shard is in memory at a time."""
        backbone, own_head = classifier.backbone, classifier.has_own_head
        for positions, outputs, maps in stream_maps(
            backbone, data, rows, own_head, cache=cache, progress=progress, exact=exact
        ):
            if maps.shape[1:] != self.shape:
                raise wrong_size(classifier)
            yield positions, classifier.finish(outputs.to(self.mean.device)).float().cpu(), maps

    def _stored_hands(self, maps: Tensor) -> Hand:
        with torch.no_grad(), self.full_precision():
            hands = (self.read(self.places(chunk)) for chunk in maps.split(64))
            kept = [hand._replace(maps=hand.maps.new_empty(len(hand.maps), 0)) for hand in hands]
        return Hand(*(torch.cat(part).cpu() for part in zip(*kept, strict=True)))

    def deal_rows(
        self,
        classifier: FrozenClassifier,
        data: Data,
        rows: Tensor,
        cache: CacheLike,
        progress: bool,
    ) -> Deals:
        shards = self._stream(classifier, data, rows, cache, progress, exact=True)
        parts = [(at, logits, *self._stored_hands(maps)) for at, logits, maps in shards]
        positions, *columns = map(torch.cat, zip(*parts, strict=True))
        logits, *hand = (column[positions.argsort()] for column in columns)
        return Deals(rows, logits, Hand(*hand))

    def sides(self, hand: Hand, game: Outcome, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Prefer the verdict as the rival, then the opponent's claim, then the second choice."""
        rivals = logits.scatter(1, game.prediction[:, None], -math.inf).argmax(1)
        for other in (game.claims[:, 1], game.verdict):
            rivals = other.where(other != game.prediction, rivals)
        return rivals, game.claims

    def maps(
        self, classifier: FrozenClassifier, x: Tensor, games: Debates, row: int, trace: bool
    ) -> Tensor:
        if not trace:
            return super().maps(classifier, x, games, row, trace)
        claims, grids = games.argument_claims[row].to(x.device), games.grids[row].to(x.device)
        return tracing.traced(classifier, x, claims, grids)


class FeatureMaps(NamedTuple):
    """Some rows of a data set, with the classifier's logits and feature maps, on the CPU."""

    rows: Tensor
    logits: Tensor
    maps: Tensor


class FreeSurrogate(Surrogate):
    """A 1×1 modulator, whose channels are each replaced by a codebook entry and then pooled."""

    def __init__(
        self, shape: MapShape, n_classes: int, recipe: DistilledRecipe, rounds: int
    ) -> None:
        super().__init__(shape, n_classes, recipe, rounds)
        self.hand_size = count = recipe.features or max(64, 2 * rounds)
        self.hessian_weight = recipe.hessian_weight
        # With a single linear layer the Hessian, and so its penalty, would be zero.
        layers = nn.Linear(shape.channels, count), nn.SiLU(), nn.Linear(count, count)
        self.modulator = nn.Sequential(*layers)
        self.judge = nn.Linear(count, n_classes)

    def read(self, places: Tensor) -> Hand:
        codes = self.codebook.nearest(self.modulator(places).mT)
        maps = self.codebook.entries[codes]
        features = torch.arange(self.hand_size, device=codes.device).expand_as(codes)
        return Hand.of(features, codes, maps.mean(-1), maps.unflatten(2, self.shape[1:]))

    def board(self, hand: Hand, prediction: Tensor) -> Board:
        contributions = hand.amounts[..., None] * self.judge.weight.detach().T
        maps = self.codebook.entries.detach()[hand.codes]
        return Board(contributions, self.judge.bias.detach(), prediction, maps)

    def distil(self, places: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The loss against the classifier's logits, and the surrogate's own logits."""
        quantized, loss = self.codebook(self.modulator(places).mT)
        own = self.judge(quantized.mean(-1))
        if self.hessian_weight and self.training:
            vectors = places.flatten(0, 1)
            some = vectors[torch.randint(len(vectors), (_PENALISED_PLACES,))]
            loss = loss + self.hessian_weight * hessian_penalty(self.modulator, some)
        return loss + functional.cross_entropy(own, logits.argmax(1)), own

    def fit(self, job: Fitting, most_games: int) -> tuple[Deals, Deals]:
        room = _MOST_MAP_VALUES // math.prod(self.shape)
        train, val = (self._feature_maps(job, rows) for rows in job.rows(room))
        count = min(_SAMPLE_IMAGES, max(1, _SAMPLE_PLACES // self.n_places))
        some = train.maps[torch.randperm(len(train.rows))[:count]]
        vectors = some.flatten(2).mT.flatten(0, 1).to(self.mean)
        self.mean.copy_(vectors.mean(0))
        self.spread.copy_((vectors - self.mean).std(correction=0).clamp(min=1e-12))
        job.run(self._stage(job, train, val))
        # A judge that trained with the players would learn their signals, not the classifier.
        self.requires_grad_(False).eval()
        parallel.sync_weights(self)  # different machines may round differently
        games, held = (Deals(p.rows, p.logits, self._stored_hands(p.maps)) for p in (train, val))
        if job.recipe.examples:
            self._fill_gallery(job, train, games.hand)
        return games, held

    def _feature_maps(self, job: Fitting, rows: Tensor) -> FeatureMaps:
        cache, logits = job.settings.cache, torch.empty(len(rows), self.n_classes)
        maps = mapped((len(rows), *self.shape), MAP_TYPE, cache_root(cache))
        for at, *shard in self._stream(
            job.classifier, job.data, rows, cache, job.settings.progress
        ):
            logits[at], maps[at] = shard
        return FeatureMaps(rows, logits, maps)

    def _stage(self, job: Fitting, train: FeatureMaps, val: FeatureMaps) -> Stage:
        size = min(max(len(train.rows) // 16, 4), 64)
        epochs = min(max(math.ceil(1500 * size / len(train.rows)), 8), 60)
        plan = job.settings.over(Plan(epochs, epochs, size, 3e-3, 0.0, 0.01, 0.0, one_cycle=True))
        objective, rows = _Distillation(self, train, val), (train.rows, val.rows)
        return Stage.on_positions(
            "surrogate", objective, self, self.parameters(), job.data, rows, plan
        )

    def _fill_gallery(self, job: Fitting, train: FeatureMaps, hand: Hand) -> None:
        """Keep the training crops that activate each feature most."""
        backbone, grid = job.classifier.backbone, self.shape[1:]
        first = Runner(backbone, job.data.inputs).load(train.rows[:2])
        slopes = evidence(job.classifier, first).gradient
        # Where the map is not simply pooled, a place's feature can come from anywhere.
        is_pooled = (
            slopes is not None and slopes.std((2, 3)).norm() <= 0.01 * slopes[..., 0, 0].norm()
        )
        share = max(0.5, min(1, 3 / max(grid))) if is_pooled else 1
        images, slots = _strongest(hand, job.recipe.examples)
        crops = [b""] * len(images)
        with progress_bar("Cutting examples", len(images), job.settings.progress) as bar:
            for image in images.unique().tolist():
                picture = picture_of(backbone, job.data.inputs[int(train.rows[image])])
                peaks = self.read(self.places(train.maps[image, None])).maps[0].flatten(1).argmax(1)
                for crop in (images == image).nonzero().flatten().tolist():
                    crops[crop] = _cut(picture, int(peaks[slots[crop]]), grid, share)
                    bar.advance()
        for feature, file in zip(hand.features[images, slots].tolist(), crops, strict=True):
            self.gallery.setdefault(feature, []).append(file)


class _Distillation(nn.Module):
    def __init__(self, surrogate: FreeSurrogate, train: FeatureMaps, val: FeatureMaps) -> None:
        super().__init__()
        self.surrogate, self._parts = surrogate, {True: train, False: val}

    def forward(self, batch: Batch) -> tuple[Tensor, Tally]:
        part, rows = self._parts[self.training], batch.x.cpu()
        logits = part.logits[rows].to(batch.x.device)
        with per_process_seed(), self.surrogate.full_precision():
            loss, own = self.surrogate.distil(self.surrogate.places(part.maps[rows]), logits)
        hits = own.argmax(1) == logits.argmax(1)
        return loss * batch.fraction, {"accuracy": (hits.sum(), torch.tensor(len(hits)))}


def _cut(picture: Image.Image, place: int, grid: tuple[int, int], share: float) -> bytes:
    """Crop a picture around one cell of a grid, to ``share`` of its width and height."""
    row, column = divmod(place, grid[1])
    centre = np.array([(column + 0.5) / grid[1], (row + 0.5) / grid[0]])
    left, top, right, bottom = box_around(centre, share) * (picture.size * 2)
    box = (left, top, min(right, picture.width), min(bottom, picture.height))
    side = min(math.ceil(share * max(picture.size)), Surrogate.crop_side)
    return encode_picture(picture.resize((side, side), Image.Resampling.BICUBIC, box))


def _strongest(hand: Hand, examples: int) -> tuple[Tensor, Tensor]:
    """The image and the position in its hand of each feature's examples, the best first."""
    amounts, features = hand.amounts.abs().flatten(), hand.features.flatten()
    order = amounts.argsort(descending=True, stable=True)
    order = order[amounts[order] >= _FAINT * hand.amounts.abs().amax(1).median()]
    width = hand.amounts.shape[1]
    order = order[features[order].argsort(stable=True)]
    ranks = torch.arange(len(order)) - torch.searchsorted(features[order], features[order])
    order, ranks = order[ranks < examples], ranks[ranks < examples]
    # If there are too many, every feature gets its first example before any gets a second.
    kept = (ranks - amounts[order].tanh() / 2).argsort(stable=True)[:MOST_CROPS]
    return order[kept] // width, order[kept] % width
