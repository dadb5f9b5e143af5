"""The swap test, on models whose use of each cue is written by hand."""

import dataclasses
import json

import marked
import numpy as np
import pytest
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.models import building
from xbottleneck.swaps import builtin, cue, experiment
from xbottleneck.swaps.subject import SubjectFinder, inside_border, main_part

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
BOX = [12, 12, 20, 20]


def pictures(count=160, seed=0, change=lambda image, label, random: None):
    """Class "light" has a light middle. ``change`` may add a cue."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    pixels = random.normal(100, 2, (count, 32, 32, 3))
    for image, label in zip(pixels, labels, strict=True):
        image[12:20, 12:20] += 120 * label - 60
        change(image, label, random)
    data = xb.load_tensors(torch.zeros(count, 1), labels, classes=["dark", "light"])
    return dataclasses.replace(data, inputs=ImageArrays(pixels.clip(0, 255).astype(np.uint8)))


class Reader(nn.Module):
    """Its margin for "light" is any function of the pixels, plus a trace of a real network's."""

    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.read = nn.Conv2d(3, 4, 8, 8), nn.Linear(4, 2), read

    def forward(self, x):
        margin = self.read(255 * x)
        return 1e-2 * self.head(self.body(x).mean((2, 3))) + torch.stack([-margin, margin], 1)


def audit(read, data, **options):
    view = {"mean": (0, 0, 0), "std": (1, 1, 1), "crop_pct": 1.0}
    net = xb.declare(
        Reader(read), input_size=32, preprocessing=view, classes=data.classes, check=False
    )
    usual = {"names": False, "effects": False, "progress": False, "subject": [BOX] * len(data)}
    return xb.audit(net, data, **usual | {"cues": cue.DEFAULT_CUES} | options)


def middle(x):
    return x[..., 14:18, 14:18].mean((1, 2, 3)) - x[..., 8, 8:24].mean((1, 2))


def corner(x):
    return x[..., :2, :2].mean((1, 2, 3)) - x[..., :2, -2:].mean((1, 2, 3)) - 40


def stamp(image, label, random):
    image[:3, :3] += 80 * label


def ring(image, label, random):
    image[7:9, 7:25] += 80 * label


def cast(image, label, random):
    image[..., 0] += 30 * label


def noise(image, label, random):
    image += random.normal(0, 5 * label, image.shape)


def cues_of(found):
    return {one.cue for one in found.shortcuts}


@pytest.mark.parametrize(
    ("change", "read", "wanted", "absent"),
    [
        (stamp, corner, "border", "grain"),
        (
            ring,
            lambda x: (x[..., 7:9, 9:23] - x[..., -9:-7, 9:23]).mean((1, 2, 3)) - 40,
            "background",
            "border",
        ),
        (cast, lambda x: (x[:, 0] - x[:, 1])[:, 14:18, 14:18].mean((1, 2)) - 15, "tone", "border"),
        (noise, lambda x: x[..., 7:10, 7:25].diff().abs().mean((1, 2, 3)) - 4, "grain", "border"),
    ],
)
def test_each_cue_finds_the_model_that_reads_it(change, read, wanted, absent):
    data = pictures(change=change)
    found = audit(read, data)
    assert found.accuracy == 1 and wanted in cues_of(found) and absent not in cues_of(found)
    assert str(found).startswith("Shortcut found")


@pytest.mark.parametrize("change", [stamp, cast, noise])
def test_a_cue_that_the_model_does_not_read_is_no_shortcut(change):
    found = audit(middle, pictures(change=change))
    assert {one.verdict for one in found.findings} == {"no sign"}
    assert {one.images for one in found.findings} == {32}
    first, second = str(found).splitlines()[:2]
    cues = "background, border, tone, grain, saturation and sharpness"
    assert first == f"Pass: no shortcut was found in 12 tests of {cues}."
    assert "significantly fewer than 20%" in second and found.verdict == "pass"


def test_the_figures_are_those_computed_by_hand():
    # The corner gives 80 of the gap of 200 between the classes; the middle keeps every answer.
    data = pictures(change=stamp)
    patch = xb.Region(0, 0, 0.25, 0.25, name="corner")
    weak = audit(lambda x: middle(x) + corner(x), data, cues=patch).findings
    assert [one.share for one in weak] == pytest.approx([0.4, 0.4], abs=0.01)
    assert [(one.flips, one.control_flips) for one in weak] == [(0, 0)] * 2
    strong = audit(corner, data, cues=patch).shortcuts[0]
    assert (strong.flips, strong.control_flips, strong.images) == (1, 0, 80)
    assert strong.share == pytest.approx(1, abs=0.02) and strong.share.low < 1 < strong.share.high
    assert strong.intervals["flips"] == pytest.approx((0.025 ** (1 / 80), 1))
    assert "100% of 80 other images are predicted as" in strong.sentence
    for swap in strong.examples:
        assert swap.before.answer == swap.control.answer == data.classes[data.labels[swap.row]]
        assert swap.after.answer == swap.donor.answer == strong.class_name
        corners = [one.image.getpixel((1, 1))[0] > 140 for one in swap[1:]]
        assert corners == [one.answer == "light" for one in swap[1:]]


