"""One adapter for each library that models come from."""

from torch import nn

from xbottleneck.backbone.sources.plain import Source
from xbottleneck.backbone.sources.timm import TimmSource
from xbottleneck.base.errors import UsageError

__all__ = ["Source", "source_of", "unwrap"]


def source_of(net: nn.Module) -> Source:
    return TimmSource(net) if TimmSource.recognises(net) else Source(net)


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
    if hasattr(net, "feature_info") and not TimmSource.recognises(net):
        raise UsageError(
            "This timm model was made with features_only=True, so it has no embedding. "
            "Create it without that argument."
        )
    return net
