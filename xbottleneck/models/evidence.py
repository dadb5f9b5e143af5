"""How much each position of a model's last feature map contributes to a score."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.models.backbone import Backbone
from xbottleneck.models.balanced import Attended, Balanced
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.spatial import MOST_PREFIX_TOKENS, Tap, run_tapped

_GRADIENT_VALUES_AT_ONCE = 2**20


class Evidence(NamedTuple):
    """The result of `evidence`, in float32 and without gradients.

    Attributes:
        scores: The classifier's B×K scores.
        target: The B indices of the scores that are explained.
        features: The last feature map, B×C×h×w.
        evidence: Each position's contribution, B×h×w, in the units of the score.
        gradient: The B×C×h×w tensor for which the evidence is ``(features * gradient).sum(1)``.
            Use it to measure from another baseline, such as the mean features. It is None for a
            class-token transformer, whose evidence comes from several layers.
        rival: The B indices of the scores that are subtracted, or None.
    """

    scores: Tensor
    target: Tensor
    features: Tensor
    evidence: Tensor
    gradient: Tensor | None
    rival: Tensor | None


class BalancedPass(NamedTuple):
    """A forward pass that is ready for balanced gradients.

    Attributes:
        outputs: The B embeddings, or the model's own logits.
        features: The last feature map, B×C×h×w, attached to the graph.
        layers: The activations that the evidence is read from, through ``tap.as_map``. They are the
            last feature map or, in a class-token transformer, the residual stream in every block.
        attended: Each call of fused attention.
    """

    outputs: Tensor
    features: Tensor
    layers: list[Tensor]
    tap: Tap
    attended: list[Attended]


def balanced_pass(backbone: Backbone, x: Tensor, own_logits: bool = False) -> BalancedPass:
    """Run the backbone under `Balanced`. The caller must have gradients enabled."""
    x = backbone.accept(x)
    tap = backbone.require_tap(x)
    # A class token gathers its evidence block by block, and little of it is left in the last.
    has_blocks, tap = bool(tap.earlier), replace(tap, earlier=())
    start = x.detach().clone().requires_grad_(has_blocks)
    with Balanced() as balanced:
        outputs, (last,) = run_tapped(
            backbone.source, tap, start, cut=not has_blocks, own_logits=own_logits
        )
    places = tap.grid[0] * tap.grid[1]
    stream = [
        one
        for one in balanced.sums
        if has_blocks
        and one.shape[::2] == last.shape[::2]
        and one.ndim == 3
        and 0 <= one.shape[1] - places <= MOST_PREFIX_TOKENS
    ]
    return BalancedPass(outputs, tap.as_map(last), stream or [last], tap, balanced.attended)


def evidence(
    classifier: FrozenClassifier,
    x: Tensor,
    target: Tensor | None = None,
    rival: Tensor | None = None,
    runner_up: bool = False,
) -> Evidence:
    """Compute each position's contribution to the target's score minus the rival's.

    With average pooling and a linear head, these are the exact terms of the logit, apart from its
    bias. For other heads, the gradient is used. In a class-token transformer, the evidence is what
    that token gathers from each position over all blocks. If attention is not fused, it cannot be
    traced, and the evidence is gradient × activation averaged over the blocks.

    Args:
        x: A preprocessed batch, small enough for a backward pass.
        target: B indices of scores. The default is each input's highest score.
        rival: B indices of the scores to subtract.
        runner_up: Use the best other score wherever the rival is None, -1 or the target itself.
    """
    with torch.inference_mode(False), torch.enable_grad():
        outputs, features, layers, tap, attended = balanced_pass(
            classifier.backbone, x, classifier.has_own_head
        )
        with Balanced() if classifier.reads_map else nullcontext():
            scores = classifier.scores(classifier.pool(outputs, features))
        target = scores.argmax(1) if target is None else target.to(scores.device).clone()
        chosen = scores.gather(1, target[:, None])
        rival = None if rival is None else rival.to(scores.device).clone()
        if runner_up:
            second = scores.detach().scatter(1, target[:, None], -torch.inf).argmax(1)
            rival = (
                second if rival is None else rival.where((rival != target) & (rival >= 0), second)
            )
        if rival is not None:
            chosen = chosen - scores.gather(1, rival[:, None])
        gradient = None
        if blocks := _class_token_blocks(layers, attended):
            found = _gathered(chosen.sum(), blocks, layers[-1], tap)
        else:
            gradients = torch.autograd.grad(chosen.sum(), layers, materialize_grads=True)
            pairs = zip(layers, gradients, strict=True)
            terms = [
                tap.as_map(one.detach().float() * slope.float()).sum(1) for one, slope in pairs
            ]
            found = torch.stack(terms).mean(0)
            gradient = tap.as_map(gradients[0]).float() if len(layers) == 1 else None
    scores, features = scores.detach().float(), features.detach().float()
    return Evidence(scores, target, features, found, gradient, rival)


def _class_token_blocks(layers: list[Tensor], attended: list[Attended]) -> list[Attended]:
    """Return the attention calls that write to a class-token transformer's residual stream."""
    if len(layers) == 1:
        return []
    return [
        one for one in attended if len(one.arguments) >= 3 and one.total.shape == layers[-1].shape
    ]


