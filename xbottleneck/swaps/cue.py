"""What a cue is, and the built-in ones."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import PluginError, UsageError, blaming, check_number
from xbottleneck.base.registry import ChoiceLike, choose, is_choice, make
from xbottleneck.base.text import quote, repeated, shape_text
from xbottleneck.data.inputs import smoothed
from xbottleneck.swaps.subject import (
    MAYBE,
    SURE,
    feathered,
    inside_border,
    without_subject,
)

DEFAULT_CUES = ("background", "border", "tone", "grain")
PATTERN = "pattern"
# An image's darkest fifth does not set its tone, since it may be a stained cell or a lesion. Nor
# does a black surround, whose area says only how the image was framed.
_QUANTILES, _BLACK, _LEAST_LIT = np.linspace(0.2, 0.99, 16), 0.04, 0.1


class Cue:
    """Something that can be moved from one image to another without moving the subject.

    Images are B×C×H×W from 0 to 1, on the CPU, at the size of the model's input. A plain function
    with the arguments of `swap` is a cue too.

    Attributes:
        name: What findings and ``allow=`` call it. By default its registered name, or its class's.
        needs_subject: Whether it is pointless without masks of the subject.
    """

    name = ""
    needs_subject = False
    swap: Callable[..., Tensor]
    """``swap(images, donors)`` gives the images with the donors' cue.

    With parameters called ``masks`` or ``donor_masks`` it also gets those, B×1×H×W: how surely each
    pixel is the subject. With no ``donors``, as for a blur, it shows only fragility.
    """
    measure: Callable[..., Tensor] | None = None
    """``measure(images)`` gives B×D numbers, by which `check_data` tells if the cue predicts the
    class. It is optional, and may take ``masks`` too.
    """


CueLike: TypeAlias = ChoiceLike | Cue | Callable[..., Tensor]


class Background(Cue):
    """All but the subject."""

    needs_subject = True

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        return without_subject(donors, donor_masks).lerp(images, feathered(masks > MAYBE))


class Border(Cue):
    """The outer 14% of each side."""

    def swap(self, images: Tensor, donors: Tensor) -> Tensor:
        return donors.lerp(images, feathered(inside_border(images[:1]) > 0))

    def measure(self, images: Tensor) -> Tensor:
        small = functional.adaptive_avg_pool2d(images, 8)
        return small[..., inside_border(small)[0, 0] == 0].flatten(1)


class Tone(Cue):
    """Brightness, contrast and colour cast.

    They are judged off the subject, whose own colour is fair evidence. The whole image is then
    given the donor's, as a camera would give them.
    """

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        each = zip(
            images.numpy(), _levels(images, masks), _levels(donors, donor_masks), strict=True
        )
        curved = torch.from_numpy(np.stack([_through_curve(*one) for one in each]))
        gains = _cast(donors, donor_masks) / _cast(curved, masks)
        return (curved * gains[..., None, None]).clamp(0, 1)

    def measure(self, images: Tensor, masks: Tensor) -> Tensor:
        levels = _levels(images, (masks > MAYBE).float())[:, ::3]
        return torch.cat([torch.from_numpy(levels).nan_to_num(), _cast(images, masks)], 1)


def _levels(images: Tensor, masks: Tensor) -> np.ndarray:
    """B×quantiles of brightness, of all that is not surely the subject. NaN if that is black."""
    step = max(min(images.shape[2:]) // 64, 1)
    small = (one[..., ::step, ::step].mean(1).numpy() for one in (images, masks))
    levels = np.full((len(images), len(_QUANTILES)), np.nan)
    for own, image, mask in zip(levels, *small, strict=True):
        if (lit := (mask <= SURE) & (image >= _BLACK)).mean() >= _LEAST_LIT:
            own[:] = np.quantile(image[lit], _QUANTILES)
    return levels


def _cast(images: Tensor, masks: Tensor) -> Tensor:
    """B×C: each channel's mean off the subject, over that of all. A black ground has no cast."""
    outside = (masks <= MAYBE).float()
    means = (images * outside).sum((2, 3)) / outside.sum((2, 3)).clamp(min=1) + 0.05
    return means / means.mean(1, keepdim=True)


