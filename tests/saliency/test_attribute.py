"""Saliency maps: against Captum, against sums by hand, and against what users trip over."""

import copy
import gc
import math
import warnings

import captum.attr
import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from toys import pixel_net, same_weights

import xbottleneck as xb
from xbottleneck.base import devices
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.deeplift import deeplift

EXPLAINERS = xb.available("explainers")
FOR_CNNS = sorted(set(EXPLAINERS) - {"rollout"})
FOR_TRANSFORMERS = sorted(set(EXPLAINERS) - {"deeplift", "deepshap", "guided_backprop"})
WITH_HARDSWISH = sorted(set(FOR_CNNS) - {"guided_backprop"})
# A bare gradient shows where a change would matter, which need not be where the evidence is.
GRADIENTS = ("guided_backprop", "saliency", "smoothgrad")
CONTROLS = ("activation", "centre", "edges", "random")
QUICK = {
    "gradcam": {"relu": False},
    "lime": {"samples": 60, "segments": 9},
    "kernelshap": {"samples": 60, "segments": 9},
    "occlusion": {"window": 0.25, "stride": 1},
    "smoothgrad": {"samples": 4},
    "gradientshap": {"samples": 8},
    "integrated_gradients": {"steps": 8},
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:The values of"),
    pytest.mark.filterwarnings("ignore:A Grad-CAM map is blank"),
    pytest.mark.filterwarnings("ignore::UserWarning:captum"),
]


def by_hand(function, x, baseline):
    x, baseline = (torch.tensor([values], dtype=torch.double) for values in (x, baseline))
    values, total = deeplift(lambda t: function(t).reshape(1, 1), x, baseline, torch.tensor([0]))
    assert float(values.sum()) == pytest.approx(float(total))
    return values.flatten().tolist()


@pytest.mark.parametrize(
    "activation",
    [torch.relu, torch.sigmoid, functional.silu, functional.gelu, nn.Hardswish(True), torch.tanh_],
)
def test_an_activation_shares_its_change_in_proportion(activation):
    # The sum runs from -1 to 2, of which the first input gives 4 and the second -1.
    change = float(activation(torch.tensor(2.0)) - activation(torch.tensor(-1.0)))
    found = by_hand(lambda t: activation(t.sum(1)), [3, -1], [-1, 0])
    assert found == pytest.approx([change * 4 / 3, -change / 3])


def test_a_product_counts_each_change_at_the_others_midpoint():
    assert by_hand(lambda t: t[:, 0] * t[:, 1], [3, 5], [1, 1]) == [2 * 3, 4 * 2]
    assert by_hand(lambda t: t[:, 0].clone().mul_(t[:, 1]), [3, 5], [1, 1]) == [6, 8]
    # Midway the weight is a half and the ends are 3 apart.
    assert by_hand(lambda t: torch.lerp(*t.T), [2, 6, 1], [0, 2, 0]) == [1, 2, 3]


def test_overlapping_windows_add_up_and_a_falling_maximum_is_charged_to_the_old_one():
    def pooled(t):
        return functional.max_pool2d(t[None], (1, 2), 1).sum()

    assert by_hand(pooled, [[0, 5, 0]], [[1, 0, 2]]) == [0, (5 - 1) + (5 - 2), 0]
    assert by_hand(pooled, [[1, 0]], [[0, 4]]) == [0, -3]


def test_a_softmax_of_two_moves_as_a_sigmoid():
    found = by_hand(lambda t: t.softmax(1)[:, 0], [math.log(3), 0], [0, 0])
    assert found == pytest.approx([0.75 - 0.5, 0])
    assert sum(
        by_hand(lambda t: t.softmax(1)[:, 0], [900, 0, -3e4], [0, 900, -3e4])
    ) == pytest.approx(1)


def settled(name, **arguments):
    """Random weights, with no branch switched off and real batch norm statistics."""
    net = timm.create_model(name, **({"num_classes": 4} | arguments))
    for part in net.modules():
        if isinstance(part, nn.BatchNorm2d):
            nn.init.ones_(part.weight)
    torch.optim.swa_utils.update_bn([torch.randn(8, arguments.get("in_chans", 3), 64, 64)], net)
    return net.eval()


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_byobnet", "mobilenetv3_small_050", "dla46_c"]
)
def test_deeplift_and_deepshap_are_complete_on_convolutional_networks(name):
    net, x, others = settled(name), torch.randn(2, 3, 64, 64), 2 * torch.randn(3, 3, 64, 64)
    for method, baseline in (("deeplift", others[:1]), ("deepshap", others)):
        result = xb.attribute(net, x, method, baseline=baseline, target=1)
        change = (net(x) - net(baseline).mean(0))[:, 1].detach()
        assert_close(result.values.sum((1, 2, 3)), change, rtol=0.005, atol=1e-5)


