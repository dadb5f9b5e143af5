"""Remembering which images a model was trained on, so that no score hides that it has seen them."""

import torch
from torch import Tensor

from xbottleneck.api.protocol import Model
from xbottleneck.base.errors import warn
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles


def remember(model: Model, data: Data) -> None:
    if isinstance(data.inputs, ImageFiles):
        own = data.inputs.content_ids(data.rows("train").tolist())
        model.trained_on = torch.cat([own, model.trained_on, model.decider.trained_on]).unique()


def report_seen(model: Model, data: Data, rows: Tensor, split: str) -> list[str]:
    """A note, if it was trained on any of these rows; and a warning, if that is a surprise."""
    if not (isinstance(data.inputs, ImageFiles) and len(model.trained_on)):
        return []
    seen = int(torch.isin(data.inputs.content_ids(rows.tolist()), model.trained_on).sum())
    if not seen:
        return []
    note = f"The model was trained on {seen:,} of these {len(rows):,} images, which flatters it."
    if split not in ("train", "all"):
        warn(
            f"{note} A split of our making moves when images or classes are added. Keep it fixed "
            "with a split column, or with train and test folders."
        )
    return [note]
