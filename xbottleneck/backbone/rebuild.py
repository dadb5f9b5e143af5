"""Describing a timm model by name and arguments, and building it again with no network."""

from typing import Any

import timm
import torch
from torch import nn

from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.probing import same_output
from xbottleneck.base.errors import UsageError, first_line
from xbottleneck.base.names import quote, suggest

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
    assert backbone.input_shape is not None
    expected = backbone.probe(backbone.input_shape)
    for blueprint in backbone.source.blueprints():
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
