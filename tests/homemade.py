"""Models from no known library. Saved fixtures hold their weights, so their layers must stay."""

import timm
from torch import nn


def body(width=12):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()),
    )


def cnn(classes=9, width=12):
    return nn.Sequential(
        *body(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)
    )


class TwoBranches(nn.Module):
    def __init__(self, classes=9):
        super().__init__()
        self.first, self.second = cnn(classes), cnn(classes)

    def forward(self, x):
        return (self.first(x) + self.second(x)) / 2


def small_convnext():
    sizes = {"dims": (4, 8, 8, 8), "depths": (1, 1, 1, 1), "patch_size": 1}
    return timm.create_model("test_convnext", num_classes=9, **sizes)
