"""Where in an image the evidence for each concept's value lies."""

from collections.abc import Callable

import torch
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.spatial import run_tapped

_GRADIENT_VALUES_AT_ONCE = 2**21


def evidence_grids(
    backbone: Backbone, x: Tensor, score: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """One input's 1×D embedding, and an h×w map in 0..1 for each of n scores of it.

    A place's evidence is how far the score would fall, to first order, if the features there were
    replaced by the image's average features. Under average pooling and a linear score, that is the
    class activation map less its mean. The maps are None if the model has no spatial features.
    """
    tap = backbone.tap(x)
    if tap is None:
        with torch.no_grad():
            return backbone(x), None
    if backbone.source.needs_two_inputs():
        x = torch.cat([x, x])
    with torch.enable_grad():
        embedding, tapped = run_tapped(backbone.source, tap, x, cut=True)
        embedding = embedding[:1]
        scores = score(embedding)
    features = torch.cat([tap.as_map(output[:1].detach()) for output in tapped], dim=1)
    excess = features - features.mean((2, 3), keepdim=True)
    picks = torch.eye(len(scores), dtype=scores.dtype, device=scores.device)
    grids = []
    for chunk in picks.split(max(1, _GRADIENT_VALUES_AT_ONCE // features.numel())):
        gradients = torch.autograd.grad(
            scores, tapped, chunk, retain_graph=True, is_grads_batched=True
        )
        slopes = torch.cat([tap.as_map(gradient[:, 0]) for gradient in gradients], dim=1)
        grids.append((slopes * excess).sum(1))
    evidence = torch.cat(grids).float().clamp(min=0)
    peak = evidence.amax((1, 2), keepdim=True)
    return embedding.detach(), (evidence / peak.clamp(min=torch.finfo().tiny)).cpu()
