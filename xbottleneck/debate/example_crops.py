"""Filling a debate's gallery with the training crops that fire each feature most."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.progress import progress_bar
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_tensor
from xbottleneck.data.pictures import as_picture
from xbottleneck.debate.distil import FeatureMaps
from xbottleneck.debate.gallery import PATTERN_SIDE, Gallery, cut
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.debate.surrogate import Hand
from xbottleneck.patterns.results import Pattern

# Keeps a saved debate small: this many crops take 38 MB.
_MOST_CROPS = 3072
# A feature that has less than this share of the usual strongest one's amount did not fire.
_FAINT = 0.01


def fill_gallery(
    debater: DebateNetwork, data: Data, train: FeatureMaps, hand: Hand, share: float, progress: bool
) -> None:
    """``share`` is how much of each side of an image a crop keeps."""
    gallery, backbone, surrogate = debater.gallery, debater.backbone, debater.distilled
    chosen = _strongest(hand, gallery.index.shape[1], surrogate.favoured)
    grid = train.maps.shape[2], train.maps.shape[3]
    images, slots = chosen[:, 0], chosen[:, 1]
    crops = gallery.crops.new_zeros(len(chosen), *gallery.crops.shape[1:])
    with progress_bar("Cutting examples", len(chosen), progress) as bar:
        for image in images.unique().tolist():
            item = data.inputs[int(train.rows[image])]
            x = as_tensor(item, backbone.preprocessing)
            picture = as_picture(backbone, x, from_pixels=isinstance(item, Image.Image))
            assert picture is not None
            peaks = surrogate.read(surrogate.places(train.maps[image, None]))[1][0].argmax(1)
            for crop in (images == image).nonzero().flatten().tolist():
                crops[crop] = cut(picture, int(peaks[slots[crop]]), grid, share)
                bar.advance()
    gallery.crops = crops
    gallery.index[hand.features[images, slots], chosen[:, 2]] = torch.arange(len(chosen))


def _strongest(hand: Hand, examples: int, favoured: int) -> Tensor:
    """Rows of image, position in its hand, and rank among the same feature's examples."""
    amounts, features = hand.amounts.abs().flatten(), hand.features.flatten()
    order = amounts.argsort(descending=True, stable=True)
    order = order[amounts[order] >= _FAINT * hand.amounts.abs().amax(1).median()]
    width = hand.amounts.shape[1]
    order = order[(order % width >= favoured).byte().argsort(stable=True)]
    order = order[features[order].argsort(stable=True)]
    ranks = torch.arange(len(order)) - torch.searchsorted(features[order], features[order])
    order, ranks = order[ranks < examples], ranks[ranks < examples]
    # If there are too many, every feature gets its first example before any gets a second.
    kept = (ranks - amounts[order].tanh() / 2).argsort(stable=True)[:_MOST_CROPS]
    return torch.stack([order[kept] // width, order[kept] % width, ranks[kept]], dim=1)


def copy_examples(gallery: Gallery, table: Tensor, patterns: Sequence[Pattern]) -> None:
    """From an audit. ``table`` has each feature's pattern id, or -1."""
    wanted = [
        (rank, feature, example)
        for feature, index in enumerate(table.flatten().tolist())
        for rank, example in enumerate(patterns[index].examples if index >= 0 else ())
        if rank < gallery.index.shape[1]
    ]
    # If there are too many, every feature gets its first example before any gets a second.
    wanted = sorted(wanted, key=lambda one: one[0])[:_MOST_CROPS]
    crops = gallery.crops.new_zeros(len(wanted), *gallery.crops.shape[1:])
    for at, (rank, feature, example) in enumerate(wanted):
        crops[at] = torch.from_numpy(np.array(example.image.resize((PATTERN_SIDE, PATTERN_SIDE))))
        gallery.index[feature, rank] = at
    gallery.crops = crops
