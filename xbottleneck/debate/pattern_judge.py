"""The default judge: an argument is one of an audit's patterns, with the model's own evidence.

A debate is about the margin between two classes. Each place of the image goes to the class that its
evidence favours, and there to the nearest pattern. So no place argues for both sides; and under
average pooling and a linear layer, the patterns' weights add up to the margin exactly.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.errors import MAX_CODES, UsageError
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import encode_picture
from xbottleneck.data.runner import Runner
from xbottleneck.data.task import Task
from xbottleneck.debate import tracing
from xbottleneck.debate.judge import MOST_CROPS, Deals, Fitting, Hand, Judge, MapShape, wrong_size
from xbottleneck.debate.results import Debates
from xbottleneck.debate.rules import Board, Outcome
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.image_text import SIGLIP
from xbottleneck.patterns.auditing import Options, run_audit
from xbottleneck.patterns.cells import features_and_terms, grid_of
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.examples import shown
from xbottleneck.patterns.model import Audit
from xbottleneck.patterns.results import Pattern
from xbottleneck.saliency.evidence import evidence

NO_PATTERN = -1
# Added to every amount, so that even an empty feature belongs to its class.
_TRACE = 1e-20
_PATTERNS, _USUAL_IMAGES = 8, 32


class PatternJudge(Judge):
    """Feature ``c * kinds + j`` is class c's j-th pattern. The decision's class is dealt first.

    Attributes:
        table: classes×kinds pattern ids, filled up with `NO_PATTERN`.
        usual: The logits of an image that is made of average places.
    """

    table: Tensor
    usual: Tensor
    crop_side, has_regions = 96, True

    def __init__(self, dictionary: Dictionary, n_classes: int, kinds: int, shape: MapShape) -> None:
        super().__init__(n_classes)
        self.dictionary, self.kinds, self.hand_size = dictionary, kinds, 2 * kinds
        self.n_places, self.n_codes = math.prod(grid_of(*shape[1:])), len(dictionary)
        self.register_buffer("table", torch.full((n_classes, kinds), NO_PATTERN))
        self.register_buffer("mean", torch.zeros_like(dictionary.mean))
        self.register_buffer("usual", torch.zeros(n_classes))

    @classmethod
    def start(cls, job: Fitting) -> Self:
        audit, label = job.audit or _own_audit(job), job.classifier.label
        if len(audit.dictionary.mean) != job.shape.channels:
            raise UsageError("audit= was made at another input size. Wrap with the audit's own.")
        class_indices = audit.dictionary.class_indices.cpu()
        if label is not None and audit.many_labels:
            class_indices = torch.where(class_indices == label, 1, -1)
        # With one more feature than rounds on each side, even the last move is a choice.
        kinds = max(
            int(class_indices[class_indices >= 0].bincount(minlength=1).max()), job.rounds + 1
        )
        judge = cls(copy.deepcopy(audit.dictionary), job.n_classes, kinds, job.shape)
        for class_index in class_indices[class_indices >= 0].unique().tolist():
            (ids,) = (class_indices == class_index).nonzero(as_tuple=True)
            judge.table[class_index, : len(ids)] = ids
        judge.names = [(pattern.name, pattern.name_is_guess) for pattern in audit.patterns]
        judge._copy_examples(audit.patterns, job.recipe.examples)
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

        @torch.no_grad()
        def means(_: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            logits, maps = classifier.logits_and_map(x)
            return logits.cpu(), maps.float().mean((2, 3)).cpu()

        found = Runner(classifier.backbone, job.data.inputs).each(train[:_USUAL_IMAGES], means)
        for own, parts in zip((self.usual, self.mean), zip(*found, strict=True), strict=True):
            own.copy_(torch.cat(parts).mean(0))
        games, held = (
            self.deal_rows(classifier, job.data, rows, False, job.settings.progress)
            for rows in (train[:most_games], val)
        )
        return games, held

    @classmethod
    def blank(cls, config: dict[str, Any]) -> Self:
        names, shape = config["pattern_names"], MapShape(*config["map_shape"])
        dictionary = Dictionary.blank(len(names), shape.channels)
        judge = cls(dictionary, len(config["classes"]), config["kinds"], shape)
        judge.names = [(name, bool(is_guess)) for name, is_guess in names]
        return judge

    def config(self) -> dict[str, Any]:
        return {"pattern_names": self.names, "kinds": self.kinds}

    def deal(
        self, classifier: FrozenClassifier, x: Tensor, rival: int | None = None
    ) -> tuple[Tensor, Hand]:
        backbone = classifier.backbone
        tap = backbone.require_tap(backbone.accept(x))
        fitted = backbone.require_tap(x.new_empty(0, *backbone.input_shape or x.shape[1:]))
        if tap.module != fitted.module or math.prod(grid := grid_of(*tap.grid)) != self.n_places:
            raise wrong_size(classifier)
        rivals = None if rival is None else torch.full((len(x),), rival)
        found = evidence(classifier, x, None, rivals, runner_up=True)
        assert found.rival is not None
        with self.full_precision():
            unit_features, terms = features_and_terms(found, self.dictionary.mean, self.mean)
            sides = torch.stack([found.target, found.rival], 1)
            terms = terms / (1 + classifier.has_one_logit)
            if found.gradient is not None:
                # The head's bias belongs to no place, so every place carries an equal share.
                terms = terms - self.usual[sides].diff() / terms.shape[1]
            codes = self.table[sides]
            # `NO_PATTERN` lands on a last row of zeros. A class with no pattern gets one of these.
            centres = functional.pad(self.dictionary.centres, (0, 0, 0, 1))[codes]
            likeness = (centres @ unit_features.mT[:, None]).masked_fill(codes[..., None] < 0, -2)
            nearest = functional.one_hot(likeness.argmax(2), self.kinds).mT
            maps = (nearest * torch.stack([terms, -terms], 1).relu()[:, :, None]).flatten(1, 2)
        features = sides[..., None] * self.kinds + torch.arange(self.kinds, device=x.device)
        hand = Hand(features.flatten(1), codes.flatten(1), maps.sum(-1), maps.unflatten(2, grid))
        return classifier.as_logits(found.scores), hand

    def deal_rows(
        self,
        classifier: FrozenClassifier,
        data: Data,
        rows: Tensor,
        cache: CacheLike,
        progress: bool,
    ) -> Deals:
        """No cache holds evidence."""
        if not len(rows):
            return Deals(rows, torch.zeros(0, self.n_classes), None)

        def deal(_: Tensor, x: Tensor) -> list[Tensor]:
            logits, hand = self.deal(classifier, x)
            return [part.cpu() for part in (logits, *hand)]

        title = "Reading images" if progress else None
        parts = Runner(classifier.backbone, data.inputs).each(rows, deal, title)
        logits, *hand = map(torch.cat, zip(*parts, strict=True))
        return Deals(rows, logits, Hand(*hand))

    def board(self, hand: Hand, prediction: Tensor) -> Board:
        each = self.for_own_class(hand._replace(amounts=hand.amounts + _TRACE), self.kinds)
        padding = (hand.codes == NO_PATTERN) & (hand.amounts == 0)
        return Board(
            each, each.new_zeros(self.n_classes), prediction, hand.maps.flatten(2), padding
        )

    def sides(self, hand: Hand, game: Outcome, logits: Tensor) -> tuple[Tensor, Tensor]:
        rivals = hand.features[:, -1] // self.kinds
        return rivals, torch.stack([game.prediction, rivals], 1)

    def trace(self, classifier: FrozenClassifier, x: Tensor, games: Debates, row: int) -> Tensor:
        sides = int(games.prediction[row]), int(games.rival[row])
        return tracing.sharpened(classifier, x, sides, games.grids[row].to(x.device))


def _own_audit(job: Fitting) -> Audit:
    """By the classifier's own decisions, since its classes need not be the data's."""
    recipe, data, given = job.recipe, job.data, job.settings
    room = max((recipe.codebook_size or MAX_CODES) // job.n_classes, 1)
    most = min(recipe.features or _PATTERNS, room)
    options = Options(
        None, recipe.names, SIGLIP, False, most, given.seed, given.cache, given.progress
    )
    bare = replace(data, labels=Task().unknown(len(data), 0), classes=[], task=Task())
    return run_audit(job.classifier, bare, job.rows()[0], options)
