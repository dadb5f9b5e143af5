"""A disk cache of features, so that a frozen backbone sees each image only once.

Each combination of backbone and preprocessing has a folder of shards. A row is keyed by its input's
stamp. A changed file therefore costs one row, and an interrupted run keeps its finished shards.
"""

import hashlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.changes import replacing_file
from xbottleneck.base.errors import StorageError, UsageError, first_line, warn
from xbottleneck.base.text import as_number
from xbottleneck.models.probing import same_output

CacheLike = bool | str | os.PathLike[str]

# The cache's subfolders. Only these are measured, limited and cleared.
_MAPS = ("maps", "maps-and-logits", "exact-maps", "exact-maps-and-logits")
KINDS = ("features", "logits", "swaps", *_MAPS, "checkpoints")
LIMIT, _GIGABYTES = "XBOTTLENECK_CACHE_GB", 20
_MOST_BYTES_IN_MEMORY = 2**24
# Raise this whenever a change to decoding or preprocessing changes the pixels.
VERSION = 3


def cache_root(cache: CacheLike) -> Path | None:
    if not isinstance(cache, bool):
        return Path(cache).expanduser()
    if not cache:
        return None
    if chosen := os.environ.get("XBOTTLENECK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xbottleneck"


def _entries(cache: CacheLike) -> list[Path]:
    """The cache's own folders, told by their names. A user's files may be beside them."""
    root = cache_root(cache)
    if root is None:
        raise UsageError("cache must be True, for the usual folder, or a folder; got False.")
    found = (entry for kind in KINDS for entry in (root / kind).glob("*"))
    return [e for e in found if re.fullmatch("[0-9a-f]{32}", e.name) and not e.is_symlink()]


def cache_size(cache: CacheLike = True) -> int:
    """The size in bytes of the features and checkpoints in the default cache, or in a folder."""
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


def mapped(shape: Sequence[int], dtype: torch.dtype, folder: Path | None) -> Tensor:
    """An empty tensor. A large one is memory-mapped from a temporary file in ``folder``."""
    size = math.prod(shape) * dtype.itemsize
    if folder is not None and size > _MOST_BYTES_IN_MEMORY:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                # Writing to a mapped page that the disk has no room for would kill the process.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                content = np.memmap(file, np.uint8, "w+", shape=size)
            return torch.from_numpy(content).view(dtype).view(*shape)
        except OSError as error:
            warn(
                f"{size / 1e6:,.0f} MB of features cannot be mapped from {folder} "
                f"({first_line(error)}), so they are held in memory."
            )
    return torch.empty(*shape, dtype=dtype)


class FeatureCache:
    """The cached rows of one model.

    Args:
        identity: A text that identifies the model, and so chooses its folder.
        probe: The model's output for a fixed input, since its code may have changed.
        tolerance: How far ``probe`` may differ from the one stored in a shard.
    """

    def __init__(
        self, root: Path, kind: str, identity: str, probe: Tensor, tolerance: float
    ) -> None:
        assert kind in KINDS, kind
        self._folder = root / kind / hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._probe, self._tolerance, self._writable = probe, tolerance, True

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the cached positions in ``keys`` and their rows, a shard at a time."""
        wanted: dict[bytes, list[int]] = {}
        for position, row in enumerate(keys):
            wanted.setdefault(row, []).append(position)
        for file in sorted(self._folder.glob("*.safetensors")):
            try:
                with safe_open(file, "pt") as shard:
                    stored = [bytes(row) for row in shard.get_tensor("keys").numpy()]
                    hits = [index for index, row in enumerate(stored) if row in wanted]
                    probe = shard.get_tensor("probe")
                    if not hits or not same_output(probe, self._probe, self._tolerance):
                        continue
                    features = shard.get_tensor("features")
            except (OSError, SafetensorError):
                continue  # a damaged shard's rows are computed again
            if file.stem == _shard_name(stored, features):
                with suppress(OSError):
                    os.utime(file)  # mark it as recently used
                pairs = [(p, index) for index in hits for p in wanted.pop(stored[index], [])]
                yield [p for p, _ in pairs], features[[index for _, index in pairs]]

    def write(self, keys: Sequence[bytes], features: Tensor) -> None:
        if not self._writable:
            return
        packed = np.frombuffer(b"".join(keys), dtype=np.uint8).reshape(len(keys), -1)
        shard = {"keys": torch.tensor(packed), "features": features, "probe": self._probe}
        file = self._folder / f"{_shard_name(keys, features)}.safetensors"
        try:
            with replacing_file(file) as draft:
                draft.write_bytes(save({name: t.contiguous() for name, t in shard.items()}))
            make_room(self._folder.parents[1])
        except OSError as error:
            self._writable = False
            warn(
                f"Features cannot be cached in {self._folder} ({first_line(error)}), so the next "
                "run will compute them again. Set XBOTTLENECK_CACHE to a folder with room."
            )


def _shard_name(keys: Sequence[bytes], features: Tensor) -> str:
    """A hash of the content, so that the name is also a checksum."""
    return hashlib.sha256(b"".join(keys) + features.numpy().tobytes()).hexdigest()[:32]


def through_cache(
    store: FeatureCache | None,
    stamp: Callable[[int], bytes],
    count: int,
    compute: Callable[[Tensor], Generator[Tensor, None, None]],
    shard_rows: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the positions below ``count`` and their values, by shard. Cached shards come first.

    Only the first process reads and writes the cache, so the others need not share its disk.

    Args:
        stamp: Maps a position to bytes that change whenever its input changes.
        compute: Maps some positions to their values, a batch at a time.
    """
    store, keys = store if parallel.rank() == 0 else None, list[bytes]()
    row_keys = (hashlib.sha256(stamp(at)).digest()[:16] for at in range(count) if store)
    parallel.from_first(lambda: keys.extend(row_keys))
    is_new, found = torch.ones(count, dtype=torch.bool), store.read(keys) if store else iter(())
    while hit := parallel.from_first(lambda: next(found, None)):
        is_new[hit[0]] = False
        yield torch.tensor(hit[0]), hit[1]
    todo, waiting = is_new.nonzero().flatten(), list[Tensor]()
    with closing(compute(todo)) as batches:
        for batch in batches:
            waiting.append(batch)
            while 0 < (size := min(shard_rows, len(todo))) <= sum(map(len, waiting)):
                values = torch.cat(waiting)
                waiting = [values[size:]]
                if store:
                    store.write([keys[at] for at in todo[:size].tolist()], values[:size])
                yield todo[:size], values[:size]
                todo = todo[size:]
