"""An image-text model's embeddings, cached so that new words need no new pass over the images."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.devices import CPU
from xbottleneck.base.progress import progress_bar
from xbottleneck.features.cache import CacheLike, cache_root
from xbottleneck.features.prefetching import prefetched, reader_count
from xbottleneck.features.shards import FeatureCache, row_key
from xbottleneck.language.image_text import ImageTextLike, image_text_model

_BATCH, _SHARD_ROWS = 16, 256
# Enough for bfloat16, and far less than two models differ by.
_TOLERANCE = 0.05


class Embedder:
    """Embeddings are N×D on the CPU. An interrupted call keeps what it has done."""

    def __init__(
        self, model: ImageTextLike, device: torch.device, cache: CacheLike, progress: bool
    ) -> None:
        self._model, self._progress, self._store = image_text_model(model, device), progress, None
        # Only a name says enough of a model to file its work under.
        if isinstance(model, str | os.PathLike) and (root := cache_root(cache)):
            ramp = Image.linear_gradient("L")
            picture = Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L")))
            probe = torch.cat([self._model.embed_images([picture]), self._model.embed_texts(["a"])])
            self._store = FeatureCache(root, "features", os.fspath(model), probe, _TOLERANCE)

    def images(self, read: Callable[[int], Any], stamps: Sequence[bytes]) -> Tensor:
        """``read(i)`` gives a PIL image, and ``stamps[i]`` changes whenever that does."""
        return self._cached("Embedding images", stamps, read, self._model.embed_images)

    def texts(self, texts: Sequence[str]) -> Tensor:
        stamps = [b"text " + text.encode(errors="backslashreplace") for text in texts]
        return self._cached("Embedding words", stamps, texts.__getitem__, self._model.embed_texts)

    def _cached(
        self,
        title: str,
        stamps: Sequence[bytes],
        read: Callable[[int], Any],
        embed: Callable[[Any], Tensor],
    ) -> Tensor:
        keys, store = list(map(row_key, stamps)), self._store
        parts = parallel.from_first(lambda: list(store.read(keys)) if store else [])
        done = {row for rows, _ in parts for row in rows}
        todo = [row for row in range(len(keys)) if row not in done]

        def run(batches: Sequence[list[int]]) -> Iterator[Tensor]:
            for items in prefetched(lambda rows: list(map(read, rows)), batches, reader_count(CPU)):
                yield torch.as_tensor(embed(items)).detach().float().cpu()

        with progress_bar(title, len(todo), self._progress and bool(todo)) as bar:
            for shard in _split(todo, _SHARD_ROWS):
                found = []
                for values in parallel.shared(run, _split(shard, _BATCH)):
                    found.append(values)
                    bar.advance(len(values))
                parts.append((shard, torch.cat(found)))
                if store and parallel.rank() == 0:
                    store.write([keys[row] for row in shard], parts[-1][1])
        order = torch.tensor([row for rows, _ in parts for row in rows]).argsort()
        return torch.cat([values for _, values in parts])[order]


def _split(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
