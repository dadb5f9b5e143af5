"""The check of the set-up. The user's own pipeline is the independent answer throughout."""

import copy
import functools
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms as tv
from torchvision.datasets import ImageFolder
from users import (
    NAMES,
    TRANSFORM,
    our_logits,
    own_logits,
    quick_audit,
    save_plainly,
    tensors,
    tiny_resnet,
    train,
    trained_on,
    write_folders,
)

import xbottleneck as xb
from xbottleneck.base.statistics import errors_above
from xbottleneck.setup_check.search import mismatch

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EXACT = {"atol": 1e-4, "rtol": 0}
PLAIN = {"mean": 0, "std": 1, "crop_pct": 1, "crop_mode": "squash", "interpolation": "bilinear"}


def own_accuracy(net, folder, **options):
    labels = torch.tensor(ImageFolder(folder).targets)
    return float((own_logits(net, folder, **options).argmax(1) == labels).float().mean())


def accuracy(model, data):
    return xb.evaluate(model, data, split="all")["accuracy"]


def test_all_of_the_setup_is_found_and_said_and_saved(net, folder, tmp_path):
    before = copy.deepcopy(net.state_dict())
    audit = quick_audit(net, folder)
    assert audit.classes == NAMES and audit.accuracy == own_accuracy(net, folder) > 0.9
    assert_close(our_logits(audit, folder), own_logits(net, folder), **EXACT)
    assert_close(net.state_dict(), before)
    line = (
        "size 32×32 (found); resize squash (found); interpolation bilinear (found); statistics "
        'mean 0 and std 1 (found); class order "Tumour", "benign" and "cyst" (found). Checked '
        "on 60 labelled images"
    )
    assert line in str(audit) and "\n" not in str(audit.setup)
    assert audit.to_dict()["setup"]["size"] == {"value": [32, 32], "origin": "found"}
    assert xb.load(xb.save(audit, tmp_path / "audit")).setup == audit.setup


@pytest.mark.parametrize(
    "steps",
    [
        [tv.Resize((32, 32)), tv.ToTensor(), tv.Normalize(*IMAGENET)],
        [tv.Resize(73), tv.CenterCrop(64), tv.ToTensor(), tv.Normalize(0.5, 0.5)],
    ],
)
def test_other_usual_transforms(steps, folder, tmp_path):
    net = trained_on(write_folders(tmp_path / "train"), tv.Compose(steps), steps=30)
    ours, theirs = (
        our_logits(quick_audit(net, folder), folder),
        own_logits(net, folder, tv.Compose(steps)),
    )
    assert_close(ours, theirs, **EXACT)


def test_a_model_with_no_batch_norm_is_matched_by_its_loss(folder, tmp_path):
    make = functools.partial(
        timm.create_model, "test_vit", img_size=32, patch_size=8, num_classes=3
    )
    raw = tv.Compose([tv.Resize((32, 32)), tv.PILToTensor(), torch.Tensor.float])
    scaled = lambda: nn.Sequential(Scale(), make())  # noqa: E731
    net = trained_on(write_folders(tmp_path / "train"), raw, net=scaled)
    audit = quick_audit(net, folder)
    assert audit.backbone.preprocessing.std == pytest.approx([1 / 255] * 3)
    assert torch.equal(our_logits(audit, folder).argmax(1), own_logits(net, folder, raw).argmax(1))


class Scale(nn.Module):
    def forward(self, x):
        return x / 20 - 5


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    folder = write_folders(tmp_path_factory.mktemp("numbered"), list(map(str, range(12))), each=8)
    return folder, trained_on(folder)


@pytest.mark.parametrize("order", ["characters", "numbers", "shuffled"])
def test_folders_named_0_to_11(order, numbered):
    folder, net = copy.deepcopy(numbered)
    numbers = list(map(str, range(12)))
    shuffled = np.random.default_rng(0).permutation(numbers).tolist()
    names = {"characters": sorted(numbers), "numbers": numbers, "shuffled": shuffled}[order]
    images = ImageFolder(folder, TRANSFORM)
    images.target_transform = lambda at: names.index(images.classes[at])
    x, labels = tensors(images)
    for weight in net.fc.parameters():  # as if it had been trained in that order
        weight.data = weight.data[[images.class_to_idx[name] for name in names]]
    result = xb.evaluate(xb.declare(net, preprocessing=TRANSFORM), folder, split="all")
    assert result.setup.values["classes"] == names
    assert result["accuracy"] == pytest.approx((net(x).argmax(1) == labels).float().mean().item())
    assert result["accuracy"] > 0.9


