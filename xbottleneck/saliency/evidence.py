"""The evidence for a score at each place of a model's last feature map."""

from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.backbone import Backbone, spatial
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.saliency.balanced import Attended, Balanced
from xbottleneck.saliency.streams import MOST_PREFIX_TOKENS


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
    gathered: bool = False,
) -> Evidence:
    """Each place's evidence for B targets, less that for B rivals.

    Under average pooling and a linear head, these are the exact terms of the logit, but for its
    bias. Other heads are followed by their gradient. For a class-token transformer it is gradient ×
    activation averaged over all blocks, which does not sum to the logit.

    Args:
        x: A preprocessed batch, small enough for a backward pass.
        target: By default, the highest score.
        runner_up: Where a rival is None or is the target itself, take the best other score.
        gathered: In a class-token transformer, give what that token gathers from each place
            instead. It is less sharp, but its sum is far closer to the score.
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
            rival = second if rival is None else rival.where(rival != target, second)
        if rival is not None:
            chosen = chosen - scores.gather(1, rival[:, None])
        blocks = class_token_blocks(layers, attended)
        if gathered and blocks:
            found = _gathered(chosen.sum(), blocks, layers[-1], tap)
            return Evidence(
                scores.detach().float(), target, features.detach().float(), found, None, rival
            )
        gradients = torch.autograd.grad(chosen.sum(), layers, materialize_grads=True)
    terms = [
        tap.as_map(layer.detach().float() * gradient.float()).sum(1)
        for layer, gradient in zip(layers, gradients, strict=True)
    ]
    gradient = tap.as_map(gradients[0]).float() if len(layers) == 1 else None
    found = torch.stack(terms).mean(0)
    return Evidence(
        scores.detach().float(), target, features.detach().float(), found, gradient, rival
    )


def class_token_blocks(layers: list[Tensor], attended: list[Attended]) -> list[Attended]:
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
