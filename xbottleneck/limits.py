"""Sizes past which input is refused before any work is spent on it."""

MAX_IMAGE_PIXELS = 80_000_000
MAX_TABLE_BYTES = 2**30
MAX_TABLE_CELLS = 100_000_000
MAX_SLOTS = 10_000
MAX_CLASSES = 100_000
MAX_HEAD_WEIGHTS = 2_000_000_000
