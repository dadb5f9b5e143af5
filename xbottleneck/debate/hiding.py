"""Checking arguments against the classifier itself, by hiding their regions."""

from collections.abc import Iterable

import torch
from torch import Tensor

from xbottleneck.debate.network import DebateNetwork
from xbottleneck.patterns.effects import hidden
from xbottleneck.patterns.findings import region_of


def hiding_rates(debater: DebateNetwork, batches: Iterable[Tensor]) -> dict[str, float]:
    """How often hiding a side's first argument costs that side some of its margin.

    The keys are ``pro_hiding`` and ``con_hiding``. A side that never had an argument has none.
    """
    costs: dict[str, list[bool]] = {"pro_hiding": [], "con_hiding": []}
    with torch.no_grad():
        for x in batches:
            games = debater.predict(x)
            for side, own in enumerate(costs.values()):
                grids = games.grids[:, side].flatten(1)
                masks = region_of(grids).view_as(games.grids[:, side])
                logits = debater.classifier.logits(hidden(x, masks))
                sides = torch.stack([games.rival, games.prediction], 1)
                fall = games.margin - logits.gather(1, sides).diff()[:, 0]
                own += ((-fall if side else fall) > 0)[grids.any(1)].tolist()
    return {name: sum(own) / len(own) for name, own in costs.items() if own}
