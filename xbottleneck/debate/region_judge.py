"""The default judge, which is the classifier itself.

An argument is a region of the image. Its weight is how far the classifier's margin falls when other
images' pixels replace it. The starting score is the rest of the margin, which no single region
accounts for.
"""

from contextlib import suppress
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.progress import say
from xbottleneck.base.seeding import in_turns
from xbottleneck.data.filters import pooled
from xbottleneck.data.pictures import as_image, encode_picture
from xbottleneck.debate.donors import KEPT_FOR_EACH, Donors
from xbottleneck.debate.judge import (
    DONORS,
    MOST_CROPS,
    PRECEDENTS,
    Deals,
    Fitting,
    Hand,
    Shortcuts,
    TwoSidedJudge,
)
from xbottleneck.debate.precedents import CITED, Precedents
from xbottleneck.debate.recipe import RegionRecipe
from xbottleneck.debate.regions import NO_REGION, RegionFinder, Regions, covers
from xbottleneck.debate.results import Debates
from xbottleneck.debate.subject import SubjectProbe
from xbottleneck.features.image_text import SIGLIP
from xbottleneck.features.patches import SIDE, PatchEncoder, Patches, reading_once
from xbottleneck.features.runner import Runner
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.patterns.dictionary import directions
from xbottleneck.patterns.examples import ImageSource, Spot, shown
from xbottleneck.patterns.naming import VOCABULARY, guessed_names, load_namer
from xbottleneck.swaps.audited import AuditLike
from xbottleneck.swaps.pixels import colour_scale

_REGIONS, _CODES = 6, 48
# The codebook is fitted on this many images. Few others are dealt, since each takes many passes.
_QUANTIZED, _MOST_GAMES, _HELD_OUT = 128, 100, 16
_PRECEDENT_SIDE, _NAMING_CROPS = 128, 6
# A code stands for an audit's pattern if each comes with the other this often.
_TOGETHER, _FEWEST_TOGETHER = 0.6, 3
_OWN_FEATURES = (
    "DINOv2 was {}, so the debate uses the model's own features to divide images into regions and "
    "to find similar images. The regions may not match the outlines of objects, and the similar "
    "images share the model's biases."
)
_NO_DONORS = (
    "This debate was saved without training images, so regions are replaced by noise in their "
    "colours. That can itself look like a class. Fit it again for reliable weights."
)


