"""The `Cue` interface, the built-in cues, and the wrapper that checks a cue."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import PluginError, UsageError, blaming, check_number
from xbottleneck.base.registry import ChoiceLike, choose, is_choice, make
from xbottleneck.base.text import quote, repeated, shape_text
from xbottleneck.data.filters import smoothed
from xbottleneck.swaps.subject import MAYBE, SURE, feathered, inside_border, without_subject

DEFAULT_CUES = ("background", "border", "tone", "grain")
PATTERN = "pattern"
_MASK_PARAMETERS = ("masks", "donor_masks")
# The tone ignores an image's darkest fifth, which may be a stained cell or a lesion. It also
# ignores a black surround, whose area depends only on how the image was framed.
_QUANTILES, _BLACK, _LEAST_LIT = np.linspace(0.2, 0.99, 16), 0.04, 0.1


class Cue:
    """A property that can be moved from one image to another, leaving the subject unchanged.

    Images are B×C×H×W from 0 to 1, on the CPU, at the size of the model's input. A plain function
    with the arguments of `swap` is a cue too.

    Attributes:
        name: Its name in findings and in ``allow=``. The default is its registered or class name.
        needs_subject: Whether to skip the cue when there are no masks of the subject.
        has_donor: Whether `swap` takes donors. Set it if the signature leaves that unclear, as
            ``swap(images, donors=None)`` does.
    """

    name = ""
    needs_subject = False
    has_donor: bool | None = None
    swap: Callable[..., Tensor]
    """``swap(images, donors)`` returns the images with the donors' cue.

    Parameters named ``masks`` or ``donor_masks`` receive B×1×H×W probabilities that each pixel is
    the subject. A cue with no donor, such as a blur, is ``swap(images)``. It tests only fragility.
    """
    measure: Callable[..., Tensor] | None = None
    """``measure(images)`` returns B×D numbers. `check_data` tests whether they predict the class.

    This method is optional. It may also take ``masks``.
    """


CueLike: TypeAlias = ChoiceLike | Cue | Callable[..., Tensor]


class Background(Cue):
    """Everything except the subject."""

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

    The tone is measured outside the subject, whose own colour is valid evidence. The donor's tone
    is then applied to the whole image, as a camera would apply it.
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
    """B×quantiles of the brightness outside the subject, or NaN if that area is black."""
    step = max(min(images.shape[2:]) // 64, 1)
    small = (one[..., ::step, ::step].mean(1).numpy() for one in (images, masks))
    levels = np.full((len(images), len(_QUANTILES)), np.nan)
    for own, image, mask in zip(levels, *small, strict=True):
        if (lit := (mask <= SURE) & (image >= _BLACK)).mean() >= _LEAST_LIT:
            own[:] = np.quantile(image[lit], _QUANTILES)
    return levels


def _cast(images: Tensor, masks: Tensor) -> Tensor:
    """B×C: each channel's relative mean outside the subject. A black background has no cast."""
    outside = (masks <= MAYBE).float()
    means = (images * outside).sum((2, 3)) / outside.sum((2, 3)).clamp(min=1) + 0.05
    return means / means.mean(1, keepdim=True)


