"""The user's own transform, and libraries' processors, which are run as they are."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
import transformers as hf
from library_models import STAGES
from PIL import Image, ImageOps
from tiny_siglip import write_siglip
from torch import nn
from torch.testing import assert_close
from torchvision import transforms as tv
from torchvision.transforms import v2
from toys import pixel_net
from transformers.models.auto import image_processing_auto, modeling_auto

import xbottleneck as xb
from xbottleneck.features.image_text import TransformersImageText
from xbottleneck.models import Backbone, Preprocessing, saved_transforms
from xbottleneck.models.sources.transformers import from_pretrained
from xbottleneck.models.transform import Transform

NOISE = np.random.default_rng(0).integers(30, 256, (6, 8, 3), dtype=np.uint8)
PHOTO = Image.fromarray(NOISE).resize((200, 120))
END = [tv.ToTensor(), tv.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))]
SQUASH = tv.Compose([tv.Resize((48, 48)), *END])


def squashing(image):
    return SQUASH(image)


def standardising(image):
    x = SQUASH(image)
    return (x - x.mean()) / x.std()


def trimming(image):
    return SQUASH(image.crop(image.getbbox()))


def wrapped(transform, **arguments):
    return xb.wrap_classifier(xb.declare(pixel_net(**arguments), preprocessing=transform))


# Each with where its result lies on an image of 200×120, worked out by hand.
TRANSFORMS = {
    "squash": (SQUASH, (0, 0, 200, 120)),
    "crop": (tv.Compose([tv.Resize(60), tv.CenterCrop(48), *END]), (52, 12, 148, 108)),
    "padded grey": (
        tv.Compose([tv.Pad((0, 40)), tv.Grayscale(3), SQUASH]),
        (0, -40, 200, 160),
    ),
    "v2": (
        v2.Compose([v2.ToImage(), v2.Resize((48, 48)), v2.ToDtype(torch.float32, scale=True)]),
        (0, 0, 200, 120),
    ),
    "timm": (timm.data.create_transform(48, crop_pct=1), (40, 0, 160, 120)),
    "processor": (
        hf.MobileViTImageProcessor(size={"shortest_edge": 60}, crop_size=48),
        (52, 12, 148, 108),
    ),
    "function": (squashing, (0, 0, 200, 120)),
    "standardising": (standardising, (0, 0, 200, 120)),
    "corner": (lambda image: SQUASH(image.crop((5, 10, 85, 60))), (5, 10, 85, 60)),
    "mirrored": (lambda image: SQUASH(ImageOps.mirror(image)), (200, 0, 0, 120)),
    "equalised": (lambda image: SQUASH(ImageOps.equalize(image)), (0, 0, 200, 120)),
}
NEED_CODE = ("standardising", "corner", "mirrored", "equalised")


def own_pixels(transform, image=PHOTO):
    if "ImageProcessor" in type(transform).__name__:
        return transform(image, return_tensors="pt").pixel_values[0]
    return transform(image)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_is_run_as_it_is_and_located(name):
    (transform, box), net = TRANSFORMS[name], pixel_net().eval()
    declared = xb.declare(net, preprocessing=transform)
    ours, theirs = (xb.attribute(declared, PHOTO, "random"), own_pixels(transform))
    assert torch.equal(Backbone(declared).preprocessing(PHOTO), theirs)
    assert ours.target.item() == net(theirs[None]).argmax()
    assert ours.crop_boxes[0] == pytest.approx(box, abs=1.5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_saved_model_opens_with_no_stored_code(name, tmp_path):
    transform, folder = TRANSFORMS[name][0], tmp_path / "model"
    if name in NEED_CODE:
        with pytest.warns(xb.XBottleneckWarning, match="will need it again"):
            xb.save(wrapped(transform), folder)
        without = xb.load(folder)
        assert without.backbone(own_pixels(transform)[None]).shape == (1, without.backbone.width)
        with pytest.raises(xb.UsageError, match="Pass it again"):
            without.backbone.preprocessing(PHOTO)
        with pytest.raises(xb.StorageError, match="other pixels"):
            xb.load(folder, preprocessing=SQUASH)
        loaded = xb.load(folder, preprocessing=transform)
    else:
        loaded = xb.load(xb.save(xb.load(xb.save(wrapped(transform), folder)), folder))
    assert_close(loaded.backbone.preprocessing(PHOTO), own_pixels(transform))


@pytest.mark.parametrize("steps", [{"step": "torchvision.Lambda"}, {"processor": "pipeline"}])
def test_a_saved_transform_cannot_name_other_code(steps, tmp_path):
    file = xb.save(wrapped(SQUASH), tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    config["preprocessing"]["steps"] = steps | {"settings": {}}
    file.write_text(json.dumps(config | {"config_sha256": "edited"}))
    with pytest.raises(xb.StorageError, match="Lambda|pipeline"):
        xb.load(file.parent)


@pytest.mark.parametrize("seed", range(12))
def test_locating_agrees_with_the_arithmetic_of_plain_values(seed):
    random = np.random.default_rng(seed)
    mode, size = ("squash", "center", "border")[seed % 3], random.integers(40, 500, 2).tolist()
    plain = Preprocessing((3, 64, 64), crop_pct=random.uniform(0.7, 1), crop_mode=mode)
    box = plain.crop_box(size)
    one_pixel = max(box[2] - box[0], box[3] - box[1]) / 64
    assert Transform(plain).locate(PHOTO.resize(size)) == pytest.approx(box, abs=one_pixel)


def test_a_crop_that_follows_the_content():
    framed = ImageOps.expand(PHOTO, (30, 10, 50, 20))
    assert Transform(trimming).locate(framed) == pytest.approx((30, 10, 230, 130), abs=1.5)
    assert saved_transforms.needs_code(saved_transforms.describe(Transform(trimming)))


@pytest.mark.parametrize("name", ["crop", "processor"])
def test_the_picture_has_the_images_own_colours(name):
    (transform, box), net = TRANSFORMS[name], pixel_net()
    picture = xb.attribute(xb.declare(net, preprocessing=transform), PHOTO, "random").images[0]
    expected = PHOTO.resize((48, 48), box=box)
    assert np.abs(np.asarray(picture, float) - np.asarray(expected)).mean() < 3


def turning(image):
    return SQUASH(image.transpose(Image.Transpose.ROTATE_90))


@pytest.mark.filterwarnings("ignore::xbottleneck.base.errors.IncompleteSaveWarning")
@pytest.mark.parametrize("transform", [TRANSFORMS["crop"][0], TRANSFORMS["mirrored"][0], turning])
def test_an_audits_crops_show_the_spot(transform, tmp_path):
    """The model's only evidence is a white spot."""
    net = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net[0].weight.data.zero_()[0], net[0].bias.data = 1, torch.zeros(2)
    for at in range(12):
        image = Image.new("RGB", (200, 120), (at, at, at))
        image.paste("white", (58 + at, 20, 78 + at, 40))
        image.save(tmp_path / f"{at}.png")
    audit = xb.audit(xb.declare(net, preprocessing=transform), tmp_path, names=False, patterns=1)
    given = transform if transform is turning else None
    for one in (
        audit,
        xb.load(xb.save(audit, tmp_path / ".audit"), backbone=net, preprocessing=given),
    ):
        for example in one.patterns[0].examples:
            assert np.asarray(example.image).max() > 240
            left, top, right, bottom = example.box
            assert transform is turning or (left < 74 < right and top < 30 < bottom)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_points_land_on_their_spot_in_the_input(orientation, tmp_path):
    upright, exif = Image.new("RGB", (120, 120)), Image.Exif()
    upright.paste("white", (25, 45, 35, 55))
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    upright.info["exif"] = exif.tobytes()
    exif[0x0112] = orientation
    ImageOps.exif_transpose(upright).save(tmp_path / "a.png", exif=exif)
    points = pd.DataFrame({"image": ["a.png"], "place": ["spot"], "x": [30], "y": [50]})
    backbone = wrapped(TRANSFORMS["crop"][0]).backbone
    data = xb.load_images(tmp_path, points=points).read_by(backbone)
    ((x, y),) = (48 * data.points.on_inputs(data.inputs, backbone.preprocessing)).long().tolist()
    assert TRANSFORMS["crop"][0](Image.open(tmp_path / "a.png"))[0, y, x] > 2
    with pytest.raises(xb.DataError, match="turns or warps"):
        data.points.on_inputs(data.inputs, Transform(turning))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (tv.Compose([tv.RandomHorizontalFlip(0.001), SQUASH]), "is random"),
        (tv.Resize((48, 48)), "gives a Image"),
        (lambda image: 1 / 0, "ZeroDivisionError"),
        ("squash", "must be a transform"),
    ],
)
def test_bad_transforms(transform, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        wrapped(transform)


def test_a_transform_is_not_changed_from_outside():
    declared = xb.declare(pixel_net(), preprocessing=SQUASH)
    for more in ({"input_size": 64}, {"preprocessing": {"mean": 0}}):
        with pytest.raises(xb.UsageError, match="transform"):
            xb.wrap_classifier(declared, **more)


def test_a_grey_model_is_given_grey_images():
    transform = tv.Compose([tv.Resize((48, 48)), tv.ToTensor()])
    ours = wrapped(transform, in_chans=1).backbone.preprocessing(PHOTO)
    assert torch.equal(ours, transform(PHOTO.convert("L")))


def test_a_transform_that_keeps_each_images_size(shapes_folder, tmp_path):
    xb.fit(model := wrapped(tv.ToTensor()), shapes_folder, epochs=1)
    assert xb.load(xb.save(model, tmp_path / "model")).setup.values["size"] == [64, 64]
    for name, size in (("a", (40, 40)), ("b", (50, 40))):
        (tmp_path / "mixed" / name).mkdir(parents=True)
        PHOTO.resize(size).save(tmp_path / "mixed" / name / "1.png")
    with pytest.raises(xb.DataError, match="3×40×40 for one image and 3×40×50|3×40×50 for one"):
        xb.fit(wrapped(tv.ToTensor()), tmp_path / "mixed", epochs=1)


def test_cached_features_follow_the_transform(shapes_data):
    rows = torch.arange(4)
    for transform in (squashing, standardising):
        torch.manual_seed(0)
        model = wrapped(transform)
        x = torch.stack([transform(shapes_data.inputs[row]) for row in range(4)])
        assert_close(model.extract(shapes_data, rows, True, False), model.backbone(x))


def processor_names():
    """Both backends of the processor of each image classifier in transformers."""
    every = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    kinds = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    own = (every.get(kind) or () for kind in kinds)
    names = {n for each in own for n in (each.values() if isinstance(each, dict) else each) if n}
    # These two feed their models tokens, and not an image. TimmWrapper's has a test of its own.
    return sorted(n for n in names if not n.startswith(("ImageGPT", "Siglip2", "TimmWrapper")))


def any_size():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Conv2d(3, 2, 4), nn.Flatten())


