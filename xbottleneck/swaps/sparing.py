"""Leaving alone the classes that the user has allowed to rely on a cue."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from xbottleneck.swaps.experiment import LEAST_DONORS


class Sparing:
    """Decides between which images each cue is swapped.

    A class that may rely on a cue neither gives nor takes any cue that is removed for another
    class, since cues overlap: the background holds the border. The exception is when no other
    images are left to swap with. It then swaps with the repaired classes, but with no other.

    Args:
        marks: N×classes: the classes of each row of the data.
        allowed: The classes that may rely on some cue.
        repaired: For each cue's name, the classes for which it is removed.
        pools: The rows that donors come from.

    Attributes:
        pools: Those, without the rows that give no cue.
    """

    def __init__(
        self,
        marks: Tensor,
        allowed: Collection[int],
        repaired: Mapping[str, Collection[int]],
        pools: Sequence[Tensor],
    ) -> None:
        self.marks = marks
        self._spared = {cue: sorted({*allowed} - {*own}) for cue, own in repaired.items()}
        self._partners: dict[str, list[int]] = {}
        gives = torch.zeros(len(marks), dtype=torch.bool)
        for cue, own in repaired.items():
            is_free = ~marks[:, self._spared[cue]].any(1)
            has_enough = sum(int(is_free[pool].sum()) >= LEAST_DONORS for pool in pools) >= 2
            self._partners[cue] = [] if has_enough else sorted(own)
            gives |= is_free | (not has_enough)
        self.pools = [pool[gives[pool]] for pool in pools if gives[pool].any()]

    def is_swapped(self, cue: str, hosts: Tensor, donors: Tensor) -> Tensor:
        """B, from the B×classes marks of the hosts and of their donors."""
        spared, partners = self._spared[cue], self._partners[cue]
        is_free = ~(hosts | donors)[:, spared].any(1)
        return is_free | (hosts | donors)[:, partners].any(1)
