"""Describing a timm model by name and arguments, and building it again with no network."""

import itertools
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import nn

from xbottleneck.backbone import families
from xbottleneck.backbone.adapter import Backbone
from xbottleneck.errors import UsageError, first_line
from xbottleneck.names import quote, suggest

# A saved folder may set these and no others: timm also has arguments that read files.
_ARGUMENTS = frozenset(
    {"num_classes", "in_chans", "img_size", "patch_size", "global_pool", "reg_tokens"}
    | {"class_token", "dynamic_img_size", "output_stride", "depth"}
)


def require_known(name: str) -> None:
    if not (timm.is_model(name) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))):
        raise UsageError(f"timm has no model {quote(name)}.{suggest(name, timm.list_models())}")


def create(name: str, *, pretrained: bool, size: int | None = None, **arguments: Any) -> nn.Module:
    """A timm model by name. ``size`` reaches the families that are built for one input size."""
    require_known(name)
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        if size is not None and config is not None and config.fixed_input_size:
            arguments["img_size"] = size
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:
        fix = " Check the name and the network, or start from random weights." if pretrained else ""
        raise UsageError(
            f"timm could not create {quote(name)}: {first_line(error)}.{fix}"
        ) from error


def build(blueprint: dict[str, Any]) -> nn.Module:
    """A model with random weights, from what `describe` gave."""
    name, arguments = blueprint["architecture"], blueprint["arguments"]
    if not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no architecture {quote(name)}")
    if unknown := sorted(set(arguments) - _ARGUMENTS):
        raise ValueError(f"{quote(unknown[0])} is not an argument that a saved model may set")
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(name, pretrained=False, **arguments)


def describe(backbone: Backbone) -> dict[str, Any] | None:
    """The architecture and arguments that rebuild this model, or None if none can be found.

    timm does not keep its constructor's arguments, so each guess is proved by building it and
    comparing outputs.
    """
    name = getattr(backbone.net, "pretrained_cfg", {}).get("architecture")
    if not backbone.is_timm or not name or backbone.input_shape is None:
        return None
    expected = backbone.probe(backbone.input_shape)
    for arguments in _guesses(backbone.net):
        blueprint = {"architecture": name, "arguments": arguments}
        try:
            net = build(blueprint).to(backbone.device, backbone.dtype)
            net.load_state_dict(backbone.net.state_dict())
            got = Backbone(net, backbone.input_shape).probe(backbone.input_shape)
        except Exception:
            # A wrong guess can fail anywhere inside timm, with any exception.
            continue
        if same_output(got, expected):
            return blueprint
    return None


def same_output(got: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-4) -> bool:
    """Equal but for rounding, on the scale of the largest value."""
    if got.shape != expected.shape:
        return False
    return bool((got - expected).abs().max() <= tolerance * expected.abs().max())


def _guesses(net: Any) -> Iterator[dict[str, Any]]:
    base: dict[str, Any] = {"num_classes": net.num_classes}
    if (channels := families.input_channels(net)) not in (None, 3):
        base["in_chans"] = channels
    if getattr(net, "dynamic_img_size", False):
        base["dynamic_img_size"] = True
    extras: list[dict[str, Any]] = []
    if size := families.built_size(net) or _declared_size(net):
        extras.append({"img_size": size[0] if size[0] == size[1] else list(size)})
    if (pool := _pooling(net)) is not None:
        extras.append({"global_pool": pool})
    if hasattr(net, "num_reg_tokens"):
        extras.append(
            {
                "patch_size": net.patch_embed.patch_size[0],
                "reg_tokens": net.num_reg_tokens,
                "class_token": net.cls_token is not None,
                "depth": len(net.blocks),
            }
        )
    stages = list(getattr(net, "feature_info", []))
    if stages and stages[-1]["reduction"] in (8, 16) and not hasattr(net, "patch_embed"):
        extras.append({"output_stride": stages[-1]["reduction"]})
    for count in range(len(extras) + 1):
        for chosen in itertools.combinations(extras, count):
            yield base | {name: value for extra in chosen for name, value in extra.items()}


def _declared_size(net: Any) -> tuple[int, int] | None:
    config = net.pretrained_cfg
    return tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None


def _pooling(net: nn.Module) -> str | None:
    for holder in (net, getattr(net, "head", None)):
        pool = getattr(holder, "global_pool", None)
        pool = getattr(pool, "pool_type", pool)
        if isinstance(pool, str):
            return pool
    return None
