"""Checks of plain arguments, whose errors give the parameter, what is allowed and what came."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any

from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import quote_all, suggest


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
