"""A data set's inputs (files, pixels or tensors), and how they become a model's batch."""

import copy
import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.devices import moved
from xbottleneck.base.errors import DataError, first_line
from xbottleneck.base.text import shape_text
from xbottleneck.data.finder import alias, relative_names
from xbottleneck.data.images import FileFacts, file_digest, file_facts, image_size, open_image
from xbottleneck.models import Backbone, Pipeline, Preprocessing
from xbottleneck.models.preprocessing import DECODED, OPEN, Box, Decoding

Item = Image.Image | Tensor
Augment = Callable[[Any], Item]
_MOST_UNVERIFIED, _MOST_COMPARED = 200, 16


class Inputs(ABC):
    """A sequence of PIL images, or of tensors that are already preprocessed.

    Attributes:
        tensor_shape: The shape of each input, if they are tensors. None for images.
        transform: The user's transform from PIL images to those tensors, if it is known.
        workers: 0 if only this process may read them. None allows as many workers as pay off.
    """

    tensor_shape: tuple[int, ...] | None = None
    transform: Callable[..., Any] | None = None
    workers: int | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: int) -> Item: ...

    @abstractmethod
    def stamp(self, row: int) -> bytes:
        """Bytes that change whenever this input does."""

    def available(self) -> Tensor:
        """The rows that can be read."""
        return torch.arange(len(self))

    def size(self, row: int) -> tuple[int, int]:
        """An image's width and height."""
        item = self[row]
        return (item.shape[-1], item.shape[-2]) if isinstance(item, Tensor) else item.size

    def names(self) -> list[str]:
        """The name of each input in reports and tables."""
        return [f"row {row}" for row in range(len(self))]

    def alias(self, row: int) -> str:
        """An anonymous name for an input, which does not reveal the file's name."""
        return f"row {row}"

    def identity(self) -> str:
        """A fingerprint of the inputs and their order. Moving the files does not change it."""
        items = (self[row] for row in range(0, len(self), max(len(self) // _MOST_COMPARED, 1)))
        parts = (digest("", one) if isinstance(one, Tensor) else one.tobytes() for one in items)
        return f"{len(self)} {hashlib.sha256(b''.join(parts)).hexdigest()[:16]}"

    def reduced(self, row: int, preprocessing: Pipeline) -> Item:
        """The input, perhaps decoded at a smaller size that keeps all that the model can use."""
        return self[row]

    def shape(self, preprocessing: Pipeline) -> tuple[int, ...]:
        """The shape of one input, as the model receives it."""
        if self.tensor_shape or isinstance(preprocessing, Preprocessing):
            return self.tensor_shape or preprocessing.input_size
        # A transform's result may follow the image's own size.
        return tuple(as_tensor(self[0], preprocessing).shape)

    def input_box(self, row: int, preprocessing: Pipeline) -> Box | None:
        """Where the model's input lies on an image; None if a transform turns or warps it."""
        if self.tensor_shape:
            return 0, 0, *self.size(row)
        if isinstance(preprocessing, Preprocessing):
            return preprocessing.crop_box(self.size(row))
        return preprocessing.locate(cast(Image.Image, self[row]))

    def batch(self, rows: Sequence[int], preprocessing: Pipeline) -> Tensor:
        return stacked([as_tensor(self[row], preprocessing) for row in rows])


class ImageFiles(Inputs):
    """Images on disk.

    Args:
        digests: The hash of each file's content, if already known.
        facts: The `FileFacts` of each file, if already known.
        stated: The decoding that the user asked for.
        folder: The folder that the user gave.
        copies: The ids from `near_duplicates`, if the files were verified.
        mask_values: The values that mark the object in these images' masks, if the user gave them.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        digests: Sequence[bytes] = (),
        facts: Sequence[FileFacts] = (),
        stated: Decoding = OPEN,
        folder: Path | None = None,
        copies: np.ndarray | None = None,
        mask_values: tuple[int, ...] | None = None,
    ) -> None:
        self.folder, self.copies, self.mask_values = folder, copies, mask_values
        self.paths, self._digests = list(paths), dict(enumerate(digests))
        self._facts, self.stated, self._wanted = dict(enumerate(facts)), stated, OPEN

    @property
    def facts(self) -> dict[int, FileFacts]:
        """Each row's facts. If the files were not verified, an evenly spaced sample is read."""
        if not self._facts:
            for row in range(0, len(self), max(len(self) // _MOST_UNVERIFIED, 1)):
                with suppress(DataError):  # a broken file is reported when it is read
                    self._facts[row] = file_facts(self.paths[row])
        return self._facts

    @cached_property
    def bit_depth(self) -> int | None:
        """The fewest bits that hold the values of all 16-bit files, if there are any."""
        return max((one.bit_depth for one in self.facts.values() if one.bit_depth), default=None)

    @property
    def decoding(self) -> Decoding:
        return self.stated.over(self._wanted).over(Decoding(None, self.bit_depth))

    def decoded(self, wanted: Decoding) -> Self:
        """The same files with a model's decoding. What the user stated takes precedence."""
        other = copy.copy(self)
        other._wanted = wanted
        return other

    def size(self, row: int) -> tuple[int, int]:
        return image_size(self.paths[row], self.decoding)

    def reduced(self, row: int, preprocessing: Pipeline) -> Image.Image:
        if not isinstance(preprocessing, Preprocessing):
            return self[row]
        # With twice the side that is needed, a reduced JPEG resizes to nearly the same pixels.
        side = math.ceil(2 * max(preprocessing.input_size[1:]) / preprocessing.crop_pct)
        return open_image(self.paths[row], self.decoding, side)

    def names(self) -> list[str]:
        return relative_names(self.paths, self.folder)

    def alias(self, row: int) -> str:
        return alias(self.paths[row])

    def identity(self) -> str:
        return digest("files", self.content_ids(range(len(self)))).hex()[:16]

    def content_ids(self, rows: Sequence[int]) -> Tensor:
        """A 64-bit id of each file's content. Moving a file does not change it."""
        digests = (self._digests.get(row) or file_digest(self.paths[row]) for row in rows)
        ids = [int.from_bytes(one[:8], signed=True) for one in digests]
        return torch.tensor(ids, dtype=torch.long)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> Image.Image:
        return open_image(self.paths[row], self.decoding)

    def stamp(self, row: int) -> bytes:
        path = self.paths[row]
        try:
            status = path.stat()
        except OSError as error:
            raise DataError(
                f"{path}: {first_line(error)}. It has gone since the data was loaded."
            ) from error
        # The change time catches an edit by a tool that puts the modification time back.
        times = f"|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}|{self.decoding}"
        return os.fsencode(path.resolve()) + times.encode()


class ImageArrays(Inputs):
    """N×H×W or N×H×W×3 bytes."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels[row])

    def stamp(self, row: int) -> bytes:
        return digest("pixels", torch.tensor(self.pixels[row]))


class Tensors(Inputs):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.tensor_shape = tensor, tuple(tensor.shape[1:])

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, row: int) -> Tensor:
        # A copy, because an augmentation may work in place.
        return self.tensor[row].clone()

    def stamp(self, row: int) -> bytes:
        return digest("tensor", self.tensor[row])

    def batch(self, rows: Sequence[int], preprocessing: Pipeline) -> Tensor:
        return self.tensor[list(rows)]


def digest(kind: str, tensor: Tensor) -> bytes:
    state = hashlib.sha256(f"{kind} {tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.numel():
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()


def as_tensor(item: Item, preprocessing: Pipeline) -> Tensor:
    return item if isinstance(item, Tensor) else preprocessing(item)


def require_box(inputs: Inputs, row: int, preprocessing: Pipeline) -> Box:
    if (box := inputs.input_box(row, preprocessing)) is None:
        raise DataError(
            f"The transform turns or warps image {row}, so points, boxes and masks cannot be "
            "carried over to the model's input. Use a transform that only resizes, crops and flips."
        )
    return box


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    if len(shapes := list(dict.fromkeys(shape_text(x.shape) for x in tensors))) > 1:
        raise DataError(
            f"The transform gives {shapes[0]} for one image and {shapes[1]} for another, so they "
            "cannot be run together. End it in a resize or a crop to one size."
        )
    return torch.stack(list(tensors))


def as_item(source: object, backbone: Backbone) -> Item:
    """Convert a path, a PIL image or a tensor to one input."""
    if isinstance(source, Tensor):
        return source
    if isinstance(source, str | os.PathLike | Image.Image):
        backbone.require_images()
        image = open_image(source, backbone.decoding)
        if image is not source and not backbone.decoding.bit_depth and 8 < image.info[DECODED] < 16:
            raise DataError(
                f"This 16-bit image has no value over {image.info[DECODED]} bits, so it may be a "
                "dark one or have a smaller range. Give the range of your images with "
                "xb.declare(model, bit_depth=...), or save this one with 8 bits."
            )
        return image
    convert = " Convert it with Image.fromarray or torch.from_numpy."
    raise DataError(
        f"An input must be a path, a PIL image or a tensor; got {type(source).__name__}."
        f"{convert if isinstance(source, np.ndarray) else ''}"
    )


def as_batch(source: object, backbone: Backbone) -> Tensor:
    """A batch tensor, or one or more paths and PIL images, as a batch on the model's device."""
    if isinstance(source, Tensor):
        return moved(source, backbone.device)
    sources = source if isinstance(source, list | tuple) else [source]
    tensors = [as_tensor(as_item(one, backbone), backbone.preprocessing) for one in sources]
    if len({tensor.shape for tensor in tensors}) != 1:
        raise DataError("A list of inputs must hold at least one, and all of the same shape.")
    return torch.stack([moved(tensor, backbone.device) for tensor in tensors])


def one_input(x: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    if shape is None or x.ndim != len(shape) + 1:
        return x[None]
    if len(x) != 1:
        raise DataError(
            f"explain takes one input, but this tensor has shape {shape_text(x.shape)}. "
            "Pass x[0], or use predict for a batch."
        )
    return x


def crop_box(backbone: Backbone, item: Item, x: Tensor) -> Box | None:
    """`Inputs.input_box` for one item. ``x`` is that item, preprocessed, as a batch of one."""
    if isinstance(item, Image.Image):
        return backbone.preprocessing.locate(item)
    return (0.0, 0.0, float(x.shape[3]), float(x.shape[2])) if x.ndim == 4 else None
