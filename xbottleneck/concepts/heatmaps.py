"""Where in an image the evidence for each concept's value lies."""

import torch
from torch import Tensor

from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.propagation import Propagation
from xbottleneck.models.evidence import (
    BalancedPass,
    balanced_pass,
    batched_gradients,
    evidence_along,
    linearised,
)


def value_scores(model: ConceptNetwork, features: Tensor) -> Tensor:
    """n×v: for each concept, the logit of each value minus the mean logit of its other values."""
    real = model.head.layout.real
    logs = model.head.layout.log_grid(model.encode(features).logits)[0].where(real, 0)
    return logs - (logs.sum(1, keepdim=True) - logs) / (real.sum(1, keepdim=True) - 1)


def _evidence_for(scores: Tensor, embedding: Tensor, found: BalancedPass) -> Tensor:
    """n×h×w evidence for n scores, which were computed from the 1×D embedding."""
    if len(scores) <= embedding.shape[1]:
        directions = batched_gradients(scores, [embedding], None, lambda parts: parts[0][:, 0])
        return evidence_along(found, directions)
    # With very many scores, a pass through the head for each cell is cheaper than one per score.
    parts = evidence_along(found, torch.eye(embedding.shape[1]).to(embedding))
    weights, (gradient,) = linearised(scores, [embedding])
    cells = parts.flatten(1).T[:, None].to(gradient)
    each = batched_gradients(gradient, [weights], cells, lambda parts: parts[0])
    return each.T.unflatten(1, parts.shape[1:])


def concept_grids(
    model: ConceptNetwork,
    x: Tensor,
    corrections: Tensor | None = None,
    propagation: Propagation | None = None,
    every_value: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """One input's features, and an h×w map in 0..1 for each concept; None if there is no map.

    A concept's map is of its likeliest value after any corrections. With ``every_value``, each
    value of each concept has one, in order.

    A placed concept's map is its attention. For any other, a cell's evidence is how far the
    score would fall, by the balanced gradient, if the features there were replaced by the image's
    average. Under average pooling and a linear score, that is the class activation map minus its
    mean.
    """
    finder, layout = model.finder, model.head.layout
    owners = layout.real.nonzero()[:, 0] if every_value else torch.arange(len(layout.real))
    if model.backbone.tap(x) is None:
        return model.embed(x), None
    if finder is not None and all(finder.of_concept):
        embedding, maps = model.backbone.outputs_and_map(x)
        grids = maps.new_zeros(len(owners), *maps.shape[2:], dtype=torch.float32)
    else:
        with torch.enable_grad():
            found = balanced_pass(model.backbone, x)
            embedding, maps = found.outputs.detach().requires_grad_(), found.features.detach()
            scores = value_scores(model, features := model.pool(embedding, maps))
            values = layout.grid(
                model.finish(model.encode(features), corrections, propagation).concepts
            )[0]
            scores = scores[layout.real] if every_value else scores[owners, values.argmax(1)]
        grids = _evidence_for(scores, embedding, found).float().clamp(min=0)
    if finder is not None:
        places = torch.tensor(finder.of_concept, device=grids.device)[owners]
        grids = grids.where(
            places[:, None, None] == 0, finder.attention(maps)[0, places - 1].float()
        )
    peak = grids.amax((1, 2), keepdim=True).clamp(min=torch.finfo().tiny)
    return model.pool(embedding.detach(), maps), (grids / peak).cpu()
