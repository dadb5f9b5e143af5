"""The errors and warnings that a user can cause."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class XBottleneckError(Exception):
    """Base of every error that a user can cause. The message names the cause and the fix."""


class DataError(XBottleneckError, ValueError):
    """A table, image or tensor cannot be read, or does not fit the model."""


class UsageError(XBottleneckError, ValueError):
    """An argument is wrong, or the model is not ready for the call."""


class SetupError(UsageError):
    """The labelled images do not bear out the way in which the model is run."""


class TrainingError(XBottleneckError, RuntimeError):
    """Training could not go on."""


class StorageError(XBottleneckError):
    """A model or picture could not be written, or a saved model could not be read."""


class PluginError(XBottleneckError):
    """A plugin is missing or broke its contract."""


class NotApplicable(XBottleneckError):
    """Raised by a metric that has no meaning for this model or data."""


class XBottleneckWarning(UserWarning):
    """The work went on, but there is something that the user should know."""


class MapWarning(XBottleneckWarning):
    """One saliency map is blank, or does not add up."""


class IncompleteSaveWarning(XBottleneckWarning):
    """A model was saved, but loading it will need some of the user's code again."""


def warn(message: str, category: type[XBottleneckWarning] = XBottleneckWarning) -> None:
    """Warn, pointing at the first line on the stack that is the user's own."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Another library's exception, cut down to fit inside one of our messages."""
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
    """Problems as indented lines, to follow a colon."""
    lines = list(problems[:most])
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most:,} more")
    return "".join(f"\n  {line}" for line in lines)
