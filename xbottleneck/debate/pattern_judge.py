"""The quick judge, which shares out the evidence in the model's last feature map, in one pass.

A debate is about the margin between two classes. Each place of the feature map is assigned to the
class that its evidence favours. Within that class it joins the pattern that it matches, or else a
plain region. The part of the margin that belongs to no place is the starting score. So no place
argues for both sides, and the weights and the starting score add up to the margin.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base import parallel
from xbottleneck.base.errors import MAX_CODES, UsageError
from xbottleneck.data.filters import pooled
from xbottleneck.data.pictures import encode_picture
from xbottleneck.debate.judge import (
    MOST_CROPS,
    TRACE,
    Deals,
    Fitting,
    Hand,
    MapShape,
    Shortcuts,
    TwoSidedJudge,
    wrong_size,
)
from xbottleneck.debate.recipe import PatternRecipe
from xbottleneck.debate.rules import Outcome
from xbottleneck.debate.subject import SubjectProbe, side_of
from xbottleneck.features.image_text import SIGLIP
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import Evidence, evidence
from xbottleneck.models.task import Task, class_names
from xbottleneck.patterns.cells import CellReader, features_and_terms, grid_of
from xbottleneck.patterns.dictionary import Dictionary, directions
from xbottleneck.patterns.examples import shown
from xbottleneck.patterns.naming import VOCABULARY, guess_names, load_namer
from xbottleneck.patterns.pattern import Pattern, identity_of, listed_patterns
from xbottleneck.patterns.search import FoundPatterns, find_patterns

NO_PATTERN = -1
_PATTERNS = 8
# A place matches a pattern if its similarity exceeds this quantile of other classes' places.
_BEYOND_CHANCE, _CONTROL_IMAGES = 0.98, 64
# Each side's number of plain regions, and the least distance between their peaks, in image sides.
_REGIONS, _APART = 2, 0.3


class PatternJudge(TwoSidedJudge):
    """Splits the classifier's own evidence among patterns and plain regions.

    Feature ``c * kinds + j`` is class c's j-th pattern. A class's last `_REGIONS` features are its
    plain regions. A hand holds the predicted class's features, and then the rival's.

    Attributes:
        table: classes×kinds pattern ids, padded with `NO_PATTERN`.
        chance_cosine: For each pattern, the similarity that other classes' places seldom exceed.
        usual: The mean logits of the calibration images.
    """

    table: Tensor
    usual: Tensor
    chance_cosine: Tensor
    crop_side = 96

    def __init__(self, dictionary: Dictionary, n_classes: int, kinds: int, shape: MapShape) -> None:
        super().__init__(n_classes, kinds)
        self.dictionary = dictionary
        self.n_places, self.n_codes = math.prod(grid_of(*shape[1:])), len(dictionary)
        self.subject = SubjectProbe(shape.channels)
        self.register_buffer("table", torch.full((n_classes, kinds), NO_PATTERN))
        self.register_buffer("chance_cosine", dictionary.min_cosine.clone())
        self.register_buffer("mean", dictionary.mean.clone())
        self.register_buffer("usual", torch.zeros(n_classes))

    @classmethod
    def start(cls, job: Fitting) -> Self:
        audit, label = job.audit, job.classifier.label
        found = audit or _own_patterns(job)
        if len(found.dictionary.mean) != job.shape.channels:
            raise UsageError("audit= was made at another input size. Wrap with the audit's own.")
        class_indices = found.dictionary.class_indices.cpu()
        if audit is not None and label is not None:
            class_indices = torch.where(class_indices == label, 1, -1)
        # With one more feature than rounds on each side, even the last move is a choice.
        most = int(class_indices[class_indices >= 0].bincount(minlength=1).max())
        kinds = max(most + _REGIONS, job.rounds + 1)
        judge = cls(copy.deepcopy(found.dictionary), job.n_classes, kinds, job.shape)
        for class_index in class_indices[class_indices >= 0].unique().tolist():
            (ids,) = (class_indices == class_index).nonzero(as_tuple=True)
            judge.table[class_index, : len(ids)] = ids
        judge.names = [(pattern.name, pattern.name_is_guess) for pattern in found.patterns]
        judge._copy_examples(found.patterns, job.recipe.examples)
        judge.shortcuts = (
            Shortcuts.of(audit, label) if audit else Shortcuts(identity_of(found.patterns))
        )
        return judge

    def _copy_examples(self, patterns: Sequence[Pattern], most: int) -> None:
        wanted = [
            (rank, feature, example)
            for feature, index in enumerate(self.table.flatten().tolist())
            for rank, example in enumerate(patterns[index].examples[:most] if index >= 0 else ())
        ]
        # If there are too many, every feature gets its first example before any gets a second.
        for _, feature, example in sorted(wanted, key=lambda one: one[0])[:MOST_CROPS]:
            crop = shown(example.source.crop(example.spot), 1, self.crop_side)
            self.gallery.setdefault(feature, []).append(encode_picture(crop))

    def fit(self, job: Fitting, most_games: int) -> tuple[Deals, Deals]:
        (train, val), classifier = job.rows(), job.classifier
        self.subject.fit(job, grid_of(*job.shape[1:]), lambda x: self._places(classifier, x)[2])
        self._calibrate(job, train[:_CONTROL_IMAGES])
        parallel.sync_weights(self)  # different machines may round differently
        games, held = (
            self.deal_rows(classifier, job.data, rows, False, job.settings.progress)
            for rows in (train[:most_games], val)
        )
        return games, held

    def _places(self, classifier: FrozenClassifier, x: Tensor) -> tuple[Tensor, ...]:
        """A batch's logits, its mean features, and each place's direction, on the CPU."""
        logits, maps = classifier.logits_and_map(x)
        places = directions(pooled(maps, grid_of(*maps.shape[2:])), self.dictionary.mean)
        return logits.float().cpu(), maps.float().mean((2, 3)).cpu(), places.cpu()

    @torch.no_grad()
    def _calibrate(self, job: Fitting, rows: Tensor) -> None:
        """Measure the mean place, the mean logits, and each pattern's chance similarity.

        A network gives all empty places similar features. Without this control, they would all
        match any pattern that is made of faint places.
        """
        runner = Runner(job.classifier.backbone, job.data.inputs)
        found = runner.each(rows, lambda _, x: self._places(job.classifier, x))
        logits, means, places = map(torch.cat, zip(*found, strict=True))
        self.usual.copy_(logits.mean(0))
        self.mean.copy_(means.mean(0))
        decisions = logits.argmax(1)
        for class_index, ids in enumerate(self.table):
            ids, others = ids[ids >= 0], places[decisions != class_index].flatten(0, 1)
            if len(ids) and len(others):
                cosines = others @ self.dictionary.centres[ids].cpu().T
                self.chance_cosine[ids] = cosines.quantile(_BEYOND_CHANCE, 0).to(ids.device)

    @classmethod
    def blank(cls, config: dict[str, Any]) -> Self:
        names, shape = config["pattern_names"], MapShape(*config["map_shape"])
        dictionary = Dictionary.blank(len(names), shape.channels)
        judge = cls(dictionary, len(config["classes"]), config["kinds"], shape)
        judge.restore(config)
        return judge

    def deal(
        self, classifier: FrozenClassifier, x: Tensor, rivals: Tensor | None = None
    ) -> tuple[Tensor, Hand]:
        backbone = classifier.backbone
        tap = backbone.require_tap(backbone.accept(x))
        fitted = backbone.require_tap(x.new_empty(0, *backbone.input_shape or x.shape[1:]))
        if tap.module != fitted.module or math.prod(grid := grid_of(*tap.grid)) != self.n_places:
            raise wrong_size(classifier)
        found = evidence(classifier, x, None, rivals, runner_up=True)
        assert found.rival is not None
        logits = classifier.as_logits(found.scores)
        sides = torch.stack([found.target, found.rival], 1)
        with self.full_precision():
            unit_features, terms = features_and_terms(found, self.dictionary.mean, self.mean)
            terms = terms / (1 + classifier.has_one_logit)
            return logits, self._share(found, logits, sides, unit_features, terms, grid)

    def _likeness(self, sides: Tensor, unit_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """B×2×places: each side's nearest column of `table`, the cosine, and whether it is near."""
        codes = self.table[sides]
        # `NO_PATTERN` lands on a last row of zeros, to which nothing is near.
        centres = functional.pad(self.dictionary.centres, (0, 0, 0, 1))[codes]
        least = functional.pad(self.dictionary.min_cosine, (0, 1), value=2)[codes]
        cosines = (centres @ unit_features.mT[:, None]).masked_fill(codes[..., None] < 0, -2)
        cosine, nearest = cosines.max(2)
        return nearest, cosine, cosine >= least.gather(2, nearest)

    def _hand(self, sides: Tensor, columns: Tensor, terms: Tensor, grid: tuple[int, int]) -> Hand:
        """The hand in which each side's places go to these B×2×places columns of `table`."""
        chosen = functional.one_hot(columns, self.kinds).mT
        maps = (chosen * torch.stack([terms, -terms], 1).relu()[:, :, None]).flatten(1, 2)
        features = sides[..., None] * self.kinds + torch.arange(self.kinds, device=sides.device)
        codes = self.table[sides].flatten(1)
        return Hand.of(features.flatten(1), codes, maps.sum(-1), maps.unflatten(2, grid))

    def _share(
        self,
        found: Evidence,
        logits: Tensor,
        sides: Tensor,
        unit_features: Tensor,
        terms: Tensor,
        grid: tuple[int, int],
    ) -> Hand:
        """Split the B×places terms of the margin among the features of the B×2 classes."""
        nearest, cosine, is_near = self._likeness(sides, unit_features)
        codes = self.table[sides].gather(2, nearest)
        weights = torch.stack([terms, -terms], 1).relu()
        # A deep layer's features spill over the subject's edge, where they look like its patterns.
        on_subject = self.subject(unit_features)
        usual = functional.pad(side_of(self.subject(self.dictionary.centres)), (0, 1))[codes]
        here = side_of(on_subject)[:, None]
        is_near &= (here == 0) | ((here < 0) == (usual < 0))
        # A pattern takes the places that match it beyond chance, and their similar neighbours.
        shows = is_near & (cosine > functional.pad(self.chance_cosine, (0, 1))[codes])
        own = functional.one_hot(nearest, self.kinds).mT
        clear = (own * (shows * weights * cosine.square())[:, :, None]).flatten(1, 2)
        beside = functional.max_pool2d(clear.unflatten(2, grid), 3, 1, 1).reshape(own.shape)
        is_near &= (beside * own).any(2)
        regions = self.kinds - _REGIONS + _nearest_peak(weights * ~is_near, on_subject, grid)
        hand = self._hand(sides, nearest.where(is_near, regions), terms, grid)
        shares = functional.normalize(hand.maps.flatten(2), 1, dim=2, eps=TRACE)
        return hand._replace(
            peaks=clear.argmax(2).where(clear.any(2), hand.peaks),
            start=-logits.gather(1, sides).diff()[:, 0] - terms.sum(1),
            on_subject=0.5 + (shares * (on_subject[:, None] - 0.5)).sum(2),
        )

    def agrees(self, hand: Hand, game: Outcome) -> Tensor:
        """Use the mean starting score, since an image's own absorbs whatever the places miss."""
        sides = self._classes(hand)
        totals = self.usual.cpu()[sides] + hand.amounts.unflatten(1, (2, -1)).sum(2)
        return totals[:, 0] >= totals[:, 1]


