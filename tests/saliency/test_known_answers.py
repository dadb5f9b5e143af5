"""The tests with a known answer must prefer occlusion to maps that ignore the model or target."""

import copy

import pytest
import torch
from torch import nn
from toys import same_weights

import xbottleneck as xb

QUIET = {"progress": False}
BLIND = ["edges", "activation"]


@pytest.fixture(scope="module")
def blobs():
    """A model that sums each channel where it is bright, and images with two bright squares.

    The class's square is the larger one, and the other belongs to another class.
    """
    generator = torch.Generator().manual_seed(0)
    x, labels = 0.1 * torch.rand(240, 4, 32, 32, generator=generator), torch.arange(240) % 4
    for image, label in zip(x, labels, strict=True):
        for channel, side in ((label, 10), ((label + 1) % 4, 7)):
            top, left = torch.randint(32 - side, (2,), generator=generator)
            image[channel, top : top + side, left : left + side] = 1
    torch.manual_seed(0)
    convolutions = nn.Conv2d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()
    net = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for rows in torch.randint(240, (120, 16)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
    return net.eval(), xb.load_tensors(x, labels=labels, split="test")


def assert_below_occlusion(result):
    gaps = [line for line in result.records() if "difference" in line]
    assert len(gaps) == 4 and all(line["significant"] and line["difference"] < 0 for line in gaps)


def test_mosaics_and_single_deletion_put_blind_maps_below_occlusion(blobs):
    metrics, before = ["mosaic", "single_deletion"], copy.deepcopy(blobs[0])
    options = {"reference": "occlusion", "images": 30} | QUIET
    assert_below_occlusion(result := xb.compare(*blobs, ["occlusion", *BLIND], metrics, **options))
    for name in BLIND:
        chance = result.row(name).summary("mosaic")
        assert chance.low < 0.25 < chance.high
    assert same_weights(blobs[0], before)


def test_planted_marks_put_blind_maps_below_occlusion(patch_classifier, planted):
    options = {"explainers": ["occlusion", *BLIND], "reference": "occlusion", "images": 30}
    result = xb.compare_on_shortcut(patch_classifier, planted, **options, **QUIET)
    assert_below_occlusion(result)
    assert list(result.metrics) == ["pointing", "energy"] and "fine-tuned" in str(result)
    assert set(result.rows[0].targets) == {"chequered mark", "striped mark"}
    with pytest.raises(xb.UsageError, match="with its data"):
        xb.compare_on_shortcut(patch_classifier)


def test_a_copy_that_does_not_learn_the_marks_is_not_scored(blobs):
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Flatten())
    with pytest.raises(xb.UsageError, match="did not learn the marks"):
        xb.compare_on_shortcut(xb.declare(net, check=False), blobs[1], explainers="centre", **QUIET)


def test_a_mosaic_takes_a_baseline_of_the_usual_size(blobs):
    explainer = "deeplift", {"baseline": torch.zeros(4, 32, 32)}
    result = xb.compare(*blobs, [explainer, "deeplift"], "mosaic", images=4, **QUIET)
    assert result.rows[0].summary("mosaic") == pytest.approx(result.rows[1].summary("mosaic"))


def test_a_mosaic_says_that_it_needs_four_classes(blobs):
    net = xb.declare(nn.Sequential(*blobs[0][:-1], nn.Linear(16, 2)), check=False)
    result = xb.compare(net, blobs[1], "centre", "mosaic", images=2, **QUIET)
    assert '"mosaic" was not measured' in str(result) and "needs four classes" in str(result)
