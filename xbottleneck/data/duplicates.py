"""Near-duplicates: copies of an image that were compressed again or resized."""

from collections.abc import Sequence

import imagehash
import numpy as np
from PIL import Image
from scipy import sparse
from scipy.sparse import csgraph

# A signature needs no more pixels on a side than this.
SIGNATURE_SIDE = 128
_HASH_SIDE, _THUMBNAIL_SIDE = 16, 8
_HASH_BYTES = _HASH_SIDE**2 // 8
# The largest differences between copies: in the 256 bits of their hashes, in any thumbnail value
# (0 to 255), and in the thumbnail's mean. Thumbnails are needed because the hash ignores colour.
_MOST_BITS, _MOST_IN_A_VALUE, _MOST_IN_MEAN = 24, 12, 2
_BLOCK = 512


def signature(image: Image.Image) -> bytes:
    """A perceptual hash, and a colour thumbnail."""
    small = image.resize((4 * _HASH_SIDE,) * 2, reducing_gap=3).convert("RGB")
    bits = np.packbits(imagehash.phash(small, _HASH_SIDE).hash)
    return bits.tobytes() + small.reduce(small.width // _THUMBNAIL_SIDE).tobytes()


def near_duplicates(signatures: Sequence[bytes]) -> np.ndarray:
    """A group id for each image. Near-duplicates share an id."""
    every = np.frombuffer(b"".join(signatures), np.uint8).reshape(len(signatures), -1)
    table, which = np.unique(every, axis=0, return_inverse=True)
    # Copies are equally bright, so after sorting by brightness only neighbours are compared.
    means = table[:, _HASH_BYTES:].mean(1)
    order = means.argsort(kind="stable")
    table, means, links = table[order], means[order], []

    def signs(start: int, end: int) -> np.ndarray:
        return 2 * np.unpackbits(table[start:end, :_HASH_BYTES], 1).astype(np.float32) - 1

    for start in range(0, len(table), _BLOCK):
        stop = min(start + _BLOCK, len(table))
        end = int(means.searchsorted(means[stop - 1] + _MOST_IN_MEAN, "right"))
        agreement = signs(start, stop) @ signs(start, end).T
        first, second = start + np.stack(np.nonzero(agreement >= _HASH_SIDE**2 - 2 * _MOST_BITS))
        differences = table[first, _HASH_BYTES:].astype(np.int16) - table[second, _HASH_BYTES:]
        is_near = np.abs(differences).max(1) <= _MOST_IN_A_VALUE
        is_near &= np.abs(means[first] - means[second]) <= _MOST_IN_MEAN
        links.append(order[np.stack([first, second])[:, is_near]])
    starts, ends = np.concatenate(links, 1)
    graph = sparse.coo_array((np.ones(len(starts)), (starts, ends)), (len(table),) * 2)
    return csgraph.connected_components(graph, directed=False)[1][which.ravel()]