@pytest.mark.parametrize("concept", [None, "hollow", "colour", "colour=red"])
def test_deeplift_is_complete_through_a_cem(trained, shapes_data, concept):
    paths = shapes_data.paths
    result = xb.attribute(trained, paths[:2], "deeplift", baseline=paths[50], concept=concept)
    assert result.completeness_error.max() < 0.005
    if concept == "hollow":
        logits = trained.predict([paths[0], paths[50]]).concepts[:, -1].detach().logit()
        assert float(result.values[0].sum()) == pytest.approx(float(logits[0] - logits[1]), 0.01)
    if concept == "colour=red":
        assert result.target_names == ["red", "red"]


def plain_net(inplace=False, reuse=False):
    torch.manual_seed(1)
    relu = nn.ReLU(inplace)
    layers = [nn.Conv2d(3, 6, 3, 2), relu, nn.Conv2d(6, 6, 3), relu if reuse else nn.ReLU(inplace)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))


def test_equal_to_captum_where_captum_is_right():
    net, x, others = plain_net(), torch.randn(2, 3, 16, 16), torch.randn(3, 3, 16, 16)
    peers = {
        "deeplift": (captum.attr.DeepLift, others[:2], {}),
        "deepshap": (captum.attr.DeepLiftShap, others, {}),
        "integrated_gradients": (captum.attr.IntegratedGradients, others[:1], {"n_steps": 32}),
    }
    for method, (peer, baseline, options) in peers.items():
        steps = {"steps": options["n_steps"]} if options else {}
        ours = xb.attribute(net, x, method, target=[2, 0], baseline=baseline, **steps)
        assert_close(ours.values, peer(net).attribute(x, baseline, [2, 0], **options).float())
    resnet, x = settled("test_resnet"), torch.randn(2, 3, 96, 96)
    theirs = captum.attr.LayerGradCam(resnet, resnet.layer4).attribute(x, 1, relu_attributions=True)
    enlarged = functional.interpolate(theirs, 96, mode="bilinear")[:, 0]
    assert_close(xb.attribute(resnet, x, "gradcam", target=1).maps, enlarged)


def test_captums_missing_rules_are_reported():
    net, x = settled("test_efficientnet"), torch.randn(4, 3, 64, 64)
    with pytest.warns(xb.XBottleneckWarning, match='rules="full"'):
        result = xb.attribute(net, x, "deeplift", baseline=torch.randn(3, 64, 64), rules="captum")
    assert result.completeness_error.max() > 0.05


class Wavy(nn.Module):
    """Its score changes in a few short stretches of the path from a baseline of zero."""

    def forward(self, x):
        score = (200 * (x.mean((1, 2, 3))[:, None] - torch.tensor([0.02, 0.3, 0.77]))).erf().sum(1)
        return torch.stack([score, -score], 1)


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize("method", ["deeplift", "deepshap"])
@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "another step"])
def test_deeplift_refuses_a_model_that_it_has_no_rule_for(method, name):
    net = Wavy() if name == "another step" else timm.create_model(name)
    with pytest.raises(xb.NotApplicable, match='no rule.*"libragrad"'):
        xb.attribute(net, torch.ones(1, 3, 160, 160), method)


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_integrated_gradients_takes_the_steps_that_it_needs():
    x = 0.5 + torch.rand(3, 3, 8, 8)
    exact = 6 * x / x.sum((1, 2, 3), keepdim=True)  # the score rises by 6, and reads only the mean
    assert_close(xb.attribute(Wavy(), x, "integrated_gradients").values, exact, rtol=0.05, atol=0)
    for options in ({"steps": 32}, {"most_steps": 16}):
        with pytest.warns(xb.XBottleneckWarning, match=f"Raise {next(iter(options))}"):
            result = xb.attribute(Wavy(), x, "integrated_gradients", **options)
        assert result.completeness_error.max() > 0.05


def test_gradientshaps_standard_error_is_the_spread_of_its_sums():
    net, x = plain_net(), torch.randn(1, 3, 16, 16)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [xb.attribute(net, x, "gradientshap", seed=seed) for seed in range(60)]
    misses, stated = (
        torch.cat([getattr(one, name) for one in results]).square().mean().sqrt()
        for name in ("completeness_error", "standard_error")
    )
    assert misses > 0.05 and stated == pytest.approx(misses, rel=0.25) and len(caught) <= 1


def test_a_blank_gradcam_is_reported():
    net = plain_net()
    nn.init.constant_(net[-1].weight, -1)
    with pytest.warns(xb.XBottleneckWarning, match="blank"):
        assert not xb.attribute(net, torch.randn(3, 16, 16), "gradcam").maps.any()


