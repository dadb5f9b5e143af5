import family_checks
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from toys import pixel_net, same_weights, vector_data

import xbottleneck as xb
from xbottleneck.models import Backbone, Preprocessing

OBLONG = {"img_size": (96, 160)}
LAYOUTS = {
    "channels first": ("test_resnet", {}, None),
    "channels first, oblong": ("test_resnet", {}, (128, 224)),
    "pooled width is not num_features": ("mobilenetv3_small_050", {}, None),
    "reused in-place ReLU": ("dla46x_c", {}, 128),
    "channels last": ("test_mambaout", {}, None),
    "swin": ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1), "embed_dim": 24}, None),
    "class token": ("test_vit", {}, None),
    "no prefix token": ("test_vit", {"class_token": False, "global_pool": "avg"}, None),
    "five prefix tokens, oblong": ("test_vit", {"reg_tokens": 4, **OBLONG}, None),
    "another patch size": ("test_vit", {"patch_size": 8, "img_size": 64}, None),
    "two prefix tokens": ("deit_tiny_distilled_patch16_224", {"depth": 2}, None),
    "no final patch tokens": ("pit_ti_224", {"depth": [1, 1, 1]}, None),
    "list of branches": ("crossvit_tiny_240", {"depth": [[1, 1, 0]] * 3}, None),
    "greyscale": ("test_resnet", {"in_chans": 1}, None),
}


@pytest.mark.parametrize(("name", "arguments", "size"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_finds_a_planted_patch(name, arguments, size):
    net = family_checks.random_model(name, **arguments)
    family_checks.check(net, size)
    assert family_checks.lights_a_patch(net, size)


def test_hidden_states_are_not_taken_for_tokens():
    family_checks.check(family_checks.random_model("efficientvim_m1"))


def test_a_plain_convolutional_module_has_maps_too():
    layers = [
        nn.Conv2d(3, 8, 5, 4, 2),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]
    family_checks.check(nn.Sequential(*layers), 64)
    assert family_checks.lights_a_patch(nn.Sequential(*layers), 64)


@pytest.mark.parametrize("spoil", [lambda m: m.mT, lambda m: m.flip(2), lambda m: m.flip(3)])
def test_the_orientation_check_catches_a_wrong_map(spoil, monkeypatch):
    right = Backbone.feature_map
    monkeypatch.setattr(Backbone, "feature_map", lambda self, x: spoil(right(self, x)))
    with pytest.raises(AssertionError, match="corners depend"):
        family_checks.check(pixel_net())


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "mobilenetv3_small_050"])
def test_embedding_and_logits_are_timms_own(name):
    net = timm.create_model(name).eval()
    backbone = Backbone(net)
    x = torch.randn(2, *backbone.input_shape)
    assert backbone.width == net.head_hidden_size
    assert_close(backbone.logits(x), net(x))
    net.reset_classifier(0)
    assert_close(backbone(x), net(x))


def test_a_small_input_uses_the_last_stage_with_a_grid():
    backbone = Backbone(pixel_net(), 32)
    assert backbone.feature_map(torch.randn(3, 3, 32, 32)).shape[2:] == (4, 4)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 41)])
@pytest.mark.parametrize("original", [(50, 50), (91, 37), (20, 63)])
def test_preprocessing_equals_timms(mode, size, original):
    settings = {
        "input_size": (3, *size),
        "crop_pct": 0.875,
        "crop_mode": mode,
        "interpolation": "bicubic",
    }
    image = Image.fromarray(
        np.random.default_rng(0).integers(0, 256, (*original, 3), dtype=np.uint8)
    )
    assert_close(Preprocessing(**settings)(image), timm.data.create_transform(**settings)(image))


def test_crop_box_by_hand():
    # The short side goes from 200 to 100, and the central 50 of that is 100 original pixels.
    assert Preprocessing((3, 50, 50), crop_pct=0.5).crop_box((400, 200)) == (150, 50, 250, 150)


def test_a_thin_strip_is_not_enlarged_whole():
    assert Preprocessing((3, 224, 224))(Image.new("RGB", (1, 200_000))).shape == (3, 224, 224)


def test_the_callers_model_is_untouched_by_fine_tuning(shapes_data):
    net = pixel_net()
    net.conv1.requires_grad_(False)
    twin = pixel_net()
    twin.load_state_dict(net.state_dict())
    flags = [weight.requires_grad for weight in net.parameters()]
    model = xb.wrap_with_cem(net, shapes_data.concepts, input_size=32)
    xb.fit(model, shapes_data, finetune=True, epochs=1)
    model.explain(shapes_data.paths[0])
    assert same_weights(net, twin) and net.training
    assert flags == [weight.requires_grad for weight in net.parameters()]
    assert not same_weights(model.double().float().backbone.net, twin)


def test_a_frozen_backbone_does_not_drift_in_training_mode():
    net = pixel_net()
    model = xb.wrap_with_cem(net, 2).train()
    model(torch.randn(4, 3, 32, 32))
    assert same_weights(model.backbone.net, net)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "resnet18", "timm.create_model"),
        (lambda: timm.create_model("test_resnet", features_only=True), "features_only"),
        (lambda: timm.create_model("test_resnet", global_pool="", num_classes=0), "with pooling"),
        (lambda: nn.Conv2d(3, 4, 3), "nn.Flatten"),
    ],
)
def test_unusable_models(make, message):
    with pytest.raises(xb.UsageError, match=message):
        xb.wrap_with_cem(make(), 2)


def test_a_size_that_the_model_was_not_built_for():
    with pytest.raises(xb.UsageError, match="3×64×64.*img_size"):
        xb.wrap_with_cem(timm.create_model("test_vit", dynamic_img_size=False), 2, input_size=64)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 160, 160), r"x\[None\]"),
        (torch.zeros(2, 160, 160, 3), "permute"),
        (torch.zeros(2, 3, 64, 64), "expects batch×3×160×160"),
        (torch.zeros(0, 3, 160, 160), "one input or more"),
        (torch.zeros(2, 3, 160, 160, dtype=torch.uint8), "already preprocessed"),
        ("cell.jpg", "model.predict"),
    ],
)
def test_wrong_inputs(x, message):
    with pytest.raises(xb.DataError, match=message):
        xb.wrap_with_cem(timm.create_model("test_vit", dynamic_img_size=False), 2)(x)


def test_data_that_does_not_fit_the_backbone_stops_before_training():
    with pytest.raises(xb.DataError, match="expects batch×7"):
        xb.fit(xb.wrap_classifier(nn.Linear(7, 3)), vector_data())
