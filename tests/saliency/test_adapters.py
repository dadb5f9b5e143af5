"""Captum's methods and rollout, against the same work by hand; and the reuse of a model's copy."""

import copy
from concurrent.futures import ThreadPoolExecutor

import captum.attr
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from toys import same_weights

import xbottleneck as xb
from xbottleneck.base.seeding import seeded
from xbottleneck.saliency.perturbing import superpixels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
MODELS = {"test_resnet": {}, "test_convnext": {}, "test_vit": {"img_size": 64}}


def created(name):
    return timm.create_model(name, num_classes=5, **MODELS[name]).eval()


def assert_same(ours, theirs, tolerance=1e-3):
    assert theirs.std() > 0
    assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.detach().abs().max()))


@pytest.mark.parametrize("model", MODELS)
def test_each_equals_captum_called_by_hand(model):
    net, x, seeds = created(model), torch.randn(1, 3, 64, 64), []

    def ours(name, **options):
        return xb.attribute(net, x, name, target=2, **options)

    with xb.register("explainers", "seeds", lambda r: seeds.extend(r.seeds) or r.x[:, 0]):
        ours("seeds")
    assert_same(ours("saliency").values, captum.attr.Saliency(net).attribute(x, 2))
    assert_same(ours("input_x_gradient").values, captum.attr.InputXGradient(net).attribute(x, 2))
    theirs = captum.attr.Occlusion(net).attribute(x, (3, 32, 32), (3, 16, 16), target=2)
    assert_same(ours("occlusion", window=0.5).maps, theirs[:, 0])
    with seeded(seeds[0]):
        tunnel, spread = captum.attr.NoiseTunnel(captum.attr.Saliency(net)), x.max() - x.min()
        theirs = tunnel.attribute(x, nt_samples=4, stdevs=0.15 * float(spread), target=2)
    assert_same(ours("smoothgrad", samples=4).values, theirs)
    x = nn.functional.interpolate(x[..., :4, :4], 64)
    with xb.register("explainers", "seeds", lambda r: seeds.extend(r.seeds) or r.x[:, 0]):
        ours("seeds")
    with seeded(seeds[1]):
        parts = superpixels(x[0], 9)[None, None]
        theirs = captum.attr.KernelShap(net).attribute(x, 0, 2, feature_mask=parts, n_samples=30)
    assert_same(ours("kernelshap", segments=9, samples=30).maps, theirs[:, 0], 0.01)


def test_guided_backpropagation_needs_relus():
    net, x = created("test_resnet"), torch.randn(2, 3, 64, 64)
    ours = xb.attribute(net, x, "guided_backprop", target=1).values
    for part in net.modules():
        part.inplace = False
    assert_same(ours, captum.attr.GuidedBackprop(net).attribute(x, 1))
    for name in ("test_convnext", "test_vit"):
        with pytest.raises(xb.NotApplicable, match="defined for nn.ReLU"):
            xb.attribute(created(name), x, "guided_backprop")


def test_rollout_equals_the_product_of_the_attention_matrices():
    net, x, product = created("test_vit"), torch.randn(2, 3, 64, 64), [torch.eye(17)]
    for block in net.blocks:
        block.attn.qkv.weight.data *= 10
    ours = xb.attribute(net, x, "rollout").maps
    for block in net.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(
            lambda _, __, weights: product.append((weights.mean(1) + product[0]) / 2 @ product[-1])
        )
    net(x)
    grid = product[-1][:, 0, 1:].view(2, 1, 4, 4)
    assert_same(ours, nn.functional.interpolate(grid, 64, mode="bilinear")[:, 0])
    for name in ("test_resnet", "test_convnext"):
        with pytest.raises(xb.NotApplicable, match="no attention"):
            xb.attribute(created(name), x, "rollout")


def test_a_chosen_layer_equals_captums_grad_cam_there():
    net, x = created("test_resnet"), torch.randn(2, 3, 64, 64)
    theirs = captum.attr.LayerGradCam(net, net.layer2).attribute(x, 1)
    for layer in ("layer2", net.layer2):
        ours = xb.attribute(net, x, "gradcam", target=1, layer=layer, relu=False).maps
        assert_same(ours, nn.functional.interpolate(theirs, 64, mode="bilinear")[:, 0])
    with pytest.raises(xb.UsageError, match="reads no single layer"):
        xb.attribute(net, x, "saliency", layer="layer2")
    with pytest.raises(xb.UsageError, match='no layer "layer22"'):
        xb.attribute(net, x, "gradcam", layer="layer22")


@pytest.mark.parametrize("method", ["gradcam", "smoothgrad"])
def test_a_later_call_sees_every_change_to_the_model(method):
    net, x = created("test_resnet"), torch.randn(1, 3, 64, 64)
    options = {"relu": False} if method == "gradcam" else {"samples": 2}
    changes = [
        lambda: net.conv1[0].weight.data.normal_(),
        lambda: net.load_state_dict(created("test_resnet").state_dict()),
        lambda: setattr(net, "fc", nn.Linear(net.fc.in_features, 3)),
        lambda: setattr(net.conv1[0], "padding", (0, 0)),
        lambda: net.layer1.register_forward_hook(lambda _, __, output: output.square()),
    ]
    for change in changes:
        before = xb.attribute(net, x, method, target=0, **options).maps
        change()
        after = xb.attribute(net, x, method, target=0, **options).maps
        assert not torch.allclose(before, after)
        assert_same(after, xb.attribute(copy.deepcopy(net), x, method, target=0, **options).maps)


def test_threads_and_a_careless_plugin_leave_a_training_model_as_it_was():
    net, x = created("test_resnet").train(), torch.randn(8, 1, 3, 64, 64)
    original = copy.deepcopy(net)

    def careless(request):
        for weight in request.score.parameters():
            weight.data.zero_()
        return request.x[:, 0]

    def explain(one):
        return xb.attribute(net, one, "gradcam", relu=False).maps

    alone = list(map(explain, x))
    with xb.register("explainers", "careless", careless):
        xb.attribute(net, x[0], "careless")
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(explain, x)), alone)
    assert same_weights(net, original) and all(part.training for part in net.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in net.parameters())


@pytest.mark.parametrize("channels", [1, 3])
def test_a_fine_texture_still_has_superpixels(channels):
    assert len(superpixels(torch.randn(channels, 64, 64), 40).unique()) > 10
