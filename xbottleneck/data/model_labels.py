"""Concept labels that a model made, kept apart from those that a person gave."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class ModelLabels:
    """Each is N×k, in the order of the data's slots.

    Attributes:
        values: What the annotator said, even where a person has answered; NaN if nothing.
        used: True where that stands in ``concept_values``, for want of a person's label.
        control: What it said of meaningless words in the concepts' place; NaN if it was not asked.
    """

    values: Tensor
    used: Tensor
    control: Tensor


def lay_under(given: Tensor, values: Tensor, control: Tensor) -> tuple[Tensor, ModelLabels | None]:
    """A person's N×k labels with a model's in the gaps, and the record of which are which."""
    if values.isnan().all():
        return given, None
    used = given.isnan() & ~values.isnan()
    return torch.where(used, values, given), ModelLabels(values, used, control)
