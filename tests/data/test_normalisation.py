"""Tensors from 0 to 1 are refused only where the model needs them normalised."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms import Normalize

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")

BRIGHTNESS = torch.linspace(0.02, 0.98, 120)
PIXELS = BRIGHTNESS.view(-1, 1, 1, 1).expand(-1, 3, 8, 8).clone()
LABELS = (BRIGHTNESS > 0.7).long()


def net(threshold, *first):
    """It predicts class 1 where the mean of its input is over the threshold."""
    last = nn.Linear(3, 2)
    last.weight.data = torch.tensor([[0.0] * 3, [10.0] * 3])
    last.bias.data = torch.tensor([0, -30.0 * threshold])
    return nn.Sequential(*first, nn.AdaptiveAvgPool2d(1), nn.Flatten(), last)


def accuracy(model, x):
    data = TensorDataset(x, LABELS)
    return xb.evaluate(model, data, "accuracy", split="all", cache=False)["accuracy"]


@pytest.mark.parametrize("full", [1, 255])
def test_a_model_that_needs_normalised_inputs_refuses_bare_ones(full):
    """On values from 0 to 1 it still beats guessing, with an accuracy of 69%."""
    assert accuracy(net(0.4), Normalize(0.5, 0.5)(PIXELS)) == 1
    with pytest.raises(xb.SetupError, match=f"0 to {full} .* 100% after .*mean 0.5 and std 0.5"):
        accuracy(net(0.4), full * PIXELS)
    assert accuracy(xb.declare(net(0.4), check=False), full * PIXELS) < 0.7


def test_a_model_that_takes_values_from_0_to_1_keeps_its_own_accuracy():
    assert accuracy(net(0.7), PIXELS) == accuracy(net(0.4, Normalize(0.5, 0.5)), PIXELS) == 1
    weak = net(0.6)
    own = (weak(PIXELS).argmax(1) == LABELS).float().mean().item()
    assert accuracy(weak, PIXELS) == pytest.approx(own)


def test_a_new_head_takes_the_values_that_it_was_fitted_on():
    for x in (PIXELS, Normalize(0.5, 0.5)(PIXELS)):
        model = xb.wrap_classifier(
            xb.declare(net(0)[:-1], output="features"), input_size=8, classes=2
        )
        xb.fit(model, TensorDataset(x, LABELS), epochs=10, learning_rate=0.1, cache=False)
        own = (model.eval()(x).argmax(1) == LABELS).float().mean().item()
        assert accuracy(model, x) == pytest.approx(own) and own > 0.9
    with pytest.raises(xb.SetupError, match="not normalised"):
        accuracy(model, PIXELS)
