"""What differs between timm's families, and between timm and a plain module."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.errors import UsageError

_CONVOLUTIONAL_SIZES = (224, 64, 32, 28, 128, 96, 256, 299)


def is_timm(net: Any) -> bool:
    """Whether the model splits its forward pass as timm's do."""
    return all(hasattr(net, name) for name in ("forward_features", "forward_head", "num_features"))


def unwrap(net: object) -> nn.Module:
    """The model inside torch's parallel and compiled wrappers. Refuses what we cannot use."""
    if not isinstance(net, nn.Module):
        make = f" Make one with timm.create_model({net!r})." if isinstance(net, str) else ""
        raise UsageError(
            f"The model must be a timm model or an nn.Module; got {type(net).__name__}.{make}"
        )
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(net.module)
    if hasattr(net, "_orig_mod"):
        return unwrap(net._orig_mod)
    if hasattr(net, "feature_info") and not is_timm(net):
        raise UsageError(
            "This timm model was made with features_only=True, so it has no embedding. "
            "Create it without that argument."
        )
    return net


def final_features(net: Any, x: Tensor) -> Any:
    features = net.forward_features(x)
    # With aux_logits=True, Inception returns an auxiliary output that its head does not take.
    return features[0] if getattr(net, "aux_logits", False) else features


def embedding(net: Any, x: Tensor) -> Any:
    if not is_timm(net):
        return net(x)
    return net.forward_head(final_features(net, x), pre_logits=True)


def logits(net: Any, x: Tensor) -> Any:
    return net.forward_head(final_features(net, x)) if is_timm(net) else net(x)


def check_embedding(net: nn.Module, output: Any, batch: int) -> Tensor:
    """The embedding as B×D, or an error that says how to get one."""
    if isinstance(output, Tensor) and output.ndim >= 2 and output.shape[0] == batch:
        if all(side == 1 for side in output.shape[2:]):
            return output.flatten(1)
        got = f"a tensor of shape {'×'.join(map(str, output.shape))}"
    else:
        got = f"a {type(output).__name__}"
    fix = (
        'Create it with pooling: not with global_pool="", and not as an "_enc" variant.'
        if is_timm(net)
        else "End it with pooling and nn.Flatten()."
    )
    raise UsageError(f"The model must give one vector for each input, but gives {got}. {fix}")


def class_count(net: nn.Module) -> int | None:
    count = getattr(net, "num_classes", None)
    return count if isinstance(count, int) and count > 1 else None


def first_layer(net: nn.Module) -> nn.Conv2d | nn.Linear | None:
    return next((m for m in net.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)


def input_channels(net: nn.Module) -> int | None:
    declared = getattr(net, "in_chans", None)
    if is_timm(net) and isinstance(declared, int):
        return declared
    layer = first_layer(net)
    return layer.in_channels if isinstance(layer, nn.Conv2d) else None


def built_size(net: nn.Module) -> tuple[int, int] | None:
    """The ``img_size`` that a model was built with. timm's config does not always follow it."""
    for holder in (getattr(net, "patch_embed", None), net):
        size = getattr(holder, "img_size", None)
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def own_preprocessing(net: nn.Module) -> Preprocessing:
    """What a timm model was trained with; for a plain module, ImageNet's statistics."""
    channels = input_channels(net) or 3
    if not is_timm(net):
        return Preprocessing((channels, 224, 224))
    config = resolve_model_data_config(net)
    size = built_size(net) or config["input_size"][1:]
    return Preprocessing(**{**config, "input_size": (channels, *size)})


def likely_shapes(net: nn.Module) -> Iterator[tuple[int, ...]]:
    """Input shapes to try, when the user names none."""
    layer = first_layer(net)
    if is_timm(net):
        yield own_preprocessing(net).input_size
    elif isinstance(layer, nn.Conv2d):
        yield from ((layer.in_channels, size, size) for size in _CONVOLUTIONAL_SIZES)
    elif layer is not None:
        yield (layer.in_features,)


def for_each_class(logits: Tensor) -> Tensor:
    """B×classes. A model's single logit is that of the second of two classes."""
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def has_batch_norm(net: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in net.modules())


def needs_two_inputs(net: nn.Module) -> bool:
    """Whether a gradient must be taken with a batch of two or more.

    On a CPU, torch 2.14 scrambles batch norm's gradient for a batch of one if its output was
    flattened into tokens. In timm, only models with attention or LayerNorm do that.
    """
    mixes = any("Att" in type(p).__name__ or isinstance(p, nn.LayerNorm) for p in net.modules())
    return (mixes or not is_timm(net)) and has_batch_norm(net)


def probe_input(shape: tuple[int, ...], batch: int = 1) -> Tensor:
    """The same noise on every call. numpy freezes this generator's stream across its versions."""
    return torch.from_numpy(np.random.RandomState(0).randn(batch, *shape)).float()
