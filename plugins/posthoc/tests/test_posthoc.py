import pytest
import torch

import xbottleneck as xb


@pytest.mark.parametrize("residual", [False, True])
def test_conformance(residual):
    xb.testing.check_bottleneck("posthoc", residual=residual)


def fitted(column, **options):
    """Five concepts are the signs of five of six inputs. The class is the sign of one input."""
    x = torch.randn(600, 6, generator=torch.Generator().manual_seed(0))
    data = xb.load_tensors(x, (x[:, column] > 0).long(), (x[:, :5] > 0).float())
    model = xb.wrap_with_bottleneck(torch.nn.Identity(), data.concepts, "posthoc", **options)
    xb.fit(model, data, epochs=15, learning_rate=0.05)
    return model, xb.evaluate(model, data, ["accuracy"])["accuracy"]


def test_only_the_concept_that_decides_keeps_a_weight():
    model, accuracy = fitted(2, sparsity=0.02)
    assert accuracy > 0.93
    assert model.head.predictor.weight.any(0).tolist() == [False, False, True, False, False]


def test_the_residual_recovers_what_the_concepts_miss_and_leaves_the_rest_alone():
    (plain, without), (hybrid, with_it) = fitted(5), fitted(5, residual=True)
    assert without < 0.65 and with_it > 0.93
    assert hybrid.explain(torch.tensor([0.0, 0, 0, 0, 0, 2])).residual > 1
    assert plain.explain(torch.zeros(6)).residual == 0


def test_a_wrong_option():
    with pytest.raises(xb.UsageError, match="sparsity must be"):
        fitted(0, sparsity=0)
