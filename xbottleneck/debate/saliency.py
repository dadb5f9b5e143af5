"""A debate as an explainer: the evidence put forward for a class, as one map."""

import torch
from torch import Tensor

from xbottleneck.base.errors import MapWarning, NotApplicable, warn
from xbottleneck.debate import tracing
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.saliency.request import Request


def evidence_map(request: Request) -> Tensor:
    """The arguments for the target, each by its weight. For the decision, the proponent's."""
    debater = request.model
    if not isinstance(debater, DebateNetwork):
        raise NotApplicable("the model is not a debate")
    if request.rival is not None:
        raise NotApplicable("it maps the arguments for one class, and takes no rival")
    maps = []
    for x, target, seed in zip(request.x.split(1), request.target, request.seeds, strict=True):
        with torch.no_grad():
            game = debater.predict(x, seed=seed)
            used = game.argument_claims[0] == target
            if not used.any():
                warn("A debate's map is blank: nobody argued for the target class.", MapWarning)
                maps.append(x.new_zeros(1, *x.shape[2:], dtype=torch.float32))
                continue
            grid = (tracing.unit_mass(game.grids[0]) * game.weights[0, :, None, None].abs())[
                used
            ].sum(0)
            maps.append(tracing.traced(debater.classifier, x, target[None], grid[None], fine=True))
    return torch.cat(maps)
