"""One adapter for each library that models come from."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from xbottleneck.base.errors import UsageError
from xbottleneck.models.declaration import Declaration, Declared
from xbottleneck.models.sources.plain import Source
from xbottleneck.models.sources.timm import TimmSource
from xbottleneck.models.sources.torchvision import TorchvisionSource
from xbottleneck.models.sources.transformers import TransformersSource
from xbottleneck.models.wiring import entering

__all__ = ["LIBRARIES", "Source", "inside", "source_of", "unwrap"]

LIBRARIES: dict[str, type[Source]] = {
    kind.library: kind for kind in (TimmSource, TorchvisionSource, TransformersSource)
}


def source_of(net: nn.Module, declared: Declaration) -> Source:
    """Return the adapter for the library's model that ``net`` is or holds. It may edit ``net``."""
    if declared.legacy:
        return declared.legacy(net, declared)
    found = list(_cores(net, ""))
    if len(found) > 1:  # a teacher, or an average of the weights, may never run
        found = [(name, kind) for name, kind in found if _is_run(net, name, kind)] or found
    if not found:
        return Source(net, declared)
    return found[0][1](net, declared, found[0][0], len(found))


def _cores(module: nn.Module, name: str) -> Iterator[tuple[str, type[Source]]]:
    if kind := next((kind for kind in LIBRARIES.values() if kind.recognises(module)), None):
        yield name, kind
        return
    for own, child in module.named_children():
        # Hooks do not work inside compiled or parallel wrappers, so those are removed.
        if (inner := inside(child)) is not child:
            setattr(module, own, inner)
        yield from _cores(inner, f"{name}.{own}" if name else own)


def _is_run(net: nn.Module, name: str, kind: type[Source]) -> bool:
    core = net.get_submodule(name)
    x = next(core.parameters()).new_zeros(1, *kind(core, Declaration()).preprocessing().input_size)
    with torch.no_grad(), suppress(AssertionError, RuntimeError, TypeError, ValueError):
        return entering(net, core, x) is not None
    return True


def inside(net: nn.Module) -> nn.Module:
    """Return the model inside torch's compiled, parallel and averaged wrappers."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel):
        return inside(net.module)
    inner = dict(net.named_children()).get("_orig_mod")
    return net if inner is None else inside(inner)


def unwrap(net: object) -> tuple[nn.Module, Declaration]:
    """Return the model inside any wrappers, and what the user declared about it."""
    if not isinstance(net, nn.Module):
        make = f" Make one with timm.create_model({net!r})." if isinstance(net, str) else ""
        raise UsageError(f"The model must be an nn.Module; got {type(net).__name__}.{make}")
    net = inside(net)
    if isinstance(net, Declared):
        return unwrap(net.model)[0], net.declaration
    if hasattr(net, "feature_info") and not hasattr(net, "forward_head"):
        raise UsageError(
            "This timm model was made with features_only=True, so it has no embedding. "
            "Create it without that argument."
        )
    return net, Declaration()
