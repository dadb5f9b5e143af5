"""Find the transform that a user's data set applies to its PIL images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image
from torch import Tensor

from xbottleneck.data.foreign.items import as_input, fields
from xbottleneck.data.foreign.parts import Part, callables, stand_in

Transform = Callable[..., Any]

_ROWS_WATCHED = 4


class _Watcher:
    """Wraps a callable, and records each call whose only argument is a PIL image."""

    def __init__(self, watched: Transform, calls: list[tuple[Transform, Image.Image]]) -> None:
        self._watched, self._calls = watched, calls

    def __call__(self, *given: Any, **named: Any) -> Any:
        if len(given) == 1 and not named and isinstance(given[0], Image.Image):
            self._calls.append((self._watched, given[0].copy()))
        return self._watched(*given, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watched, name)


def find_transform(parts: Sequence[tuple[Part, int | str]]) -> Transform | None:
    """The callable that reproduces every part's inputs exactly from their images, if any does.

    Args:
        parts: Each part, with the field of its items that holds the input.
    """
    try:
        transforms, images, inputs = zip(*(s for one in parts for s in _watch(*one)), strict=True)
        first = transforms[0]
        is_proved = all(_gives(first, *pair) for pair in zip(images, inputs, strict=True))
    except Exception:  # no callable took an image, or the user's code fails when it is watched
        return None
    return first if is_proved else None


def _watch(part: Part, field: int | str) -> Iterator[tuple[Transform, Image.Image, Any]]:
    """For a few rows: the first callable that took an image, that image, and the row's input."""
    calls: list[tuple[Transform, Image.Image]] = []
    watched = replace(part, dataset=stand_in(part.reader, {}), stand_ins={})
    for attributes, name, value in callables(watched.dataset):
        attributes[name] = _Watcher(value, calls)
    count = len(part.indices or ())
    for at in range(0, count, max(count // _ROWS_WATCHED, 1)):
        calls.clear()
        x = as_input(fields(watched[at])[field])
        # If several steps take an image, only the first can be the whole transform.
        yield *calls[0], x


def _gives(transform: Transform, image: Image.Image, x: Any) -> bool:
    made = transform(image.copy())
    return isinstance(made, Tensor) and made.dtype == x.dtype and made.equal(x)
