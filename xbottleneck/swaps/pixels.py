"""The images of an experiment, as pixels from 0 to 1, and their subject masks."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from xbottleneck.base.devices import CPU, moved
from xbottleneck.base.errors import UsageError
from xbottleneck.base.statistics import share_bounds
from xbottleneck.data.dataset import Data
from xbottleneck.features.runner import Runner
from xbottleneck.swaps.subject import (
    SURE,
    FindMasks,
    SubjectFinder,
    SubjectLike,
    given_masks,
    inside_border,
    is_auto,
    resized,
)

_MOST_BYTES_KEPT = 200_000_000
_FITTED_ON = 48
# If fewer images than this have a subject, as among X-rays, the few masks are not of one either.
_LEAST_FOUND = 0.5
_FALLBACK = (
    "The background was therefore not tested. The other tests assume that the subject is in the "
    "centre."
)


class Pixels:
    """Reads images and finds their masks on demand, and keeps both on the model's device.

    Args:
        score: Maps a batch of the model's inputs to its scores, on the CPU.
        rows: The audited rows, shuffled.

    Attributes:
        has_subject: Whether subject masks are available. If not, a mask is the image's centre.
        unmasked: The number of rows that have no mask. For automatic masks, it is a lower bound.
    """

    def __init__(self, runner: Runner, score: Callable[[Tensor], Tensor], rows: Tensor) -> None:
        self._runner, self._score, self._sample = runner, score, rows[:_FITTED_ON]
        self.device, (matrix, offset) = runner.backbone.device, colour_scale(runner, self._sample)
        self._matrix, self._inverse, self._offset = (
            one.to(self.device) for one in (matrix, matrix.inverse(), offset)
        )
        self._find: FindMasks | None = None
        self.unmasked = 0
        self._kept: OrderedDict[int, Tensor] = OrderedDict()
        self._masks: dict[int, Tensor] = {}
        self.shape, self.batch_size = runner.shape, min(max(runner.batch_size, 16), 64)

    @property
    def has_subject(self) -> bool:
        return self._find is not None

    def find_subject(
        self, subject: SubjectLike, data: Data, rows: Tensor, is_distinct: bool = False
    ) -> list[str]:
        """Choose the source of the masks. Returns notes for the user.

        Args:
            is_distinct: Whether ``"auto"`` is already known to work on such images.
        """
        backbone, sample = self._runner.backbone, self._sample
        if subject is None:
            return [f"Finding the subject of each image was turned off. {_FALLBACK}"]
        if not is_auto(subject):
            self._find, self.unmasked = given_masks(subject, data, rows, backbone)
            note = f"{self.unmasked:,} of {len(rows):,} images have no mask. Their centre is used."
            return [note] * bool(self.unmasked)
        images = self.images(sample)
        try:
            masks = (finder := SubjectFinder(backbone.device)).fit(sample, images)
        except UsageError:
            return [f"DINOv2, which finds the subject, could not be downloaded. {_FALLBACK}"]
        missing = float((masks.amax((1, 2, 3)) <= SURE).float().mean())
        if not is_distinct and missing > 1 - _LEAST_FOUND:
            return [f"No distinct subject was found, and no masks were given. {_FALLBACK}"]
        self._find = finder
        self._masks = dict(zip(sample.tolist(), _as_bytes(masks).to(self.device), strict=True))
        self.unmasked = round(share_bounds(missing, len(sample))[0] * len(rows))
        note = f"No subject was found in about {missing:.0%} of the images. Their centre is used."
        return [note] * bool(missing)

    @property
    def finder(self) -> SubjectFinder | None:
        """The automatic masks so far, without DINOv2's weights, for `reuse` on the same images."""
        return self._find.to(CPU) if isinstance(self._find, SubjectFinder) else None

    def reuse(self, finder: SubjectFinder) -> None:
        self._find = finder.to(self.device)

    def images(self, rows: Tensor) -> Tensor:
        """The B×C×H×W pixels of some rows."""
        if missing := _missing(rows, self._kept):
            x = torch.cat(list(self._runner.on_cpu(torch.tensor(missing))))
            images = self.from_inputs(x).half()
            self._kept.update(zip(missing, map(torch.clone, images), strict=True))
        images = torch.stack([self._kept[row] for row in rows.tolist()])
        for row in rows.tolist():
            self._kept.move_to_end(row)
        while len(self._kept) * images[0].nbytes > _MOST_BYTES_KEPT:
            self._kept.popitem(last=False)
        return images.float()

    def masks(self, rows: Tensor) -> Tensor:
        """B×1×H×W: the probability that each pixel is the subject."""
        size = self.shape[1:]
        if self._find is None:
            return inside_border(torch.empty(len(rows), 0, *size, device=self.device))
        find = self._find
        masks = self.cached(self._masks, rows, lambda at, x: _as_bytes(find(at, x)).to(x.device))
        return resized(masks / 255, size)

    def cached(
        self, cache: dict[int, Tensor], rows: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Stack ``compute(rows, images)`` for some rows. Only those not in the cache are read."""
        missing = _missing(rows, cache)
        for part in torch.tensor(missing).split(self.batch_size) if missing else ():
            cache.update(zip(part.tolist(), compute(part, self.images(part)), strict=True))
        return torch.stack([cache[row] for row in rows.tolist()])

    def masks_in(self, images: Tensor) -> Tensor:
        """Like `masks`, for images that are not rows of the data."""
        if self._find is None:
            return inside_border(images)
        if not isinstance(self._find, SubjectFinder):
            raise UsageError("The audit was given masks or boxes, so pass this batch's as masks=.")
        return resized(self._find.in_images(images).to(images), self.shape[1:])

    def from_inputs(self, x: Tensor) -> Tensor:
        return mixed(self._matrix, moved(x.float(), self.device)) + self._offset

    def as_inputs(self, images: Tensor) -> Tensor:
        """Convert pixels to the model's inputs, on its device."""
        return self._runner.placed(mixed(self._inverse, images - self._offset))

    def score(self, images: Tensor) -> Tensor:
        return self._score(self.as_inputs(images))


def _missing(rows: Tensor, known: dict[int, Tensor]) -> list[int]:
    return [row for row in dict.fromkeys(rows.tolist()) if row not in known]


def _as_bytes(masks: Tensor) -> Tensor:
    return (255 * masks).round().to(torch.uint8)


def mixed(matrix: Tensor, images: Tensor) -> Tensor:
    return (matrix @ images.flatten(2)).view(images.shape)


def colour_scale(runner: Runner, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The C×C matrix and C×1×1 offset that map the model's input to pixels from 0 to 1."""
    backbone, channels = runner.backbone, runner.shape[0]
    basis = torch.cat([torch.zeros(channels, 1), torch.eye(channels)], 1)
    restored = backbone.preprocessing.restore(basis[..., None])
    if restored is not None:
        scale = (restored[:, 1:] - restored[:, :1])[..., 0], restored[:, :1]
        if runner.inputs.tensor_shape is None:
            return scale
    x = torch.cat(list(runner.on_cpu(rows))).float()
    if restored is not None and backbone.source.is_known:
        images = mixed(scale[0], x) + scale[1]
        if images.min() > -0.01 and images.max() < 1.01 and x.min() < 0:
            return scale
    # The tensors were normalised with other statistics, so their own range is used.
    low, spread = x.min(), (x.max() - x.min()).clamp(min=1e-12)
    return torch.eye(channels) / spread, (-low / spread).expand(channels, 1, 1)
