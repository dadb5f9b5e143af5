"""Running a backbone over a data set."""

import math

import torch
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.adapter import evaluating
from xbottleneck.data.cache import CacheLike, FeatureCache, cache_root, row_key
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.errors import DataError
from xbottleneck.progress import progress_bar

_SHARD_ROWS = 1024


def extract_features(
    backbone: Backbone,
    data: Data,
    rows: Tensor,
    *,
    cache: CacheLike = True,
    progress: bool = True,
) -> Tensor:
    """The embeddings of some rows: N×D, in single precision, on the CPU."""
    indices = rows.tolist()
    shape = data.inputs.shape(backbone.preprocessing)
    features = torch.empty(len(indices), backbone.probe(shape).shape[1])
    todo = torch.ones(len(indices), dtype=torch.bool)
    # Vectors go through a small network faster than they could be looked up.
    root = cache_root(cache) if len(shape) > 1 else None
    store = FeatureCache(root, backbone, shape) if root else None
    keys = [row_key(data.inputs.stamp(row)) for row in indices] if store else []
    for positions, cached in store.read(keys) if store else ():
        features[positions], todo[positions] = cached, False
    if not todo.any():
        return features

    batch_size = _batch_size(shape, backbone.device)
    with (
        torch.no_grad(),
        evaluating(backbone),
        progress_bar("Computing features", int(todo.sum()), progress) as bar,
    ):
        for shard in todo.nonzero().flatten().split(_SHARD_ROWS):
            for batch in shard.split(batch_size):
                x = data.inputs.batch(rows[batch].tolist(), backbone.preprocessing)
                features[batch] = backbone(backbone.arrange(x)).float().cpu()
                _check_finite(features[batch], rows[batch], data)
                bar.advance(len(batch))
            if store:
                store.write([keys[position] for position in shard.tolist()], features[shard])
    return features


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
