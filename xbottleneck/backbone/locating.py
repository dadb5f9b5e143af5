"""Where a transform put an image's pixels, found by marking the image and looking for the marks."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from xbottleneck.backbone.preprocessing import Box

# A mark's side, as a share of the image's shorter side.
_MARK = 0.06
# In the input's pixels: how far a mark may lie from where a plain crop and resize would put it.
_MOST_ERROR = 1.5


def locate(transform: Callable[[Image.Image], Tensor], image: Image.Image) -> Box | None:
    """The input's left, top, right and bottom edges on the image; None if it is turned or warped.

    The image itself is marked, since a crop may depend on what it shows. If it is mirrored, its
    left edge lies to the right of its right edge.
    """
    (width, height), short = image.size, min(image.size)
    near = itertools.product((-0.2 * short, 0.2 * short), repeat=2)
    central = [(width / 2 + x, height / 2 + y) for x, y in near]
    shares = np.linspace(0.08, 0.92, 7)
    everywhere = list(itertools.product(shares * width, shares * height))
    return _from_marks(transform, image, central) or _from_marks(transform, image, everywhere)


def _from_marks(
    transform: Callable[[Image.Image], Tensor],
    image: Image.Image,
    places: Sequence[tuple[float, float]],
) -> Box | None:
    side = max(round(_MARK * min(image.size)), 1)
    corners = [(round(x - side / 2), round(y - side / 2)) for x, y in places]
    # Within the image's own range, so that a transform that stretches the contrast is not upset.
    low, high = np.quantile(np.asarray(image.convert("L")), [0, 1])
    low, high = (low, high) if high - low >= 32 else (0, 255)
    dark, light = (
        Image.new("L", (side, side), round(low + share * (high - low))) for share in (0.3, 0.7)
    )
    marked = image.copy()
    for corner in corners:
        marked.paste(dark, corner)
    before, pairs = transform(marked), []
    for corner in corners:
        marked.paste(light, corner)
        after = transform(marked)
        marked.paste(dark, corner)
        if after.shape == before.shape and (seen := _centre((after - before).abs().sum(0).numpy())):
            pairs.append((seen, np.add(corner, side / 2)))
    if len(pairs) < 4:
        return None
    on_input, on_image = (np.array(part) for part in zip(*pairs, strict=True))
    edges = []
    for axis, length in enumerate((before.shape[2], before.shape[1])):
        if min(np.ptp(on_image[:, axis]), np.ptp(on_input[:, axis])) < 1:
            return None
        scale, shift = np.polyfit(on_image[:, axis], on_input[:, axis], 1)
        if np.abs(scale * on_image[:, axis] + shift - on_input[:, axis]).max() > _MOST_ERROR:
            return None
        edges.append([round(float((end - shift) / scale), 2) + 0.0 for end in (0, length)])
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def _centre(change: np.ndarray) -> tuple[float, float] | None:
    """The x and y of a mark in an H×W change; None if it is absent, or cut by the edge."""
    # A transform that standardises each image changes every pixel a little.
    weights = np.where(change > 0.1 * change.max(), change, 0)
    if not weights.sum() > 0 or weights[[0, -1]].any() or weights[:, [0, -1]].any():
        return None
    x, y = (
        float(np.average(np.arange(len(totals)) + 0.5, weights=totals))
        for totals in (weights.sum(0), weights.sum(1))
    )
    return x, y