def test_captums_own_rules_run_on_a_wrapped_model():
    model, x = xb.wrap_classifier(plain_net(), input_size=16), torch.randn(2, 3, 16, 16)
    model.mark_trained(True)
    ours, stock = (xb.attribute(model, x, "deeplift", rules=rules) for rules in ("full", "captum"))
    assert_close(stock.values, ours.values)


def test_chunks_do_not_change_deepshap(monkeypatch):
    net, x, baselines = plain_net(), torch.randn(3, 3, 16, 16), torch.randn(100, 3, 16, 16)
    whole = xb.attribute(net, x, "deepshap", baseline=baselines)
    monkeypatch.setitem(devices._IMAGES_IN_A_BATCH, "cpu", (0, 0))
    assert_close(xb.attribute(net, x, "deepshap", baseline=baselines).values, whole.values)


@pytest.fixture
def suited(method, trained, debater):
    """A model that the explainer applies to."""
    if method == "rollout":
        return timm.create_model("test_vit", img_size=64, num_classes=4)
    return debater if method == "debate" else trained


def made_to_suit(method, net, data, size):
    """Wrap and fit a network if the explainer needs that."""
    settings = {"epochs": 1, "cache": False, "progress": False}
    if method == "debate":
        net = xb.wrap_with_debate(net, input_size=size, players=("greedy", "greedy"))
        xb.fit(net, data, **settings)
    elif method == "concepts":
        net = xb.wrap_with_cem(net, data.concepts, input_size=size)
        xb.fit(net, data, **settings)
    return net


def maps_of(model, x, method, **more):
    return xb.attribute(model, x, method, **QUICK.get(method, {}), **more).maps


@pytest.mark.parametrize("method", EXPLAINERS)
def test_grad_modes_batches_and_seeds_change_nothing_and_nothing_is_left(method, suited):
    x, before = torch.randn(2, 3, 64, 64), copy.deepcopy(suited.train())
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    maps = maps_of(suited, x, method)
    assert maps.shape == (2, 64, 64) and not maps.requires_grad and maps.std() > 0
    assert torch.equal(torch.get_rng_state(), states[0])
    assert np.array_equal(np.random.get_state()[1], states[1])
    close = {"rtol": 1e-3, "atol": 0.02 * float(maps.abs().max())}
    with torch.no_grad():
        assert_close(maps_of(suited, x[1], method), maps[1:], **close)
    with torch.inference_mode():
        assert_close(maps_of(suited, x.clone(), method), maps, **close)
    with pytest.raises(xb.UsageError, match="no target"):
        maps_of(suited, x, method, target=99)
    assert same_weights(suited, before) and suited.training and not x.requires_grad
    for now, then in zip(suited.parameters(), before.parameters(), strict=True):
        assert now.grad is None and now.requires_grad == then.requires_grad
    assert not any(part._forward_hooks or part._backward_hooks for part in suited.modules())


