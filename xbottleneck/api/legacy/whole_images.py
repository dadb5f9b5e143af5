"""Only for loading: the whole images that audits of format 3 kept."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xbottleneck.data.inputs import Inputs, Item, digest
from xbottleneck.data.pictures import decode_picture


class KeptImages(Inputs):
    """The whole images in an audit of format 3, with their original rows and sizes.

    Args:
        tensors: ``rows`` has the images' rows. ``bytes`` has their files end to end, and ``ends``
            the offsets. ``facts`` has each picture's size, or each tensor's minimum and maximum.
    """

    def __init__(
        self, tensors: dict[str, Tensor], count: int, tensor_shape: tuple[int, ...] | None
    ) -> None:
        self.rows, self._tensors, self._count = tensors["rows"], tensors, count
        self._positions = {row: at for at, row in enumerate(self.rows.tolist())}
        self.tensor_shape = tensor_shape

    @classmethod
    def saved(cls, config: dict[str, Any], extra: dict[str, Tensor]) -> Self | None:
        kept = {name.removeprefix("album."): one for name, one in extra.items() if "album." in name}
        shape = config["tensor_shape"] and tuple(config["tensor_shape"])
        return cls(kept, len(extra["labels"]), shape) if kept else None

    def available(self) -> Tensor:
        return self.rows

    def __len__(self) -> int:
        return self._count

    def _file(self, row: int) -> Tensor:
        at, ends = self._positions[row], self._tensors["ends"]
        return self._tensors["bytes"][ends[at - 1] if at else 0 : ends[at]]

    def size(self, row: int) -> tuple[int, int]:
        if self.tensor_shape is not None:
            return self.tensor_shape[-1], self.tensor_shape[-2]
        width, height = self._tensors["facts"][self._positions[row]].long().tolist()
        return width, height

    def __getitem__(self, row: int) -> Item:
        picture = decode_picture(self._file(row).numpy().tobytes())
        first, second = self._tensors["facts"][self._positions[row]].tolist()
        if self.tensor_shape is None:
            return picture.resize((int(first), int(second)))
        pixels = torch.tensor(np.asarray(picture)).view(self.tensor_shape)
        return pixels * ((second - first) / 255) + first

    def stamp(self, row: int) -> bytes:
        return digest("kept", self._file(row))
