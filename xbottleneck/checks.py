"""Checks of plain arguments, whose errors give the parameter, what is allowed and what came."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from xbottleneck.errors import UsageError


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
