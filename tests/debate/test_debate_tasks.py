"""Debates about one of many labels and about a single output, and in half precision."""

import copy
import dataclasses

import pytest
import timm
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.models.task import MultiLabel

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")

COLOURS = ["red", "green", "blue"]
QUICK = {"players": ("greedy", "greedy"), "codebook_size": 8, "input_size": 32}


class Patches(nn.Module):
    """A colour's logit is +4 if a patch of it is in the image, and −4 if not."""

    def __init__(self, colours, ending=None):
        super().__init__()
        self.look = nn.Conv2d(3, 3, 8, 8, bias=False)
        self.decide, self.ending = nn.Linear(3, len(colours)), ending or nn.Identity()
        self.look.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 8, 8) / 64
        self.decide.weight.data = 128 * torch.eye(3)[colours]
        self.decide.bias.data.fill_(-4)

    def forward(self, x):
        return self.ending(self.decide(self.look(x).mean((2, 3))))


@pytest.fixture(scope="module")
def data():
    """Red is always at the top left, green in the middle, and blue at the bottom right."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (120, 3), generator=generator)
    x = 0.05 * torch.randn(120, 3, 32, 32, generator=generator)
    for colour, at in enumerate((0, 8, 24)):
        x[:, colour, at : at + 8, at : at + 8] += labels[:, colour, None, None]
    return xb.load_tensors(x, labels, classes=COLOURS)


def check_about_blue(debater, data):
    x, truth = data.inputs.tensor, data.labels[:, 2]
    assert debater.classes == ["no blue", "blue"]
    assert torch.equal(debater.predict(x).prediction, truth)
    absent, present = (debater.explain(x[truth == state][0]) for state in (0, 1))
    for debate, name in ((absent, "no blue"), (present, "blue")):
        assert debate.class_name == debate.verdict_name == name
        # Donors bring blue with them, so its absence from that corner is confirmed too.
        assert debate.trusted and debate.arguments[0].map[24:, 24:].mean() > 0.5
        assert debate.probability == pytest.approx(0.982, abs=0.01)
    assert present.arguments[0].map[:20].max() == 0
    result = xb.evaluate(debater, data)
    assert result["accuracy"] == result["surrogate_agreement"] == 1
    assert result.confusion.matrix.diag().tolist() == truth[data.rows("test")].bincount().tolist()


def test_a_debate_about_one_of_many_labels(data, tmp_path):
    net = Patches([0, 1, 2])
    declared = xb.declare(net, many_labels=True, classes=COLOURS)
    debater = xb.wrap_with_debate(declared, label="Blue", **QUICK)
    xb.fit(debater, data)
    loaded, x = xb.load(xb.save(debater, tmp_path / "d"), backbone=net), data.inputs.tensor
    check_about_blue(loaded, data)
    assert torch.equal(loaded(x), net(x))
    maps = xb.attribute(loaded, x[:8], "gradcam")
    assert maps.target.tolist() == data.labels[:8, 2].tolist()
    renamed = dataclasses.replace(data, classes=["a", "b", "c"])
    assert "not the classifier's" in xb.evaluate(loaded, renamed).skipped["accuracy"]


@pytest.mark.parametrize("ending", [None, nn.Sigmoid()])
def test_a_debate_about_a_single_output(ending, data):
    debater = xb.wrap_with_debate(Patches([2], ending), classes=["blue"], **QUICK)
    xb.fit(debater, data)
    check_about_blue(debater, data)


def test_a_debate_about_a_label_of_a_fitted_model(data, tmp_path):
    net = timm.create_model("test_resnet")
    model = xb.wrap_classifier(net, input_size=32)
    xb.fit(model, data, epochs=10, learning_rate=0.03)
    debater = xb.wrap_with_debate(model, label=1, players=("greedy", "greedy"), codebook_size=8)
    xb.fit(debater, data, epochs=1)
    loaded, x = xb.load(xb.save(debater, tmp_path / "d")), data.inputs.tensor
    assert loaded.classes == ["no green", "green"] and loaded.decider.task == MultiLabel()
    chances = loaded.predict(x).logits.softmax(1)[:, 1]
    assert torch.allclose(chances, model(x)[:, 1].sigmoid(), atol=1e-5)


def test_the_label_is_asked_for_and_checked():
    many = Patches([0, 1, 2], nn.Sigmoid())
    for net, label, message in (
        (many, None, 'Choose it with label=.*"red", "green" and "blue"'),
        (many, "blew", 'Did you mean "blue"'),
        (many, 3, "from 0 to 2"),
        (Patches([0, 1, 2]), "blue", "one class for each input"),
    ):
        with pytest.raises(xb.UsageError, match=message):
            xb.wrap_with_debate(net, classes=COLOURS, label=label, input_size=32)


@pytest.mark.parametrize(("is_cast", "dtype"), [(True, torch.float16), (False, torch.bfloat16)])
def test_half_precision_gives_the_same_debates(is_cast, dtype, debater, planted):
    images = [planted.inputs[row] for row in range(24)]
    expected, first = debater.predict(images), debater.explain(images[0]).arguments[0]
    half = copy.deepcopy(debater).to(dtype) if is_cast else debater
    with torch.autocast("cpu", dtype, enabled=not is_cast):
        games, argument = half.predict(images), half.explain(images[0]).arguments[0]
    assert torch.equal(games.verdict, expected.verdict)
    assert not torch.equal(games.logits, expected.logits)
    assert torch.allclose(games.weights[:, 0], expected.weights[:, 0], rtol=0.1)
    assert torch.corrcoef(torch.stack([argument.map, first.map]).flatten(1))[0, 1] > 0.95


def test_a_debate_is_fitted_under_autocast(data):
    debater = xb.wrap_with_debate(Patches([2]), classes=["blue"], input_size=32, codebook_size=8)
    with torch.autocast("cpu", torch.float16):
        xb.fit(debater, data, epochs=1)
        check_about_blue(debater, data)