def test_damage_alone_is_no_shortcut():
    def ruin(images, donors):
        return torch.full_like(images, 0.5).index_fill(3, torch.arange(14, 18), 1)

    found = audit(middle, pictures(), cues=ruin)
    assert max(one.flips for one in found.findings) == 1 and not found.shortcuts
    assert all(one.flips == one.control_flips for one in found.findings)


def test_a_change_with_no_donor_is_fragility():
    found = audit(middle, pictures(), cues=[lambda images: 1 - images, ("zoom", {"factor": 1.05})])
    assert [one.verdict for one in found.findings] == ["fragile"] * 2 + ["no sign"] * 2
    assert not found.shortcuts and found.findings[0].control_flips is None
    assert "Fragile" in str(found) and found.plot(which=found.findings[:1]).axes


def stating(has_donor, swap):
    swap.has_donor = has_donor
    return swap


class OptionalDonor(xb.Cue):
    has_donor = True

    def swap(self, images, donors=None, masks=None):
        return donors * masks


@pytest.mark.parametrize(
    ("swap", "has_donor", "takes_masks", "value"),
    [
        (lambda images, donors: donors, True, False, 0.5),
        (lambda x, other, strength=1: other, True, False, 0.5),
        (lambda images, donors, donor_masks=None: donors * donor_masks, True, True, 0.125),
        (lambda images: images, False, False, 1),
        (lambda images, masks: images * masks, False, True, 0.75),
        (lambda images, factor=0.1: images * factor, False, False, 0.1),
        (lambda images, *, generator=None: images, False, False, 1),
        (OptionalDonor(), True, True, 0.375),
        (stating(True, lambda images, *, donors=None: donors), True, False, 0.5),
        (stating(False, lambda images, donors=None: images), False, False, 1),
    ],
)
def test_a_cue_gets_what_it_states_that_it_takes(swap, has_donor, takes_masks, value):
    (checked,) = cue.checked_cues(swap)
    assert (checked.has_donor, checked.takes_masks) == (has_donor, takes_masks)
    given = (torch.full((1, 1, 2, 2), level) for level in (1.0, 0.5, 0.75, 0.25))
    assert checked.swap(*given).mean() == pytest.approx(value)


@pytest.mark.parametrize(
    "swap",
    [
        lambda images, donors=None: images,
        lambda images, other=None: images,
        lambda images, *, donors: images,
        lambda images, strength=1, donors=None: images,
        lambda images, mask: images,
        lambda *inputs: inputs[0],
    ],
)
def test_a_cue_whose_signature_has_two_readings_is_refused(swap):
    with pytest.raises(xb.UsageError, match="unclear whether .* takes donors.*has_donor"):
        audit(middle, pictures(8), cues=swap)


def test_allow_takes_a_cue_or_a_cue_and_a_class():
    data = pictures(change=stamp)
    found = audit(corner, data, cues=["border"], allow="border:light")
    assert [one.class_name for one in found.shortcuts] == ["dark"]
    found = audit(corner, data, cues=["border", "grain"], allow=["Border"])
    assert not found.shortcuts and "relies on border where you allowed" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": "bordr"}, 'Did you mean "border"'),
        ({"allow": "border:lite"}, 'no class "lite"'),
        ({"cues": ["tone", "tone"]}, "Two cues are called"),
        ({"cues": ["tine"]}, "tone"),
        ({"cues": [3]}, "A cue is a registered name"),
        ({"cues": lambda images, donors: images[:, :1]}, "must return images like"),
        ({"cues": lambda images, donors: 255 * donors}, "from 0 to 1"),
        ({"subject": "nowhere"}, "is not a folder"),
        ({"subject": [[0, 0, 1, 1]]}, "40×4"),
        ({"threshold": 2}, "threshold"),
        ({"by": "site"}, 'the column "site"'),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        audit(middle, pictures(40), **options)


def test_what_could_not_be_tested_is_said():
    found = audit(middle, pictures(), subject="auto")
    assert "background" not in {one.cue for one in found.findings}
    assert "The background was therefore not tested" in str(found).split("\n\n")[0]
    assert str(audit(middle, pictures(6))).startswith("Cannot tell: there are too few images")


