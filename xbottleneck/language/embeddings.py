"""An image-text model's embeddings, cached so that new words need no new pass over the images."""

import functools
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.devices import batch_size, may_use_bfloat16
from xbottleneck.data.reading import read_batches
from xbottleneck.data.runner import run
from xbottleneck.features.cache import CacheLike, cache_root
from xbottleneck.features.shards import FeatureCache, through_cache
from xbottleneck.language.image_text import ImageTextLike, image_text_model

_SHARD_ROWS = 256
# Enough for bfloat16, and far less than two models differ by.
_TOLERANCE = 0.05


class Embedder:
    """Embeddings are N×D on the CPU. An interrupted call keeps what it has done."""

    def __init__(
        self, model: ImageTextLike, device: torch.device, cache: CacheLike, progress: bool
    ) -> None:
        self._model, self._progress, self._store = image_text_model(model, device), progress, None
        self._batch_size = 2 * batch_size((3, 224, 224), device)
        # Only a name says enough of a model to file its work under.
        if isinstance(model, str | os.PathLike) and (root := cache_root(cache)):
            ramp = Image.linear_gradient("L")
            picture = Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L")))
            probe = torch.cat([self._model.embed_images([picture]), self._model.embed_texts(["a"])])
            precision = "bfloat16" if may_use_bfloat16(device) else "float32"
            self._store = FeatureCache(root, "features", f"{model} {precision}", probe, _TOLERANCE)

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
        def work(_: Tensor, items: list[Any]) -> Tensor:
            return torch.as_tensor(embed(items)).detach().float().cpu()

        def compute(rows: Tensor) -> Generator[Tensor, None, None]:
            load = functools.partial(read_batches, read, lambda _, items: list(items), fork=False)
            return run(work, load, rows, self._batch_size, title if self._progress else None)

        shards = through_cache(self._store, stamps.__getitem__, len(stamps), compute, _SHARD_ROWS)
        rows, values = map(torch.cat, zip(*shards, strict=True))
        return values[rows.argsort()]
