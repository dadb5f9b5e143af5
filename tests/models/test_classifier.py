"""`FrozenClassifier`, as a plugin uses it."""

import pytest
import torch
from holders import images, small
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.models.classifier import FrozenClassifier, Selection

NAMES = ["rust", "mould", "blight", "scab"]


class FirstTwo(Selection):
    def logits(self, classifier, outputs):
        return super().logits(classifier, outputs)[:, :2]


@pytest.fixture(scope="module")
def net():
    return small()


@pytest.fixture
def classifier(net):
    return FrozenClassifier.copying(xb.declare(net, classes=NAMES, many_labels=True))


@pytest.mark.parametrize("call", ["__call__", "quickly"])
def test_a_selection_leaves_the_original_as_it_was(call, classifier, net):
    x = images(net)
    before = getattr(classifier, call)(x)
    two, mould = classifier.selecting(FirstTwo(), NAMES[:2]), classifier.for_label(1)
    assert_close(getattr(two, call)(x), before[:, :2])
    assert_close(getattr(mould, call)(x), torch.stack([-before[:, 1], before[:, 1]], 1))
    assert (two.names, mould.names, mould.label) == (NAMES[:2], ["no mould", "mould"], 1)
    assert not mould.task.many_labels

    assert (classifier.names, classifier.label) == (NAMES, None)
    assert_close(classifier.probabilities(before), before.sigmoid())
    assert torch.equal(classifier.as_logits(before), before)
    assert torch.equal(getattr(classifier, call)(x), before)
    assert_close(before, net(x))


def test_one_logit_is_known_before_the_first_call(classifier):
    scores = torch.tensor([[-1.0, 1.0]])
    for binary in (classifier.for_label(0), FrozenClassifier.copying(small(num_classes=1))):
        assert_close(binary.probabilities(scores), scores.sigmoid())
        assert_close(binary.as_logits(scores), torch.tensor([[0.0, 1.0]]))
