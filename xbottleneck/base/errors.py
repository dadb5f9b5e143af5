"""The errors that a user can cause, and the checks of arguments and sizes that raise them."""

import contextlib
import inspect
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from xbottleneck.base.text import quote_all, suggest

_PACKAGE = str(Path(__file__).parents[1]) + os.sep

MAX_IMAGE_PIXELS = 80_000_000
MAX_TABLE_BYTES = 2**30
MAX_TABLE_CELLS = 100_000_000
MAX_SLOTS = 10_000
MAX_CLASSES = 100_000
MAX_HEAD_WEIGHTS = 2_000_000_000
MAX_FEATURES = 4096
MAX_CODES = 65_536
MAX_JSON_DEPTH = 50
# The most values in any tensor that is created while loading a model, other than its weights.
MAX_PROBE_VALUES = 2**26


class XBottleneckError(Exception):
    """Base of every error that a user can cause. The message names the cause and the fix."""


class DataError(XBottleneckError, ValueError):
    """A table, image or tensor cannot be read, or does not fit the model."""


class UsageError(XBottleneckError, ValueError):
    """An argument is wrong, or the model is not ready for the call."""


class SetupError(UsageError):
    """The model's accuracy on labelled images does not confirm its preprocessing or weights."""


class TrainingError(XBottleneckError, RuntimeError):
    """Training could not go on."""


class StorageError(XBottleneckError):
    """A model or picture could not be written, or a saved model could not be read."""


class PluginError(XBottleneckError):
    """A plugin is missing or broke its contract."""


class NotApplicable(XBottleneckError):
    """Raised by a metric or an explainer that has no meaning for this model or data."""


class NoFeatureMap(UsageError, NotApplicable):
    """The model has no features that are aligned with the image."""


class XBottleneckWarning(UserWarning):
    """The call succeeded, but there is something that the user should know."""


class MapWarning(XBottleneckWarning):
    """A saliency map is blank, or does not sum to the score that it explains."""


class IncompleteSaveWarning(XBottleneckWarning):
    """A model was saved, but loading it will need some of the user's code again."""


def warn(message: str, category: type[XBottleneckWarning] = XBottleneckWarning) -> None:
    """Warn, pointing at the first line on the stack that is the user's own."""
    frame, level, ours = sys._getframe(), 1, (_PACKAGE, contextlib.__file__)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Shorten another library's exception to fit inside one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:")[:300] if lines else type(error).__name__


@contextmanager
def blaming(component: str) -> Iterator[None]:
    """Turn a stray exception from a component into a `PluginError` that names it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, XBottleneckError) or "MemoryError" in type(error).__name__:
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise PluginError(f"{component} failed with {cause}.") from error


def itemize(problems: Sequence[str], most: int = 20) -> str:
    """Format problems as indented lines, to follow a colon."""
    lines = list(problems[:most])
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most:,} more")
    return "".join(f"\n  {line}" for line in lines)


def check_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def check_seed(value: object) -> int:
    seed = check_count("seed", value, 0)
    if seed >= 2**32:
        raise UsageError(f"seed must be below 2**32; got {seed}.")
    return seed


def check_number(name: str, value: object, least: float = 0.0, most: float = math.inf) -> float:
    if isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most:
        return float(value)
    allowed = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
    raise UsageError(f"{name} must be a number {allowed}; got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_options(
    owner: str,
    takes: Callable[..., Any],
    options: Mapping[str, Any],
    skip: int = 0,
    advice: str = "",
) -> None:
    """Refuse keywords that do not suit a function or class, after its first ``skip`` arguments."""
    signature = inspect.signature(takes)
    try:
        signature.bind(*[None] * skip, **options)
    except TypeError as error:
        known = list(signature.parameters)[skip:]
        wrong = next((name for name in options if name not in known), None)
        cause = f"{error}." if wrong is None else f"{wrong} does not apply.{suggest(wrong, known)}"
        raise UsageError(
            f"The options do not suit {owner}: {cause} Its options are: {quote_all(known, 30)}. "
            f"{advice}".rstrip()
        ) from error


def parse_json(text: str | bytes, **options: Any) -> Any:
    """`json.loads`, with a `ValueError` for nesting that would exhaust Python's stack later on."""
    too_deep = ValueError(f"it is nested over the limit of {MAX_JSON_DEPTH} levels")
    try:
        level = [value := json.loads(text, **options)]
    except RecursionError as error:
        raise too_deep from error
    for _ in range(MAX_JSON_DEPTH):
        holders = (one for one in level if isinstance(one, dict | list))
        level = [p for one in holders for p in (one.values() if isinstance(one, dict) else one)]
    if level:
        raise too_deep
    return value


def check_head_size(weights: int) -> None:
    if weights > MAX_HEAD_WEIGHTS:
        raise UsageError(
            f"This head would have {weights:,} weights, over the limit of {MAX_HEAD_WEIGHTS:,}. "
            "Use a smaller embedding_size, or fewer concepts."
        )