@pytest.mark.parametrize("name", processor_names())
def test_every_processors_pixels(name):
    small = {"size": {"height": 320, "width": 240}} if name.startswith("Donut") else {}
    processor = getattr(hf, name)(**small)
    pipeline = Backbone(xb.declare(any_size(), preprocessing=processor)).preprocessing
    again = saved_transforms.build(json.loads(json.dumps(saved_transforms.describe(pipeline))))
    for image in (PHOTO, PHOTO.resize((333, 517))):
        assert torch.equal(pipeline(image), own_pixels(processor, image))
        assert torch.equal(again(image), own_pixels(processor, image))


def test_a_processor_that_gives_patches_is_refused():
    with pytest.raises(xb.UsageError, match="gives a tensor of 256×768"):
        Backbone(xb.declare(any_size(), preprocessing=hf.Siglip2ImageProcessor()))


@pytest.mark.parametrize("name", ["MobileViT", "EfficientNet", "Levit", "PoolFormer"])
def test_a_folders_own_processor_runs(name, tmp_path):
    hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES)).save_pretrained(tmp_path)
    getattr(hf, f"{name}ImageProcessor")().save_pretrained(tmp_path)
    backbone = Backbone(hf.AutoModelForImageClassification.from_pretrained(tmp_path))
    theirs = own_pixels(hf.AutoImageProcessor.from_pretrained(tmp_path))
    assert torch.equal(backbone.preprocessing(PHOTO), theirs)
    assert backbone.setup([]).origins["statistics"] == "stored"