class RegionJudge(TwoSidedJudge):
    """Feature ``c * stride + j`` is a region with code j that speaks for class c.

    Higher values of j pad a hand.

    Args:
        widths: The numbers of channels in the classifier's feature map and in its input.
        count: The number of precedents.
    """

    crop_side, is_measured = 96, True
    precedents: Precedents

    def __init__(
        self,
        encoder: PatchEncoder | None,
        widths: tuple[int, int],
        n_classes: int,
        rounds: int,
        recipe: RegionRecipe,
        count: int,
    ) -> None:
        self.n_regions, self.n_codes = recipe.features or _REGIONS, recipe.codebook_size or _CODES
        # With one more feature than rounds on each side, even the last move is a choice.
        super().__init__(n_classes, max(self.n_regions, rounds + 1))
        self.stride, self._widths, self._recipe = self.n_codes + self.kinds, widths, recipe
        self.finder = RegionFinder(encoder, widths, self.n_codes)
        self.n_places = self.finder.grid[0] * self.finder.grid[1]
        self.donors = Donors(KEPT_FOR_EACH * recipe.donors, n_classes, widths[1])
        self.precedents = Precedents(count, self.finder.width)
        self.subject = SubjectProbe(self.finder.width)
        self.names = [(None, False)] * self.n_codes

    @property
    def mean(self) -> Tensor:  # type: ignore[override]
        return self.finder.mean

    @classmethod
    def start(cls, job: Fitting) -> Self:
        recipe, encoder = cast(RegionRecipe, job.recipe), None
        with suppress(UsageError):
            encoder = PatchEncoder(SIDE) if recipe.subject else None
        shape = job.data.inputs.shape(job.classifier.backbone.preprocessing)
        widths, count = (job.shape.channels, shape[0]), len(_precedent_rows(job))
        judge = cls(encoder, widths, job.n_classes, job.rounds, recipe, count)
        if encoder is None and recipe.subject:
            say(judge._own_features())
        return judge

    @classmethod
    def blank(cls, config: dict[str, Any]) -> Self:
        encoder = config["encoder"] and PatchEncoder(SIDE, config["encoder"])
        widths, recipe = tuple(config["widths"]), RegionRecipe(**config["recipe"])
        sizes = len(config["classes"]), config["rounds"]
        judge = cls(encoder, widths, *sizes, recipe, config["precedents"])
        judge.restore(config)
        return judge

    def config(self) -> dict[str, Any]:
        encoder = self.finder.encoder and self.finder.encoder.architecture
        about = {"encoder": encoder, "widths": self._widths, "precedents": len(self.precedents)}
        return super().config() | about

    def _own_features(self) -> str:
        return _OWN_FEATURES.format("not available" if self._recipe.subject else "turned off")

    def caveats(self) -> list[str]:
        own = [self._own_features()] * (self.finder.encoder is None)
        return own + [_NO_DONORS] * (DONORS not in self.gallery)

    def pattern_of(self, code: int) -> int | None:
        return next((index for own, index in self.shortcuts.matches if own == code), None)

    def example_key(self, feature: int) -> int:
        return feature % self.stride

    @reading_once()
    def fit(self, job: Fitting, most_games: int) -> tuple[Deals, Deals]:
        (train, val), classifier, settings = job.rows(), job.classifier, job.settings
        runner = Runner(classifier.backbone, job.data.inputs)
        matrix, offset = colour_scale(runner, train[:_QUANTIZED])
        self.donors.matrix.copy_(matrix)
        self.donors.offset.copy_(offset)
        # The precedents come first, so that one pass over an image serves both purposes.
        cited, others = _precedent_rows(job), in_turns(train, job.labels[train])
        rows = torch.cat([cited, others[~torch.isin(others, cited)]])[: max(len(cited), _QUANTIZED)]
        quantized = rows[:_QUANTIZED]

        @torch.no_grad()
        def read(part: Tensor, x: Tensor) -> tuple[Any, ...]:
            is_kept = torch.isin(part, quantized)
            logits, patches = self._read(classifier, x, bool(is_kept.any()))
            pixels = self.donors.pixels(x).cpu()[torch.isin(part, cited)]
            files = [encode_picture(as_image(one, _PRECEDENT_SIDE), 85) for one in pixels]
            parts = logits.cpu()[is_kept], patches.tokens.cpu()[is_kept], patches.whole.cpu()
            return files, *parts, patches.attention.cpu()[is_kept]

        title = "Reading images" if settings.progress else None
        files, *columns = zip(*runner.each(rows, read, title), strict=True)
        logits, tokens, whole, attention = (torch.cat(one).to(self.mean) for one in columns)
        patches = Patches(tokens, whole, attention)
        self.finder.fit(patches, settings.seed)
        if len(cited):
            self.precedents.keep(whole[: len(cited)] / self.finder.scale, job.labels[cited], cited)
        if len(cited) and self._recipe.examples:
            self.gallery[PRECEDENTS] = [file for part in files for file in part][:MOST_CROPS]
        self._choose_donors(runner, quantized, logits.cpu())
        finder = self.finder
        self.subject.fit(
            job, finder.grid, lambda x: finder.directions(self._read(classifier, x)[1].tokens)
        )
        parallel.sync_weights(self)  # different machines may round differently
        regions = Regions(*(one.cpu() for one in self.finder(patches, self.n_regions)))
        self._find_examples(job, quantized, regions)
        if job.audit is not None:
            self._match_patterns(job.audit, classifier, runner, quantized, regions)
        games, held = (
            self.deal_rows(classifier, job.data, own, False, settings.progress)
            for own in (train[: min(most_games, _MOST_GAMES)], val[:_HELD_OUT])
        )
        return games, held

    def _choose_donors(self, runner: Runner, rows: Tensor, logits: Tensor) -> None:
        """The predicted classes take turns, so that the donors favour none of them."""
        count, decisions = len(self.donors.logits), logits.argmax(1)
        members = [(decisions == one).nonzero()[:, 0] for one in decisions.unique()]
        members.sort(key=lambda own: int(own[0]))
        own = (members[turn % len(members)] for turn in range(count))
        at = torch.stack([one[turn // len(members) % len(one)] for turn, one in enumerate(own)])
        self.gallery[DONORS] = self.donors.keep(runner.load(rows[at]), logits[at])

    def _find_examples(self, job: Fitting, rows: Tensor, regions: Regions) -> None:
        """Crop the patches that are most like each code, and guess names from those crops."""
        source, recipe = ImageSource(job.data.inputs, job.classifier.backbone), self._recipe
        (height, width), crops = self.finder.grid, {}
        for code in regions.codes[regions.codes >= 0].unique().tolist():
            cosines, at = regions.cosines.where(regions.codes == code, -2).max(1)
            best = cosines.argsort(descending=True)[
                : max(recipe.examples, _NAMING_CROPS * recipe.names)
            ]
            best = best[cosines[best] > -2]
            places = zip(rows[best].tolist(), regions.peaks[best, at[best]].tolist(), strict=True)
            spots = [
                Spot(row, (at % width + 0.5) / width, (at // width + 0.5) / height)
                for row, at in places
            ]
            crops[code] = list(map(source.crop, spots))
            kept = crops[code][: recipe.examples]
            self.gallery[code] = [encode_picture(shown(one, 1, self.crop_side)) for one in kept]
        how = job.classifier.backbone.device, job.settings.cache, job.settings.progress
        if recipe.names and (namer := load_namer(SIGLIP, True, *how, [])):
            # Several codes may rightly share a name, so each is a group of its own.
            each, groups = [list(map(shown, own)) for own in crops.values()], list(map(str, crops))
            guesses = guessed_names(each, groups, len(each), list(VOCABULARY), namer)
            for code, guess in zip(crops, guesses, strict=True):
                self.names[code] = guess, guess is not None

    def _match_patterns(
        self,
        audit: AuditLike,
        classifier: FrozenClassifier,
        runner: Runner,
        rows: Tensor,
        regions: Regions,
    ) -> None:
        """Give a code the name of an audit's pattern, if the two lie together in most images."""
        dictionary, found = audit.dictionary, Shortcuts.of(audit, classifier.label)
        if len(dictionary.mean) != self._widths[0]:
            raise UsageError("audit= was made at another input size. Wrap with the audit's own.")

        @torch.no_grad()
        def read(_: Tensor, x: Tensor) -> Tensor:
            maps = classifier.logits_and_map(x)[1].float().cpu()
            return (
                directions(maps, dictionary.mean.cpu()) @ dictionary.centres.cpu().T
            ).mT.unflatten(2, maps.shape[2:])

        self.shortcuts = found._replace(patterns=[])
        if not len(dictionary):
            return
        cosines = torch.cat(list(runner.each(rows, read)))
        best, peaks = cosines.flatten(2).max(2)
        is_present = best >= dictionary.min_cosine.cpu()
        members = regions.members.flatten(0, 1).unflatten(1, self.finder.grid).float()
        shares = functional.normalize(
            pooled(members, (cosines.shape[2], cosines.shape[3])).flatten(1), 1
        ).unflatten(0, (len(rows), -1))
        # A pattern's strongest cell belongs to the region that has most of itself there.
        owners = regions.codes.gather(
            1, shares.gather(2, peaks[:, None].expand(-1, self.n_regions, -1)).argmax(1)
        )
        together = (
            functional.one_hot(owners.clamp(min=0), self.n_codes) * is_present[..., None]
        ).sum(0)
        seen = regions.codes[regions.codes >= 0].bincount(minlength=self.n_codes)
        least = _TOGETHER * torch.maximum(is_present.sum(0)[:, None], seen)
        matches = (together >= least.clamp(min=_FEWEST_TOGETHER)).T.nonzero().tolist()
        for code, index in matches:
            if (pattern := audit.patterns[index]).name:
                self.names[code] = pattern.name, pattern.name_is_guess
        suspects = [code for code, index in matches if index in found.patterns]
        self.shortcuts = found._replace(patterns=suspects, matches=matches)

    def _read(
        self, classifier: FrozenClassifier, x: Tensor, is_guided: bool = False
    ) -> tuple[Tensor, Patches]:
        x = classifier.backbone.accept(x)
        logits, patches = self.finder.read(classifier, x, self.donors.pixels(x), is_guided)
        if not logits.isfinite().all():
            raise DataError("The classifier's output is NaN or infinite. Check the input.")
        return logits, patches

    def glance(self, classifier: FrozenClassifier, x: Tensor) -> tuple[Tensor, Tensor]:
        if not len(self.precedents):
            return super().glance(classifier, x)
        logits, patches = self._read(classifier, x)
        return logits, patches.whole / self.finder.scale

    def deal(
        self, classifier: FrozenClassifier, x: Tensor, rivals: Tensor | None = None
    ) -> tuple[Tensor, Hand]:
        logits, patches = self._read(classifier, x, True)
        prediction = logits.argmax(1, keepdim=True)
        sides = torch.cat(
            [prediction, logits.scatter(1, prediction, -torch.inf).argmax(1, True)], 1
        )
        if rivals is not None:
            rivals = rivals.to(sides)
            sides[:, 1] = rivals.where((rivals >= 0) & (rivals != sides[:, 0]), sides[:, 1])
        margins = -logits.gather(1, sides).diff()[:, 0]
        with self.full_precision():
            codes, members, peaks, _ = self.finder(patches, self.n_regions)
            chances = self.subject(self.finder.directions(patches.tokens)) - 0.5
            on_subject = 0.5 + (members * chances[:, None]).sum(2) / members.sum(2).clamp(min=1)
        grids = members.unflatten(2, self.finder.grid)
        effects = self._effects(classifier, x, sides, margins, grids)
        # Each side has a place for every region, and holds those that speak for it.
        padded = (0, self.kinds - self.n_regions)
        amounts = functional.pad(torch.stack([effects, -effects], 1).relu(), padded)
        is_held = amounts > 0

        def dealt(values: Tensor, empty: float) -> Tensor:
            return functional.pad(values, padded)[:, None].where(is_held, empty).flatten(1)

        padding = self.n_codes + torch.arange(self.kinds, device=x.device)
        numbers = functional.pad(codes, padded)[:, None].where(is_held, padding)
        maps = (
            functional.pad(grids.float(), (0, 0, 0, 0, *padded))[:, None] * is_held[..., None, None]
        )
        return logits, Hand(
            features=(sides[..., None] * self.stride + numbers).flatten(1),
            codes=dealt(codes, NO_REGION),
            amounts=amounts.flatten(1),
            maps=maps.flatten(1, 2),
            start=margins - effects.sum(1),
            on_subject=dealt(on_subject, 0.5),
            peaks=dealt(peaks, -1),
            embedding=patches.whole / self.finder.scale,
        )

    def _effects(self, classifier: FrozenClassifier, x: Tensor, *given: Any) -> Tensor:
        files = self.gallery.get(DONORS, ())
        return self.donors.effects(classifier, files, classifier.backbone.accept(x), *given)

    def effects(self, classifier: FrozenClassifier, x: Tensor, games: Debates) -> Tensor:
        return games.weights

    def second_opinion(self, classifier: FrozenClassifier, x: Tensor, games: Debates) -> Tensor:
        """B×2n: each argument's weight, measured again with other donors."""
        sides = torch.stack([games.prediction, games.rival], 1)
        falls = self._effects(classifier, x, sides, games.margin, games.grids, True)
        falls[:, 1::2] *= -1
        return falls

    def maps(
        self, classifier: FrozenClassifier, x: Tensor, games: Debates, row: int, trace: bool
    ) -> Tensor:
        return covers(games.grids[row], x.shape[2:])


def _precedent_rows(job: Fitting) -> Tensor:
    """Labelled training images, with the classes taking turns."""
    train, most = job.rows()[0], cast(RegionRecipe, job.recipe).precedents
    known = train[job.labels[train] >= 0]
    return in_turns(known, job.labels[known])[
        : max(1000, CITED * job.n_classes) if most is None else most
    ]
