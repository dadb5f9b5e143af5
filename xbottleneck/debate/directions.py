"""How a classifier's logits follow its pooled map, which is where a surrogate starts from."""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.backbone import spatial
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.probing import probe_input

_GRADIENT_VALUES_AT_ONCE = 2**23


def class_directions(classifier: FrozenClassifier, x: Tensor) -> Tensor | None:
    """classes×C: how each logit follows the mean of the map, on average over some inputs.

    None if the classifier does not pool its map evenly, as a class-token transformer does not.
    """
    x = classifier.backbone.accept(x)
    tap = classifier.backbone.require_tap(x)
    with torch.enable_grad():
        outputs, tapped = spatial.run_tapped(
            classifier.backbone.source, tap, x, cut=True, own_logits=classifier.has_own_head
        )
        logits = classifier.finish(outputs).float().sum(0)

    def slopes(weights: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(
            logits, tapped[-1], weights, retain_graph=True, is_grads_batched=True
        )
        return tap.as_map(gradient.flatten(0, 1)).unflatten(0, (-1, len(x))).flatten(3).float()

    (trial,) = slopes(probe_input(logits.shape).to(logits))
    if (trial - trial.mean(-1, keepdim=True)).norm() > 0.01 * trial.norm():
        return None
    size = max(1, _GRADIENT_VALUES_AT_ONCE // trial.numel())
    chunks = torch.arange(len(logits)).split(size)
    picks = (functional.one_hot(chunk, len(logits)).to(logits) for chunk in chunks)
    return torch.cat([slopes(chosen).sum(-1).mean(1) for chosen in picks])
