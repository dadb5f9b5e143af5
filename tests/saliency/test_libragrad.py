"""LibraGrad: against gradients held by hand, its sum rule on every source, and its warnings."""

import warnings

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.models.balanced import Balanced
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.libragrad import default_explainer, find_layouts

SMALL_SWIN = {"embed_dim": 16, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4}


def gradient(function, x):
    x = x.clone().requires_grad_()
    with Balanced():
        y = function(x)
    assert_close(y, function(x.detach()), rtol=0, atol=0)
    return torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).float())[0]


def attention(x):
    return functional.scaled_dot_product_attention(x[None], x[None], x[None])[0]


def by_hand(x):
    return (x @ x.T / 2).softmax(-1).detach() @ x


RULES = {
    "silu": (functional.silu, lambda x: x * x.sigmoid().detach()),
    "silu in place": (lambda x: nn.SiLU(True)(x * 1), lambda x: x * x.sigmoid().detach()),
    "a written gate": (lambda x: x * (2 * x).sigmoid(), lambda x: x * (2 * x).sigmoid().detach()),
    "a sigmoid alone": (torch.sigmoid, torch.sigmoid),
    "gelu": (functional.gelu, lambda x: x * torch.special.ndtr(x).detach()),
    "two branches": (lambda x: x[0] * x[1], lambda x: x[0] * x[1] / 2),
    "a weight": (lambda x: x * nn.Parameter(torch.tensor(3.0)), lambda x: 3 * x),
    "fused attention": (attention, by_hand),
    "written attention": (lambda x: (x @ x.T / 2).softmax(-1) @ x, by_hand),
    "layer norm": (
        lambda x: functional.layer_norm(x, (4,), eps=0),
        lambda x: (x - x.mean(1, True)) / x.std(1, False, True).detach(),
    ),
}


@pytest.mark.parametrize(("function", "held"), RULES.values(), ids=RULES)
def test_the_values_stay_and_the_gradient_is_that_of_holding_by_hand(function, held):
    x = torch.randn(3, 4, requires_grad=True)
    y = held(x)
    expected = torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).float())[0]
    assert_close(gradient(function, x.detach()), expected, rtol=1e-4, atol=1e-4)


def vit(**arguments):
    return timm.create_model("test_vit", img_size=64, depth=2, num_classes=4, **arguments)


def unfused(net):
    for part in net.modules():
        part.fused_attn = False
    return net


def hugging(kind, **arguments):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(image_size=64, num_labels=4, **arguments)
    return getattr(transformers, f"{kind}ForImageClassification")(config)


class Held(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.out = vit(), nn.Sequential(nn.Tanh(), nn.Linear(4, 3), nn.Softmax(1))

    def forward(self, x):
        return self.out(self.body(x))


TOKENS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
MODELS = {
    "vit": vit,
    "unfused": lambda: unfused(vit(qk_norm=True, init_values=1.0, reg_tokens=2)),
    "swiglu": lambda: vit(mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU),
    "swin": lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=64, **SMALL_SWIN),
    "convnext": lambda: timm.create_model("test_convnext", use_grn=True),
    "efficientnet": lambda: timm.create_model("test_efficientnet"),
    "held": Held,
    "torchvision vit": lambda: torchvision.models.VisionTransformer(64, 8, 2, 2, 32, 32),
    "torchvision swin": lambda: torchvision.models.SwinTransformer([4, 4], 16, [2], [2], [4, 4]),
    "transformers vit": lambda: hugging("ViT", intermediate_size=32, **TOKENS),
    "transformers dinov2": lambda: hugging("Dinov2", use_swiglu_ffn=True, **TOKENS),
    "transformers swin": lambda: hugging("Swin", **SMALL_SWIN),
}


def busy(net):
    """No bias is zero and no branch is switched off, so that a missing rule shows."""
    for name, weight in net.state_dict().items():
        if weight.is_floating_point() and not name.endswith(("running_var", "attn_mask")):
            weight += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.1)
    return net.eval()


@pytest.mark.parametrize("name", MODELS)
def test_it_sums_to_the_logit_and_needs_no_warning(name):
    net, x = busy(MODELS[name]()), torch.randn(2, 3, 64, 64)
    with warnings.catch_warnings(action="error", category=xb.XBottleneckWarning):
        result = xb.attribute(net, x, "libragrad")
    assert result.completeness_error.max() < 1e-3 and result.maps.std() > 0
    has_attention = name not in ("convnext", "efficientnet")
    default = default_explainer(FrozenClassifier.copying(net, x.shape[1:]), x)
    assert default == ("libragrad" if has_attention else "gradcam")


def test_without_biases_the_input_alone_holds_the_logit():
    net, x = busy(vit(class_token=False, global_pool="avg")), torch.randn(1, 3, 64, 64)
    for name, weight in net.state_dict().items():
        weight *= not name.endswith(("bias", "pos_embed"))
    with Balanced():
        logit = net(x.requires_grad_())[0, 0]
    assert_close((torch.autograd.grad(logit, x)[0] * x).sum(), logit, rtol=1e-3, atol=0)
    assert_close(xb.attribute(net, x, "libragrad", target=0).maps.sum(), logit, rtol=0.01, atol=0)


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


def test_a_call_with_no_rule_is_named():
    with pytest.warns(xb.XBottleneckWarning) as caught:
        xb.attribute(busy(vit(act_layer=Sine)), torch.randn(2, 3, 64, 64), "libragrad")
    assert 'no rule for "sin",' in str(caught[0].message)
    assert "do not sum" in str(caught[1].message)


def test_only_tensors_whose_places_follow_the_image_are_maps():
    x = torch.randn(1, 3, 32, 48, requires_grad=True)
    patches = functional.conv2d(x, torch.randn(8, 3, 4, 4), stride=4)  # 1×8×8×12
    tokens = functional.pad(patches.flatten(2).mT, (0, 0, 2, 0))
    windows = patches.view(1, 8, 2, 4, 3, 4).permute(0, 2, 4, 3, 5, 1).reshape(1, 96, 8)
    last = patches.permute(0, 2, 3, 1)
    found = find_layouts(x, [patches, tokens, windows, last, patches[:, :5].flip(3)])
    expected = {patches.shape: "NCHW", tokens.shape: "NLC", last.shape: "NHWC"}
    assert {shape: tap.layout for shape, tap in found.items()} == expected
    assert {tap.grid for tap in found.values()} == {(8, 12)}


def test_a_model_that_flips_its_image_is_mapped_where_the_pixels_are():
    class Flipping(Held):
        def forward(self, x):
            return self.body(x.flip(3))

    x = torch.zeros(1, 3, 64, 64)
    x[..., :16, :16] = 3
    heat = xb.attribute(busy(Flipping()), x, "libragrad").maps[0].abs()
    assert heat[:32, :32].sum() > 0.99 * heat.sum() > 0