def _gathered(score: Tensor, blocks: list[Attended], last: Tensor, tap: Tap) -> Tensor:
    """Return each position's B×h×w contribution, through attention or the last block."""
    prefix = last.shape[1] - tap.grid[0] * tap.grid[1]
    at_end, *gradients = torch.autograd.grad(
        score, [last, *(one.output for one in blocks)], materialize_grads=True
    )
    terms = (last.detach().float() * at_end.float()).sum(2)
    for block, gradient in zip(blocks, gradients, strict=True):
        query, key, value, *others = block.arguments
        value, gradient = value.clone().requires_grad_(), gradient.clone()
        gradient[:, :, prefix:] = 0
        output = functional.scaled_dot_product_attention(
            query, key, value, *others, **block.options
        )
        (back,) = torch.autograd.grad(output, value, gradient)
        terms = terms + (value.detach().float() * back.float()).sum((1, 3))
    return tap.as_map(terms[..., None])[:, 0]


def batched_gradients(
    output: Tensor, sources: Sequence[Tensor], weights: Tensor | None, keep: Callable[[Any], Tensor]
) -> Tensor:
    """Backpropagate each row of ``weights``, or each output, and join what ``keep`` returns."""
    count, parts = len(output if weights is None else weights), []
    width = max(sum(map(torch.numel, sources)), 32 * count if weights is None else 0)
    size = max(1, _GRADIENT_VALUES_AT_ONCE // width)
    for rows in torch.arange(count, device=output.device).split(size):
        own = functional.one_hot(rows, count).to(output) if weights is None else weights[rows]
        found = torch.autograd.grad(output, sources, own, retain_graph=True, is_grads_batched=True)
        parts.append(keep(found))
    return torch.cat(parts)


def linearised(output: Tensor, sources: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Weights for the output, and the sources' gradients as a differentiable function of them.

    A gradient for those weights runs forward through the model. So it takes one pass for each
    source value of interest, however many outputs there are.
    """
    with torch.enable_grad():
        weights = torch.zeros_like(output, requires_grad=True)
        return weights, list(torch.autograd.grad(output, sources, weights, create_graph=True))


def evidence_along(found: BalancedPass, directions: Tensor) -> Tensor:
    """Compute one image's n×h×w evidence for n directions of the embedding.

    The evidence is measured relative to the image's average position.
    """
    tap, last = found.tap, found.layers[-1]
    if blocks := _class_token_blocks(found.layers, found.attended):
        at_end = batched_gradients(
            found.outputs, [last], directions[:, None], lambda g: g[0][:, 0, 0].clone()
        )
        # The gradient reaches the first token only if the model pools that token.
        if at_end.any():
            return tap.as_map(sum(_taken_directly(one, at_end) for one in blocks)[..., None])[:, 0]  # type: ignore[index]
    features = torch.cat([tap.as_map(layer.detach()) for layer in found.layers], dim=1)
    excess = features - features.mean((2, 3), keepdim=True)

    def terms(gradients: Sequence[Tensor]) -> Tensor:
        return (torch.cat([tap.as_map(one[:, 0]) for one in gradients], dim=1) * excess).sum(1)

    cells = excess.shape[2:]
    # Attention has no second derivative.
    if found.attended or len(directions) < max(found.outputs.shape[1], 2 * cells.numel()):
        return batched_gradients(found.outputs, found.layers, directions[:, None], terms)
    with torch.enable_grad():
        weights, gradients = linearised(found.outputs, found.layers)
        each = terms([one[None] for one in gradients]).flatten()
        by_cell = torch.cat([torch.autograd.grad(t, weights, retain_graph=True)[0] for t in each])
    return (directions @ by_cell.T.to(directions)).unflatten(1, cells)


def _taken_directly(block: Attended, directions: Tensor) -> Tensor:
    """Return what the class token takes from each token in one block, as directions×tokens.

    A backward pass for each direction could cost a hundred times the model, so only direct paths
    count. The layers after attention treat all tokens alike, so each token carries one direction.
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
