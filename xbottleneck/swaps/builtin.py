"""The built-in cues."""

import io
import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import rgb_to_grayscale, to_pil_image, to_tensor

from xbottleneck.base.errors import UsageError, check_number
from xbottleneck.data.filters import pooled, smoothed
from xbottleneck.swaps.cue import Builtin
from xbottleneck.swaps.subject import (
    MAYBE,
    SURE,
    feathered,
    if_found,
    inside_border,
    without_subject,
)

# The tone ignores an image's darkest fifth, which may be a stained cell or a lesion. It also
# ignores a black surround, whose area depends only on how the image was framed.
_QUANTILES, _BLACK, _LEAST_LIT = (0.2, 0.99, 16), 0.04, 0.1
# Saturation and sharpness are raised by at most this factor, since more would amplify only noise.
_MOST_GAIN = 3.0
# When those two are measured, the subject has this weight. A plain wall behind a vivid, sharp
# subject does not make the image grey or blurred.
_SUBJECT_WEIGHT = 0.1
# Fine detail counts as grain up to this contrast. Beyond it lie the picture's own edges.
_FAINT = 0.12
# The side of JPEG's blocks, and the qualities that are tried to match a donor's compression.
_BLOCK, _QUALITIES = 8, (5, 8, 12, 20, 35)
# The spectrum's bands are this many cycles per pixel apart. The first few are the coarse detail.
_BAND_WIDTH, _BANDS, _COARSE = 1 / 28, 16, 2


class Background(Builtin):
    """Everything except the subject."""

    needs_subject = True

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        return without_subject(donors, donor_masks).lerp(images, feathered(masks > MAYBE))


class Border(Builtin):
    """The outer 14% of each side, apart from either image's subject."""

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        kept = (inside_border(images) > 0) | (masks > MAYBE)
        return without_subject(donors, if_found(donor_masks)).lerp(images, feathered(kept))

    def measure(self, images: Tensor) -> Tensor:
        small = functional.adaptive_avg_pool2d(images, 8)
        return small[..., inside_border(small)[0, 0] == 0].flatten(1)


class Tone(Builtin):
    """Brightness, contrast and colour cast.

    The tone is measured outside the subject, whose own colour is valid evidence. The donor's tone
    is then applied to the whole image, as a camera would apply it.
    """

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        curved = _through_curves(images, _levels(images, masks), _levels(donors, donor_masks))
        gains = _cast(donors, donor_masks) / _cast(curved, masks)
        return (curved * gains[..., None, None]).clamp(0, 1)

    def measure(self, images: Tensor, masks: Tensor) -> Tensor:
        levels = _levels(images, (masks > MAYBE).float())[:, ::3]
        return torch.cat([levels.nan_to_num(), _cast(images, masks)], 1)


