"""Extracting a backbone's embeddings, logits or spatial maps for a data set, through the cache."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from xbottleneck.base.devices import tolerance
from xbottleneck.base.errors import DataError
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.features.cache import (
    VERSION,
    CacheLike,
    FeatureCache,
    cache_root,
    mapped,
    through_cache,
)
from xbottleneck.features.runner import Runner, Work
from xbottleneck.models import Backbone
from xbottleneck.models.probing import evaluating, probe_input

# Half the size of single precision, and unlike float16 it cannot overflow.
MAP_TYPE = torch.bfloat16
_SHARD_ROWS = 1024
_SHARD_VALUES = 2**24


def extract_features(
    backbone: Backbone,
    data: Data,
    rows: Tensor,
    *,
    cache: CacheLike = True,
    progress: bool = True,
    own_logits: bool = False,
    exact: bool = False,
) -> Tensor:
    """The N×D embeddings of some rows, or the model's own logits, on the CPU.

    Args:
        exact: Compute what `predict` would, with no bfloat16 and no reduced JPEG decoding. Use it
            for any accuracy that is reported.
    """
    # The job's size is that of all the data, so that every split and resumed run has one precision.
    runner = Runner(backbone, data.inputs, len(data), reduced=not exact, own_logits=own_logits)
    with torch.no_grad(), evaluating(backbone):
        width = runner.quickly(probe_input(runner.shape).to(backbone.device)).shape[1]

    def compute(batch: Tensor, x: Tensor) -> Tensor:
        return _checked(runner.quickly(x).float().cpu(), batch, data)

    features = mapped((len(rows), width), torch.float32, cache_root(cache))
    kind = "logits" if own_logits else "features"
    with runner.unrounded() if exact else nullcontext():
        for positions, shard in _stream(runner, rows, kind, compute, _SHARD_ROWS, cache, progress):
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
    exact: bool = False,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield positions in ``rows`` and their `Backbone.outputs_and_map`, by shard.

    The shards are on the CPU, and come in no fixed order.

    Args:
        exact: As for `extract_features`. The maps are then float32 instead of `MAP_TYPE`.
    """
    if not len(rows):
        return
    runner = Runner(backbone, data.inputs, reduced=not exact)
    dtype = torch.float32 if exact else MAP_TYPE
    with torch.no_grad():
        x = probe_input(runner.shape).to(backbone.device)
        outputs, maps = backbone.outputs_and_map(x, own_logits)
    cut, shape = 4 * outputs.shape[1], maps.shape[1:]

    def compute(batch: Tensor, x: Tensor) -> Tensor:
        outputs, maps = backbone.outputs_and_map(x, own_logits)
        parts = outputs.float().cpu(), maps.to("cpu", dtype).flatten(1)
        # The two have different types, so they share a cached row as bytes.
        as_bytes = [_checked(one, batch, data).contiguous().view(torch.uint8) for one in parts]
        return torch.cat(as_bytes, 1)

    kind = "exact-" * exact + ("maps-and-logits" if own_logits else "maps")
    size = max(1, min(_SHARD_ROWS, _SHARD_VALUES // shape.numel()))
    for positions, shard in _stream(runner, rows, kind, compute, size, cache, progress):
        outputs = shard[:, :cut].flatten().clone().view(torch.float32)
        maps = shard[:, cut:].flatten().clone().view(dtype)
        yield positions, outputs.view(len(shard), -1), maps.view(-1, *shape)


def _stream(
    runner: Runner,
    rows: Tensor,
    kind: str,
    compute: Work[Tensor],
    shard_rows: int,
    cache: CacheLike,
    progress: bool,
) -> Iterator[tuple[Tensor, Tensor]]:
    def computed(positions: Tensor) -> Generator[Tensor, None, None]:
        title = "Computing features" if progress else None
        with evaluating(runner.backbone):
            yield from runner.each(rows[positions], torch.no_grad()(compute), title, in_lanes=True)

    def stamp(at: int) -> bytes:
        return runner.inputs.stamp(int(rows[at]))

    return through_cache(store_for(runner, kind, cache), stamp, len(rows), computed, shard_rows)


def store_for(runner: Runner, kind: str, cache: CacheLike) -> FeatureCache | None:
    """The cache for a runner. Vector inputs have none, since computing is faster than reading."""
    backbone, shape = runner.backbone, runner.shape
    if len(shape) == 1 or not (root := cache_root(cache)):
        return None
    identity = f"{VERSION} {backbone.fingerprint()} {backbone.preprocessing} {shape}"
    identity += " bfloat16" * runner.uses_bfloat16
    identity += " unreduced" * (isinstance(runner.inputs, ImageFiles) and not runner.is_reduced)
    return FeatureCache(root, kind, identity, backbone.probe(shape), tolerance(backbone.device))


def _checked(features: Tensor, rows: Tensor, data: Data) -> Tensor:
    if bad := rows[~features.isfinite().all(1)].tolist():
        name = data.paths[bad[0]] if data.paths else f"row {bad[0]}"
        raise DataError(
            f"The backbone's features for {name} are NaN or infinite. "
            "Check its weights, its precision, and that tensors are normalised."
        )
    return features
