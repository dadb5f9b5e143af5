"""The candidate set-ups that people commonly train with, and a cached runner for them."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import RandomResizedCrop

from xbottleneck.base.devices import batch_size
from xbottleneck.base.errors import DataError
from xbottleneck.base.progress import Bar
from xbottleneck.base.seeding import seeded
from xbottleneck.data.inputs import ImageFiles, Inputs, as_tensor, stacked
from xbottleneck.models import Backbone, Pipeline, Preprocessing
from xbottleneck.models.declaration import numbers_text
from xbottleneck.models.preprocessing import IMAGE_FOLDER, IMAGENET_MEAN, IMAGENET_STD, Decoding
from xbottleneck.models.probing import copy_of, evaluating, hooked

AXES = ("statistics", "size", "resize")
RESIZE = ("crop_mode", "crop_pct", "interpolation")
_SIDES = (32, 64, 96, 128, 160, 192, 224, 256, 299, 320, 384, 448, 512)
_RARE_SIDES = (28, 48, 80, 100, 112, 144, 150, 176, 200, 240, 288, 352, 416)
_RESIZES = (("squash", 1.0), ("center", 0.875))
# The smallest share of the area that a random crop keeps: torchvision's default, and a milder one.
_RANDOM_CROPS = (0.08, 0.5)
_STATISTICS = ((IMAGENET_MEAN, IMAGENET_STD), (0.5, 0.5), (0.0, 1.0))
# ImageNet's statistics with their channels swapped too, and Caffe's form of them.
_BGR_STATISTICS = ((IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]), ((0.4076, 0.458, 0.485), 1 / 255))

# A candidate's weights and transform_input.
_Model = tuple[str | None, bool | None]

_CHUNK = 16
# The number of channels that are sampled from each batch norm.
_CHANNELS = 64
_PIXELS_KEPT = 64_000_000


@dataclass(frozen=True)
class Candidate:
    """One way to run the model.

    Attributes:
        weights: The name of another set of weights in the checkpoint, or None for the model's own.
        random_crop: The smallest crop area, for a control that mimics training on random crops.
        transform_input: As in `Origins`.
    """

    pipeline: Pipeline
    decoding: Decoding
    weights: str | None = None
    random_crop: float | None = None
    transform_input: bool | None = None

    def changed(self, **fields: Any) -> Self:
        return dataclasses.replace(self, pipeline=self.pipeline.updated(fields))

    @property
    def plain(self) -> Preprocessing:
        """The pipeline of a candidate in a `SearchSpace`, which is never a user's transform."""
        return cast(Preprocessing, self.pipeline)

    @property
    def channel_order(self) -> str | None:
        """The channel order, or None unless the model takes three channels."""
        return self.pipeline.channel_order if self.pipeline.input_size[0] == 3 else None

    def swapped(self) -> Self:
        """The same candidate with red and blue swapped."""
        return dataclasses.replace(self, pipeline=self.pipeline.swapped())

    @property
    def flags(self) -> str:
        """The preprocessing, as command-line options."""
        plain = self.pipeline
        if not isinstance(plain, Preprocessing):
            return plain.name
        is_whole = plain.crop_pct == 1 and plain.crop_mode == "squash"
        crop = "" if is_whole else f" --crop-pct {plain.crop_pct}"
        order = " --channel-order bgr" if plain.channel_order == "bgr" else ""
        return (
            f"--input-size {plain.input_size[1]} --resize {plain.crop_mode}{crop} "
            f"--interpolation {plain.interpolation} --mean {numbers_text(plain.mean)} "
            f"--std {numbers_text(plain.std)}{order}"
        )


