"""The evidence for a score at each place of a model's last feature map."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.models import Backbone, spatial
from xbottleneck.models.balanced import Attended, Balanced
from xbottleneck.models.classifier import FrozenClassifier

MOST_PREFIX_TOKENS = 16

_GRADIENT_VALUES_AT_ONCE = 2**20


class Evidence(NamedTuple):
    """What `evidence` finds, in single precision and without gradients.

    Attributes:
        scores: B×outputs: what calling the classifier gives.
        target: B: the outputs that the evidence is for.
        features: B×C×h×w: the last feature map.
        evidence: B×h×w, in units of the score.
        gradient: B×C×h×w, such that the evidence is ``(features * gradient).sum(1)``; so it can be
            measured from another origin, such as the data's mean features. None for a class-token
            transformer, whose evidence is not that of one map.
        rival: B: the outputs that it is against, if any.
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
        outputs: The B embeddings, or the model's own outputs.
        features: The last feature map, B×C×h×w, with its gradient.
        layers: Whose gradient × activation, averaged, is the evidence: that map alone or, in a
            class-token transformer, the residual stream in every block. ``tap.as_map`` reads them.
        attended: Each call of fused attention.
    """

    outputs: Tensor
    features: Tensor
    layers: list[Tensor]
    tap: spatial.Tap
    attended: list[Attended]


def balanced_pass(backbone: Backbone, x: Tensor, own_logits: bool = False) -> BalancedPass:
    """Run the backbone, in a mode with gradients enabled."""
    x = backbone.accept(x)
    tap = backbone.require_tap(x)
    # A class token gathers its evidence block by block, and little of it is left in the last.
    has_blocks, tap = bool(tap.earlier), replace(tap, earlier=())
    start = x.detach().clone().requires_grad_(has_blocks)
    with Balanced() as balanced:
        outputs, (last,) = spatial.run_tapped(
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
    """Each place's evidence for B targets, less that for B rivals.

    Under average pooling and a linear head, these are the exact terms of the logit, but for its
    bias. Other heads are followed by their gradient. In a class-token transformer it is what that
    token gathers from each place, in all blocks. Where attention is not fused, and so cannot be
    followed, it is gradient × activation averaged over the blocks.

    Args:
        x: A preprocessed batch, small enough for a backward pass.
        target: By default, the highest score.
        runner_up: Where a rival is None, -1 or the target itself, take the best other score.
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
    """The calls of attention that write to a class-token transformer's residual stream."""
    if len(layers) == 1:
        return []
    return [
        one for one in attended if len(one.arguments) >= 3 and one.total.shape == layers[-1].shape
    ]


def _gathered(score: Tensor, blocks: list[Attended], last: Tensor, tap: spatial.Tap) -> Tensor:
    """B×h×w: what reaches the score from each place, through attention or from the last block."""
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
    """What ``keep`` takes of the gradients for each row of weights, or each output."""
    count, parts = len(output if weights is None else weights), []
    size = max(1, _GRADIENT_VALUES_AT_ONCE // max(sum(map(torch.numel, sources)), 32 * count))
    for rows in torch.arange(count, device=output.device).split(size):
        own = functional.one_hot(rows, count).to(output) if weights is None else weights[rows]
        found = torch.autograd.grad(output, sources, own, retain_graph=True, is_grads_batched=True)
        parts.append(keep(found))
    return torch.cat(parts)


def evidence_along(found: BalancedPass, directions: Tensor) -> Tensor:
    """n×h×w: one image's evidence for n directions of the embedding, beyond its average place's."""
    tap, last = found.tap, found.layers[-1]
    if blocks := _class_token_blocks(found.layers, found.attended):
        at_end = batched_gradients(
            found.outputs, [last], directions[:, None], lambda g: g[0][:, 0, 0].clone()
        )
        # Only if the first token is what the model pools; otherwise nothing reaches it here.
        if at_end.any():
            return tap.as_map(sum(_taken_directly(one, at_end) for one in blocks)[..., None])[:, 0]  # type: ignore[index]
    features = torch.cat([tap.as_map(layer.detach()) for layer in found.layers], dim=1)
    excess = features - features.mean((2, 3), keepdim=True)

    def terms(gradients: Sequence[Tensor]) -> Tensor:
        return (torch.cat([tap.as_map(one[:, 0]) for one in gradients], dim=1) * excess).sum(1)

    return batched_gradients(found.outputs, found.layers, directions[:, None], terms)


def _taken_directly(block: Attended, directions: Tensor) -> Tensor:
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
