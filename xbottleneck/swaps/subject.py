"""Subject masks: found by DINOv2 without labels, or read from the user's masks or boxes."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import ndimage
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.devices import CPU, may_use_bfloat16
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.data.dataset import Data
from xbottleneck.data.filters import filled, pooled, smoothed
from xbottleneck.data.masks import MaskFiles, mask_files, object_mask
from xbottleneck.features.patches import SIDE, PatchEncoder
from xbottleneck.models import Backbone

SubjectLike: TypeAlias = str | os.PathLike[str] | Tensor | np.ndarray | list[Any] | None
# Maps some rows and their B×C×H×W images to B×1×h×w masks.
FindMasks = Callable[[Tensor, Tensor], Tensor]

# The share of each side that counts as the border.
BORDER = 0.14
# A mask holds the probability that each pixel is the subject. Every pixel over MAYBE is treated as
# the subject, so that a poor mask tends to miss a shortcut rather than report a false one.
SURE, MAYBE = 0.8, 0.35
# An image has a subject if the cosine between its features and those of the rest is below this.
# It is about 0.3 for a bird and 0.5 for an everyday object, and about 0.9 in an X-ray.
_MOST_ALIKE = 0.8
_MASK_SIDE = 112
# The shares of an image's tokens, ranked by attention, that are labelled subject and background.
_MOST_ATTENDED, _LEAST_ATTENDED = 0.12, 0.5


def is_auto(subject: SubjectLike) -> bool:
    return isinstance(subject, str) and subject == "auto"


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(maps, size, mode="bilinear", antialias=True)


def feathered(cover: Tensor) -> Tensor:
    return smoothed(cover.float(), 1 / 128).clamp(0, 1)


def inside_border(images: Tensor) -> Tensor:
    """B×1×H×W fallback masks: 0 on the border, and an uncertain 0.5 inside it."""
    steps = (torch.arange(n, device=images.device) for n in images.shape[2:])
    down, across = (((one + 0.5) / len(one) - 0.5).abs() for one in steps)
    inside = torch.maximum(down[:, None], across) < 0.5 - BORDER
    return (inside / 2).expand(len(images), 1, -1, -1)


def if_found(masks: Tensor) -> Tensor:
    """The masks, but empty for an image whose centre only stands in for its subject."""
    return masks * (masks.amax((1, 2, 3), keepdim=True) > SURE)


def without_subject(images: Tensor, masks: Tensor) -> Tensor:
    """Inpaint the subject and a small margin around it from the surrounding pixels."""
    return filled(images, smoothed((masks > MAYBE).float(), 1 / 64) > 0.05)


class SubjectFinder:
    """Segments the subject with a linear classifier of DINOv2's patch tokens.

    Its training labels come from the class token, which attends to parts of the subject. An image
    in which nothing stands out from its surroundings gets the mask of `inside_border`.

    It remembers each row's patch probabilities, so that a repair need not run DINOv2 again.
    """

    _SAVED = ("subject_classifier", "subject_rows", "subject_grids")

    def __init__(self, device: torch.device = CPU) -> None:
        self._device, self._weights = device, torch.zeros(0)
        self._known: dict[int, Tensor] = {}

    @functools.cached_property
    def _encoder(self) -> PatchEncoder:
        dtype = torch.bfloat16 if may_use_bfloat16(self._device) else torch.float32
        return PatchEncoder(SIDE).to(self._device, dtype)

    def to(self, device: torch.device) -> "SubjectFinder":
        """A copy of a fitted finder. It loads DINOv2 when it meets a new image."""
        other = SubjectFinder(device)
        other._weights, other._known = self._weights, dict(self._known)
        return other

    def tensors(self) -> dict[str, Tensor]:
        rows, grids = torch.tensor([*self._known]), torch.stack([*self._known.values()])
        return dict(zip(self._SAVED, (self._weights, rows, grids), strict=True))

    @classmethod
    def from_tensors(cls, saved: Mapping[str, Tensor]) -> "SubjectFinder | None":
        if cls._SAVED[0] not in saved:
            return None
        finder = cls()
        finder._weights, rows, grids = (saved[name] for name in cls._SAVED)
        finder._known = dict(zip(rows.tolist(), grids, strict=True))
        return finder

    def fit(self, rows: Tensor, images: Tensor) -> Tensor:
        """Fit the classifier to some images, and return their masks."""
        tokens, _, attention = (one.cpu() for one in self._encoder(images))
        ranks = attention.argsort(1, descending=True).argsort(1) / attention.shape[1]
        is_subject = ranks < _MOST_ATTENDED
        used = is_subject | (ranks >= 1 - _LEAST_ATTENDED)
        with quiet_fitting():
            fitted = LogisticRegression(C=0.01, class_weight="balanced")
            fitted.fit(tokens[used].numpy(), is_subject[used].numpy())
        self._weights = torch.from_numpy(np.append(fitted.coef_, fitted.intercept_)).float()
        self._known = dict(zip(rows.tolist(), self._grids(tokens), strict=True))
        return self(rows, images)

    def __call__(self, rows: Tensor, images: Tensor) -> Tensor:
        if new := [at for at, row in enumerate(rows.tolist()) if row not in self._known]:
            grids = self._grids(self._encoder(images[new]).tokens.cpu())
            self._known.update(zip(rows[new].tolist(), grids, strict=True))
        return _as_masks(torch.stack([self._known[row] for row in rows.tolist()]))

    def in_images(self, images: Tensor) -> Tensor:
        """The masks of images that are not rows of the data."""
        return _as_masks(self._grids(self._encoder(images).tokens.cpu()))

    def _grids(self, tokens: Tensor) -> Tensor:
        """B×1×h×w: the probability that each patch is the subject, or zeros if there is none."""
        chances = (tokens @ self._weights[:-1] + self._weights[-1]).sigmoid()
        grids = chances.half().view(-1, 1, *self._encoder.grid)
        is_inside = pooled(_as_masks(grids), self._encoder.grid).flatten(1)[..., None] > MAYBE
        inside, outside = (
            (functional.normalize(tokens, dim=2) * own).sum(1) for own in (is_inside, ~is_inside)
        )
        is_distinct = functional.cosine_similarity(inside, outside) < _MOST_ALIKE
        return grids * is_distinct[:, None, None, None]


def _as_masks(grids: Tensor) -> Tensor:
    masks = resized(grids.float(), (_MASK_SIDE, _MASK_SIDE))
    masks = torch.stack([main_part(one[0].numpy()) for one in masks])[:, None]
    return masks.where(masks.amax((1, 2, 3), keepdim=True) > SURE, inside_border(masks))


def main_part(mask: np.ndarray) -> Tensor:
    """Keep only the largest connected part, since a sticker or a caption also draws attention."""
    parts, _ = ndimage.label(mask > MAYBE)
    weights = np.bincount(parts.ravel(), (mask * (mask > MAYBE)).ravel() ** 4)
    return torch.from_numpy(mask * ((parts == weights.argmax()) & (parts > 0)))


def given_masks(
    subject: SubjectLike, data: Data, rows: Tensor, backbone: Backbone
) -> tuple[FindMasks, int]:
    """Read masks from a folder, from N×4 boxes, or from the data's own ``"boxes"``.

    Also returns the number of rows that have no mask. A missing or empty mask is replaced by the
    image's centre, since a swap would otherwise replace the whole image.
    """
    files: dict[int, MaskFiles] = {}
    if isinstance(subject, str) and subject == "boxes":
        if data.boxes is None:
            raise UsageError('subject is "boxes", but the data has none. Pass the boxes instead.')
    elif isinstance(subject, str | os.PathLike):
        folder, data = Path(subject).expanduser(), dataclasses.replace(data, boxes=None)
        if not folder.is_dir():
            raise UsageError(
                f'subject must be "auto", "boxes", a folder of masks, N×4 boxes or None; {folder} '
                "is not a folder."
            )
        files = mask_files(data, rows.tolist(), folder)
    else:
        data = dataclasses.replace(data, boxes=_checked_boxes(subject, len(data)))

    def find(rows: Tensor, images: Tensor) -> Tensor:
        each = [object_mask(data, row, files.get(row), backbone, images) for row in rows.tolist()]
        masks = torch.stack(each)[:, None].to(images.device)
        return masks.float().where(masks.any((2, 3), keepdim=True), inside_border(images))

    return find, len(rows) - len(files) if files else 0


def _checked_boxes(given: Any, count: int) -> Tensor:
    form = f"{count:,}×4: left, top, right and bottom, in the pixels of each of the data's images"
    try:
        boxes = torch.tensor(np.asarray(given, dtype=float))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The boxes in subject must be {form}.") from error
    if boxes.shape != (count, 4) or (boxes[:, 2:] <= boxes[:, :2]).any() or boxes.max() <= 1:
        raise DataError(f"The boxes in subject must be {form}.")
    return boxes