class SearchSpace:
    """Generates the candidates that are near a given one.

    Args:
        fixed: The fields of `Preprocessing` that may not change.
        images: A few of the data's images. Their own size and statistics are candidates too.
        may_crop: False leaves out the resizes that crop anything which ``first`` keeps.
    """

    def __init__(
        self,
        first: Preprocessing,
        fixed: Collection[str],
        images: Sequence[Image.Image],
        may_crop: bool = True,
    ) -> None:
        self._first, self._fixed, self._may_crop = first, set(fixed), may_crop
        self._own_resize = _resize_of(first)
        channels, self._shapes = first.input_size[0], {first.input_size}
        self._shapes |= {(channels, side, side) for side in _SIDES}
        if len({image.size for image in images}) == 1 and max(images[0].size) <= _SIDES[-1]:
            self._shapes.add((channels, images[0].height, images[0].width))
        self._rare_shapes = {(channels, side, side) for side in _RARE_SIDES}
        plain = Preprocessing((channels, 64, 64), (0.0,), (1.0,), crop_mode="squash")
        plain = plain.updated({"channel_order": first.channel_order})
        pixels = np.stack([plain.as_array(image) for image in images])
        own = pixels.mean((0, 1, 2)).round(3), pixels.std((0, 1, 2)).round(3).clip(0.001)
        self._rare_statistics = [own, (0.0, 1 / 255)]
        self._rare_statistics += _BGR_STATISTICS if first.channel_order == "bgr" else ()

    def _values(self, axis: str, with_rare: bool) -> list[dict[str, Any]]:
        first = self._first
        if axis == "size":
            shapes = self._shapes | (self._rare_shapes if with_rare else set())
            return [{"input_size": shape} for shape in sorted(shapes)]
        if axis == "resize":
            # torchvision's steps are bilinear. Pillow's own resize, and timm's steps, are bicubic.
            resizes = [self._own_resize, *((*one, "bilinear") for one in _RESIZES)]
            if with_rare:
                resizes += [(*one, "bicubic") for one in _RESIZES]
                resizes += [(mode, 1.0, "bilinear") for mode in ("center", "border")]
            if not self._may_crop:
                resizes = [one for one in resizes if one[0] != "center" or one == self._own_resize]
            return [dict(zip(RESIZE, one, strict=True)) for one in resizes]
        pairs = [(first.mean, first.std), *_STATISTICS, *self._rare_statistics * with_rare]
        return [{"mean": mean, "std": std} for mean, std in pairs]

    def along(self, axis: str, start: Candidate, with_rare: bool = False) -> list[Candidate]:
        """``start``, and the candidates that differ from it on one axis.

        Large inputs are slow, so sizes go up by only two steps. Rare ones are tried only nearby.
        """
        values = self._values(axis, with_rare)
        if axis == "size":
            below = sum(one["input_size"] < start.pipeline.input_size for one in values)
            values = values[max(below - 2, 0) * with_rare : below + 3]
        return list(dict.fromkeys([start, *self._set(start, values)]))

    def _set(self, start: Candidate, values: list[dict[str, Any]]) -> Iterator[Candidate]:
        """``start`` with each set of values, apart from the fields that are fixed."""
        return (start.changed(**{n: one[n] for n in one.keys() - self._fixed}) for one in values)

    def grid(self, start: Candidate) -> Iterator[Candidate]:
        """Vary size and statistics together, since a wrong value of one can hide the other."""
        for one in self.along("size", start):
            yield from self.along("statistics", one)

    def _next_sizes(self, start: Candidate, down: int, up: int) -> list[Candidate]:
        sizes = sorted(self.along("size", start), key=lambda one: one.pipeline.input_size)
        return sizes[max(sizes.index(start) - down, 0) : sizes.index(start) + up + 1]

    def around(self, start: Candidate) -> Iterator[Candidate]:
        """Each resize at the neighbouring sizes, since a tighter crop resembles a larger size."""
        for one in self._next_sizes(start, 1, 1):
            yield from self.along("resize", one)

    def wider(self, start: Candidate) -> list[Candidate]:
        """The common resizes that crop less than ``start``."""
        kept, resizes = start.plain.crop_pct, self.along("resize", start)
        return [one for one in resizes if one.plain.crop_pct > kept]

    def random_crops(self, start: Candidate) -> Iterator[Candidate]:
        """Controls for random-crop training, whose statistics resemble those of a larger size."""
        for one in self._next_sizes(start, 2, 0):
            whole = one.changed(crop_mode="squash", crop_pct=1.0)
            yield from (dataclasses.replace(whole, random_crop=area) for area in _RANDOM_CROPS)

    def is_usual(self, candidate: Candidate) -> bool:
        """Whether all values are common. Custom statistics with the library's resize are not."""
        own, first = candidate.plain, self._first
        is_common = _resize_of(own) in [(*one, "bilinear") for one in _RESIZES]
        is_free = self._fixed.isdisjoint(RESIZE)
        if is_free and not is_common and (own.mean, own.std) != (first.mean, first.std):
            return False
        return all(candidate in self._set(candidate, self._values(axis, False)) for axis in AXES)


