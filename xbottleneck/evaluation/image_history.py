"""Whether a model was trained on the images that a figure rests on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.data.inputs import ImageFiles, Inputs


class ImageHistory(NamedTuple):
    """Files are recognised by their content. Any other input is of unknown history.

    Attributes:
        seen: N: whether the model is known to have been trained on each image.
        is_complete: Whether it is known not to have been trained on the others.
    """

    seen: Tensor
    is_complete: bool

    @classmethod
    def of(cls, model: WrappedModel, inputs: Inputs, rows: Tensor) -> Self:
        is_complete = model.knows_training_images and isinstance(inputs, ImageFiles)
        return cls(are_among(model.seen, inputs, rows), is_complete)

    def only(self, chosen: Tensor) -> Self:
        return self._replace(seen=self.seen[chosen])

    @property
    def counts(self) -> dict[str, int]:
        """Of the unseen images, those of unknown history, and the seen ones."""
        seen, others = int(self.seen.sum()), int((~self.seen).sum())
        unseen = others * self.is_complete
        return {"unseen": unseen, "unknown": others - unseen, "seen": seen}

    @property
    def is_mixed(self) -> bool:
        return bool(self.seen.any() and not self.seen.all())

    @property
    def notes(self) -> list[str]:
        seen, size = self.counts["seen"], len(self.seen)
        note = f"The model was trained on {seen:,} of these {size:,} images, which flatters it."
        return [note] if seen else []


def describe_history(counts: dict[str, int]) -> str:
    """As in "62 unseen and 170 seen in training", or "all of unknown history"."""
    words = {"unseen": "unseen", "unknown": "of unknown history", "seen": "seen in training"}
    kinds = [kind for kind in words if counts.get(kind)]
    return " and ".join(
        f"{f'{counts[kind]:,}' if len(kinds) > 1 else 'all'} {words[kind]}" for kind in kinds
    )


def are_among(ids: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    if not (isinstance(inputs, ImageFiles) and len(ids)):
        return torch.zeros(len(rows), dtype=torch.bool)
    return torch.isin(inputs.content_ids(rows.tolist()), ids)


def with_rows(ids: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    """A model's ``trained_on``, once it has been trained on these too."""
    if not isinstance(inputs, ImageFiles):
        return ids
    return torch.cat([ids, inputs.content_ids(rows.tolist())]).unique()
