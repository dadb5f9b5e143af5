"""Where in an image the evidence for each concept's value lies."""

import torch
from torch import Tensor

from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.saliency.evidence import balanced_pass, batched_gradients, evidence_along


def concept_scores(model: ConceptNetwork, features: Tensor, corrections: Tensor | None) -> Tensor:
    """For each concept, the logit of the value shown, less the mean logit of its other values."""
    layout, logits = model.head.layout, model.encode(features).logits
    shown = layout.grid(layout.harden(layout.correct(logits, corrections)))[0].detach()
    others = layout.real * (1 - shown)
    return ((shown - others / others.sum(1, keepdim=True)) * layout.log_grid(logits)[0]).sum(1)


def concept_grids(
    model: ConceptNetwork, x: Tensor, corrections: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """One input's features, and an h×w map in 0..1 for each concept; None if there is no map.

    A placed concept's map is where it is read. For any other, a cell's evidence is how far the
    score would fall, by the balanced gradient, if the features there were replaced by the image's
    average. Under average pooling and a linear score, that is the class activation map less its
    mean.
    """
    finder = model.finder
    if model.backbone.tap(x) is None:
        return model.embed(x), None
    if finder is not None and all(finder.of_concept):
        embedding, maps = model.backbone.outputs_and_map(x)
        grids = maps.new_zeros(len(model.concepts), *maps.shape[2:], dtype=torch.float32)
    else:
        with torch.enable_grad():
            found = balanced_pass(model.backbone, x)
            embedding, maps = found.outputs.detach().requires_grad_(), found.features.detach()
            scores = concept_scores(model, model.pool(embedding, maps), corrections)
        directions = batched_gradients(scores, [embedding], None, lambda parts: parts[0][:, 0])
        grids = evidence_along(found, directions).float().clamp(min=0)
    if finder is not None:
        places = torch.tensor(finder.of_concept, device=grids.device)
        grids = grids.where(
            places[:, None, None] == 0, finder.attention(maps)[0, places - 1].float()
        )
    peak = grids.amax((1, 2), keepdim=True).clamp(min=torch.finfo().tiny)
    return model.pool(embedding.detach(), maps), (grids / peak).cpu()