def _resize_of(plain: Preprocessing) -> tuple[str, float, str]:
    return plain.crop_mode, plain.crop_pct, plain.interpolation


def decodings(inputs: Inputs, first: Decoding, declared: Decoding) -> list[Decoding]:
    """``first``, and the other ways in which image loaders decode these files."""
    if not isinstance(inputs, ImageFiles) or not any(f.is_ambiguous for f in inputs.facts.values()):
        return [first]
    depths = (inputs.bit_depth, 16, IMAGE_FOLDER.bit_depth) if inputs.bit_depth else ()
    others = [Decoding(mode, first.bit_depth) for mode in ("viewer", "pillow")]
    others += [Decoding(first.mode, depth) for depth in depths]
    return list(dict.fromkeys([first, *(inputs.stated.over(declared).over(n) for n in others)]))


class CandidateOutput(NamedTuple):
    """The model's output for one input.

    Attributes:
        logits: The class logits. A single logit becomes the second of two.
        moments: Layers×2×channels: the mean and mean square of each batch norm's input, normalised
            by its running statistics. They average 0 and 1 on the training inputs.
    """

    logits: Tensor
    moments: Tensor


class CandidateRunner:
    """Runs candidates on rows. Each distinct input goes through the model only once."""

    def __init__(self, backbone: Backbone, inputs: Inputs, bar: Bar) -> None:
        own: _Model = None, backbone.origins.transform_input
        self._own, self._backbones = backbone, {own: backbone}
        self.inputs, self._bar = inputs, bar
        self._answers: dict[tuple[Candidate, int], CandidateOutput] = {}
        # Many candidates give the same pixels. For example, a square image needs no crop.
        self._by_content: dict[tuple[_Model, bytes], CandidateOutput] = {}
        self._failed: set[Candidate] = set()
        self._items: dict[tuple[Decoding, int], Image.Image] = {}
        self._room = _PIXELS_KEPT

    def run(self, candidates: Sequence[Candidate], rows: Sequence[int]) -> list[Candidate]:
        """Returns the candidates that the model can take. Raises if the first one fails."""
        for start in range(0, len(rows), _CHUNK):
            items = dict(self._items)
            for one in candidates:
                todo = [r for r in rows[start : start + _CHUNK] if (one, r) not in self._answers]
                if not todo or one in self._failed:
                    continue
                for row in (row for row in todo if (one.decoding, row) not in items):
                    items[one.decoding, row] = self.item(one, row)
                try:
                    self._run(one, todo, [items[one.decoding, row] for row in todo])
                except DataError:
                    if one == candidates[0]:
                        raise
                    self._failed.add(one)
        return [one for one in candidates if one not in self._failed]

    def item(self, candidate: Candidate, row: int) -> Any:
        """A decoded row. The first few are cached, since every candidate needs them."""
        if (key := (candidate.decoding, row)) in self._items:
            return self._items[key]
        files = self.inputs
        item = (files.decoded(candidate.decoding) if isinstance(files, ImageFiles) else files)[row]
        if isinstance(item, Image.Image) and self._room > item.width * item.height:
            self._items[key], self._room = item, self._room - item.width * item.height
        return item

    def answers(self, candidate: Candidate, rows: Sequence[int]) -> CandidateOutput:
        """The outputs for several rows, stacked."""
        self.run([candidate], rows)
        each = [self._answers[candidate, row] for row in rows]
        return CandidateOutput(*map(torch.stack, zip(*each, strict=True)))

    def _backbone(self, model: _Model) -> Backbone:
        if model not in self._backbones:
            self._backbones[model] = copy_of(self._own)
            change_model(self._backbones[model], *model)
        return self._backbones[model]

    def _run(self, candidate: Candidate, rows: list[int], items: list[Any]) -> None:
        if area := candidate.random_crop:
            items = [_randomly_cropped(*pair, area) for pair in zip(items, rows, strict=True)]
        x = stacked([as_tensor(item, candidate.pipeline) for item in items])
        model = candidate.weights, candidate.transform_input
        keys = [(model, _digest(one)) for one in x]
        new = [at for at, key in enumerate(keys) if key not in self._by_content]
        size = batch_size(x.shape[1:], self._own.device)
        for part in (new[start : start + size] for start in range(0, len(new), size)):
            found = _answers(self._backbone(model), x[part])
            self._by_content |= {keys[at]: one for at, one in zip(part, found, strict=True)}
            self._bar.advance(len(part))
        for row, key in zip(rows, keys, strict=True):
            self._answers[candidate, row] = self._by_content[key]


