"""Where in an image the evidence for each concept's value lies."""

from collections.abc import Callable

import torch
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.saliency.evidence import balanced_pass

_GRADIENT_VALUES_AT_ONCE = 2**22


def evidence_grids(
    backbone: Backbone, x: Tensor, score: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """One input's 1×D embedding, and an h×w map in 0..1 for each of n scores of it.

    A place's evidence is how far the score would fall, by the balanced gradient, if the features
    there were replaced by the image's average features. Under average pooling and a linear score,
    that is the class activation map less its mean. In a class-token transformer it is summed over
    all blocks. The maps are None if the model has no spatial features.
    """
    if backbone.tap(x) is None:
        with torch.no_grad():
            return backbone(x), None
    with torch.enable_grad():
        embedding, _, layers, tap = balanced_pass(backbone, x)
        scores = score(embedding)
    features = torch.cat([tap.as_map(layer.detach()) for layer in layers], dim=1)
    excess = features - features.mean((2, 3), keepdim=True)
    picks = torch.eye(len(scores), dtype=scores.dtype, device=scores.device)
    grids = []
    for chunk in picks.split(max(1, _GRADIENT_VALUES_AT_ONCE // features.numel())):
        gradients = torch.autograd.grad(
            scores, layers, chunk, retain_graph=True, is_grads_batched=True
        )
        slopes = torch.cat([tap.as_map(gradient[:, 0]) for gradient in gradients], dim=1)
        grids.append((slopes * excess).sum(1))
    evidence = torch.cat(grids).float().clamp(min=0)
    peak = evidence.amax((1, 2), keepdim=True)
    return embedding.detach(), (evidence / peak.clamp(min=torch.finfo().tiny)).cpu()
