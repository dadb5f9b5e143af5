"""Describing a model by name and arguments, and building it again with no network."""

import re
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.hooks import copy_of
from xbottleneck.backbone.probing import evaluating, probe_input, same_output
from xbottleneck.backbone.sources import LIBRARIES
from xbottleneck.base.devices import CPU
from xbottleneck.base.errors import UsageError, first_line
from xbottleneck.base.names import quote, suggest

TORCHVISION = re.compile(r"torchvision(\.models)?:(?P<name>\w+)")


def require_known(name: str) -> None:
    if not (timm.is_model(name) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))):
        raise UsageError(f"timm has no model {quote(name)}.{suggest(name, timm.list_models())}")


def create(name: str, *, pretrained: bool, size: int | None = None, **arguments: Any) -> nn.Module:
    """By timm's name, or ``torchvision:NAME``. ``size`` reaches those built for one input size."""
    if match := TORCHVISION.fullmatch(name):
        return _from_torchvision(match["name"], pretrained, size, arguments)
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


def _from_torchvision(
    name: str, pretrained: bool, size: int | None, arguments: dict[str, Any]
) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UsageError(f"torchvision has no classifier {quote(name)}.{suggest(name, known)}")
    arguments |= {"image_size": size} if size and name.startswith("vit") else {}
    try:
        return torchvision.models.get_model(
            name, weights="DEFAULT" if pretrained else None, **arguments
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"torchvision could not create {quote(name)}: {first_line(error)}."
        ) from error


def build(blueprint: dict[str, Any]) -> nn.Module:
    """A model with random weights, from what `describe` gave."""
    library = LIBRARIES[blueprint["library"]]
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