def _through_curve(image: np.ndarray, levels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Black and white stay as they are, unless they are among the levels."""
    if np.isnan(levels + targets).any():
        return image
    knots, which = np.unique(levels, return_inverse=True)
    values = np.bincount(which, targets) / np.bincount(which)
    curve = np.interp(image, [-1e-6, *knots, 1 + 1e-6], [0, *values, 1])
    return curve.astype(image.dtype)


class Grain(Cue):
    """Faint fine detail: noise, sharpness, compression."""

    def swap(self, images: Tensor, donors: Tensor) -> Tensor:
        return (images - self._of(images) + self._of(donors)).clamp(0, 1)

    def _of(self, images: Tensor) -> Tensor:
        return (images - smoothed(images, 1.5 / min(images.shape[2:]))).clamp(-0.04, 0.04)


class Region(Cue):
    """A rectangle, as shares of the model's input from its left and its top.

    ``Region(0.8, 0, 1, 0.2, name="corner")`` is the top right corner.
    """

    def __init__(
        self, left: float, top: float, right: float, bottom: float, name: str = "region"
    ) -> None:
        sides = [check_number("A side of a region", s, 0, 1) for s in (left, top, right, bottom)]
        if left >= right or top >= bottom:
            raise UsageError(f"A region is left, top, right and bottom; {sides} holds nothing.")
        self.name, self._spans = name, ((top, bottom), (left, right))

    def _cut(self, images: Tensor) -> tuple[Any, ...]:
        spans = zip(self._spans, images.shape[2:], strict=True)
        return ..., *(slice(int(start * n), int(np.ceil(end * n))) for (start, end), n in spans)

    def swap(self, images: Tensor, donors: Tensor) -> Tensor:
        swapped = images.clone()
        swapped[self._cut(images)] = donors[self._cut(images)]
        return swapped

    def measure(self, images: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(images[self._cut(images)], 4).flatten(1)


class Zoom(Cue):
    """Zooming in, or out if the factor is under 1. It shows fragility, not a shortcut."""

    def __init__(self, factor: float = 1.25) -> None:
        self._factor = check_number("factor", factor, 0.1, 10)

    def swap(self, images: Tensor) -> Tensor:
        move = (torch.eye(2, 3) / self._factor).expand(len(images), -1, -1)
        grid = functional.affine_grid(move, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class Blur(Cue):
    """A blur of so many pixels. It shows fragility, not a shortcut."""

    def __init__(self, sigma: float = 1.5) -> None:
        self._sigma = check_number("sigma", sigma, 0.1)

    def swap(self, images: Tensor) -> Tensor:
        return smoothed(images, self._sigma / min(images.shape[2:]))


class CheckedCue:
    """Any cue or function behind one interface. It gets copies, and its results are checked."""

    def __init__(self, cue: Any, name: str = "") -> None:
        self._swap = getattr(cue, "swap", cue)
        self._measure = getattr(cue, "measure", None)
        own = getattr(cue, "name", "") or getattr(cue, "__name__", type(cue).__name__.lower())
        self.name, self.needs_subject = name or str(own), getattr(cue, "needs_subject", False)
        if not callable(self._swap):
            raise UsageError(
                f"A cue is a registered name, a function, or has a method swap; got {cue!r}."
            )
        taken = inspect.signature(getattr(self._swap, "forward", self._swap)).parameters.values()
        needed = [p for p in taken if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.has_donor = sum(not p.name.endswith("masks") for p in needed) > 1
        self.takes_masks = any(p.name in ("masks", "donor_masks") for p in taken)
        self.can_measure = self._measure is not None

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        given = (images, donors) if self.has_donor else (images,)
        swapped = self._call(self._swap, given, masks=masks, donor_masks=donor_masks)
        largest = max(1.0, *(float(one.abs().max()) for one in given))
        if swapped.shape != images.shape or swapped.abs().max() > 4 * largest:
            raise PluginError(
                f"The cue {quote(self.name)} must give images like those that it gets, "
                f"{shape_text(images.shape)} from 0 to 1; it gave {shape_text(swapped.shape)} from "
                f"{swapped.min():.3g} to {swapped.max():.3g}."
            )
        return swapped

    def measure(self, images: Tensor, masks: Tensor) -> Tensor:
        values = self._call(self._measure, (images,), masks=masks)
        if values.shape[:1] != images.shape[:1]:
            raise PluginError(f"The cue {quote(self.name)} must measure each image of a batch.")
        return values.reshape(len(images), -1)

    def _call(self, method: Any, images: tuple[Tensor, ...], **masks: Tensor) -> Tensor:
        taken = inspect.signature(getattr(method, "forward", method)).parameters
        wanted = {name: one.clone() for name, one in masks.items() if name in taken}
        with blaming(f"The cue {quote(self.name)}"), torch.no_grad():
            result = method(*(one.clone() for one in images), **wanted)
        if not (isinstance(result, Tensor) and result.isfinite().all()):
            raise PluginError(f"The cue {quote(self.name)} must give a tensor of finite numbers.")
        return result.float().cpu()


# For a pattern: all that lies in its region moves.
WHOLE_REGION = CheckedCue(lambda images, donors: donors, PATTERN)


def checked_cues(given: CueLike | Iterable[CueLike] | None) -> list[CheckedCue]:
    """Without `PATTERN`, which stands for those that an audit finds."""

    def checked(one: Any) -> CheckedCue:
        if not is_choice(one):
            return CheckedCue(one() if isinstance(one, type) else one)
        choice = choose("cues", one)
        made = make("cues", choice)
        return CheckedCue(made, getattr(made, "name", "") or choice.label)

    cues = [checked(one) for one in listed_cues(given) if one != PATTERN]
    if (twice := repeated([PATTERN, *(cue.name for cue in cues)])) is not None:
        raise UsageError(f"Two cues are called {quote(twice)}. Give each its own name.")
    return cues


def listed_cues(given: Any) -> list[Any]:
    if given is None:
        return [*DEFAULT_CUES, PATTERN]
    return list(given) if isinstance(given, Iterable) and not is_choice(given) else [given]
