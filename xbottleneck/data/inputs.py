"""The three forms that a data set's inputs take: files, pixels in memory, and tensors."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.backbone import Backbone, Preprocessing
from xbottleneck.base.devices import moved
from xbottleneck.base.errors import DataError, first_line
from xbottleneck.data.images import file_digest, open_image, upright_size

Item = Image.Image | Tensor
Augment = Callable[[Any], Item]


class Inputs(ABC):
    """A sequence of PIL images, or of tensors that are already preprocessed.

    Attributes:
        tensor_shape: That of each input, if they are tensors. None for images.
    """

    tensor_shape: tuple[int, ...] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: int) -> Item: ...

    @abstractmethod
    def stamp(self, row: int) -> bytes:
        """Bytes that change whenever this input does."""

    def size(self, row: int) -> tuple[int, int]:
        """An image's width and height."""
        item = self[row]
        return (item.shape[-1], item.shape[-2]) if isinstance(item, Tensor) else item.size

    def reduced(self, row: int, preprocessing: Preprocessing) -> Item:
        """The input, perhaps smaller, but with all the detail that the model can use."""
        return self[row]

    def shape(self, preprocessing: Preprocessing) -> tuple[int, ...]:
        """The shape of one input, as the model receives it."""
        return self.tensor_shape or preprocessing.input_size

    def batch(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        return torch.stack([as_tensor(self[row], preprocessing) for row in rows])

    def quick_batch(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """`batch`, or all but equal to it, for a reader's thread."""
        return self.batch(rows, preprocessing)


class ImageFiles(Inputs):
    """``digests`` are those of the files' contents, if they are known already."""

    def __init__(self, paths: Sequence[Path], digests: Sequence[bytes] = ()) -> None:
        self.paths, self._digests = list(paths), dict(enumerate(digests))

    def size(self, row: int) -> tuple[int, int]:
        return upright_size(self.paths[row])

    def reduced(self, row: int, preprocessing: Preprocessing) -> Image.Image:
        # With twice the side that is needed, a reduced JPEG resizes to nearly the same pixels.
        side = math.ceil(2 * max(preprocessing.input_size[1:]) / preprocessing.crop_pct)
        return open_image(self.paths[row], side)

    def content_ids(self, rows: Sequence[int]) -> Tensor:
        """A number for each file, which follows its content wherever it is moved."""
        digests = (self._digests.get(row) or file_digest(self.paths[row]) for row in rows)
        return torch.tensor(
            [int.from_bytes(one[:8], signed=True) for one in digests], dtype=torch.long
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> Image.Image:
        return open_image(self.paths[row])

    def quick_batch(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        arrays = [preprocessing.as_array(self.reduced(row, preprocessing)) for row in rows]
        return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)

    def stamp(self, row: int) -> bytes:
        path = self.paths[row]
        try:
            status = path.stat()
        except OSError as error:
            raise DataError(
                f"{path}: {first_line(error)}. It has gone since the data was loaded."
            ) from error
        # The change time catches an edit by a tool that puts the modification time back.
        times = f"|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"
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

    def batch(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        return self.tensor[list(rows)]


def digest(kind: str, tensor: Tensor) -> bytes:
    state = hashlib.sha256(f"{kind} {tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.numel():
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()


def as_tensor(item: Item, preprocessing: Preprocessing) -> Tensor:
    return item if isinstance(item, Tensor) else preprocessing(item)


def as_item(source: object) -> Item:
    """One input, as a user may give it."""
    if isinstance(source, Tensor):
        return source
    if isinstance(source, str | os.PathLike | Image.Image):
        return open_image(source)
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
    tensors = [as_tensor(as_item(one), backbone.preprocessing) for one in sources]
    if len({tensor.shape for tensor in tensors}) != 1:
        raise DataError("A list of inputs must hold at least one, and all of the same shape.")
    return torch.stack([moved(tensor, backbone.device) for tensor in tensors])