def _through_curve(image: np.ndarray, levels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Map ``levels`` to ``targets``. Black and white stay fixed unless they are levels too."""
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
        return ..., *(slice(int(start * n), int(np.ceil(end * n))) for (start, end), n in spans)

    def swap(self, images: Tensor, donors: Tensor) -> Tensor:
        swapped = images.clone()
        swapped[self._cut(images)] = donors[self._cut(images)]
        return swapped

    def measure(self, images: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(images[self._cut(images)], 4).flatten(1)


class Zoom(Cue):
    """Zooms in, or out if the factor is under 1. It tests for fragility, not for a shortcut."""

    def __init__(self, factor: float = 1.25) -> None:
        self._factor = check_number("factor", factor, 0.1, 10)

    def swap(self, images: Tensor) -> Tensor:
        move = (torch.eye(2, 3) / self._factor).expand(len(images), -1, -1)
        grid = functional.affine_grid(move, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class Blur(Cue):
    """A Gaussian blur, with ``sigma`` in pixels. It tests for fragility, not for a shortcut."""

    def __init__(self, sigma: float = 1.5) -> None:
        self._sigma = check_number("sigma", sigma, 0.1)

    def swap(self, images: Tensor) -> Tensor:
        return smoothed(images, self._sigma / min(images.shape[2:]))


class CheckedCue:
    """One interface for any cue or function. It copies the inputs and checks the outputs."""

    def __init__(self, cue: Any, name: str = "") -> None:
        self._swap = getattr(cue, "swap", cue)
        self._measure = getattr(cue, "measure", None)
        own = getattr(cue, "name", "") or getattr(cue, "__name__", type(cue).__name__.lower())
        self.name, self.needs_subject = name or str(own), getattr(cue, "needs_subject", False)
        if not callable(self._swap):
            raise UsageError(
                f"A cue is a registered name, a function, or has a method swap; got {cue!r}."
            )
        stated = getattr(cue, "has_donor", None)
        self.has_donor = self._signature_has_donor() if stated is None else bool(stated)
        self.takes_masks = any(name in _MASK_PARAMETERS for name in _parameters(self._swap))
        self.can_measure = self._measure is not None

    def _signature_has_donor(self) -> bool:
        """A required second argument is the donors. A signature with two readings is refused."""
        rest = [p for p in _parameters(self._swap).values() if p.name not in _MASK_PARAMETERS]
        positional = [p for p in rest if p.kind <= p.POSITIONAL_OR_KEYWORD]
        second = positional[1:2]
        if second and second[0].default is second[0].empty and "mask" not in second[0].name:
            return True
        unclear = [p for p in second if p.default is None or p.default is p.empty]
        unclear += [p for p in rest if p.name in ("donor", "donors") or p.kind == p.VAR_POSITIONAL]
        if unclear:
            raise UsageError(
                f"It is unclear whether the cue {quote(self.name)} takes donors, because of its "
                f"parameter {quote(unclear[0].name)}. Write it as (images, donors) with no "
                "default, or as (images) with any options after a *. Masks go to parameters named "
                "masks and donor_masks. Or set its attribute has_donor to True or False."
            )
        return False

    def swap(self, images: Tensor, donors: Tensor, masks: Tensor, donor_masks: Tensor) -> Tensor:
        given = (images, donors) if self.has_donor else (images,)
        named = {"masks": masks, "donor_masks": donor_masks}
        parameter = _parameters(self._swap).get("donors")
        if self.has_donor and parameter and parameter.kind == parameter.KEYWORD_ONLY:
            swapped = self._call(self._swap, (images,), donors=donors, **named)
        else:
            swapped = self._call(self._swap, given, **named)
        largest = max(1.0, *(float(one.abs().max()) for one in given))
        if swapped.shape != images.shape or swapped.abs().max() > 4 * largest:
            raise PluginError(
                f"The cue {quote(self.name)} must return images like its input, "
                f"{shape_text(images.shape)} from 0 to 1; it returned "
                f"{shape_text(swapped.shape)} from {swapped.min():.3g} to {swapped.max():.3g}."
            )
        return swapped

    def measure(self, images: Tensor, masks: Tensor) -> Tensor:
        values = self._call(self._measure, (images,), masks=masks)
        if values.shape[:1] != images.shape[:1]:
            raise PluginError(f"The cue {quote(self.name)} must measure each image of a batch.")
        return values.reshape(len(images), -1)

    def _call(self, method: Any, images: tuple[Tensor, ...], **named: Tensor) -> Tensor:
        taken = _parameters(method)
        wanted = {name: one.clone() for name, one in named.items() if name in taken}
        with blaming(f"The cue {quote(self.name)}"), torch.no_grad():
            result = method(*(one.clone() for one in images), **wanted)
        if not (isinstance(result, Tensor) and result.isfinite().all()):
            raise PluginError(f"The cue {quote(self.name)} must return a finite tensor.")
        return result.float().cpu()


def _parameters(method: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(method, "forward", method)).parameters


# The cue of a pattern that is pasted whole, with everything that lies in its region.
WHOLE_REGION = CheckedCue(lambda images, donors: donors, PATTERN)


def checked_cues(given: CueLike | Iterable[CueLike] | None) -> list[CheckedCue]:
    """Build the cues in ``cues=``, except `PATTERN`, which stands for the patterns of an audit."""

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
