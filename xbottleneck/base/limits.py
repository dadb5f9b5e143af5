"""Sizes past which input is refused before any work is spent on it."""

import json
from typing import Any

from xbottleneck.base.errors import UsageError

MAX_IMAGE_PIXELS = 80_000_000
MAX_TABLE_BYTES = 2**30
MAX_TABLE_CELLS = 100_000_000
MAX_SLOTS = 10_000
MAX_CLASSES = 100_000
MAX_HEAD_WEIGHTS = 2_000_000_000
MAX_FEATURES = 4096
MAX_CODES = 65_536
MAX_JSON_DEPTH = 50
# In any tensor that loading a model makes, other than its weights.
MAX_PROBE_VALUES = 2**26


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