def test_one_output_whichever_class_is_positive(tmp_path):
    folder = write_folders(tmp_path / "data", ["covid", "normal"])

    def loss(logits, labels):
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], (labels == 0).float())

    net = trained_on(folder, net=lambda: tiny_resnet(1), loss=loss)
    for positive in ("covid", "normal"):
        audit = quick_audit(xb.declare(net, preprocessing=TRANSFORM), folder)
        assert audit.classes[1] == positive and audit.accuracy == 1
        assert ("other way round" in audit.setup.check) == (positive == "covid")
        for weight in net.fc.parameters():
            weight.data.neg_()


def test_many_labels_in_another_order_than_their_columns(net, folder):
    images = ImageFolder(folder)
    table = pd.DataFrame({"image": [path for path, _ in images.samples]})
    columns = ["cyst", "Tumour", "benign"]
    table[columns] = [[int(images.classes[at] == n) for n in columns] for at in images.targets]
    data = xb.load_images(folder, table, label=columns, many_labels=True)
    declared = xb.declare(net, many_labels=True, preprocessing=TRANSFORM)
    assert quick_audit(declared, data).classes == NAMES


@pytest.mark.parametrize("only", [["cyst", "Tumour", "benign"], ["cyst"]])
def test_a_filter_only_filters(only, net, folder):
    audit = quick_audit(xb.declare(net, preprocessing=TRANSFORM), folder, classes=only)
    assert audit.classes == NAMES and {one.class_name for one in audit.patterns} == set(only)


def test_a_filter_cannot_name_outputs(net, folder):
    with pytest.raises(xb.UsageError, match='no class "a".*xb.declare'):
        quick_audit(xb.declare(net, preprocessing=TRANSFORM), folder / "cyst", classes=list("abc"))


@pytest.fixture
def constant(net):
    net = copy.deepcopy(net)
    net.fc.weight.data.zero_()
    return net


def with_debate(model, data, **options):
    xb.fit(debater := xb.wrap_with_debate(model, names=False, **options), data)
    return debater


def with_mimic(model, data):
    data = xb.load_images(data)
    table = pd.DataFrame({"image": data.paths, "label": [data.classes[at] for at in data.labels]})
    table["wide"] = table.label == "benign"
    data = xb.load_images(data.paths[0].parents[1], table)
    xb.fit(mimic := xb.wrap_with_cem(model, data.concepts, mimic=True), data, epochs=1)
    return mimic


def compared(model, data):
    return xb.compare(model, data, ["gradcam"], ["deletion"], images=2).setups["classifier"]


METHODS = {
    "audit": lambda model, data: quick_audit(model, data).setup,
    "evaluate": lambda model, data: xb.evaluate(model, data).setup,
    "debate": lambda model, data: with_debate(model, data).setup,
    "mimic": lambda model, data: with_mimic(model, data).setup,
    "compare": compared,
}


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_checked(method, net, constant, folder):
    said = {"input_size": 32, "preprocessing": {n: PLAIN[n] for n in PLAIN if n != "std"}}
    setup = METHODS[method](xb.declare(net, **said), folder)
    assert setup.values["statistics"] == {"mean": [0] * 3, "std": [1] * 3}
    assert setup.values["classes"] == NAMES and setup.origins["size"] == "declared"
    with pytest.raises(xb.SetupError, match="no better than guessing.*--transform.*--no-check"):
        METHODS[method](xb.declare(constant, **said), folder)


def test_one_can_insist(constant, folder):
    result = xb.evaluate(xb.declare(constant, input_size=32, check=False), folder, split="all")
    assert result["accuracy"] == pytest.approx(1 / 3)
    assert "Unchecked: the check was turned off" in str(result)
    assert result.setup.origins["statistics"] == result.setup.origins["classes"] == "assumed"


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"input_size": 128}, "As declared.*--input-size 32"),
        ({"preprocessing": tv.Compose([tv.Resize((128, 128)), tv.ToTensor()])}, "As declared"),
        (
            {"preprocessing": TRANSFORM, "classes": ["benign", "Tumour", "cyst"]},
            'another order.*"Tumour", "benign" and "cyst"',
        ),
    ],
)
def test_what_is_declared_is_refused_and_never_replaced(said, message, net, folder):
    with pytest.raises(xb.SetupError, match=message):
        xb.evaluate(xb.declare(net, **said), folder)


