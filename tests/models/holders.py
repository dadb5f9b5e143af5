"""Users' modules, as they hold a model from a library."""

import timm
import torch
from torch import nn


class Holder(nn.Module):
    def __init__(self, net, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.inner, self.before, self.after = nn.ModuleDict({"net": net}), before, after

    def forward(self, x):
        return self.after(self.inner["net"](self.before(x)))


def small(name="test_resnet", **arguments):
    arguments = {"num_classes": 4, **arguments}
    if name.startswith("swin"):
        arguments |= {"depths": (1, 1, 1, 1), "embed_dim": 24}
    return timm.create_model(name, **arguments).eval()


def images(net, count=2):
    return torch.randn(count, *net.pretrained_cfg["input_size"])


def tiny_held():
    """The architecture of the fixture format-2-held. Changing it would break that."""
    vit = timm.create_model(
        "test_vit", num_classes=9, img_size=32, patch_size=8, depth=1, embed_dim=16
    )
    return Holder(vit.eval())
