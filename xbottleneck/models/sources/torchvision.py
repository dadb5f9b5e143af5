"""The adapter for torchvision's classifiers, whose architecture is recognised by its layers."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn
from torchvision import models

from xbottleneck.base.text import quote
from xbottleneck.models.preprocessing import Preprocessing, crop_share
from xbottleneck.models.sources.plain import Source, made_by
from xbottleneck.models.sources.timm import imagenet_names

_HEADS = ("fc", "heads", "head", "classifier")
_IMAGENET_CLASSES = 1000
_NEAREST = 4
# The architectures that can rescale their own input, with each auxiliary head's last layer.
AUXILIARY_LAYERS = {"googlenet": ("aux1.fc2", "aux2.fc2"), "inception_v3": ("AuxLogits.fc",)}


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
        count = arguments["num_classes"]
        if "auxiliary" in arguments:
            return inception(
                architecture, count, arguments["auxiliary"], arguments["transform_input"]
            )
        return models.get_model(architecture, weights=None, num_classes=count)

    def _head(self) -> nn.Module:
        return next(self.core._modules[name] for name in _HEADS if name in self.core._modules)

    def core_class_count(self) -> int:
        layers = [m for m in self._head().modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        return len(layers[-1].weight) if layers else 0

    @cached_property
    def _architecture(self) -> str:
        """The name of the family member with the same layers before the head, or the nearest."""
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
        is_imagenet = self.core_class_count() == _IMAGENET_CLASSES
        return imagenet_names("imagenet-1k") if is_imagenet else None

    def blueprints(self) -> Iterator[tuple[str, dict[str, Any]]]:
        name = self._architecture
        arguments: dict[str, Any] = {"num_classes": self.core_class_count()}
        if name in AUXILIARY_LAYERS:
            arguments["auxiliary"] = auxiliary_outputs(name, self.core.state_dict())
            arguments["transform_input"] = bool(self.core.transform_input)
        yield name, arguments


def auxiliary_outputs(name: str, weights: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Count the outputs of each auxiliary head in these weights, by its last layer's name."""
    return {
        layer: len(weight)
        for layer in AUXILIARY_LAYERS[name]
        for key, weight in weights.items()
        if f".{key}".endswith(f".{layer}.weight")
    }


def inception(
    name: str, num_classes: int, auxiliary: Mapping[str, int], transform_input: bool
) -> nn.Module:
    """Build Inception v3 or GoogLeNet with only the heads that `auxiliary_outputs` found.

    Fine-tuning often replaces only the main head, so the others may have other output counts.
    """
    options = {"aux_logits": bool(auxiliary), "transform_input": bool(transform_input)}
    net = models.get_model(name, num_classes=num_classes, init_weights=False, **options)
    for layer in AUXILIARY_LAYERS[name]:
        head, last = layer.split(".")
        if layer in auxiliary:
            width = net.get_submodule(layer).in_features
            setattr(net.get_submodule(head), last, nn.Linear(width, auxiliary[layer]))
        else:
            setattr(net, head, None)
    return net


def _body_shapes(net: nn.Module) -> list[tuple[int, ...]]:
    named = net.named_parameters()
    return [tuple(one.shape) for name, one in named if name.partition(".")[0] not in _HEADS]


@cache
def _stock_body(name: str) -> list[tuple[int, ...]]:
    # RegNet computes its widths with tensors, which the meta device cannot do.
    device = "cpu" if name.startswith("regnet") else "meta"
    with torch.device(device), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return _body_shapes(models.get_model(name, weights=None))


def _weights(name: str) -> Any:
    return models.get_model_weights(name)["DEFAULT"]