def _nearest_peak(weights: Tensor, on_subject: Tensor, grid: tuple[int, int]) -> Tensor:
    """For B×2×places weights: which of their `_REGIONS` highest peaks each place is nearest to.

    A step from on the subject to off it counts as far as one across the image.
    """
    points = torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in grid))
    across, to_peaks = torch.cdist(points, points).to(weights), []
    for _ in range(_REGIONS):
        height, at = weights.max(2)
        distances = across[at] + (on_subject[:, None] - on_subject.gather(1, at)[..., None]).abs()
        to_peaks.append(distances.where(height[..., None] > 0, math.inf))
        weights = weights * (distances > _APART)
    return torch.stack(to_peaks).argmin(0)


def _own_patterns(job: Fitting) -> FoundPatterns:
    """Find patterns by the classifier's predictions, since its classes may not be the data's."""
    recipe = cast(PatternRecipe, job.recipe)
    data, settings, rows = job.data, job.settings, job.rows()[0]
    room = max((recipe.codebook_size or MAX_CODES) // job.n_classes, 1)
    most = min(recipe.features or _PATTERNS, room)
    reader = CellReader(job.classifier, data.inputs, len(rows))
    job.classifier.backbone.measure(reader.shape)
    names = job.classifier.names or class_names(job.n_classes)
    unknown, every = Task().unknown(len(data), 0), range(job.n_classes)
    found = find_patterns(
        reader, rows, unknown, names, every, most, settings.seed, settings.progress
    )
    how = job.classifier.backbone.device, settings.cache, settings.progress
    if recipe.names and found.patterns and (namer := load_namer(SIGLIP, True, *how, [])):
        guess_names(listed_patterns(found.patterns), found.patterns, list(VOCABULARY), namer)
    return found
