import pytest
import torch
from torch import nn

import xbottleneck as xb


def test_conformance():
    xb.testing.check_bottleneck("intcem")
    xb.testing.check_policy("intcem", bottleneck="intcem")


@pytest.fixture(scope="module")
def data():
    """The input says which of six hidden concepts gives the class, and nothing of their values."""
    generator = torch.Generator().manual_seed(0)
    which, values = (
        torch.randint(n, s, generator=generator) for n, s in ((6, (900,)), (2, (900, 6)))
    )
    x, labels = nn.functional.one_hot(which).float(), values[range(900), which]
    return xb.load_tensors(x, labels, values.float(), concept_names=list("abcdef"))


def test_it_learns_which_question_decides(data):
    model = xb.wrap_with_bottleneck(nn.Identity(), data.concepts, "intcem", questions=1)
    xb.fit(model, data, epochs=30, swap=0, progress=False)
    curves = xb.intervention_curves(model, data, policies=["intcem", "random"], answers=["true"])
    learned, chance = (curves.accuracy(policy=name)[1] for name in ("intcem", "random"))
    assert learned > 0.95 and chance < 0.75


def test_the_policy_refuses_another_head(data):
    model = xb.wrap_with_cem(nn.Identity(), data.concepts)
    xb.fit(model, data, epochs=1, progress=False)
    with pytest.raises(xb.UsageError, match='needs a model with the head "intcem"'):
        xb.intervention_curves(model, data, policies=["intcem"])