def change_model(backbone: Backbone, weights: str | None, transform_input: bool | None) -> None:
    """Apply the ``weights`` and ``transform_input`` of a `Candidate`, in place."""
    if weights is not None and (file := backbone.source.declared.checkpoint):
        backbone.net.load_state_dict(file.others[weights], strict=False)
    if transform_input is not None:
        backbone.source.core.transform_input = transform_input


def _randomly_cropped(image: Image.Image, seed: int, least_area: float) -> Image.Image:
    areas, ratios = [least_area, 1], [3 / 4, 4 / 3]
    with seeded(seed):
        top, left, height, width = RandomResizedCrop.get_params(image, areas, ratios)
    return image.crop((left, top, left + width, top + height))


def _digest(x: Tensor) -> bytes:
    return hashlib.sha1(repr(x.shape).encode() + x.cpu().float().numpy().tobytes()).digest()


def _answers(backbone: Backbone, x: Tensor) -> list[CandidateOutput]:
    moments = [torch.zeros(len(x), 0, 2, _CHANNELS)]

    def note(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs[0]) == len(x):
            chosen = torch.linspace(0, norm.num_features - 1, _CHANNELS).long()
            # A narrow layer repeats its channels, and each is measured only once.
            chosen, repeats = chosen.unique(return_inverse=True)
            chosen = chosen.to(backbone.device)
            mean, variance = (one[chosen].float() for one in (norm.running_mean, norm.running_var))
            values = inputs[0][:, chosen].float().flatten(2) - mean[:, None]
            first, second = values.mean(2), values.square().mean(2)
            both = torch.stack([first / variance.sqrt(), second / variance], 1)
            # Ignore channels that training has switched off.
            both = both.masked_fill(variance < norm.eps, torch.nan).cpu()
            moments.append(both[:, None, :, repeats])

    parts = backbone.net.modules()
    norms = [p for p in parts if isinstance(p, nn.BatchNorm2d) and p.running_mean is not None]
    with torch.no_grad(), evaluating(backbone), hooked(norms, note, before=True):
        logits = backbone.logits(backbone.arrange(x)).float().cpu()
    if not logits.isfinite().all():
        raise DataError("The model's output is NaN or infinite. Check it and its inputs.")
    logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    return list(map(CandidateOutput, logits, torch.cat(moments, 1)))
