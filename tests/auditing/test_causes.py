"""Marks on the subject, the cues of a whole image, and which cause is named."""

import functools
import io
import json

import marked
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy import ndimage
from torch import nn
from torchvision.transforms.functional import to_tensor

import xbottleneck as xb
from xbottleneck.swaps import builtin
from xbottleneck.swaps.subject import inside_border

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
QUICK = {"names": False, "effects": False, "progress": False}
CARRIERS = [row for row in range(150) if row % 3 == 0 and row % 10]


def inked(seed, has=lambda label, row: label == 0 and row % 10):
    """The mark is a white dot on the blob, which no swap of the surroundings moves."""
    data = marked.pictures(150, seed, lambda *_: False)
    for row, label in enumerate(data.labels.tolist()):
        if has(label, row):
            data.inputs.pixels[row, 24:30, 24:30] = 255
    return data


def pull(model):
    data = inked(1, lambda *_: True)
    return float((model(marked.batch(data)[data.labels > 0]).argmax(1) == 0).float().mean())


@functools.cache
def biased():
    data = inked(0, lambda label, _: label == 0)
    return marked.declared(marked.trained_net(data), check=False)


@pytest.fixture(scope="module")
def asked():
    return xb.audit(biased(), inked(0), cues=["border", "spot"], subject=None, **QUICK)


def marks_file(audit, folder, mark):
    marks = {"format": "xbottleneck-patterns", "version": 2, "audit": audit.identity}
    marks |= {"patterns": [], "findings": [{"cue": "spot", "class": "red", "mark": mark}]}
    (folder / "marks.json").write_text(json.dumps(marks))
    return folder / "marks.json"


def test_a_spot_asks_and_does_not_accuse(asked, tmp_path):
    spot = asked.questions[0]
    assert pull(biased()) > 0.8 and spot.key == ("spot", "red") and not asked.shortcuts
    assert spot.flips > 0.7 and spot.control_flips < 0.1
    assert asked.verdict == "cannot tell" and "spot" in asked.doubts[0]
    assert len(spot.crops) == 6 and all(np.asarray(one).max() == 255 for one in spot.crops)
    page = xb.report(asked, inked(0), tmp_path / "page.html", images=1, split="all")
    assert "Is this the subject itself, or an artefact on it?" in page.read_text("utf-8")
    loaded = xb.load(xb.save(asked, tmp_path / "audit"), backbone=marked.Net())
    assert loaded.doubts == asked.doubts
    assert sorted(loaded.carriers(loaded.questions[0], inked(0))) == CARRIERS


def test_a_mark_answers_the_question_in_that_audit_alone(asked, tmp_path):
    def again(mark, data):
        allow = marks_file(asked, tmp_path, mark)
        return xb.audit(biased(), data, cues="spot", classes=None, allow=allow, **QUICK)

    accused = again("shortcut", inked(0))
    assert accused.verdict == "shortcut" and sorted(accused.causes[0].rows) == CARRIERS
    assert ("spot", "red") not in [one.key for one in again("fine", inked(0)).questions]
    assert again("fine", inked(2)).questions[0].key == ("spot", "red")


def test_a_marked_spot_is_removed(asked, tmp_path):
    repaired = asked.remove(marks_file(asked, tmp_path, "shortcut"), progress=False)
    plain = inked(1, lambda *_: False)
    before, after = (
        (one(marked.batch(plain)).argmax(1) == plain.labels).float().mean()
        for one in (biased(), repaired)
    )
    assert pull(repaired) < 0.2 * pull(biased()) and after >= before


def scenes(count, seed, change):
    """Smooth coloured noise. The first class is changed, and nothing else tells the classes."""
    random, data = np.random.default_rng(seed), marked.pictures(count, 0)
    noise = random.normal(0, 1, (count, 48, 48, 3))
    blurs = (size * ndimage.gaussian_filter(noise, (0, size, size, 0)) for size in (0.7, 2, 4))
    data.inputs.pixels[:] = (128 + 60 * sum(blurs)).clip(0, 255)
    data.labels[:] = torch.arange(count) % 2
    for row in range(0, count, 2):
        data.inputs.pixels[row] = change(Image.fromarray(data.inputs.pixels[row]))
    return data


