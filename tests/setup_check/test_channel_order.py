"""Models that were trained on OpenCV's BGR. The user's own pipeline is the independent answer."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.testing import assert_close
from torchvision import transforms as tv
from torchvision.datasets import ImageFolder
from users import our_logits, own_logits, tensors, trained_on

import xbottleneck as xb
from xbottleneck.api.running import checked_model
from xbottleneck.cli.classifiers import ModelOptions, classifier
from xbottleneck.data.pictures import as_picture
from xbottleneck.models import Backbone, Preprocessing

SIDE = 16
NORMALISE = tv.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
RGB = tv.Compose([tv.ToTensor(), NORMALISE])
BGR = tv.Compose([tv.ToTensor(), lambda rgb: rgb.flip(0), NORMALISE])
# Swapping red and blue turns each berry into the other, so renaming them fits the labels as well.
BERRIES = {"blueberry": (60, 70, 200), "gooseberry": (85, 180, 85), "raspberry": (200, 70, 60)}
# Here it turns brick into a colour that is no class's.
TILES = {"brick": (190, 70, 50), "plum": (150, 40, 160), "snow": (240, 240, 240)}


def write_discs(folder, colours):
    random = np.random.default_rng(0)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for at in range(16):
            image = Image.fromarray(random.normal(125, 14, (SIDE, SIDE, 3)).astype(np.uint8))
            x, y = random.integers(0, 5, 2).tolist()
            ImageDraw.Draw(image).ellipse([x, y, x + 11, y + 11], fill=colour)
            image.save(folder / name / f"{at}.png")
    return folder


def trained(folder, transform, norm=nn.BatchNorm2d):
    def make():
        body = nn.Conv2d(3, 16, 3, 2), norm(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(16, 3))

    return trained_on(folder, transform, net=make)


def checked(net, folder, **said):
    declared = xb.declare(net, input_size=SIDE, **said)
    return checked_model(declared, xb.load_images(folder), "cpu", False)[0]


@pytest.fixture(scope="module")
def berries(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("berries"), BERRIES)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("tiles"), TILES)


@pytest.mark.parametrize("transform", [BGR, RGB], ids=["bgr", "rgb"])
def test_batch_norm_shows_the_channel_order(transform, tiles):
    model = checked(net := trained(tiles, transform), tiles)
    assert_close(our_logits(model, tiles), own_logits(net, tiles, transform), atol=1e-4, rtol=0)
    assert ("channel order bgr (found)" in str(model.setup)) == (transform is BGR)


def test_without_batch_norm_it_is_asked_for(tiles):
    with pytest.raises(xb.SetupError, match="(?s)bgr order, its accuracy is 100%.*--channel-order"):
        checked(trained(tiles, BGR, nn.Identity), tiles)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
@pytest.mark.parametrize("said", [{}, {"preprocessing": RGB}], ids=["nothing", "transform"])
def test_classes_are_not_renamed_to_make_up_for_the_channels(norm, said, berries):
    net = trained(berries, BGR, norm)
    if norm is nn.BatchNorm2d and not said:
        model = checked(net, berries)
        assert model.classes == list(BERRIES) and "bgr (found)" in str(model.setup)
    else:
        with pytest.raises(xb.SetupError, match='(?s)named "raspberry".*named "blueberry"'):
            checked(net, berries, **said)
    model = checked(net, berries, preprocessing={"channel_order": "bgr"})
    assert model.classes == list(BERRIES)
    assert_close(our_logits(model, berries), own_logits(net, berries, BGR), atol=1e-4, rtol=0)


def test_an_rgb_model_of_such_classes_is_left_alone(berries):
    model = checked(trained(berries, RGB, nn.Identity), berries)
    assert model.classes == list(BERRIES) and "channel order" not in str(model.setup)


@pytest.mark.parametrize("said", [{"channel_order": "rgb"}, RGB], ids=["dict", "transform"])
def test_a_wrongly_declared_order_is_refused(said, tiles):
    with pytest.raises(xb.SetupError, match="As declared.*--channel-order bgr"):
        checked(trained(tiles, BGR), tiles, preprocessing=said)


@pytest.mark.parametrize("said", [{"channel_order": "bgr"}, BGR], ids=["dict", "transform"])
def test_the_order_is_saved_and_pictures_keep_their_colours(said, tiles, tmp_path):
    net, file = trained(tiles, BGR), tiles / "brick" / "0.png"
    if said is BGR:
        said = tv.Compose([tv.Resize((SIDE, SIDE)), BGR])
    model = xb.wrap_classifier(xb.declare(net, input_size=SIDE, preprocessing=said))
    with pytest.warns(xb.XBottleneckWarning, match="backbone"):
        loaded = xb.load(xb.save(model, tmp_path / "model"), backbone=net)
    assert "channel order bgr (declared)" in str(loaded.setup)
    assert_close(our_logits(loaded, tiles), own_logits(net, tiles, BGR), atol=1e-4, rtol=0)
    shown = as_picture(loaded.backbone, BGR(Image.open(file)), from_pixels=True)
    assert np.array_equal(shown, Image.open(file))


def test_the_order_is_in_the_metadata_of_an_export(tiles, tmp_path):
    said = {"input_size": SIDE, "preprocessing": {"channel_order": "bgr"}}
    xb.fit(model := xb.wrap_classifier(xb.declare(trained(tiles, BGR), **said)), tiles, epochs=1)
    xb.export(model, tmp_path / "model.onnx")
    about = {one.key: one.value for one in onnx.load(tmp_path / "model.onnx").metadata_props}
    again = Preprocessing(**json.loads(about["preprocessing"]))
    assert_close(tensors(ImageFolder(tiles, again))[0], tensors(ImageFolder(tiles, BGR))[0])


def test_the_option_and_its_mistakes():
    def preprocessing(order):
        net = classifier("test_resnet", ModelOptions(channel_order=order), pretrained=False)
        return Backbone(net).preprocessing

    red = preprocessing("bgr")(Image.new("RGB", (8, 8), "red"))
    assert torch.equal(red[:, 0, 0], torch.tensor([-1.0, -1.0, 1.0]))
    with pytest.raises(xb.UsageError, match="'rgb', 'bgr'; got 'opencv'"):
        preprocessing("opencv")
    with pytest.raises(xb.UsageError, match="3 channels, but this one takes 1"):
        Preprocessing((1, 8, 8), channel_order="bgr")


def test_tensors_bear_out_no_preprocessing(tiles):
    data = xb.load_tensors(*tensors(ImageFolder(tiles, BGR)), classes=list(TILES))
    origins = checked_model(trained(tiles, BGR), data, "cpu", False)[0].backbone.origins
    assert "100% correct" in origins.check
    assert [name for name, origin in origins.of.items() if origin == "found"] == ["classes"]