def test_timm_wrappers_processor_runs(tmp_path):
    own = timm.get_pretrained_cfg("test_resnet").to_dict(remove_source=True)
    config = hf.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=own)
    hf.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    pipeline = Backbone(hf.AutoModelForImageClassification.from_pretrained(tmp_path)).preprocessing
    theirs = own_pixels(hf.AutoImageProcessor.from_pretrained(tmp_path))
    again = saved_transforms.build(saved_transforms.describe(pipeline))
    assert torch.equal(pipeline(PHOTO), theirs) and torch.equal(again(PHOTO), theirs)


class ZeroShot(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.texts = model, nn.Linear(16, 3)

    def forward(self, x):
        features = self.model.get_image_features(pixel_values=x)
        return self.texts(getattr(features, "pooler_output", features))


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_an_image_text_model_in_a_zero_shot_module(family, tmp_path):
    config = hf.AutoConfig.from_pretrained(write_siglip(tmp_path / "siglip"))
    parts = {name: getattr(config, name).to_dict() for name in ("text_config", "vision_config")}
    hf.CLIPModel(hf.CLIPConfig(**parts, projection_dim=16)).save_pretrained(tmp_path / "clip")
    hf.CLIPImageProcessor(size=16, crop_size=16).save_pretrained(tmp_path / "clip")
    backbone = Backbone(ZeroShot(hf.AutoModel.from_pretrained(tmp_path / family)))
    theirs = own_pixels(hf.AutoImageProcessor.from_pretrained(tmp_path / family))
    assert torch.equal(backbone.preprocessing(PHOTO), theirs)


def test_a_revisions_own_processor_runs(tmp_path, monkeypatch):
    """In a cache as the Hub's client lays it out."""
    import huggingface_hub.constants

    repository = tmp_path / "models--me--cells"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, mean in (("main", "a" * 40, 0.5), ("v1", "b" * 40, 0.25)):
        snapshot = repository / "snapshots" / commit
        hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES)).save_pretrained(snapshot)
        hf.ViTImageProcessor(image_mean=[mean] * 3).save_pretrained(snapshot)
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    theirs = own_pixels(hf.AutoImageProcessor.from_pretrained("me/cells", revision="v1"))
    assert torch.equal(Backbone(from_pretrained("hf-hub:me/cells@v1")).preprocessing(PHOTO), theirs)
    assert not torch.equal(
        Backbone(from_pretrained("hf-hub:me/cells")).preprocessing(PHOTO), theirs
    )


