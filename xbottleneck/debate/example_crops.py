"""Filling a debate's gallery with the training crops that fire each feature most."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base.progress import progress_bar
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_tensor
from xbottleneck.data.pictures import as_picture, encode_picture
from xbottleneck.debate.distil import FeatureMaps
from xbottleneck.debate.network import DISTILLED_SIDE, PATTERN_SIDE, DebateNetwork
from xbottleneck.debate.surrogate import Hand
from xbottleneck.patterns.album import shown
from xbottleneck.patterns.results import Pattern

# Keeps a saved debate small: a crop takes up to about 5 kB.
_MOST_CROPS = 3072
# A feature that has less than this share of the usual strongest one's amount did not fire.
_FAINT = 0.01


def fill_gallery(
    debater: DebateNetwork, data: Data, train: FeatureMaps, hand: Hand, share: float, progress: bool
) -> None:
    """``share`` is how much of each side of an image a crop keeps."""
    backbone, surrogate = debater.backbone, debater.distilled
    chosen = _strongest(hand, debater.recipe.examples, surrogate.favoured)
    grid = train.maps.shape[2], train.maps.shape[3]
    images, slots = chosen[:, 0], chosen[:, 1]
    crops = [b""] * len(chosen)
    with progress_bar("Cutting examples", len(chosen), progress) as bar:
        for image in images.unique().tolist():
            item = data.inputs[int(train.rows[image])]
            x = as_tensor(item, backbone.preprocessing)
            picture = as_picture(backbone, x, from_pixels=isinstance(item, Image.Image))
            assert picture is not None
            peaks = surrogate.read(surrogate.places(train.maps[image, None]))[1][0].argmax(1)
            for crop in (images == image).nonzero().flatten().tolist():
                crops[crop] = _cut(picture, int(peaks[slots[crop]]), grid, share)
                bar.advance()
    for feature, crop in zip(hand.features[images, slots].tolist(), crops, strict=True):
        debater.gallery.setdefault(feature, []).append(crop)


def _cut(picture: Image.Image, place: int, grid: tuple[int, int], share: float) -> bytes:
    """The part of a picture around one cell of a grid, ``share`` of each side across."""
    row, column = divmod(place, grid[1])
    centre = np.array([(column + 0.5) / grid[1], (row + 0.5) / grid[0]])
    corner = (centre - share / 2).clip(0, 1 - share)
    left, top, right, bottom = np.concatenate([corner, corner + share]) * (picture.size * 2)
    box = (left, top, min(right, picture.width), min(bottom, picture.height))
    side = min(math.ceil(share * max(picture.size)), DISTILLED_SIDE)
    return encode_picture(picture.resize((side, side), Image.Resampling.BICUBIC, box))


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


def copy_examples(debater: DebateNetwork, table: Tensor, patterns: Sequence[Pattern]) -> None:
    """From an audit. ``table`` has each feature's pattern id, or -1."""
    wanted = [
        (rank, feature, example)
        for feature, index in enumerate(table.flatten().tolist())
        for rank, example in enumerate(patterns[index].examples if index >= 0 else ())
        if rank < debater.recipe.examples
    ]
    # If there are too many, every feature gets its first example before any gets a second.
    for _, feature, example in sorted(wanted, key=lambda one: one[0])[:_MOST_CROPS]:
        crop = shown(example.source.crop(example.spot), 1, PATTERN_SIDE)
        debater.gallery.setdefault(feature, []).append(encode_picture(crop))
