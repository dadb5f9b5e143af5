"""What the probe finds out about a model from no known library."""

import homemade
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchvision import transforms
from toys import pixel_net

import xbottleneck as xb

X = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
MEAN, STD = (0.6, 0.45, 0.3), (0.2, 0.3, 0.25)


class Net(nn.Module):
    """A forward of the test's own, over some layers."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.layers, self.function = nn.ModuleDict(layers), forward

    def forward(self, x):
        return self.function(x, **self.layers)


HEADS = {
    "linear": (lambda m, head: head(m.mean((2, 3))), lambda: nn.Linear(12, 2)),
    "one logit": (lambda m, head: head(m.mean((2, 3)))[:, 0].sigmoid(), lambda: nn.Linear(12, 1)),
    "softened": (lambda m, head: (head(m.mean((2, 3))) / 2).softmax(1), lambda: nn.Linear(12, 3)),
    "convolution": (lambda m, head: head(m).mean((2, 3)), lambda: nn.Conv2d(12, 2, 1)),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_new_head_reads_the_features_and_not_the_logits(kind):
    finish, make = HEADS[kind]
    body = homemade.body().eval()
    net = Net(lambda x, body, head: finish(body(x), head), body=body, head=make())
    backbone = xb.wrap_with_cem(net, 3, input_size=32, finetune=True).backbone.eval()
    assert_close(backbone(X), body(X).mean((2, 3)))
    assert not backbone.net.layers.head.weight.requires_grad


def test_an_output_that_loses_nothing_or_is_declared_is_the_embedding():
    wide, narrow = homemade.cnn(20).eval(), homemade.cnn(4).eval()
    for net, given in ((wide, wide), (narrow, xb.declare(narrow, output="features"))):
        assert_close(xb.wrap_with_cem(given, 3, input_size=32).backbone(X), net(X))


def test_logits_whose_layer_cannot_be_found_are_refused():
    net = torch.jit.trace(homemade.cnn(2).eval(), X)
    with pytest.raises(xb.UsageError, match="seem to be its logits.*output=.features."):
        xb.wrap_with_cem(net, 3, input_size=32)
    assert (
        xb.wrap_with_cem(xb.declare(net, output="features"), 3, input_size=32).backbone.width == 2
    )


BRANCHES = {
    "two networks": homemade.TwoBranches,
    "one twice": lambda: Net(lambda x, net: net(x) + net(x.flip(3)), net=homemade.cnn()),
    "beside timm's": lambda: Net(lambda x, a, b: a(x) + b(x), a=homemade.cnn(4), b=pixel_net()),
}


@pytest.mark.parametrize("kind", BRANCHES)
def test_no_map_is_taken_from_one_of_several_branches(kind):
    net = BRANCHES[kind]()
    with pytest.raises(xb.UsageError, match="several image models or branches"):
        xb.attribute(net, X, "gradcam")
    assert xb.attribute(net, X, "integrated_gradients").maps.any()


def test_branches_from_one_stem_are_mapped_at_the_stem():
    def forward(x, stem, a, b, head):
        shared = stem(x)
        return head(a(shared).relu().mean((2, 3)) + b(shared).relu().mean((2, 3)))

    branches = {name: nn.Conv2d(12, 6, 3) for name in "ab"}
    net = Net(forward, stem=homemade.body(), head=nn.Linear(6, 3), **branches).eval()
    backbone = xb.wrap_classifier(net, input_size=32).backbone
    assert_close(backbone.feature_map(X), net.layers.stem(X))


@pytest.mark.parametrize("make", [homemade.cnn, pixel_net])
def test_randomness_in_evaluation_mode_is_named(make):
    net = Net(lambda x, net: net(functional.dropout(x, 0.2)), net=make())
    for call in (lambda: xb.attribute(net, X, "gradcam"), lambda: xb.wrap_with_cem(net, 2)):
        with pytest.raises(xb.UsageError, match="random even in evaluation mode"):
            call()


class WithAge(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.age = net, nn.Linear(1, 1)

    def forward(self, image, age):
        return self.net(image) + self.age(age)


class Bound(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.value = net, torch.tensor([0.6])

    def forward(self, x):
        return self.net(x, self.value.expand(len(x), -1))


@pytest.mark.parametrize("make", [homemade.cnn, pixel_net])
def test_a_second_input_is_named_and_the_advice_works(make):
    net = WithAge(make()).eval()
    for call in (lambda: xb.attribute(net, X, "gradcam"), lambda: xb.wrap_with_cem(net, 2)):
        with pytest.raises(xb.UsageError, match=r"'age'.*self.net\(x, self.value.expand"):
            call()
    ours, bare = (xb.attribute(one, X, "gradcam", target=0).maps for one in (Bound(net), net.net))
    assert_close(ours, bare)


@pytest.mark.parametrize("kind", ["homemade", "timm", "scripted", "reversed"])
def test_normalising_inside_gives_the_maps_and_scores_of_normalising_outside(kind):
    net, pixels = (pixel_net if kind == "timm" else homemade.cnn)().eval(), X.sigmoid()
    order = [2, 1, 0] if kind == "reversed" else [0, 1, 2]
    normalise = transforms.Normalize(MEAN, STD)
    whole = Net(lambda x, net: net(normalise(x[:, order])), net=net)
    whole = torch.jit.trace(whole, pixels, check_trace=False) if kind == "scripted" else whole
    found = []
    for model, x in ((net, normalise(pixels[:, order])), (whole, pixels)):
        model, method = xb.declare(model, output="logits"), ("integrated_gradients", {"steps": 64})
        table = xb.compare(
            model, xb.load_tensors(x), [method], ["deletion"], split="all", progress=False
        )
        maps = xb.attribute(model, x, method[0], **method[1]).maps
        found.append((maps / maps.abs().max(), table.rows[0].summary("deletion").mean))
    assert_close(found[1], found[0], atol=5e-3, rtol=0)


@pytest.mark.parametrize("bias", [[55.0], [55.0, 22.0]], ids=["age", "age and weight"])
def test_a_regression_head_gets_no_score_of_probabilities(bias):
    net = homemade.cnn(len(bias))
    net[-1].bias.data = torch.tensor(bias)

    def row(model):
        data, metrics = xb.load_tensors(X), ["deletion", "sparsity"]
        return xb.compare(model, data, ["gradcam"], metrics, split="all", progress=False).rows[0]

    refused, declared = row(net), row(xb.declare(net, output="logits"))
    assert refused.summary("deletion") is None and "regression" in refused.notes[0]
    assert refused.summary("sparsity") == declared.summary("sparsity")
    assert declared.summary("deletion").mean == pytest.approx(1)
