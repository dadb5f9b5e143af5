"""The classifiers that the study of debates explains."""

import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from xbottleneck.api.fitting import fit
from xbottleneck.api.loading import load
from xbottleneck.api.saving import save
from xbottleneck.backbone.rebuild import create
from xbottleneck.base.errors import IncompleteSaveWarning
from xbottleneck.base.seeding import seeded
from xbottleneck.concepts.model import ConceptModel
from xbottleneck.concepts.wrapping import wrap_classifier
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageArrays

_WIDTHS = (16, 32, 32, 64, 64, 64, 64)


def plain_cnn(channels: int) -> nn.Module:
    """Seven 3×3 convolutions with batch norm, pooled after the first, the third and the fifth."""
    layers: list[nn.Module] = []
    for index, (before, after) in enumerate(zip((channels, *_WIDTHS), _WIDTHS, strict=False)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)] if index in (0, 2, 4) else [nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def train_whole(
    net: nn.Module, data: Data, size: int, rate: float, **settings: Any
) -> ConceptModel:
    """Wrap a network and train all of it at one rate, on uncropped and unaugmented images."""
    model = wrap_classifier(net, input_size=size, preprocessing={"crop_pct": 1.0})
    settings |= {"learning_rate": rate, "backbone_learning_rate": rate}
    fit(model, data, finetune=True, augment=False, cache=False, **settings)
    return model


def trained_classifier(
    data: Data, backbone: str, epochs: int, folder: Path, progress: bool
) -> ConceptModel:
    """A classifier trained from nothing, or the one that an earlier run left in ``folder``.

    Args:
        backbone: ``"plain"`` for `plain_cnn`, or a timm model's name.
    """
    first = data.inputs[0]
    if isinstance(first, Tensor):
        channels, size = first.shape[0], first.shape[-1]
    else:
        is_grey = isinstance(data.inputs, ImageArrays) and first.mode == "L"
        channels, size = 1 if is_grey else 3, 32 if max(first.size) <= 64 else 128
    with seeded(0):
        net = (
            plain_cnn(channels)
            if backbone == "plain"
            else create(backbone, pretrained=False, size=size, in_chans=channels)
        )
    if folder.exists():
        return load(folder, backbone=net)
    model = train_whole(net, data, size, 3e-3, epochs=epochs, batch_size=64, progress=progress)
    with warnings.catch_warnings(action="ignore", category=IncompleteSaveWarning):
        save(model, folder)
    return model
