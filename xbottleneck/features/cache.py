"""Where the cache is, how large it is, and how to empty it."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError, UsageError, first_line
from xbottleneck.base.names import as_number

CacheLike = bool | str | os.PathLike[str]

KINDS = ("features", "logits", "maps", "maps-and-logits", "checkpoints")


LIMIT, _GIGABYTES = "XBOTTLENECK_CACHE_GB", 20


def cache_root(cache: CacheLike) -> Path | None:
    if not isinstance(cache, bool):
        return Path(cache).expanduser()
    if not cache:
        return None
    if chosen := os.environ.get("XBOTTLENECK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xbottleneck"


def _entries(cache: CacheLike) -> list[Path]:
    """Only folders named as we name them: the cache may share its folder with a user's files."""
    root = cache_root(cache)
    if root is None:
        raise UsageError("cache must be True, for the usual folder, or a folder; got False.")
    found = (entry for kind in KINDS for entry in (root / kind).glob("*"))
    return [e for e in found if re.fullmatch("[0-9a-f]{32}", e.name) and not e.is_symlink()]


def cache_size(cache: CacheLike = True) -> int:
    """The bytes of features and checkpoints in the usual cache, or in the folder given."""
    return sum(_size(file) for entry in _entries(cache) for file in entry.glob("*"))


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0  # another process has renamed its draft


def clear_cache(cache: CacheLike = True) -> int:
    """Remove cached features and the checkpoints of unfinished runs. Returns the bytes freed."""

    def clear() -> int:
        size = cache_size(cache)
        for entry in _entries(cache):
            try:
                shutil.rmtree(entry)
            except OSError as error:
                raise StorageError(f"{entry} cannot be removed: {first_line(error)}.") from error
        return size

    return parallel.from_first(clear)


def make_room(root: Path) -> None:
    """Drop the least recently used features until the cache is within its limit."""
    given = os.environ.get(LIMIT) or str(_GIGABYTES)
    if (limit := as_number(given)) is None or limit < 0:
        raise UsageError(f"{LIMIT} must be a number of gigabytes; got {given!r}.")
    shards = []
    # A checkpoint may be another run's only copy of hours of work.
    for entry in (entry for entry in _entries(root) if entry.parent.name != "checkpoints"):
        for file in entry.glob("*.safetensors"):
            with suppress(FileNotFoundError):
                shards.append((file.stat().st_mtime_ns, file.stat().st_size, file))
    excess = sum(size for _, size, _ in shards) - limit * 1e9
    for _, size, file in sorted(shards):
        if excess > 0:
            file.unlink(missing_ok=True)
            excess -= size
