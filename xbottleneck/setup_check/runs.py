"""Running candidates on some rows, each pair once, and what batch norm makes of their inputs."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import RandomResizedCrop

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.decoding import Decoding
from xbottleneck.backbone.hooks import copy_of, hooked
from xbottleneck.backbone.probing import evaluating
from xbottleneck.base.devices import batch_size
from xbottleneck.base.errors import DataError
from xbottleneck.base.progress import Bar
from xbottleneck.base.seeding import seeded
from xbottleneck.data.inputs import ImageFiles, Inputs, as_tensor, stacked
from xbottleneck.setup_check.candidates import Candidate

_CHUNK = 16
# Of each batch norm's channels, so many are watched.
_CHANNELS = 64
_PIXELS_KEPT = 64_000_000


class Answer(NamedTuple):
    """The model's, for one input.

    Attributes:
        logits: A single logit becomes that of the second of two classes.
        moments: Layers×2×channels: the mean and the mean square of each batch norm's input, in
            units of its running statistics. On what it was trained with, they average 0 and 1.
    """

    logits: Tensor
    moments: Tensor


class Runs:
    """``passes`` counts the inputs that went through the model."""

    def __init__(self, backbone: Backbone, inputs: Inputs, bar: Bar) -> None:
        self._backbones: dict[str | None, Backbone] = {None: backbone}
        self.inputs, self._bar, self.passes = inputs, bar, 0
        self._answers: dict[tuple[Candidate, int], Answer] = {}
        # Many candidates make the same pixels: a square image is cropped to just what it was.
        self._by_content: dict[tuple[str | None, bytes], Answer] = {}
        self._failed: set[Candidate] = set()
        self._items: dict[tuple[Decoding, int], Image.Image] = {}
        self._room = _PIXELS_KEPT

    def run(self, candidates: Sequence[Candidate], rows: Sequence[int]) -> list[Candidate]:
        """Returns those that the model can take. The first has to be one of them."""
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
        """The first few are kept, since every candidate needs them."""
        if (key := (candidate.decoding, row)) in self._items:
            return self._items[key]
        files = self.inputs
        item = (files.decoded(candidate.decoding) if isinstance(files, ImageFiles) else files)[row]
        if isinstance(item, Image.Image) and self._room > item.width * item.height:
            self._items[key], self._room = item, self._room - item.width * item.height
        return item

    def answers(self, candidate: Candidate, rows: Sequence[int]) -> Answer:
        """Stacked, for several rows."""
        self.run([candidate], rows)
        each = [self._answers[candidate, row] for row in rows]
        return Answer(*map(torch.stack, zip(*each, strict=True)))

    def backbone(self, weights: str | None) -> Backbone:
        if weights not in self._backbones:
            other = self._backbones[weights] = copy_of(self._backbones[None])
            file = other.source.declared.checkpoint
            assert file is not None and weights is not None
            other.net.load_state_dict(file.others[weights], strict=False)
        return self._backbones[weights]

    def _run(self, candidate: Candidate, rows: list[int], items: list[Any]) -> None:
        if area := candidate.random_crop:
            items = [_randomly_cropped(*pair, area) for pair in zip(items, rows, strict=True)]
        x = stacked([as_tensor(item, candidate.pipeline) for item in items])
        keys = [(candidate.weights, _digest(one)) for one in x]
        new = [at for at, key in enumerate(keys) if key not in self._by_content]
        size = batch_size(x.shape[1:], self.backbone(None).device)
        for part in (new[start : start + size] for start in range(0, len(new), size)):
            found = _answers(self.backbone(candidate.weights), x[part])
            self._by_content |= {keys[at]: one for at, one in zip(part, found, strict=True)}
            self.passes += len(part)
            self._bar.advance(len(part))
        for row, key in zip(rows, keys, strict=True):
            self._answers[candidate, row] = self._by_content[key]


def _randomly_cropped(image: Image.Image, seed: int, least_area: float) -> Image.Image:
    with seeded(seed):
        top, left, height, width = RandomResizedCrop.get_params(
            image, [least_area, 1], [3 / 4, 4 / 3]
        )
    return image.crop((left, top, left + width, top + height))


def _digest(x: Tensor) -> bytes:
    return hashlib.sha1(repr(x.shape).encode() + x.cpu().float().numpy().tobytes()).digest()


def _answers(backbone: Backbone, x: Tensor) -> list[Answer]:
    moments = [torch.zeros(len(x), 0, 2, _CHANNELS)]

    def note(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs[0]) == len(x):
            chosen = torch.linspace(0, norm.num_features - 1, _CHANNELS).long().to(backbone.device)
            mean, variance = (one[chosen].float() for one in (norm.running_mean, norm.running_var))
            values = inputs[0][:, chosen].float().flatten(2) - mean[:, None]
            first, second = values.mean(2), values.square().mean(2)
            both = torch.stack([first / variance.sqrt(), second / variance], 1)
            # A channel that training has switched off says nothing.
            moments.append(both.masked_fill(variance < norm.eps, torch.nan)[:, None].cpu())

    parts = backbone.net.modules()
    norms = [p for p in parts if isinstance(p, nn.BatchNorm2d) and p.running_mean is not None]
    with torch.no_grad(), evaluating(backbone), hooked(norms, note, before=True):
        logits = backbone.logits(backbone.arrange(x)).float().cpu()
    if not logits.isfinite().all():
        raise DataError("The model's output is NaN or infinite. Check it and its inputs.")
    logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    return list(map(Answer, logits, torch.cat(moments, 1)))
