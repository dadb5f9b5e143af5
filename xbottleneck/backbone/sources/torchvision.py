"""torchvision's classifiers. They keep no record of their name, so it is found by their layers."""

import warnings
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn
from torchvision import models

from xbottleneck.backbone.preprocessing import Preprocessing, crop_share
from xbottleneck.backbone.sources.plain import Source, made_by
from xbottleneck.backbone.sources.timm import imagenet_names
from xbottleneck.base.text import quote

_HEADS = ("fc", "heads", "head", "classifier")
_IMAGENET_CLASSES = 1000
_NEAREST = 4


class TorchvisionSource(Source):
    library = "torchvision"
    is_known = True

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        kind = made_by(module, "torchvision.models")
        is_classifier = kind is not None and kind.__module__.count(".") == 2
        return is_classifier and any(name in module._modules for name in _HEADS)

    @staticmethod
    def build(architecture: str, arguments: dict[str, Any]) -> nn.Module:
        if architecture not in models.list_models(models):
            raise ValueError(f"torchvision has no classifier {quote(architecture)}")
        return models.get_model(architecture, weights=None, num_classes=arguments["num_classes"])

    def _head(self) -> nn.Module:
        return next(self.core._modules[name] for name in _HEADS if name in self.core._modules)

    def core_class_count(self) -> int:
        layers = [m for m in self._head().modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        return len(layers[-1].weight) if layers else 0

    @cached_property
    def _architecture(self) -> str:
        """The member of its family with the same layers before the head, or else the nearest."""
        family = getattr(made_by(self.core, "torchvision.models"), "__module__", None)
        names = [
            name
            for name in models.list_models(models)
            if models.get_model_builder(name).__module__ == family
        ]
        size = sum(weight.numel() for weight in self.core.parameters())
        if layers := [part for part in self._head().modules() if isinstance(part, nn.Linear)]:
            size += (_IMAGENET_CLASSES - layers[-1].out_features) * (layers[-1].in_features + 1)
        names.sort(key=lambda name: abs(_weights(name).meta["num_params"] - size))
        # A head of several new layers makes the size only a hint.
        body = _body_shapes(self.core)
        return next((name for name in names[:_NEAREST] if _stock_body(name) == body), names[0])

    def preprocessing(self) -> Preprocessing:
        transform = _weights(self._architecture).transforms()
        side = getattr(self.core, "image_size", transform.crop_size[0])
        return Preprocessing(
            (self.input_channels(), side, side),
            transform.mean,
            transform.std,
            crop_share(transform.crop_size[0], transform.resize_size[0]),
            interpolation=transform.interpolation.value,
        )

    def core_class_names(self) -> list[str] | None:
        return imagenet_names(
            "imagenet-1k" if self.core_class_count() == _IMAGENET_CLASSES else None
        )

    def blueprints(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield self._architecture, {"num_classes": self.core_class_count()}


def _body_shapes(net: nn.Module) -> list[tuple[int, ...]]:
    named = net.named_parameters()
    return [tuple(one.shape) for name, one in named if name.partition(".")[0] not in _HEADS]


@cache
def _stock_body(name: str) -> list[tuple[int, ...]]:
    # RegNet works its widths out with tensors, which the meta device cannot do.
    device = "cpu" if name.startswith("regnet") else "meta"
    with torch.device(device), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return _body_shapes(models.get_model(name, weights=None))


def _weights(name: str) -> Any:
    return models.get_model_weights(name)["DEFAULT"]
