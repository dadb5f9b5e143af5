"""A model inside the user's own module, with the output and the input that it really has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from holders import Holder, images, small
from PIL import Image
from timm.models.resnet import BasicBlock, ResNet
from torch import nn
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.models import Backbone, Preprocessing, spatial
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.spatial import _follows_image

MEAN, STD = torch.tensor([0.5, 0.4, 0.3])[:, None, None], torch.tensor(0.2)


def cam(net, x, **options):
    return xb.attribute(net, x, "gradcam", relu=False, **options).maps


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("test_resnet", nn.Softmax(1)),
        ("test_vit", lambda y: {"logits": y}),
        ("swin_tiny_patch4_window7_224", lambda y: y),
    ],
)
def test_held_is_as_bare(name, after):
    net = small(name)
    held, x = Holder(Holder(net), after=after), images(net)
    assert_close(cam(held, x), cam(net, x))
    ours, bare = Backbone(held), Backbone(net)
    assert ours.preprocessing == bare.preprocessing and not ours.task.many_labels
    assert_close(ours(x), bare(x))
    assert_close(ours.logits(x), net(x))


class TwoClasses(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, (1, 1, 1, 1), num_classes=10, channels=(8, 8, 8, 8))
        self.extra = nn.Linear(10, 2)

    def forward(self, x):
        return self.extra(super().forward(x))


def test_a_subclass_is_explained_by_its_own_forward():
    net, x = TwoClasses().eval(), torch.randn(2, 3, 96, 96)
    assert_close(FrozenClassifier.copying(net, 96)(x), net(x))
    weights = (net.extra.weight @ net.fc.weight)[1]
    exact = torch.einsum("c,bchw->bhw", weights, net.forward_features(x)) / 9
    expected = nn.functional.interpolate(exact[:, None], 96, mode="bilinear")[:, 0]
    assert_close(cam(net, x, target=1), expected)
    with pytest.raises(xb.UsageError, match="from 0 to 1"):
        cam(net, x, target=8)


def test_a_hook_of_the_users_counts_as_part_of_the_model():
    net = small()
    net.register_forward_hook(lambda module, inputs, output: -output)
    x = images(net)
    assert_close(Backbone(net).logits(x), net(x))


def test_a_head_of_ones_own_gives_the_embedding():
    encoder = small(num_classes=0)
    net = nn.Sequential(encoder, nn.Linear(96, 7), nn.ReLU(), nn.Linear(7, 3))
    backbone, x = Backbone(net), images(encoder)
    assert_close(backbone(x), net[:3](x))
    assert_close(backbone.last_layer(backbone(x)), net(x))
    assert cam(net, x).shape == (2, 160, 160)


def test_an_encoder_keeps_its_output_as_the_embedding():
    encoder = small(num_classes=0)
    net, x = Holder(encoder, after=nn.functional.normalize), images(encoder)
    assert_close(Backbone(net)(x), net(x))
    with pytest.raises(xb.UsageError, match="no classifier"):
        cam(Holder(encoder), x)


def test_lightning_with_an_unused_teacher():
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = small(), small("test_vit")

        def forward(self, x):
            return self.student(x)

    net = Lit()
    x = images(net.student)
    assert_close(cam(net, x), cam(net.student, x))


def test_lora_is_as_its_merged_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["qkv", "head"], init_lora_weights=False)
    net = small("test_vit")
    x, before = images(net), Backbone(net)
    tuned = peft.get_peft_model(net, config).eval()
    maps, ours = cam(tuned, x), Backbone(tuned)
    assert ours.preprocessing == before.preprocessing and not torch.allclose(ours(x), before(x))
    assert_close(maps, cam(tuned.merge_and_unload(), x), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("before", "top"),
    [
        (lambda x: (x - MEAN) / STD, 1),
        (lambda x: (x / 255 - MEAN) / STD, 255),
        (lambda x: x / 255, 255),
        (lambda x: nn.functional.interpolate(2 * x - 1, 96), 1),
    ],
)
def test_a_model_that_normalises_is_given_plain_pixels(before, top):
    white = Backbone(Holder(small(), before)).preprocessing(Image.new("RGB", (9, 9), "white"))
    assert_close(white, torch.full((3, 160, 160), float(top)))


def test_a_model_that_makes_three_channels_of_one():
    net = Holder(small(), lambda x: x.repeat(1, 3, 1, 1))
    assert xb.attribute(net, Image.new("RGB", (9, 9)), "gradcam", relu=False).maps.shape[1] == 160


class Twice(Holder):
    def forward(self, x):
        return super().forward(x) + super().forward(x.flip(3))


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = small(), small()

    def forward(self, x):
        return self.first(x) + self.second(x)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = small(num_classes=0), nn.Linear(96, 3)

    def forward(self, x):
        with torch.no_grad():
            features = self.encoder(x)
        return self.head(features)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Holder(small(), lambda x: x.flip(3)), "crops, flips or moves"),
        (lambda: Holder(small(), lambda x: x.mT), "crops, flips or moves"),
        (lambda: Holder(small(), lambda x: x[..., 16:-16, 16:-16]), "crops, flips or moves"),
        (lambda: Twice(small()), "one several times"),
        (Both, "several image models"),
        (Frozen, r"torch\.no_grad"),
    ],
)
def test_a_map_that_would_be_wrong_is_refused_with_its_cause(make, cause):
    net, x = make(), torch.randn(1, 3, 160, 160)
    with pytest.raises(xb.XBottleneckError, match=cause) as caught:
        cam(net, x)
    assert not isinstance(caught.value, xb.PluginError)
    assert_close(Backbone(net).logits(x), net(x))


def test_two_outputs_that_could_each_be_the_logits():
    with pytest.raises(xb.UsageError, match="returns the logits"):
        Backbone(Holder(small(), after=lambda y: (y, y * 2)))


def test_only_a_tensor_that_follows_the_image_is_a_map():
    x = torch.randn(1, 3, 32, 32, requires_grad=True)
    features = nn.Conv2d(3, 16, 4, 4)(x)
    tokens = features.flatten(2).mT
    attention = (tokens @ tokens.mT).softmax(-1)[:, None]
    assert _follows_image(features, x)
    assert not any(_follows_image(wrong, x) for wrong in (attention, features.mT, features.flip(2)))


@pytest.mark.parametrize(
    "after",
    [nn.Sigmoid(), lambda y: y.sigmoid().squeeze(), lambda y: 1 - (-y).sigmoid()],
)
def test_one_probability_is_read_as_its_logit(after):
    net = small(num_classes=1)
    nn.init.constant_(net.fc.bias, -3.5)
    x, classifier = images(net), FrozenClassifier.copying(Holder(net, after=after))
    assert_close(classifier.logits(x).softmax(1)[:, 1:], net(x).sigmoid())
    assert_close(cam(Holder(net, after=after), x), -cam(net, x, target=1), atol=1e-5, rtol=1e-3)


def test_a_probability_that_rounds_to_one_keeps_its_logit():
    net = small(num_classes=3)
    nn.init.constant_(net.fc.bias, 40)
    backbone, x = Backbone(nn.Sequential(net, nn.Sigmoid())), images(net)
    assert backbone.task.many_labels
    assert_close(backbone.logits(x), net(x))


def test_declaring_what_cannot_be_seen():
    net = small(num_classes=2)
    hidden, x = Holder(net, after=lambda y: 1 / (1 + (-y).exp())), images(net)
    said = xb.declare(hidden, output="probabilities", classes=["rust", "mould"], input_size=160)
    classifier = FrozenClassifier.copying(xb.declare(said, preprocessing={"crop_pct": 1.0}))
    assert_close(said(x), hidden(x))
    assert_close(classifier(x), net(x))
    assert classifier.task.many_labels and classifier.names == ["rust", "mould"]
    assert classifier.backbone.preprocessing.crop_pct == 1.0
    assert FrozenClassifier.copying(xb.declare(net, many_labels=True)).task.many_labels


def test_declarations_that_cannot_be_true():
    net = small()
    nn.init.constant_(net.fc.bias, -2)
    with pytest.raises(xb.UsageError, match="gives values from -"):
        Backbone(xb.declare(net, output="probabilities"))
    with pytest.raises(xb.UsageError, match="2 classes were declared, but the model has 4"):
        cam(xb.declare(net, classes=["a", "b"]), images(net))


@pytest.mark.parametrize(
    "config",
    [
        {"label_names": {"1": "dog", "0": "cat"}},
        {"label_names": ["n01", "n02"], "label_descriptions": {"n02": "dog", "n01": "cat"}},
    ],
)
def test_timms_label_names(config):
    net = small(num_classes=2)
    net.pretrained_cfg = net.pretrained_cfg | config
    for model in (net, Holder(net, after=lambda y: y / 2)):
        assert FrozenClassifier.copying(model).names == ["cat", "dog"]
    assert FrozenClassifier.copying(Holder(net, after=lambda y: y.flip(1))).names == []


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("original", [(50, 50), (91, 37), (40, 43)])
def test_a_crop_larger_than_the_image_is_padded_as_timm_does(mode, original):
    settings = {"input_size": (3, 32, 32), "crop_pct": 1.15, "crop_mode": mode}
    pixels = np.random.default_rng(0).integers(0, 256, (*original, 3), dtype=np.uint8)
    theirs = timm.data.create_transform(**settings, interpolation="bicubic")
    assert_close(
        Preprocessing(**settings)(Image.fromarray(pixels)), theirs(Image.fromarray(pixels))
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_maps_from_four_threads_are_the_serial_ones(name):
    net = small(name)
    classifier, inputs = FrozenClassifier.copying(Holder(net)), images(net, 24).split(1)

    def maps(x):
        return classifier.map_and_gradient(x, torch.tensor([1]))

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(maps, inputs)), list(map(maps, inputs)))


def test_attention_is_not_taken_for_a_map_where_the_grid_is_small():
    backbone = xb.wrap_classifier(small("test_vit", img_size=32)).backbone
    assert backbone.feature_map(torch.randn(1, 3, 32, 32)).shape == (1, 64, 2, 2)


def test_the_map_is_read_after_its_activation(monkeypatch):
    """A rectified map can narrowly fail the check that the layer before it passes."""
    monkeypatch.setattr(spatial, "_follows_image", lambda features, x: bool((features < 0).any()))
    layers = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    backbone = xb.wrap_classifier(nn.Sequential(*layers), input_size=16).backbone
    assert backbone.require_tap(torch.zeros(1, 3, 16, 16)).module == "1"
