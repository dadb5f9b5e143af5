"""Where in an image the evidence for each concept's value lies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.saliency.balanced import Attended
from xbottleneck.saliency.evidence import BalancedPass, balanced_pass, class_token_blocks

_GRADIENT_VALUES_AT_ONCE = 2**20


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
        directions = _gradients(scores, [embedding], None, lambda parts: parts[0][:, 0])
        grids = _evidence(found, directions).float().clamp(min=0)
    if finder is not None:
        places = torch.tensor(finder.of_concept, device=grids.device)
        grids = grids.where(
            places[:, None, None] == 0, finder.attention(maps)[0, places - 1].float()
        )
    peak = grids.amax((1, 2), keepdim=True).clamp(min=torch.finfo().tiny)
    return model.pool(embedding.detach(), maps), (grids / peak).cpu()


def _gradients(
    output: Tensor, sources: Sequence[Tensor], weights: Tensor | None, keep: Callable[[Any], Tensor]
) -> Tensor:
    """What ``keep`` takes of the gradients for each row of weights, or each output."""
    count, parts = len(output if weights is None else weights), []
    size = max(1, _GRADIENT_VALUES_AT_ONCE // max(sum(map(torch.numel, sources)), 32 * count))
    for rows in torch.arange(count, device=output.device).split(size):
        own = functional.one_hot(rows, count).to(output) if weights is None else weights[rows]
        found = torch.autograd.grad(output, sources, own, retain_graph=True, is_grads_batched=True)
        parts.append(keep(found))
    return torch.cat(parts)


def _evidence(found: BalancedPass, directions: Tensor) -> Tensor:
    """n×h×w, for n directions of the embedding."""
    tap, last = found.tap, found.layers[-1]
    if blocks := class_token_blocks(found.layers, found.attended):
        at_end = _gradients(
            found.outputs, [last], directions[:, None], lambda g: g[0][:, 0, 0].clone()
        )
        # Only if the first token is what the model pools; otherwise nothing reaches it here.
        if at_end.any():
            return tap.as_map(sum(_gathered(one, at_end) for one in blocks)[..., None])[:, 0]  # type: ignore[index]
    features = torch.cat([tap.as_map(layer.detach()) for layer in found.layers], dim=1)
    excess = features - features.mean((2, 3), keepdim=True)

    def terms(gradients: Sequence[Tensor]) -> Tensor:
        return (torch.cat([tap.as_map(one[:, 0]) for one in gradients], dim=1) * excess).sum(1)

    return _gradients(found.outputs, found.layers, directions[:, None], terms)


def _gathered(block: Attended, directions: Tensor) -> Tensor:
    """n×tokens: what the class token takes from each token in one block, along n directions.

    A backward pass for each concept would cost a hundred times the model. These are the direct
    paths alone. What follows attention treats all tokens alike, so each carries one direction back.
    """
    query, key, value = (part[0] for part in block.arguments[:3])
    scores = (key @ query[:, 0, :, None])[..., 0] * (
        block.options.get("scale") or key.shape[2] ** -0.5
    )
    if (mask := block.options.get("attn_mask")) is not None and mask.is_floating_point():
        scores = scores + mask.expand(1, len(key), -1, -1)[0, :, 0]
    taken = scores.softmax(1)[..., None] * (value - value.mean(1, keepdim=True))
    found = []
    for some in directions.split(key.shape[1]):
        weights = functional.pad(some, (0, 0, 0, key.shape[1] - len(some)))[None]
        (gradient,) = torch.autograd.grad(block.total, block.output, weights, retain_graph=True)
        found.append(torch.einsum("hnd,htd->nt", gradient[0, :, : len(some)], taken))
    return torch.cat(found)
