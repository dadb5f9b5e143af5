"""The decisions of the classifier that a concept model mimics."""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.dataset import Data
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.extraction import extract_features

_TEMPERATURE = 2.0


def as_classes(logits: Tensor) -> Tensor:
    """A single logit becomes that of the second of two classes."""
    logits = logits.float().cpu()
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def original_logits(
    model: ConceptNetwork,
    data: Data,
    rows: Tensor,
    features: Tensor,
    cache: CacheLike,
    progress: bool,
) -> Tensor:
    """N×classes, from the rows' features where its last layer reads those, and else from a pass."""
    backbone = model.backbone
    if (layer := backbone.last_layer) is None:
        found = extract_features(
            backbone, data, rows, cache=cache, progress=progress, own_logits=True
        )
        return as_classes(found)
    with torch.no_grad():
        parts = features[:, : layer.in_features].split(1024)
        return torch.cat([as_classes(layer(part.to(layer.weight))) for part in parts])


def distillation(model: ConceptNetwork, logits: Tensor, original: Tensor) -> Tensor:
    """Summed over the batch. The original's doubts say much more of it than its decisions do."""
    ours, theirs = (
        (model.task.by_decision(one.float()) / _TEMPERATURE).log_softmax(-1)
        for one in (logits, original)
    )
    return (theirs.exp() * (theirs - ours)).sum(-1).mean(-1).sum() * _TEMPERATURE**2
