"""Refusing a head that would not fit in memory, before it is allocated."""

from xbottleneck.errors import UsageError
from xbottleneck.limits import MAX_HEAD_WEIGHTS


def check_head_size(weights: int) -> None:
    if weights > MAX_HEAD_WEIGHTS:
        raise UsageError(
            f"This head would have {weights:,} weights, over the limit of {MAX_HEAD_WEIGHTS:,}. "
            "Use a smaller embedding_size, or fewer concepts."
        )