def test_a_declared_value_that_is_a_little_off_stays(net, folder):
    declared = xb.declare(net, input_size=32, preprocessing=PLAIN | {"interpolation": "bicubic"})
    setup = xb.evaluate(declared, folder).setup
    assert (setup.values["interpolation"], setup.origins["interpolation"]) == (
        "bicubic",
        "declared",
    )


class Brightness(nn.Module):
    """It has no batch norm, and sees only the mean of its input."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 2, 1, bias=False)
        self.layer.weight.data = torch.tensor([-3.0, 3.0]).view(2, 1, 1, 1).repeat(1, 3, 1, 1)

    def forward(self, x):
        return self.layer(x).mean((2, 3))


def test_setups_that_fit_alike_but_decide_differently_are_refused(tmp_path):
    """Half of the class shows in the middle, which a crop keeps, and half at the sides."""
    random = np.random.default_rng(0)
    for name, sign in (("dark", -1), ("light", 1)):
        (tmp_path / name).mkdir()
        for at in range(60):
            middle, sides = 0.5 + 0.08 * (sign * np.array([1, 0.3]) + random.normal(size=2))
            values = np.full((32, 64, 3), sides)
            values[:, 16:48] = middle
            save_plainly(values, tmp_path / name / f"{at}.png")
    declared = xb.declare(Brightness(), input_size=32, preprocessing={"mean": 0.5, "std": 0.5})
    with pytest.raises(xb.SetupError, match="(?s)ruled out.*--resize center.*--resize squash"):
        xb.evaluate(declared, tmp_path)
    assert accuracy(xb.declare(declared, preprocessing=PLAIN | {"mean": 0.5}), tmp_path) > 0.75


def test_with_no_labels_it_says_so(net, folder):
    audit = quick_audit(xb.declare(net, input_size=32), folder / "cyst")
    assert "Unchecked: the images have no labels." in str(audit)
    assert "statistics mean 0.5 and std 0.5 (assumed)" in str(audit)


def test_a_debate_takes_its_audits_setup(net, folder):
    audit = quick_audit(xb.declare(net, input_size=32), folder)
    debater = xb.wrap_with_debate(net, audit=audit)
    assert_close(our_logits(debater, folder), own_logits(net, folder), **EXACT)
    with pytest.raises(xb.UsageError, match="other preprocessing"):
        xb.wrap_with_debate(net, audit=audit, input_size=64)


def test_a_new_head_gets_the_old_ones_preprocessing_if_that_was_trained(net, constant, folder):
    for start, mean in ((net, 0), (constant, 0.5)):
        xb.fit(model := xb.wrap_classifier(start, input_size=32), folder, epochs=1)
        assert model.backbone.preprocessing.mean[0] == mean


def test_evaluate_gives_their_accuracy_and_confusions(net, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "data")
    for at in range(3):
        shutil.move(tmp_path / f"data/cyst/{at}.png", tmp_path / f"data/benign/wrong{at}.png")
    result = xb.evaluate(xb.declare(net, preprocessing=TRANSFORM), tmp_path / "data", split="all")
    matrix = np.zeros((3, 3), int)
    answers = own_logits(net, tmp_path / "data").argmax(1)
    np.add.at(matrix, (ImageFolder(tmp_path / "data").targets, answers), 1)
    assert matrix[1, 2] == 3 and np.array_equal(result.confusion.matrix, matrix)
    assert result["accuracy"] == pytest.approx(matrix.trace() / 60)


def test_synset_folders_for_an_imagenet_head(net, tmp_path):
    synsets, places = ["n01440764", "n02102040", "n03888257"], [0, 217, 701]
    folder, wide = write_folders(tmp_path / "data", synsets), copy.deepcopy(net)
    wide.reset_classifier(1000)
    wide.fc.weight.data.zero_()[places] = net.fc.weight.data
    wide.fc.bias.data.fill_(-50)[places] = net.fc.bias.data
    audit = quick_audit(xb.declare(wide, preprocessing=TRANSFORM), folder)
    assert audit.accuracy == accuracy(audit, folder) == own_accuracy(net, folder) > 0.9
    assert set(audit.by_class) == {"tench", "English springer", "parachute"}


def save_turned(values, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((255 * values).astype(np.uint8)).save(path, exif=exif)


def save_transparent(values, path):
    image = Image.fromarray((255 * values).astype(np.uint8))
    image.putalpha(20)
    image.save(path)


@pytest.mark.parametrize("save", [save_turned, save_transparent])
def test_files_that_loaders_read_differently(save, net, tmp_path):
    folder = write_folders(tmp_path / "data", save=save)
    theirs, plain = own_logits(net, folder), xb.declare(net, input_size=32, preprocessing=PLAIN)
    unchecked = xb.declare(plain, check=False, classes=NAMES)
    for model, data, origin in [
        (unchecked, ImageFolder(folder), "declared"),
        (unchecked, xb.load_images(folder, decoding="pillow"), "declared"),
        (xb.declare(net, preprocessing=TRANSFORM), folder, "assumed"),
        (plain, folder, "found"),
    ]:
        audit = quick_audit(model, data)
        assert f"decoding pillow ({origin})" in str(audit)
        assert audit.accuracy == own_accuracy(net, folder)
        assert_close(our_logits(audit, folder), theirs, **EXACT)


@pytest.mark.parametrize(("bits", "divisor"), [(14, 16383), (12, 65535)])
def test_deep_images(bits, divisor, tmp_path):
    def save(values, path):
        Image.fromarray((values.mean(2) * (2**bits - 1)).astype(np.uint16)).save(path)

    def transform(image):
        scaled = Image.fromarray(np.asarray(image).astype(np.float32) / divisor)
        x = tv.functional.to_tensor(scaled.resize((32, 32), Image.Resampling.BILINEAR))
        return x.expand(3, -1, -1)

    folder = write_folders(tmp_path / "data", save=save)
    net = train(ImageFolder(folder, transform, loader=Image.open))
    theirs = own_logits(net, folder, transform, loader=Image.open)
    for said in ({"input_size": 32, "preprocessing": PLAIN}, {"preprocessing": transform}):
        audit = quick_audit(xb.declare(net, **said), folder)
        assert_close(our_logits(audit, folder), theirs, atol=2e-3, rtol=0)
        with warnings.catch_warnings(action="ignore"):
            saved = xb.save(audit, tmp_path / "audit")
        loaded = xb.load(saved, preprocessing=transform if len(said) == 1 else None)
        assert_close(our_logits(loaded, folder), theirs, atol=2e-3, rtol=0)
        assert len({one.patterns[0].examples[0].image.tobytes() for one in (audit, loaded)}) == 1
        assert audit.accuracy > 0.9 and audit.patterns[0].examples[0].image.getextrema()[0][1] < 255


def test_a_model_remembers_its_bit_depth(net, tmp_path):
    def scaled(top):
        return lambda values, path: Image.fromarray((values[..., 0] * top).astype(np.uint16)).save(
            path
        )

    folder = write_folders(tmp_path / "12", each=3, save=scaled(4095))
    xb.fit(model := xb.wrap_classifier(net, input_size=32), folder, epochs=1)
    model = xb.load(xb.save(model, tmp_path / "model"))
    Image.fromarray(np.full((8, 8), 819, np.uint16)).save(tmp_path / "dark.png")
    assert model.explain(tmp_path / "dark.png").image.getpixel((4, 4)) == (51, 51, 51)
    with pytest.raises(xb.DataError, match="expects images of 12 bits, but these use 14"):
        xb.evaluate(model, write_folders(tmp_path / "14", each=3, save=scaled(16383)))


def test_the_measures_by_hand():
    # Over two images, the mean is off by 0.5, and the variance is 1.25 - 0.25, as it should be.
    moments = torch.tensor([[0.0, 1.0], [1.0, 1.5]]).view(2, 1, 2, 1)
    assert mismatch(moments) == pytest.approx(0.25)
    assert errors_above(torch.tensor([1.0, 3.0]), torch.zeros(2)) == pytest.approx(2)
