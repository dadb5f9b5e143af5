"""Running a backbone over a data set."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import closing

import torch
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.fused import FusedCopy
from xbottleneck.backbone.probing import evaluating, probe_input
from xbottleneck.base import parallel
from xbottleneck.base.errors import DataError
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.features.cache import CacheLike, cache_root
from xbottleneck.features.memory_map import mapped
from xbottleneck.features.prefetching import in_lanes, lane_count, prefetched, reader_count
from xbottleneck.features.shards import FeatureCache, row_key

# Half the size of single precision, and unlike float16 it cannot overflow.
MAP_TYPE = torch.bfloat16
_SHARD_ROWS = 1024
_SHARD_VALUES = 2**24
_MOST_ROWS_IN_A_LANE = 32
# Less data than about 1,000 images of 224 px is quick anyway, and is not worth any rounding.
_LEAST_ROUNDED = 150_000_000


def extract_features(
    backbone: Backbone,
    data: Data,
    rows: Tensor,
    *,
    cache: CacheLike = True,
    progress: bool = True,
    own_logits: bool = False,
) -> Tensor:
    """The embeddings of some rows, or else the model's own logits: N×D floats, on the CPU."""
    shape = data.inputs.shape(backbone.preprocessing)
    plain = Backbone.logits if own_logits else Backbone.__call__
    with torch.no_grad(), evaluating(backbone):
        width = plain(backbone, probe_input(shape).to(backbone.device)).shape[1]
    # By all of the data, so that every split and every resumed run is treated alike.
    is_large = len(data) * math.prod(shape) >= _LEAST_ROUNDED
    run: Callable[[Tensor], Tensor] = functools.partial(plain, backbone)
    if is_large:
        with evaluating(backbone):
            run = FusedCopy(backbone, plain, shape, rounded=True)

    def compute(x: Tensor, batch: Tensor) -> Tensor:
        embeddings = run(x).float().cpu()
        _check_finite(embeddings, batch, data)
        return embeddings

    features = mapped((len(rows), width), torch.float32, cache_root(cache))
    rounded = getattr(run, "is_rounded", False)
    # A module of the user's own may not bear several threads at once. Small images gain nothing:
    # a shard is then a few large batches, and lanes would stand idle at its end.
    has_many_batches = _batch_size(shape, backbone.device) <= _MOST_ROWS_IN_A_LANE
    lanes = (
        lane_count(backbone.device)
        if is_large and backbone.source.is_stock and has_many_batches
        else 1
    )
    for positions, shard in _stream(
        backbone,
        data,
        rows,
        "logits" if own_logits else "features",
        compute,
        _SHARD_ROWS,
        cache,
        progress,
        rounded,
        lanes,
    ):
        features[positions] = shard
    return features


def stream_maps(
    backbone: Backbone,
    data: Data,
    rows: Tensor,
    own_logits: bool,
    *,
    cache: CacheLike = True,
    progress: bool = True,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Positions in ``rows``, with what `Backbone.outputs_and_map` gives for them, by shard.

    The shards come in no fixed order. The maps are in `MAP_TYPE`, and all is on the CPU.
    """
    if not len(rows):
        return
    with torch.no_grad():
        x = probe_input(data.inputs.shape(backbone.preprocessing)).to(backbone.device)
        outputs, maps = backbone.outputs_and_map(x, own_logits)
    cut, shape = 4 * outputs.shape[1], maps.shape[1:]

    def compute(x: Tensor, batch: Tensor) -> Tensor:
        outputs, maps = backbone.outputs_and_map(x, own_logits)
        parts = outputs.float().cpu(), maps.to("cpu", MAP_TYPE).flatten(1)
        for part in parts:
            _check_finite(part, batch, data)
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)

    kind = "maps-and-logits" if own_logits else "maps"
    size = max(1, min(_SHARD_ROWS, _SHARD_VALUES // shape.numel()))
    for positions, shard in _stream(backbone, data, rows, kind, compute, size, cache, progress):
        outputs = shard[:, :cut].flatten().clone().view(torch.float32)
        maps = shard[:, cut:].flatten().clone().view(MAP_TYPE)
        yield positions, outputs.view(len(shard), -1), maps.view(-1, *shape)


def _stream(
    backbone: Backbone,
    data: Data,
    rows: Tensor,
    kind: str,
    compute: Callable[[Tensor, Tensor], Tensor],
    shard_rows: int,
    cache: CacheLike,
    progress: bool,
    rounded: bool = False,
    lanes: int = 1,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Positions in ``rows`` and their values: first what the cache has, then the rest.

    Only the first process reads and writes the cache, so the others need not share its disk.
    """
    shape = data.inputs.shape(backbone.preprocessing)
    todo = torch.ones(len(rows), dtype=torch.bool)
    # Vectors go through a small network faster than they could be looked up.
    root = cache_root(cache) if len(shape) > 1 and parallel.rank() == 0 else None
    store = FeatureCache.of(root, backbone, shape, kind, rounded) if root else None
    keys: list[bytes] = []
    parallel.from_first(
        lambda: keys.extend(row_key(data.inputs.stamp(row)) for row in rows.tolist() if store)
    )
    found = store.read(keys) if store else iter(())
    while hit := parallel.from_first(lambda: next(found, None)):
        todo[hit[0]] = False
        yield torch.tensor(hit[0]), hit[1]
    if not todo.any():
        return

    # Whole batches are dealt out, so that a row's value does not depend on how many share them.
    own = slice(parallel.rank(), None, parallel.count())
    size, threads = _batch_size(shape, backbone.device), reader_count(backbone.device)

    def read(batch: Tensor) -> Tensor:
        return data.inputs.quick_batch(batch.tolist(), backbone.preprocessing)

    @torch.no_grad()
    def finish(x: Tensor, batch: Tensor) -> Tensor:
        return compute(backbone.arrange(x), batch)

    def work(batches: tuple[Tensor, ...]) -> list[Tensor]:
        if lanes > 1:
            results = in_lanes(lambda batch: finish(read(batch), batch), batches, lanes)
        else:
            ahead = zip(prefetched(read, batches, threads), batches, strict=True)
            results = (finish(x, batch) for x, batch in ahead)
        parts = []
        with evaluating(backbone), closing(results):
            for part in results:
                parts.append(part)
                bar.advance(len(part) * own.step)
        return parts

    with progress_bar("Computing features", int(todo.sum()), progress) as bar:
        for shard in todo.nonzero().flatten().split(shard_rows):
            shares = parallel.gathered(functools.partial(work, rows[shard].split(size)[own]))
            turns = itertools.zip_longest(*shares)
            values = torch.cat([part for turn in turns for part in turn if part is not None])
            if store:
                store.write([keys[position] for position in shard.tolist()], values)
            yield shard, values


def _batch_size(shape: tuple[int, ...], device: torch.device) -> int:
    # On a CPU, small batches stay in its caches and run faster.
    values = 8 * 3 * 224 * 224 * (1 if device.type == "cpu" else 8)
    return max(1, min(_SHARD_ROWS, values // math.prod(shape)))


def _check_finite(features: Tensor, rows: Tensor, data: Data) -> None:
    bad = rows[~features.isfinite().all(1)].tolist()
    if bad:
        name = data.inputs.paths[bad[0]] if isinstance(data.inputs, ImageFiles) else f"row {bad[0]}"
        raise DataError(
            f"The backbone's features for {name} are NaN or infinite. "
            "Check its weights, its precision, and that tensors are normalised."
        )
