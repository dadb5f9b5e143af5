"""Tensors that live in a file, so that they may be larger than memory."""

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import first_line, warn

_MOST_BYTES_IN_MEMORY = 2**24


def mapped(shape: Sequence[int], dtype: torch.dtype, folder: Path | None) -> Tensor:
    """An empty tensor. A large one is mapped from a nameless file, which goes when it does."""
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