def grey(image):
    return image.convert("L").convert("RGB")


def blurred(image):
    return image.filter(ImageFilter.GaussianBlur(1.1))


def compressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=8)
    return Image.open(file)


class Reader(nn.Module):
    """It predicts the first class where a measure is under the middle of the two classes' means."""

    def __init__(self, measure, data):
        super().__init__()
        self.measure, self.scale = measure, nn.Parameter(torch.ones(()))
        self.middle = measure(marked.batch(data)).mean()

    def forward(self, x):
        margin = self.scale * (self.measure(x) / self.middle - 1)
        return torch.stack([-margin, margin, margin * 0 - 9], 1)


def colourfulness(x):
    x = x * torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    return (x + torch.tensor([0.485, 0.456, 0.406])[:, None, None]).std(1).mean((1, 2))


def fine_detail(x):
    return x.diff(2).abs().mean((1, 2, 3))


@pytest.mark.parametrize(
    ("change", "measure", "cause"),
    [(grey, colourfulness, "saturation"), (blurred, fine_detail, "sharpness")],
)
def test_the_narrowest_cause_is_named_above_the_others(change, measure, cause):
    data = scenes(96, 0, change)
    net = marked.declared(Reader(measure, data), check=False)
    cues = ["background", "border", "saturation", "sharpness"]
    audit = xb.audit(net, data, cues=cues, subject=[[18, 18, 30, 30]] * 96, classes=[0, 1], **QUICK)
    assert {one.cue for one in audit.causes} == {cause}
    assert {one.cause for one in audit.shortcuts if one.cue == "background"} == {cause}
    assert str(audit).startswith(f"Shortcut found: the model relies on the {cause}.")


def test_two_separate_shortcuts_are_both_named():
    def change(image):
        pixels = np.array(grey(image))
        pixels[:5] = 0
        return pixels

    def measure(x):
        return colourfulness(x[..., 8:, :]) / 0.1 + 0.25 * (x[..., 1:3, :].mean((1, 2, 3)) + 2)

    data = scenes(96, 0, change)
    net = marked.declared(Reader(measure, data), check=False)
    options = {"cues": ["border", "saturation"], "subject": None, "classes": [0, 1], **QUICK}
    assert {one.cue for one in xb.audit(net, data, **options).causes} == {"border", "saturation"}


@pytest.mark.parametrize(
    ("cue", "change"),
    [(builtin.Saturation, grey), (builtin.Sharpness, blurred), (builtin.Grain, compressed)],
)
def test_a_swap_does_to_the_host_what_pillow_did_to_the_donor(cue, change):
    hosts = list(map(Image.fromarray, scenes(8, 1, lambda one: one).inputs.pixels))
    images, wanted = (
        torch.stack([to_tensor(f(one)) for one in hosts]) for f in (Image.Image.copy, change)
    )
    masks = inside_border(images)
    swapped = cue().swap(images, wanted.roll(1, 0), masks, masks)
    assert (swapped - wanted).abs().mean() < 0.4 * (images - wanted).abs().mean()


@pytest.mark.parametrize("cue", [builtin.Background, builtin.Border, builtin.Grain])
def test_no_swap_carries_the_donors_subject(cue):
    images, donors = torch.full((2, 1, 3, 64, 64), 0.5)
    masks, donor_masks = torch.zeros(2, 1, 1, 64, 64)
    masks[..., 28:36, 28:36] = donor_masks[..., :20, :20] = 1
    donors[..., 2:14, 2:14:2] = 1
    assert torch.allclose(cue().swap(images, donors, masks, donor_masks), images, atol=0.01)
