"""What a person can be asked about: each concept, or each group of concepts."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from xbottleneck.base.checks import check_choice
from xbottleneck.data.schema import Concepts


@dataclass(frozen=True, eq=False)
class Questions:
    """They are in order of name, so that every model of the same concepts numbers them alike.

    Attributes:
        names: The q questions.
        of_concept: n: the question that each concept belongs to, and
        of_slot: k: likewise.
    """

    names: list[str]
    of_concept: Tensor
    of_slot: Tensor

    @classmethod
    def of(cls, concepts: Concepts, by: str) -> "Questions":
        by_group = check_choice("by", by, ("group", "concept")) == "group"
        own = [concept.group if by_group else concept.name for concept in concepts]
        position = {name: at for at, name in enumerate(sorted(set(own)))}
        indices = torch.tensor([position[name] for name in own], dtype=torch.long)
        widths = torch.tensor([len(concept.slots) for concept in concepts], dtype=torch.long)
        return cls(list(position), indices, indices.repeat_interleave(widths))

    @cached_property
    def slots(self) -> Tensor:
        """q×k: the slots that each one's answer sets."""
        return torch.arange(len(self))[:, None] == self.of_slot

    def total(self, values: Tensor) -> Tensor:
        """B×n×… summed within each question: B×q×…."""
        room = values.new_zeros(len(values), len(self), *values.shape[2:])
        return room.index_add_(1, self.of_concept.to(values.device), values)

    def __len__(self) -> int:
        return len(self.names)
