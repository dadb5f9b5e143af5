"""Checking arguments against the classifier itself, by hiding their regions."""

import torch
from torch import Tensor

from xbottleneck.data.dataset import Data
from xbottleneck.data.runner import Runner
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.patterns.effects import hidden
from xbottleneck.patterns.findings import region_of


def hiding_rates(debater: DebateNetwork, data: Data, rows: Tensor) -> dict[str, float]:
    """How often hiding a side's first argument costs that side some of its margin.

    The keys are ``pro_hiding`` and ``con_hiding``. A side that never had an argument has none.
    """

    @torch.no_grad()
    def weakened(_: Tensor, x: Tensor) -> list[Tensor]:
        games, found = debater.predict(x), []
        for side, sign in enumerate((1, -1)):
            grids = games.grids[:, side].flatten(1)
            masks = region_of(grids).view_as(games.grids[:, side])
            logits = debater.classifier.logits(hidden(x, masks))
            sides = torch.stack([games.rival, games.prediction], 1)
            fall = games.margin - logits.gather(1, sides).diff()[:, 0]
            found.append((sign * fall > 0)[grids.any(1)].cpu())
        return found

    parts = zip(*Runner(debater.backbone, data.inputs).each(rows, weakened), strict=True)
    costs = zip(("pro_hiding", "con_hiding"), map(torch.cat, parts), strict=True)
    return {name: int(own.sum()) / len(own) for name, own in costs if len(own)}
