"""Shapes in three colours, of which the red ones mostly carry a white square in a corner."""

import copy
import dataclasses

import numpy as np
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays, digest

CLASSES = ["red", "green", "blue"]
_WEIGHTS = {}


def pictures(count, seed, marked=lambda label, row: label == 0 and row % 10):
    """The blob's colour is the class, but it is faint and noisy, so the mark is easier."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = random.normal(90, 8, (count, 48, 48, 3))
    for row, label in enumerate(labels):
        x, y = random.integers(14, 22, 2)
        pixels[row, y : y + 14, x : x + 14] += random.normal(0, 9, 3) + 45 * np.eye(3)[label]
        if marked(label, row):
            pixels[row, 1:9, 39:47] = 255
    data = xb.load_tensors(torch.zeros(count, 1), labels, classes=CLASSES)
    return dataclasses.replace(data, inputs=ImageArrays(pixels.clip(0, 255).astype(np.uint8)))


class Net(nn.Module):
    """A user's own module. Its features see only eight pixels, so evidence stays in its place."""

    def __init__(self, outputs=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU())
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


def declared(net, **more):
    return xb.declare(net, input_size=48, **({"classes": CLASSES} | more))


def batch(data):
    return data.inputs.batch(
        range(len(data)), xb.wrap_classifier(declared(Net())).backbone.preprocessing
    )


def trained_net(data, outputs=3, loss=nn.functional.cross_entropy):
    """A new module each time, though each data set is trained on only once."""
    torch.manual_seed(0)
    net, x = Net(outputs), batch(data)
    key = digest("", x), digest("", data.labels), outputs, loss
    if key not in _WEIGHTS:
        optimizer = torch.optim.Adam(net.parameters(), 0.02)
        for _ in range(120):
            optimizer.zero_grad()
            loss(net(x), data.labels).backward()
            optimizer.step()
        _WEIGHTS[key] = copy.deepcopy(net.state_dict())
    net.load_state_dict(_WEIGHTS[key])
    return net.eval()


def write(data, folder):
    """As files in a folder for each class."""
    for row, label in enumerate(data.labels):
        (folder / data.classes[label]).mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(folder / data.classes[label] / f"{row}.png")
    return folder
