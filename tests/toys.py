"""Small data and models whose right answers are known."""

import dataclasses
import string

import pandas as pd
import timm
import torch
from torch import nn
from torch.nn.functional import one_hot

import xbottleneck as xb

CONCEPTS = {"colour": ["red", "green", "blue"], "spotted": None, "idle": None}
CLASSES = [f"{spots} {colour}" for colour in CONCEPTS["colour"] for spots in ("plain", "spotted")]
KINDS = ["boolean", "cem", "fuzzy", "fuzzy_logit", "hybrid", "no_concepts"]


def vectors(n=400, noise=0.15, seed=0):
    """Inputs are noisy copies of the concepts. The class is colour and spots; "idle" is no part."""
    generator = torch.Generator().manual_seed(seed)
    colour = torch.randint(3, (n,), generator=generator)
    flags = torch.randint(2, (n, 2), generator=generator)
    concepts = torch.cat([one_hot(colour, 3), flags], 1).float()
    x = concepts + noise * torch.randn(n, 5, generator=generator)
    return x, 2 * colour + flags[:, 0], concepts


def vector_data(n=400, noise=0.15, **options):
    return xb.load_tensors(*vectors(n, noise), concept_names=CONCEPTS, classes=CLASSES, **options)


def vector_model(kind="cem", **options):
    model = xb.wrap_with_bottleneck(nn.Identity(), CONCEPTS, kind, classes=CLASSES, **options)
    model(torch.zeros(1, 5))
    return model


def pixel_net(**arguments):
    return timm.create_model("test_resnet", num_classes=4, **arguments)


def write_shapes(folder, n):
    data = xb.datasets.shapes(n)
    rows = []
    for row in range(n):
        label = data.classes[data.labels[row]]
        (folder / label).mkdir(exist_ok=True)
        data.inputs[row].save(folder / label / f"{row}.png")
        large, hollow = data.concept_values[row, 6:].int().tolist()
        rows.append([f"{label}/{row}.png", label, *label.split()[::-1], large, hollow])
    columns = ["image", "label", "shape", "colour", "large", "hollow"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "labels.csv", index=False)
    return folder


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def species(n=480, width=16, noise=2.5, flags=7):
    """Twelve classes, each with its own colour and flags, seen through much noise."""
    generator = torch.Generator().manual_seed(0)
    colours = one_hot(torch.arange(12) % 3, 3)
    table = torch.cat([colours, torch.randint(2, (12, flags), generator=generator)], 1).float()
    labels = torch.arange(n) % 12
    x = 2 * table[labels] @ torch.randn(3 + flags, width, generator=generator) / width**0.5
    x += noise * torch.randn(n, width, generator=generator)
    names = {"colour": CONCEPTS["colour"]} | dict.fromkeys(string.ascii_lowercase[:flags])
    data = xb.load_tensors(x, labels, table[labels], concept_names=names)
    splits = dict(zip(("train", "val", "test"), torch.arange(n).chunk(3), strict=True))
    return dataclasses.replace(data, splits=splits)


def propagating(model):
    """An untrained model, made to propagate by arbitrary rates."""
    layout = model.head.layout
    shape = model.task.by_decision(torch.zeros(model.num_classes)).shape
    logits = 2 * torch.randn(*shape, *layout.real.shape)
    model.set_propagation(logits.masked_fill(~layout.real, -torch.inf).softmax(3), True)
    return model
