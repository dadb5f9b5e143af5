"""Tiny data and models on which the checks try components."""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.api.running import fit
from xbottleneck.base.seeding import seeded
from xbottleneck.concepts.model import ConceptModel, wrap_with_bottleneck
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Tensors
from xbottleneck.data.load_tensors import load_tensors
from xbottleneck.debate.model import Debater, wrap_with_debate
from xbottleneck.models.building import create

SHAPE = (3, 24, 32)
_SMALL_JUDGE: dict[str, Any] = {"codebook_size": 16, "features": 4, "donors": 2, "subject": False}
_QUIET: dict[str, Any] = {"cache": False, "progress": False}


def data(n: int = 160, many_labels: bool = False) -> Data:
    """Oblong images with a patch. Its colour, and whether it is bright, give the class."""
    with seeded(0):
        colour = torch.arange(n) % 3
        bright = torch.randint(2, (n,))
        x = 0.1 * torch.randn(n, *SHAPE)
    x[torch.arange(n), colour, 4:16, 8:20] += 1.5 + 1.5 * bright[:, None, None]
    values = torch.cat([functional.one_hot(colour), bright[:, None]], 1).float()
    names = {"colour": ["red", "green", "blue"], "bright": None}
    labels = values[:, 2:] if many_labels else 2 * colour + bright
    plain = load_tensors(x, labels, values, concept_names=names, many_labels=many_labels)
    return dataclasses.replace(plain, boxes=torch.tensor([[8.0, 4, 20, 16]]).repeat(n, 1))


def inputs(count: int) -> Tensor:
    given = data().inputs
    assert isinstance(given, Tensors)
    return given.tensor[:count]


def concept_model(kind: str = "cem", many_labels: bool = False, **options: Any) -> ConceptModel:
    with seeded(0):
        layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    given = data(many_labels=many_labels)
    model = wrap_with_bottleneck(
        nn.Sequential(*layers), given.concepts, kind, input_size=SHAPE[1:], **options
    )
    fit(model, given, epochs=8, batch_size=16, learning_rate=0.03, **_QUIET)
    return model


def debate(players: Any = ("greedy", "greedy"), learning_rate: float | None = None) -> Debater:
    debater = wrap_with_debate(usual("concepts"), rounds=3, players=players, **_SMALL_JUDGE)
    fit(debater, data(), epochs=1, batch_size=16, learning_rate=learning_rate, **_QUIET)
    return debater


@functools.cache
def _made(kind: str) -> Any:
    if kind == "transformer":
        with seeded(0):
            sizes: dict[str, Any] = {"img_size": SHAPE[1:], "patch_size": 4, "depth": 2}
            return create("test_vit", pretrained=False, num_classes=6, **sizes)
    if kind == "mimic":
        model = wrap_with_bottleneck(usual("concepts"), data().concepts, "cem", mimic=True)
        fit(model, data(), epochs=2, **_QUIET)
        return model
    return debate() if kind == "debate" else concept_model(many_labels=kind == "labels")


def usual(kind: str) -> Any:
    """A copy of the model for "concepts", "labels", "mimic", "debate" or "transformer"."""
    return copy.deepcopy(_made(kind))
