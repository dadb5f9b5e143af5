"""Describing a model by name and arguments, and building it again with no network."""

from typing import Any

import timm
import torch
from torch import nn

from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.hooks import copy_of
from xbottleneck.backbone.probing import evaluating, probe_input, same_output
from xbottleneck.backbone.sources import LIBRARIES
from xbottleneck.base.devices import CPU
from xbottleneck.base.errors import UsageError, first_line
from xbottleneck.base.names import quote, suggest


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
    library = LIBRARIES[blueprint.get("library", "timm")]
    with torch.random.fork_rng(devices=[]):
        return library.build(blueprint["architecture"], blueprint["arguments"])


def describe(backbone: Backbone) -> dict[str, Any] | None:
    """The library, architecture and arguments that rebuild this model; None if none are found.

    A model does not keep its constructor's arguments, so each guess is proved by building it and
    comparing outputs.
    """
    source, shape = backbone.source, backbone.input_shape
    if source.core is not source.net or shape is None:
        return None

    # On the CPU, whose rounding is fine enough to tell a near miss from the right guess.
    backbone = backbone if backbone.device == CPU else copy_of(backbone).to(CPU)

    def results(model: Backbone) -> list[torch.Tensor]:
        with torch.no_grad(), evaluating(model):
            output = model.source.output(model.accept(probe_input(shape).to(model.device)))
        return [model.probe(shape), output.float()]

    expected = results(backbone)
    for architecture, arguments in source.blueprints():
        blueprint = {
            "library": source.library,
            "architecture": architecture,
            "arguments": arguments,
        }
        try:
            net = build(blueprint).to(backbone.device, backbone.dtype)
            net.load_state_dict(backbone.net.state_dict())
            got = results(Backbone(net, shape))
        except Exception:
            # A wrong guess can fail anywhere inside the library, with any exception.
            continue
        if all(map(same_output, got, expected)):
            return blueprint
    return None