@pytest.fixture
def only_new_objects():
    """Hide older objects from the collector, which takes a second to walk them all."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("method", EXPLAINERS)
def test_a_loop_keeps_no_tensors(method, suited, only_new_objects):
    counts = []
    for _ in range(2):
        maps_of(suited, torch.randn(3, 64, 64), method)
        gc.collect()
        counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert counts[1] <= counts[0]


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize("method", FOR_CNNS)
def test_in_place_and_reused_activations_match_a_plain_twin(method, shapes_data):
    nets = (made_to_suit(method, plain_net(odd, odd), shapes_data, 32) for odd in (False, True))
    plain, odd = (maps_of(net, shapes_data.paths[0], method) for net in nets)
    assert_close(odd, plain)


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize(
    ("method", "name", "arguments"),
    [(method, "mobilenetv3_small_050", {"in_chans": 1}) for method in WITH_HARDSWISH]
    + [(one, "test_vit", {"img_size": (64, 96), "reg_tokens": 4}) for one in FOR_TRANSFORMERS],
)
def test_odd_models_need_no_hint_and_maps_follow_the_class(
    method, name, arguments, shapes_data, tmp_path
):
    size = arguments.get("img_size", (64, 64))
    model = made_to_suit(method, settled(name, **arguments), shapes_data, size)
    x = torch.randn(1, arguments.get("in_chans", 3), *size).expand(2, -1, -1, -1)
    result = xb.attribute(model, x, method, target=[0, 1], **QUICK.get(method, {}))
    assert result.maps.shape == (2, *size) and result.maps.std() > 0
    assert torch.equal(*result.maps) == (method in (*CONTROLS, "rollout"))
    if method in ("gradcam", "debate"):  # drawing depends on the image, and not on the method
        result.plot(tmp_path / "maps.png")


@pytest.mark.parametrize("method", sorted(set(FOR_CNNS) - {*CONTROLS, "concepts", "gradcam"}))
def test_the_planted_patch_is_found(method, debater, planted):
    rows = [row for row in planted.rows("test").tolist() if planted.labels[row] == 1][:4]
    options = {"segments": 30} if method == "lime" else {}
    maps = xb.attribute(debater, [planted.inputs[row] for row in rows], method, **options).maps
    maps = maps.abs() if method in GRADIENTS else maps
    for heat, (left, top, right, bottom) in zip(maps, planted.boxes[rows].int(), strict=True):
        assert heat[top:bottom, left:right].mean() > 3 * heat.clamp(min=0).mean()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("grad_cam", {}, 'Did you mean "gradcam"'),
        ("lime", {"steps": 3}, '"segments" and "samples"'),
        ("deeplift", {"baseline": torch.zeros(3, 8, 8)}, "each input is 3×64×64"),
        ("deeplift", {"baseline": torch.zeros(5, 3, 64, 64)}, "deepshap"),
        ("gradcam", {"target": [0]}, "1 targets for 2"),
        ("gradcam", {"concept": "colour"}, "has concepts"),
        ("debate", {}, "not a debate"),
    ],
)
def test_wrong_uses(method, options, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        xb.attribute(pixel_net(), torch.zeros(2, 3, 64, 64), method, **options)


@pytest.mark.parametrize("method", sorted(set(FOR_CNNS) - set(CONTROLS)))
def test_an_exception_midway_leaves_nothing(method, suited, monkeypatch):
    real, calls = FrozenClassifier.scores, []

    def failing_after_the_first_pass(*given):
        calls.append(1)
        if len(calls) > 1:
            raise ZeroDivisionError
        return real(*given)

    x, before = torch.randn(1, 3, 64, 64), copy.deepcopy(suited)
    expected = maps_of(suited, x, method)
    with monkeypatch.context() as patch, pytest.raises(xb.PluginError, match="ZeroDivision"):
        patch.setattr(FrozenClassifier, "scores", failing_after_the_first_pass)
        patch.setattr(torch.autograd, "grad", lambda *_, **__: 1 / 0)
        maps_of(suited, x, method)
    assert same_weights(suited, before) and torch.is_grad_enabled()
    assert not any(part._forward_hooks or part._backward_hooks for part in suited.modules())
    assert not torch.overrides._get_current_function_mode_stack()
    assert_close(maps_of(suited, x, method), expected)


def corner_reader(name, size, **arguments):
    """Tells whether there is a bright patch. Its attention is even, so evidence keeps its place."""
    x, marked = 0.01 * torch.randn(64, 3, *size), torch.arange(64) % 2
    for image in x[1::2]:
        top, left = (16 * int(torch.randint(side // 16, ())) for side in size)
        image[:, top : top + 16, left : left + 16] += 3
    data = xb.load_tensors(x, marked, marked[:, None], concept_names=["patch"])
    net = timm.create_model(name, img_size=size, **arguments).requires_grad_(False)
    for place, weight in net.named_parameters():
        if place.endswith("qkv.weight"):
            weight[: 2 * len(weight) // 3] = 0
        elif place == "patch_embed.proj.bias":
            weight.normal_(std=3)  # so that LayerNorm does not blow up the background's noise
    model, settings = xb.wrap_with_cem(net, data.concepts, input_size=size), {"cache": False}
    xb.fit(model, data, epochs=8, **settings)
    debater = xb.wrap_with_debate(model, players=("greedy", "greedy"), codebook_size=16)
    xb.fit(debater, data, epochs=2, **settings)
    return model, debater


SMALL_SWIN = {"embed_dim": 16, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize(
    ("name", "size", "arguments"),
    [
        ("test_vit", (64, 64), {"depth": 1, "class_token": False, "global_pool": "avg"}),
        ("test_vit", (64, 64), {"depth": 1, "patch_size": 8}),
        ("test_vit", (64, 96), {"depth": 1, "reg_tokens": 1}),
        ("test_vit", (96, 64), {"depth": 1, "reg_tokens": 4}),
        ("swin_tiny_patch4_window7_224", (64, 96), SMALL_SWIN),
    ],
    ids=["no prefix", "one prefix", "two prefixes", "five prefixes", "swin"],
)
def test_a_bright_corner_lights_that_corner_of_a_transformer(name, size, arguments):
    model, debater = corner_reader(name, size, **arguments)
    x, wrong = 0.01 * torch.randn(2, 3, *size), {}
    x[0, :, :16, -16:] += 3
    x[1, :, -16:, :16] += 3
    for method in sorted(set(FOR_TRANSFORMERS) - {*CONTROLS, *GRADIENTS, "rollout"}):
        maps = maps_of(debater if method == "debate" else model, x, method, target=1, baseline=0)
        quarters = functional.adaptive_avg_pool2d(maps, 2).flatten(1).argmax(1).tolist()
        wrong |= {method: quarters} if quarters != [1, 2] else {}
    assert not wrong, str(wrong)
