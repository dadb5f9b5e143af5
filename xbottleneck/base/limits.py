"""Sizes past which input is refused before any work is spent on it."""

from xbottleneck.base.errors import UsageError

MAX_IMAGE_PIXELS = 80_000_000
MAX_TABLE_BYTES = 2**30
MAX_TABLE_CELLS = 100_000_000
MAX_SLOTS = 10_000
MAX_CLASSES = 100_000
MAX_HEAD_WEIGHTS = 2_000_000_000
MAX_FEATURES = 4096
MAX_CODES = 65_536


def check_head_size(weights: int) -> None:
    if weights > MAX_HEAD_WEIGHTS:
        raise UsageError(
            f"This head would have {weights:,} weights, over the limit of {MAX_HEAD_WEIGHTS:,}. "
            "Use a smaller embedding_size, or fewer concepts."
        )
