import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.concepts.settings import ConceptSettings, completeness


def images(labels, values):
    x, values = torch.zeros(len(labels), 3, 8, 8), torch.tensor(values)[:, None]
    return xb.load_tensors(x, labels, values, concept_names=["a"])


def test_completeness_by_hand():
    data = images([0, 0, 1, 2, 2, 1], [0.0, 0, 0, 1, 1, torch.nan])
    assert completeness(data, torch.arange(6)) == torch.tensor(4 / 5)


def test_concepts_that_leave_the_class_open_change_only_what_was_left_unset():
    net = nn.Sequential(nn.Conv2d(3, 256, 8), nn.Flatten())
    model, rows = xb.wrap_with_cem(net, ["a"], input_size=8), torch.arange(6)
    settings, values = ConceptSettings(dropout=0.2), [0.0, 1] * 3
    assert settings.for_incomplete(images([0, 1] * 3, values), rows, model) is settings
    changed = settings.for_incomplete(images(list(range(6)), values), rows, model)
    assert (changed.concept_weight, changed.weight_decay, changed.dropout) == (1, 8, 0.2)