def _levels(images: Tensor, masks: Tensor) -> Tensor:
    """B×quantiles of the brightness outside the subject, or NaN if that area is black."""
    step = max(min(images.shape[2:]) // 64, 1)
    grey, mask = (one[..., ::step, ::step].mean(1).flatten(1) for one in (images, masks))
    is_lit = (mask <= SURE) & (grey >= _BLACK)
    shares = torch.linspace(*_QUANTILES, device=images.device)
    levels = grey.where(is_lit, torch.nan).nanquantile(shares, 1).T
    return levels.where(is_lit.float().mean(1, keepdim=True) >= _LEAST_LIT, torch.nan)


def _cast(images: Tensor, masks: Tensor) -> Tensor:
    """B×C: each channel's relative mean outside the subject. A black background has no cast."""
    outside = (masks <= MAYBE).float()
    means = (images * outside).sum((2, 3)) / outside.sum((2, 3)).clamp(min=1) + 0.05
    return means / means.mean(1, keepdim=True)


def _through_curves(images: Tensor, levels: Tensor, targets: Tensor) -> Tensor:
    """Map ``levels`` to ``targets``. Black and white stay fixed unless they are levels too."""
    is_known = (levels + targets).isfinite().all(1)[:, None, None, None]
    levels, targets = levels.nan_to_num(), targets.nan_to_num()
    ties = (levels[:, :, None] == levels[:, None]).float()
    values, knots = (ties * targets[:, None]).sum(2) / ties.sum(2), levels
    values, knots = (
        functional.pad(functional.pad(one, (1, 0), value=-margin), (0, 1), value=1 + margin)
        for one, margin in ((values, 0), (knots, 1e-6))
    )
    slopes = values.diff() / knots.diff().clamp(min=1e-12)
    x = images.flatten(1).clamp(0, 1)
    at = torch.searchsorted(knots, x) - 1
    curved = values.gather(1, at).addcmul_(slopes.gather(1, at), x - knots.gather(1, at))
    return curved.view(images.shape).where(is_known, images)


class Grain(Builtin):
    """Faint fine detail, such as noise and compression.

    Outside the subject, the grain is the donor's own. On the subject, only the amount of noise is
    matched, since the texture of the donor's scene would change what the subject looks like.
    """

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        detail, given = self._detail(images), self._detail(donors)
        grain, own = self._off_subject(given, donor_masks), detail.clamp(-_FAINT, _FAINT)
        level, wanted = self._noise(images, detail), self._noise(donors, given)
        even = grain / (smoothed(grain.square().mean(1, keepdim=True), 1 / 32) + 1e-6).sqrt()
        added = even * (wanted.square() - level.square()).relu().sqrt()
        removed = (1 - wanted / level).relu() * detail.clamp(-3 * level, 3 * level)
        swapped = images + (grain - own).lerp(added - removed, feathered(masks > MAYBE))
        return _compressed_like(swapped.clamp(0, 1), images, donors)

    def _detail(self, images: Tensor) -> Tensor:
        return images - smoothed(images, 1.5 / min(images.shape[2:]))

    def _noise(self, images: Tensor, detail: Tensor) -> Tensor:
        """B×1×1×1: the size of the detail in the smoothest tenth of what is not black."""
        powers, light = (pooled(one.mean(1), (8, 8)).flatten(1) for one in (detail**2, images))
        level = powers.where(light >= _BLACK, torch.nan).nanquantile(0.1, 1).nan_to_num()
        return (level + 1e-7).sqrt()[:, None, None, None]

    def _off_subject(self, detail: Tensor, masks: Tensor) -> Tensor:
        """Grain holds an outline of the subject, so there it is taken from elsewhere."""
        rest, (height, width) = if_found(masks) <= MAYBE, detail.shape[2:]
        own, holes = detail.clamp(-_FAINT, _FAINT) * rest, masks > MAYBE
        grain = own * ~holes
        for shift in ((height // 2, width // 2), (0, width // 2), (height // 2, 0)):
            grain += holes * own.roll(shift, (2, 3))
            holes = holes & ~rest.roll(shift, (2, 3))
        return grain


def _blockiness(images: Tensor) -> Tensor:
    """B: the steps between JPEG's blocks, over those within them. It is near 1 without JPEG."""
    steps = [images.mean(1).diff(dim=axis).abs().mean(3 - axis) for axis in (1, 2)]
    between, within = (
        torch.cat([one[:, start::_BLOCK] for one in steps], 1).mean(1) + 1e-3
        for start in (_BLOCK - 1, _BLOCK // 2 - 1)
    )
    return between / within


def _compressed_like(swapped: Tensor, images: Tensor, donors: Tensor) -> Tensor:
    """Where a donor is much blockier than its image, compress the image until it is as blocky."""
    if images.shape[1] not in (1, 3):
        return swapped
    wanted = _blockiness(donors)
    for at in (wanted > 1.5 * _blockiness(images).clamp(min=1)).nonzero()[:, 0].tolist():
        picture, files = to_pil_image(images[at].cpu()), [io.BytesIO() for _ in _QUALITIES]
        for file, quality in zip(files, _QUALITIES, strict=True):
            picture.save(file, "JPEG", quality=quality)
        each = torch.stack([to_tensor(Image.open(file)) for file in files]).to(images)
        swapped[at] = each[(_blockiness(each) - wanted[at]).abs().argmin()]
    return swapped


class Saturation(Builtin):
    """How vivid the colours are, down to grey.

    Like the tone, it is measured mostly outside the subject and applied to the whole image.
    """

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        gains = self._of(donors, donor_masks) / self._of(images, masks)
        grey = rgb_to_grayscale(images) if images.shape[1] == 3 else images.mean(1, keepdim=True)
        return grey.lerp(images, gains.nan_to_num(1).clamp(max=_MOST_GAIN)).clamp(0, 1)

    def _of(self, images: Tensor, masks: Tensor) -> Tensor:
        chroma = (images - images.mean(1, keepdim=True)).square().sum(1, keepdim=True).sqrt()
        weights = (masks <= MAYBE) + _SUBJECT_WEIGHT
        return (chroma * weights).sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True)


class Sharpness(Builtin):
    """The strength of fine detail beside coarse detail.

    The image is filtered so that its power spectrum falls off as the donor's does. Nothing of the
    donor's picture is moved.
    """

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        ratios = (self._spectrum(donors, donor_masks) / self._spectrum(images, masks)).sqrt()
        gains = (ratios / ratios[:, _COARSE, None]).clamp(max=_MOST_GAIN)
        gains[:, :_COARSE] = 1
        # The margin keeps one edge of the image from bleeding into the opposite one.
        padded = functional.pad(images, (8,) * 4, mode="replicate")
        waves = torch.fft.rfft2(padded) * (self._bands(padded) @ gains.T).permute(2, 0, 1)[:, None]
        return torch.fft.irfft2(waves, padded.shape[2:])[..., 8:-8, 8:-8].clamp(0, 1)

    def _spectrum(self, images: Tensor, masks: Tensor) -> Tensor:
        """B×bands: the power of the brightness. A window fades out the edges and the subject."""
        grey = images.mean(1, keepdim=True)
        down, across = (
            torch.hann_window(n, False, device=grey.device).sqrt() for n in grey.shape[2:]
        )
        weights = smoothed((masks <= MAYBE).float(), 1 / 32) + _SUBJECT_WEIGHT
        waves = torch.fft.rfft2((grey - smoothed(grey, 1 / 16)) * weights * down[:, None] * across)
        return waves.abs().square().flatten(1) @ self._bands(grey).flatten(0, 1) + 1e-3

    def _bands(self, images: Tensor) -> Tensor:
        """h×w×bands: how far each frequency of the images belongs to each band."""
        (height, width), device = images.shape[2:], images.device
        down, across = (
            torch.fft.fftfreq(height, device=device),
            torch.fft.rfftfreq(width, device=device),
        )
        places = (torch.hypot(down[:, None], across) / _BAND_WIDTH).clamp(max=_BANDS - 1)
        return (1 - (places[..., None] - torch.arange(_BANDS, device=device)).abs()).clamp(min=0)


class Region(Builtin):
    """A rectangle, in fractions of the model's input, measured from the left and from the top.

    ``Region(0.8, 0, 1, 0.2, name="corner")`` is the top right corner.
    """

    def __init__(
        self, left: float, top: float, right: float, bottom: float, name: str = "region"
    ) -> None:
        sides = [check_number("A side of a region", s, 0, 1) for s in (left, top, right, bottom)]
        if left >= right or top >= bottom:
            raise UsageError(f"The region {sides} is empty. Give its left, top, right and bottom.")
        self.name, self._spans = name, ((top, bottom), (left, right))

    def _cut(self, images: Tensor) -> tuple[Any, ...]:
        spans = zip(self._spans, images.shape[2:], strict=True)
        return ..., *(slice(int(start * n), math.ceil(end * n)) for (start, end), n in spans)

    def swap(self, images: Tensor, donors: Tensor) -> Tensor:
        swapped = images.clone()
        swapped[self._cut(images)] = donors[self._cut(images)]
        return swapped

    def measure(self, images: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(images[self._cut(images)], 4).flatten(1)


class Zoom(Builtin):
    """Zooms in, or out if the factor is under 1. It tests for fragility, not for a shortcut."""

    def __init__(self, factor: float = 1.25) -> None:
        self._factor = check_number("factor", factor, 0.1, 10)

    def swap(self, images: Tensor) -> Tensor:
        move = (torch.eye(2, 3, device=images.device) / self._factor).expand(len(images), -1, -1)
        grid = functional.affine_grid(move, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class Blur(Builtin):
    """A Gaussian blur, with ``sigma`` in pixels. It tests for fragility, not for a shortcut."""

    def __init__(self, sigma: float = 1.5) -> None:
        self._sigma = check_number("sigma", sigma, 0.1)

    def swap(self, images: Tensor) -> Tensor:
        return smoothed(images, self._sigma / min(images.shape[2:]))