def test_masks_from_a_folder_keep_the_subject(tmp_path):
    data = pictures(60, change=ring)
    for row, label in enumerate(data.labels):
        for folder in ("images", "masks"):
            (tmp_path / folder / data.classes[label]).mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(tmp_path / "images" / data.classes[label] / f"{row}.png")
        mask = data.inputs[row].convert("L").point(lambda _: 0)
        mask.paste(255, (5, 5, 27, 27))
        mask.save(tmp_path / "masks" / data.classes[label] / f"{row}.png")

    def read(x):
        return x[..., 7:9, 9:23].mean((1, 2, 3)) - 140

    files = xb.load_images(tmp_path / "images")
    assert cues_of(audit(read, files, cues="background")) == {"background"}
    assert not audit(read, files, cues="background", subject=tmp_path / "masks").shortcuts
    for file in sorted(tmp_path.glob("masks/*/*"))[1:]:
        file.unlink()
    partly = audit(middle, files, cues="background", subject=tmp_path / "masks")
    assert not partly.shortcuts and "59 of 60 images have no mask" in str(partly)


def test_the_subject_is_one_part_and_the_finder_gives_a_mask_for_each_image(monkeypatch):
    mask = np.zeros((10, 10), np.float32)
    mask[:2, :2], mask[4:9, 4:9] = 1, 0.9
    assert main_part(mask).nonzero().min() == 4
    create = building.create
    monkeypatch.setattr(
        building,
        "create",
        lambda name, pretrained, **more: create(
            "test_vit", pretrained=False, patch_size=14, **more
        ),
    )
    finder, images = SubjectFinder(torch.device("cpu")), torch.rand(6, 1, 40, 50)
    masks = finder.fit(torch.arange(6), images)
    assert masks.shape[:2] == (6, 1) and 0 <= masks.min() < masks.max() <= 1
    assert torch.allclose(finder.in_images(images), masks)


@pytest.mark.parametrize(
    "kind",
    [
        builtin.Background,
        builtin.Border,
        builtin.Tone,
        builtin.Grain,
        builtin.Saturation,
        builtin.Sharpness,
    ],
)
def test_a_swap_with_itself_leaves_the_subject(kind):
    images = 0.2 + 0.6 * torch.rand(3, 3, 32, 40)
    masks = inside_border(images)
    swapped = cue.CheckedCue(kind()).swap(images, images, masks, masks)
    assert torch.allclose(swapped[..., 8:24, 8:32], images[..., 8:24, 8:32], atol=1e-4)


def test_a_black_ground_has_no_tone_to_give():
    images, masks = 0.2 + 0.6 * torch.rand(1, 3, 32, 32), torch.zeros(1, 1, 32, 32)
    masks[..., 8:24, 8:24] = 1
    for pair in ((images, images * masks), (images * masks, images)):
        assert torch.allclose(builtin.Tone().swap(*pair, masks, masks), pair[0], atol=0.03)


def test_no_labels_and_a_saved_audit(tmp_path):
    data = pictures(change=stamp)
    bare = dataclasses.replace(data, labels=torch.full_like(data.labels, -1))
    found = audit(corner, bare, cues=["border", "blur"])
    assert cues_of(found) == {"border"} and not found.groups
    loaded = xb.load(xb.save(found, tmp_path / "a"), backbone=Reader(corner))
    assert json.dumps(loaded.to_dict()) == json.dumps(found.to_dict()) and str(loaded) == str(found)
    assert not loaded.shortcuts[0].examples and not loaded.against(found).changed


def test_small_classes_are_tested_together():
    data = marked.pictures(240, 0)
    net = marked.declared(marked.trained_net(data))
    few = dataclasses.replace(data, splits={"test": torch.arange(21)})
    found = xb.audit(net, few, split="test", cues="border", names=False)
    assert [one.class_name for one in found.findings] == [None]
    assert "had no tests of their own" in str(found)


@pytest.mark.parametrize("is_many", [False, True])
def test_hosts_lack_the_class_and_controls_share_theirs(is_many):
    labels = torch.randint(7, (90,))
    classes = nn.functional.one_hot(labels) if is_many else labels
    pairing = experiment.Pairing(torch.randperm(90), classes, torch.arange(7.0).expand(90, -1))
    towards = pairing.towards(2, pairing.members(2))
    assert is_many or set(labels[towards.hosts[:16]].tolist()) == {4, 5, 6}
    for pairs in (towards, pairing.together([0, 1, 5])):
        assert len(pairs.hosts.unique()) == len(pairs.hosts) > 8
        assert (labels[pairs.donors] == pairs.targets).all()
        assert (labels[pairs.hosts] != pairs.targets).all() and (
            pairs.controls != pairs.hosts
        ).all()
        assert (labels[pairs.controls] != pairs.targets).all()
        assert is_many or (labels[pairs.controls] == labels[pairs.hosts]).all()