def test_absent_weights_are_refused(tmp_path):
    hf.ResNetModel(hf.ResNetConfig(**STAGES)).save_pretrained(tmp_path / "body")
    siglip = write_siglip(tmp_path / "siglip")
    model = hf.AutoModel.from_pretrained(siglip)
    kept = {
        n: one.clone() for n, one in model.state_dict().items() if not n.startswith("text_model")
    }
    model.save_pretrained(siglip, state_dict=kept)
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(xb.UsageError, match='no weights for "classifier.1.bias"'):
            from_pretrained(str(tmp_path / "body"))
        with pytest.raises(xb.UsageError, match='no weights for "text_model'):
            TransformersImageText(str(siglip))
    assert from_pretrained(str(tmp_path / "body"), "features").config.num_labels == 3


def test_siglip_is_given_lower_case(tmp_path):
    model = TransformersImageText(str(write_siglip(tmp_path)))
    capitals, lower, other = model.embed_texts(["A Red Dot", "a red dot", "a blue ruler"])
    assert_close(capitals, lower)
    assert not torch.allclose(lower, other)


@pytest.mark.parametrize(
    "head", [nn.Identity(), nn.Sequential(nn.Linear(1408, 9), nn.Linear(9, 3))]
)
def test_efficientnet_b2_with_a_new_head_keeps_its_size(head):
    net = torchvision.models.efficientnet_b2()
    net.classifier = head
    theirs = torchvision.models.EfficientNet_B2_Weights.DEFAULT.transforms()(PHOTO)
    assert_close(Backbone(net).preprocessing(PHOTO), theirs)
