"""Which callable of a user's data set turns its pictures into its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from xbottleneck.data.foreign.rows import Part, as_input, fields
from xbottleneck.data.foreign.stand_ins import callables, stand_in

Transform = Callable[..., Any]

_ROWS_WATCHED = 4


class _Sighting(NamedTuple):
    """A callable that was given a picture while a row was read, and the input of that row."""

    transform: Transform
    picture: Image.Image
    input: Any


class _Watcher:
    """Takes a callable's place, and records each picture that is its only argument."""

    def __init__(self, watched: Transform, calls: list[tuple[Transform, Image.Image]]) -> None:
        self._watched, self._calls = watched, calls

    def __call__(self, *given: Any, **named: Any) -> Any:
        if len(given) == 1 and not named and isinstance(given[0], Image.Image):
            self._calls.append((self._watched, given[0].copy()))
        return self._watched(*given, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watched, name)


def find_transform(parts: Sequence[tuple[Part, int | str]]) -> Transform | None:
    """The callable that gives exactly the inputs of every part, from the pictures behind them.

    Args:
        parts: Each with the field of its items that holds the input.
    """
    try:
        sightings = [one for part, field in parts for one in _watch(part, field)]
        proved = [one for one in sightings if one is not None]
        is_agreed = len(proved) == len(sightings) and all(
            _is_proved(one._replace(transform=proved[0].transform)) for one in proved
        )
    except Exception:  # the user's code may not bear being watched, and then nothing is proved
        return None
    return proved[0].transform if proved and is_agreed else None


def _watch(part: Part, field: int | str) -> list[_Sighting | None]:
    """For a few rows, the sighting that explains its input, if one does."""
    calls: list[tuple[Transform, Image.Image]] = []
    watched = replace(part, dataset=stand_in(part.reader, {}), stand_ins={})
    for attributes, name, value in callables(watched.dataset):
        attributes[name] = _Watcher(value, calls)
    count, found = len(part.indices or ()), []
    for at in range(0, count, max(count // _ROWS_WATCHED, 1)):
        calls.clear()
        x = as_input(fields(watched[at])[field])
        # Where several steps take a picture, only the first can be all of the transform.
        first = _Sighting(*calls[0], x) if calls else None
        found.append(first if first is not None and _is_proved(first) else None)
    return found


def _is_proved(sighting: _Sighting) -> bool:
    made, x = sighting.transform(sighting.picture.copy()), sighting.input
    return isinstance(made, Tensor) and made.dtype == x.dtype and made.equal(x)
