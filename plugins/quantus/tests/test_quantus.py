import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import xbottleneck as xb


@pytest.mark.parametrize("name", [n for n in xb.available("metrics") if n.startswith("quantus")])
def test_conformance(name):
    xb.testing.check_metric(name)


@pytest.fixture
def linear():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())
    data = xb.load_tensors(torch.rand(6, 1, 8, 8), split="test")
    boxes = torch.tensor([[0.0, 0, 5, 8]] * 5 + [[torch.nan] * 4])
    return net, dataclasses.replace(data, boxes=boxes)


def test_it_agrees_with_the_built_in_metrics_that_share_a_definition(linear):
    pairs = {"sparsity": "quantus_sparseness", "energy": "quantus_relevance_mass_accuracy"}
    pairs["pointing"] = "quantus_pointing_game"
    (row,) = xb.compare(*linear, ["random"], [*pairs, *pairs.values()]).rows
    for ours, theirs in pairs.items():
        np.testing.assert_allclose(row.values[theirs], row.values[ours], atol=1e-4)
    assert np.isnan(row.values["quantus_pointing_game"]).sum() == 1


def test_an_exact_attribution_of_a_linear_model_is_faithful_and_a_random_one_is_not(linear):
    options = {"perturb_baseline": 0.0, "normalise": False, "subset_size": 8}
    result = xb.compare(
        *linear, ["deeplift", "random"], ("quantus_faithfulness_correlation", options)
    )
    exact, chance = (next(iter(row.values.values())) for row in result.rows)
    assert exact.min() > 0.99 and abs(chance.mean()) < 0.3


def test_any_metric_by_its_class_and_a_wrong_name(linear):
    asked = [("quantus", {"metric": name}) for name in ("EffectiveComplexity", "Nonsense")]
    (row,) = xb.compare(*linear, ["centre"], asked).rows
    assert row.values["quantus metric=EffectiveComplexity"].tolist() == [64] * 6
    assert "no metric 'Nonsense'" in row.notes[0]
