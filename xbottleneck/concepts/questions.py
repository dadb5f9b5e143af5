"""What a person can be asked about: each concept, or each group of concepts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xbottleneck.base.checks import check_choice
from xbottleneck.data.schema import Concepts


@dataclass(frozen=True, eq=False)
class Questions:
    """They are in order of name, so that every model of the same concepts numbers them alike.

    Attributes:
        names: The q questions.
        slots: q×k: the slots that each one's answer sets.
    """

    names: list[str]
    slots: Tensor

    @classmethod
    def of(cls, concepts: Concepts, by: str) -> "Questions":
        by_group = check_choice("by", by, ("group", "concept")) == "group"
        members = concepts.groups if by_group else {name: [name] for name in concepts.names}
        names = sorted(members)
        slots = torch.zeros(len(names), len(concepts.slots), dtype=torch.bool)
        for row, name in enumerate(names):
            for member in members[name]:
                slots[row, concepts.span(member)] = True
        return cls(names, slots)

    def __len__(self) -> int:
        return len(self.names)
