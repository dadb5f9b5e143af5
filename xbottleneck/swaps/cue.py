"""The `Cue` interface, and the wrapper that checks a cue."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xbottleneck.base.errors import PluginError, UsageError, blaming
from xbottleneck.base.registry import ChoiceLike, choose, is_choice, make
from xbottleneck.base.text import quote, repeated, shape_text

DEFAULT_CUES = ("background", "border", "tone", "grain", "saturation", "sharpness")
# These two are found from the model, so they are not registered.
PATTERN, SPOT = "pattern", "spot"
_MASK_PARAMETERS = ("masks", "donor_masks")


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


class Builtin(Cue):
    """One of the library's own cues. It runs on the model's device, and changes no input."""


CueLike: TypeAlias = ChoiceLike | Cue | Callable[..., Tensor]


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
        # A user's subclass may have changed the swap.
        self._is_builtin = isinstance(cue, Builtin) and type(cue).__module__.startswith(
            "xbottleneck."
        )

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
        taken = _parameters(self._swap)
        if self._is_builtin:
            return self._swap(*given, **{name: one for name, one in named.items() if name in taken})
        parameter = taken.get("donors")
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
        return swapped.to(images.device)

    def measure(self, images: Tensor, masks: Tensor) -> Tensor:
        values = self._call(self._measure, (images,), masks=masks)
        if values.shape[:1] != images.shape[:1]:
            raise PluginError(f"The cue {quote(self.name)} must measure each image of a batch.")
        return values.reshape(len(images), -1)

    def _call(self, method: Any, images: tuple[Tensor, ...], **named: Tensor) -> Tensor:
        taken = _parameters(method)
        wanted = {name: one.to("cpu", copy=True) for name, one in named.items() if name in taken}
        with blaming(f"The cue {quote(self.name)}"), torch.no_grad():
            result = method(*(one.to("cpu", copy=True) for one in images), **wanted)
        if not (isinstance(result, Tensor) and result.isfinite().all()):
            raise PluginError(f"The cue {quote(self.name)} must return a finite tensor.")
        return result.float().cpu()


def _parameters(method: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(method, "forward", method)).parameters


class _Whole(Builtin):
    """The cue of a pattern or a spot that is pasted with everything that lies in its region."""

    def swap(self, images: Tensor, donors: Tensor) -> Tensor:
        return donors


WHOLE_REGION, WHOLE_SPOT = CheckedCue(_Whole(), PATTERN), CheckedCue(_Whole(), SPOT)


def checked_cues(given: CueLike | Iterable[CueLike] | None) -> list[CheckedCue]:
    """Build the cues in ``cues=``, except `PATTERN` and `SPOT`, which an audit finds itself."""

    def checked(one: Any) -> CheckedCue:
        if not is_choice(one):
            return CheckedCue(one() if isinstance(one, type) else one)
        choice = choose("cues", one)
        made = make("cues", choice)
        return CheckedCue(made, getattr(made, "name", "") or choice.label)

    cues = [checked(one) for one in listed_cues(given) if one not in (PATTERN, SPOT)]
    if (twice := repeated([PATTERN, SPOT, *(cue.name for cue in cues)])) is not None:
        raise UsageError(f"Two cues are called {quote(twice)}. Give each its own name.")
    return cues


def listed_cues(given: Any) -> list[Any]:
    if given is None:
        return [*DEFAULT_CUES, PATTERN, SPOT]
    return list(given) if isinstance(given, Iterable) and not is_choice(given) else [given]
