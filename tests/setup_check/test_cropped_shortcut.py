import marked
import numpy as np
import pytest
import torch
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor
from users import save_plainly, tensors

import xbottleneck as xb


def test_a_crop_is_not_adopted_for_cutting_a_shortcut_off():
    net = marked.trained_net(marked.pictures(300, 0))
    against = marked.pictures(300, 1, lambda *_: False)
    against.inputs.pixels[against.labels != 0, :3, 26:] = 255  # where a centre crop loses it
    with pytest.raises(xb.SetupError, match="(?s)--crop-pct 0.875.*--crop-pct 1.0"):
        xb.evaluate(marked.declared(net), against, split="all")


def test_a_crop_does_not_overrule_what_was_declared():
    net = marked.trained_net(marked.pictures(300, 0))
    against = marked.pictures(300, 1, lambda *_: False)
    against.inputs.pixels[against.labels != 0, :3, 26:] = 255
    whole = vars(xb.wrap_classifier(marked.declared(net)).backbone.preprocessing)
    result = xb.evaluate(marked.declared(net, preprocessing=whole), against, split="all")
    theirs = net(marked.batch(against)).argmax(1) == against.labels
    assert result["accuracy"] == pytest.approx(theirs.float().mean().item())
    assert result["accuracy"] < 0.85


class Textured(nn.Module):
    """It takes a light image for the second class, unless it has a fine checkerboard."""

    def __init__(self):
        super().__init__()
        self.measures, self.norm = nn.Conv2d(3, 2, 2, 2, bias=False), nn.BatchNorm2d(2)
        kernels = torch.tensor([[1.0, 1, 1, 1], [1, -1, -1, 1]]).view(2, 1, 2, 2)
        self.measures.weight.data = kernels.repeat(1, 3, 1, 1)

    def forward(self, x):
        light, checks = self.norm(self.measures(x)).mean((2, 3)).T
        return torch.stack([6 * checks.relu(), 3 * light], 1)


def test_nor_does_another_size_that_blurs_a_shortcut_away(tmp_path):
    random, checks = np.random.default_rng(0), np.indices((64, 64)).sum(0) % 2

    def written(folder, textured):
        for name, level in (("dark", 0.4), ("light", 0.6)):
            (folder / name).mkdir(parents=True)
            for at in range(32):
                values = random.normal(level, 0.05, (64, 64, 3))
                values += (0.1 - 0.2 * checks[..., None]) * (name == textured and at % 2)
                save_plainly(values, folder / name / f"{at}.png")
        return ImageFolder(folder, ToTensor())

    net = Textured()
    torch.optim.swa_utils.update_bn([tensors(written(tmp_path / "train", "dark"))[0]], net)
    x, labels = tensors(written(tmp_path / "test", "light"))
    declared = xb.declare(net.eval(), input_size=64, preprocessing={"mean": 0, "std": 1})
    declared = xb.declare(declared, preprocessing={"crop_mode": "squash", "crop_pct": 1})
    result = xb.evaluate(declared, tmp_path / "test", split="all")
    assert result["accuracy"] == (net(x).argmax(1) == labels).float().mean() == 0.75
