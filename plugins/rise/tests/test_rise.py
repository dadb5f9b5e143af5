import pytest
import torch
from torch import nn

import xbottleneck as xb


def test_conformance():
    xb.testing.check_explainer("rise", masks=100)


class BlackBox(nn.Module):
    """Class 1 while most of the top right corner is lit. It has no gradient."""

    def forward(self, x):
        lit = (x.detach()[:, 0, :8, -8:].mean((1, 2)) > 0.5).float()
        return torch.stack([1 - lit, lit], 1) * 10


def test_it_finds_the_corner_that_a_black_box_reads():
    maps = xb.attribute(BlackBox(), torch.ones(2, 1, 32, 48), "rise", target=[1, 0], cells=4).maps
    assert maps[0, :8, -8:].mean() > 0.2 and maps[0, 16:, :24].abs().max() < 0.06
    assert torch.allclose(maps[0], -maps[1], atol=1e-4)  # the two probabilities sum to 1


def test_a_wrong_option():
    with pytest.raises(xb.UsageError, match="keep must be"):
        xb.attribute(BlackBox(), torch.ones(1, 1, 32, 32), "rise", keep=50)
