"""Embeddings from SigLIP or another image-text model, cached so that images are embedded once."""

import importlib.util
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.devices import batch_size, may_use_bfloat16
from xbottleneck.base.errors import UsageError, first_line
from xbottleneck.base.text import quote
from xbottleneck.features.cache import CacheLike, FeatureCache, cache_root, through_cache
from xbottleneck.features.runner import item_reader, run
from xbottleneck.models.sources.transformers import require_weights

SIGLIP = "google/siglip-base-patch16-224"

_SHARD_ROWS = 256
# This allows for bfloat16 rounding, and is far below the difference between two models.
_TOLERANCE = 0.05


@runtime_checkable
class ImageText(Protocol):
    """Embeds images and texts as N×D unit vectors. Their dot product is their similarity."""

    def embed_images(self, images: Sequence[Image.Image]) -> Tensor: ...

    def embed_texts(self, texts: Sequence[str]) -> Tensor: ...


ImageTextLike = str | os.PathLike[str] | ImageText


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


class TransformersImageText:
    """An `ImageText` from the Hugging Face Hub or from a folder. It never runs remote code.

    The embeddings are float32, on the CPU.
    """

    def __init__(self, name: str = SIGLIP, device: torch.device | str = "cpu") -> None:
        if not has_transformers():
            raise UsageError('Words need an image-text model: pip install "xbottleneck[text]".')
        import transformers

        try:
            with _quiet(transformers.logging):
                model, loaded = transformers.AutoModel.from_pretrained(
                    name, trust_remote_code=False, output_loading_info=True
                )
                processor: Any = transformers.AutoProcessor
                self._processor = processor.from_pretrained(name, trust_remote_code=False)
        except (ImportError, OSError, ValueError) as error:
            raise UsageError(
                f"The image-text model {quote(name)} could not be loaded: {first_line(error)}. "
                'Check the name and the network, and pip install "xbottleneck[text]".'
            ) from error
        if not all(hasattr(model, f"get_{side}_features") for side in ("image", "text")):
            raise UsageError(f"{quote(name)} is not an image-text model, as SigLIP and CLIP are.")
        require_weights(name, loaded["missing_keys"])
        device = torch.device(device)
        dtype = torch.bfloat16 if may_use_bfloat16(device) else torch.float32
        self._model = model.requires_grad_(False).eval().to(device, dtype)

    def embed_images(self, images: Sequence[Image.Image]) -> Tensor:
        given = self._processor(images=[one.convert("RGB") for one in images], return_tensors="pt")
        return self._embed(given, self._model.get_image_features)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        # SigLIP reads the last position, and was trained with every text padded to full length.
        length = self._model.config.text_config.max_position_embeddings
        padding = {"padding": "max_length", "max_length": length, "truncation": True}

        # SigLIP 2 was trained on lower case, and its tokenizer does not always convert to it.
        is_siglip = self._model.config.model_type.startswith("siglip")
        own = [text.lower() if is_siglip else text for text in texts]
        given = self._processor(text=own, return_tensors="pt", **padding)
        return self._embed(given, self._model.get_text_features)

    def _embed(self, given: Mapping[str, Tensor], embed: Any) -> Tensor:
        device, dtype = self._model.device, self._model.dtype
        inputs = {
            n: x.to(device, dtype if x.is_floating_point() else None) for n, x in given.items()
        }
        with torch.no_grad():
            output = embed(**inputs)
        # Before version 5, transformers returned the tensor itself.
        return functional.normalize(getattr(output, "pooler_output", output).float().cpu(), dim=1)


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hide transformers' warnings about the checkpoint's config, which a user cannot act on."""
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()


def image_text_model(model: ImageTextLike, device: torch.device | str = "cpu") -> ImageText:
    if isinstance(model, str | os.PathLike):
        return TransformersImageText(os.fspath(model), device)
    if not isinstance(model, ImageText):
        raise UsageError(
            "An image-text model is a transformers name, or an object with embed_images and "
            f"embed_texts; got {type(model).__name__}."
        )
    return model


class Embedder:
    """Returns N×D embeddings on the CPU, and caches them as it goes."""

    def __init__(
        self, model: ImageTextLike, device: torch.device, cache: CacheLike, progress: bool
    ) -> None:
        self._model, self._progress, self._store = image_text_model(model, device), progress, None
        self._batch_size = 2 * batch_size((3, 224, 224), device)
        # Only a model that has a name can be identified in the cache.
        if isinstance(model, str | os.PathLike) and (root := cache_root(cache)):
            ramp = Image.linear_gradient("L")
            picture = Image.merge("RGB", (ramp, ramp.rotate(90), Image.radial_gradient("L")))
            probe = torch.cat([self._model.embed_images([picture]), self._model.embed_texts(["a"])])
            precision = "bfloat16" if may_use_bfloat16(device) else "float32"
            self._store = FeatureCache(root, "features", f"{model} {precision}", probe, _TOLERANCE)

    def images(
        self, read: Callable[[int], Any], stamps: Sequence[bytes], workers: int | None = None
    ) -> Tensor:
        """``read(i)`` returns a PIL image. ``stamps[i]`` changes whenever that image changes."""
        return self._cached("Embedding images", stamps, read, self._model.embed_images, workers)

    def texts(self, texts: Sequence[str]) -> Tensor:
        stamps = [b"text " + text.encode(errors="backslashreplace") for text in texts]
        return self._cached("Embedding words", stamps, texts.__getitem__, self._model.embed_texts)

    def _cached(
        self,
        title: str,
        stamps: Sequence[bytes],
        read: Callable[[int], Any],
        embed: Callable[[Any], Tensor],
        workers: int | None = None,
    ) -> Tensor:
        if not stamps:
            return torch.zeros(0, 0)

        def work(_: Tensor, items: list[Any]) -> Tensor:
            return torch.as_tensor(embed(items)).detach().float().cpu()

        def compute(rows: Tensor) -> Generator[Tensor, None, None]:
            load = item_reader(read, workers, fork=False)
            return run(work, load, rows, self._batch_size, title if self._progress else None)

        shards = through_cache(self._store, stamps.__getitem__, len(stamps), compute, _SHARD_ROWS)
        rows, values = map(torch.cat, zip(*shards, strict=True))
        return values[rows.argsort()]
