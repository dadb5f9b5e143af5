"""MNIST, from its idx files."""

import gzip
import math
import os
import zlib

import numpy as np

from xbottleneck.base.checks import check_seed
from xbottleneck.base.errors import DataError, first_line
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.datasets.assembly import assemble
from xbottleneck.datasets.official import Download, with_validation

_MNIST_SOURCE = (
    "MNIST is four idx files, gzipped or not; "
    "torchvision.datasets.MNIST(folder, download=True) fetches them."
)


def mnist(folder: str | os.PathLike[str], *, seed: int = 0) -> Data:
    """The handwritten digits of LeCun, Cortes and Burges: 28×28 grey images, with no concepts.

    Args:
        folder: Holds the four idx files, directly or under ``MNIST/raw``.
        seed: Chooses the tenth of the official training images that is the validation split.
    """
    files = Download(folder, (".", "MNIST/raw", "raw"), _MNIST_SOURCE)
    pixels = [_read(files, f"{part}-images", 3) for part in ("train", "t10k")]
    digits = [_read(files, f"{part}-labels", 1) for part in ("train", "t10k")]
    labels = np.concatenate(digits).astype(np.int64)
    paired = list(map(len, pixels)) == list(map(len, digits))
    if not paired or pixels[0].shape[1:] != pixels[1].shape[1:] or labels.max(initial=0) > 9:
        raise DataError(f"The files in {files.folder} are not one set of digits. {_SOURCE}")
    splits = with_validation(labels, np.arange(len(labels)) < len(digits[0]), check_seed(seed))
    return assemble(ImageArrays(np.concatenate(pixels)), labels, list("0123456789"), splits)


def _read(files: Download, stem: str, dimensions: int) -> np.ndarray:
    # Some archivers write "images.idx3" for "images-idx3", and some browsers unzip but keep ".gz".
    names = [f"{stem}{mark}idx{dimensions}-ubyte{end}" for mark in "-." for end in (".gz", "")]
    path = files.find(*names)
    try:
        content = (path / path.name if path.is_dir() else path).read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {first_line(error)}. {_SOURCE}") from error
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != start + math.prod(shape):
        raise DataError(f"{path} is cut short, or is not an idx file of bytes. {_SOURCE}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
