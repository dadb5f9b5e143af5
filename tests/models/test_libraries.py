"""torchvision's and transformers' classifiers, as they come."""

import json
from pathlib import Path

import family_checks
import numpy as np
import pytest
import torch
import torchvision.models as tv
import transformers as hf
from holders import Holder
from library_models import MODELS, STAGES, aim_at_patch, last_linear
from PIL import Image
from torch import nn
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.models import Backbone
from xbottleneck.models.classifier import FrozenClassifier

GRIDS = {"ViT": (6, 6), "Swin": (7, 7), "ResNet": (7, 7), "ConvNeXt": (7, 7)}
PHOTO = Image.fromarray(
    np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
).resize((400, 300))


def logits(net, x):
    output = net(x)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("name", MODELS)
def test_a_planted_patch_lights_its_corner(name):
    net = MODELS[name]().eval()
    x, backbone = aim_at_patch(net), Backbone(net)
    assert backbone.width == last_linear(net).in_features
    assert backbone.feature_map(x[:1]).shape[2:] == GRIDS[name.split()[1]]
    assert_close(backbone.logits(x[:1]), logits(net, x[:1]))

    # Under a class token, Grad-CAM's sign is a matter of chance.
    for method, options in [("libragrad", {})] + [("gradcam", {"relu": False})] * (
        "ViT" not in name
    ):
        maps = xb.attribute(net, x, method, target=0, **options).maps
        assert list(map(family_checks.brightest_quarter, maps)) == [(0, 1), (1, 0)]
    assert_close(xb.attribute(Holder(net), x, method, target=0, **options).maps, maps)
    assert family_checks.lights_a_patch(net)


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("torchvision ResNet", lambda net, x: nn.Sequential(*list(net.children())[:-2])(x)),
        ("torchvision Swin", lambda net, x: net.norm(net.features(x)).permute(0, 3, 1, 2)),
        ("transformers ResNet", lambda net, x: net.resnet(x).last_hidden_state),
        ("transformers Swin", lambda net, x: net.swin(x).last_hidden_state.mT.unflatten(2, (7, 7))),
    ],
)
def test_gradcam_is_the_class_activation_map(name, features):
    net, x = MODELS[name]().eval(), torch.randn(1, 3, 224, 224)
    exact = torch.einsum("c,bchw->bhw", last_linear(net).weight[2], features(net, x)) / 49
    expected = nn.functional.interpolate(exact[None], 224, mode="bilinear")[0]
    assert_close(xb.attribute(net, x, "gradcam", target=2, relu=False).maps, expected)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_torchvisions_preprocessing_and_names(name):
    classifier, weights = FrozenClassifier.copying(tv.get_model(name)), tv.get_model_weights(name)
    assert_close(classifier.backbone.preprocessing(PHOTO), weights.DEFAULT.transforms()(PHOTO))
    assert classifier.names[:3] == weights.DEFAULT.meta["categories"][:3]


def downloaded(folder, processor, **config):
    """As `from_pretrained` gives it, with a processor beside its weights."""
    names = {0: "rust", 1: "mould"}
    config = hf.ResNetConfig(**STAGES | {"num_labels": 2}, id2label=names, **config)
    hf.ResNetForImageClassification(config).save_pretrained(folder)
    if processor is not None:
        processor.save_pretrained(folder)
    return hf.AutoModelForImageClassification.from_pretrained(folder)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.ViTImageProcessor(size={"height": 64, "width": 96}, image_mean=[0.1, 0.2, 0.3]),
        lambda: hf.ViTImageProcessor(do_rescale=False, do_normalize=False),
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 112}),
        lambda: hf.ConvNextImageProcessor(),
        lambda: hf.BitImageProcessor(size={"shortest_edge": 232}),
        lambda: hf.DeiTImageProcessor(),
    ],
)
def test_the_processors_settings_and_the_label_names(make, tmp_path):
    classifier = FrozenClassifier.copying(Holder(downloaded(tmp_path, make())))
    theirs = make()(PHOTO, return_tensors="pt").pixel_values[0].float()
    assert torch.equal(classifier.backbone.preprocessing(PHOTO), theirs)
    assert classifier.names == ["rust", "mould"] and not classifier.task.many_labels


def test_a_processor_that_cannot_be_loaded(tmp_path):
    net = downloaded(tmp_path, None)
    with pytest.warns(xb.XBottleneckWarning, match="cannot be loaded"):
        assert Backbone(net).origins["mean"] == "assumed"
    assert Backbone(xb.declare(net, preprocessing={"mean": 0.25})).preprocessing.mean[0] == 0.25


def test_a_damaged_processor_is_not_replaced_by_a_guess(tmp_path):
    processor = hf.ViTImageProcessor()
    net = downloaded(tmp_path, processor)
    (Path(net.name_or_path) / "preprocessor_config.json").write_text('{"image_mean": [0.5,')
    with pytest.raises(xb.UsageError, match="processor of .* cannot be loaded"):
        Backbone(net)
    assert Backbone(xb.declare(net, preprocessing=processor)).preprocessing(PHOTO).min() >= -1


def test_a_processor_is_changed_only_if_plain_values_do_as_it_does(tmp_path):
    net = downloaded(tmp_path / "plain", hf.ViTImageProcessor())
    theirs = hf.ViTImageProcessor(size={"height": 64, "width": 64})(PHOTO, return_tensors="pt")
    assert_close(Backbone(net, 64).preprocessing(PHOTO), theirs.pixel_values[0], atol=0.02, rtol=0)
    flipping = Backbone(downloaded(tmp_path / "flipping", hf.MobileViTImageProcessor()), 64)
    assert flipping.preprocessing.channel_order == "bgr"
    with pytest.raises(xb.UsageError, match="does more than resize"):
        Backbone(downloaded(tmp_path / "as large", hf.ViTImageProcessor(do_resize=False)), 64)


def test_many_labels_in_the_config(tmp_path):
    net = downloaded(tmp_path, hf.ViTImageProcessor(), problem_type="multi_label_classification")
    assert Backbone(net).task.many_labels


@pytest.mark.parametrize(
    "make", [lambda: tv.shufflenet_v2_x0_5(num_classes=3), MODELS["transformers ViT"]]
)
def test_it_saves_and_loads_by_name(make, shapes_data, tmp_path):
    model = xb.wrap_with_cem(make(), shapes_data.concepts, input_size=96)
    xb.fit(model, shapes_data, epochs=1)
    loaded, image = xb.load(xb.save(model, tmp_path / "model")), shapes_data.paths[0]
    assert_close(loaded.predict(image).logits, model.predict(image).logits)


def test_a_saved_config_cannot_ask_for_code(tmp_path):
    folder = xb.save(xb.wrap_classifier(MODELS["transformers ViT"]()), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["backbone"]["arguments"] |= {
        "attn_implementation": "no such kernel",
        "_name_or_path": ".",
    }
    (folder / "config.json").write_text(json.dumps(config | {"config_sha256": "edited"}))
    built = xb.load(folder).backbone.net.config
    assert built._attn_implementation == "sdpa" and not built.name_or_path


def test_it_exports(shapes_data, tmp_path):
    model = xb.wrap_classifier(Holder(MODELS["transformers ResNet"]()), input_size=32)
    xb.fit(model, shapes_data, epochs=1)
    assert xb.export(model, tmp_path / "model.onnx").stat().st_size > 10_000
