"""The real DINOv2, which every other test switches off. It is downloaded from the Hub."""

import dataclasses

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from torch import nn

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.features import patches
from xbottleneck.swaps import subject
from xbottleneck.swaps.pixels import Pixels

SIDE, COUNT = 96, 64
GROUNDS = (70, 130, 60), (60, 100, 160)
FURS = (235, 140, 40), (235, 225, 215)


def scene(label, random):
    """A cat's face in a random place, and its mask. Both fur and background follow the class."""
    blades = random.normal(0, 18, (SIDE // 3, SIDE, 1)).repeat(3, 0)
    ground = Image.fromarray((blades + GROUNDS[label]).clip(0, 255).astype(np.uint8))
    face = Image.new("RGBA", (40, 40))
    draw = ImageDraw.Draw(face)
    draw.ellipse([0, 6, 39, 39], FURS[label])
    for ear in ([2, 18, 4, 0, 18, 8], [37, 18, 35, 0, 21, 8]):
        draw.polygon(ear, FURS[label])
    for left in (9, 24):
        draw.ellipse([left, 16, left + 6, 22], "black")
    draw.polygon([17, 25, 22, 25, 20, 29], "brown")
    draw.arc([13, 25, 27, 34], 20, 160, "black")
    face = face.resize((52, 52), Image.Resampling.NEAREST)
    placed = Image.new("RGBA", ground.size)
    placed.paste(face, tuple(random.integers(10, 35, 2).tolist()))
    ground.paste(placed, mask=placed)
    return np.asarray(ground), np.asarray(placed)[..., 3] > 0


class Reader(nn.Module):
    """Its margin for "white" is any function of the pixels, plus a trace of a real network's."""

    def __init__(self, read):
        super().__init__()
        self.body, self.head, self.read = nn.Conv2d(3, 4, 16, 16), nn.Linear(4, 2), read

    def forward(self, x):
        margin = self.read(255 * x).flatten(1).mean(1)
        return 1e-2 * self.head(self.body(x).mean((2, 3))) + torch.stack([-margin, margin], 1)


def background(x):
    """Blue minus green, in the background's median colour."""
    return (x[:, 2] - x[:, 1]).flatten(1).median(1, keepdim=True).values


def fur(x):
    """The blue of the fur, which is far redder than either background."""
    is_fur = x[:, 0] > 200
    return ((x[:, 2] - 130) * is_fur).flatten(1).sum(1, keepdim=True) / 500


@pytest.fixture
def dinov2(monkeypatch):
    monkeypatch.delenv(patches.MODEL)
    try:
        timm.create_model(patches.DINO, pretrained=True)
    except OSError as error:
        pytest.skip(f"DINOv2 could not be downloaded: {error}")


def test_its_masks_cover_the_subject_and_expose_a_background_shortcut(
    dinov2, monkeypatch, tmp_path
):
    random, labels = np.random.default_rng(0), np.arange(COUNT) % 2
    images, truth = map(np.stack, zip(*(scene(one, random) for one in labels), strict=True))
    data = xb.load_tensors(torch.zeros(COUNT, 1), labels, classes=["ginger", "white"])
    data = dataclasses.replace(data, inputs=ImageArrays(images))
    used, find = [], Pixels.find_subject
    monkeypatch.setattr(Pixels, "find_subject", lambda *a: used.append(a[0]) or find(*a))

    def audit(read):
        view = {"mean": 0, "std": 1, "crop_pct": 1.0}
        declared = {"input_size": SIDE, "preprocessing": view, "classes": data.classes}
        net = xb.declare(Reader(read), check=False, **declared)
        return xb.audit(net, data, cues="background", names=False, effects=False, progress=False)

    biased = audit(background)
    masks, truth = used[0].masks(torch.arange(COUNT))[:, 0] > subject.MAYBE, torch.tensor(truth)
    covered, spilled = ((masks & one).sum((1, 2)) / one.sum((1, 2)) for one in (truth, ~truth))
    assert covered.min() > 0.85 and spilled.max() < 0.3 and spilled.mean() < 0.15
    assert biased.accuracy == 1 and biased.verdict == "shortcut"
    assert [(one.flips, one.control_flips) for one in biased.shortcuts] == [(1, 0)] * 2
    with pytest.warns(xb.XBottleneckWarning):
        saved = xb.save(biased, tmp_path / "audit")
    loaded = xb.load(saved, backbone=biased.backbone.net)
    with monkeypatch.context() as patch:
        patch.setattr(subject, "PatchEncoder", lambda _: pytest.fail("DINOv2 was loaded again"))
        rows, x = torch.arange(COUNT), torch.zeros(COUNT, 3, SIDE, SIDE)
        assert torch.equal(loaded.results.found_masks(rows, x), used[0].finder(rows, x))
    sound = audit(fur)
    assert sound.accuracy == 1 and [one.verdict for one in sound.findings] == ["no sign"] * 2
