"""What a checkpoint leaves unsaid, and what it holds beside the weights."""

import zipfile

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision import transforms as tv
from torchvision.datasets import ImageFolder
from users import TRANSFORM, our_logits, own_logits, tensors, write_folders

import xbottleneck as xb
from xbottleneck.api.running import checked_model
from xbottleneck.cli.classifiers import ModelOptions, classifier

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISED = tv.Compose([tv.Resize((16, 16)), TRANSFORM.transforms[1], tv.Normalize(MEAN, STD)])


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("few"), each=8)


def fitted_googlenet(folder, transform_input):
    """Its batch norm has seen the images, and its head is fitted to them by least squares."""
    x, labels = tensors(ImageFolder(folder, NORMALISED))
    options = {"aux_logits": False, "init_weights": False, "transform_input": transform_input}
    net = models.googlenet(**options)
    net.fc = nn.Identity()
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([x], net)
        weight = torch.linalg.pinv(net.eval()(x)) @ (5.0 * nn.functional.one_hot(labels))
    net.fc = nn.Linear(1024, 3)
    net.fc.load_state_dict({"weight": weight.T, "bias": torch.zeros(3)})
    return net.eval()


def checked(name, setup, folder):
    net = xb.declare(classifier(f"torchvision:{name}", setup), preprocessing=NORMALISED)
    return checked_model(net, xb.load_images(folder), "cpu", False)[0]


@pytest.mark.parametrize("transform_input", [True, False])
def test_transform_input_is_found(transform_input, few, tmp_path):
    net = fitted_googlenet(few, transform_input)
    torch.save(net.state_dict(), tmp_path / "best.pt")
    model = checked("googlenet", ModelOptions(tmp_path / "best.pt"), few)
    assert_close(our_logits(model, few), own_logits(net, few, NORMALISED), atol=1e-3, rtol=0)
    assert f"transform input {transform_input} (found)" in str(model.setup)


def test_transform_input_is_asked_for_when_nothing_shows_it(few, tmp_path):
    net = models.googlenet(num_classes=3, init_weights=False)
    torch.save(net.state_dict(), file := tmp_path / "best.pt")
    with pytest.raises(xb.SetupError, match="turned off.*--transform-input.*--no-transform-input"):
        checked("googlenet", ModelOptions(file, no_check=True), few)
    setup = checked(
        "googlenet", ModelOptions(file, no_check=True, transform_input=False), few
    ).setup
    assert "transform input False (declared)" in str(setup)
    with pytest.raises(xb.UsageError, match="only for a --checkpoint of torchvision:inception_v3"):
        classifier("torchvision:resnet18", ModelOptions(file, transform_input=False))


@pytest.mark.parametrize(("name", "has_auxiliary"), [("inception_v3", True), ("googlenet", False)])
def test_the_users_logits_from_a_checkpoint_and_after_saving(name, has_auxiliary, tmp_path):
    net = models.get_model(name, aux_logits=has_auxiliary, transform_input=True, init_weights=False)
    net.fc = nn.Linear(net.fc.in_features, 3)  # an auxiliary head keeps its 1,000 outputs
    x = torch.randn(2, 3, 75, 75)
    # Without statistics of its own, so deep a random network gives the same for every input.
    body = [part for key, part in net.named_children() if key != "AuxLogits"]
    for norm in (one for part in body for one in part.modules() if type(one) is nn.BatchNorm2d):
        norm.running_var.fill_(0.17)
    torch.save(net.eval().state_dict(), tmp_path / "best.pt")
    setup = ModelOptions(tmp_path / "best.pt", input_size=75, transform_input=True)
    model = xb.wrap_classifier(classifier(f"torchvision:{name}", setup))
    loaded = xb.load(xb.save(model, tmp_path / "model"))
    with torch.no_grad():
        theirs = net(x)
        for one in (model, loaded):
            assert_close(one.backbone.logits(x), theirs, atol=1e-4, rtol=1e-4)
        net.transform_input = False
        assert not torch.allclose(net(x), theirs, atol=1e-2)


@pytest.mark.parametrize("module", [b"numpy.core.multiarray", b"numpy._core.multiarray"])
def test_scalars_from_either_numpy(module, tmp_path):
    """Between numpy 1 and 2, the files differ only in the name of that module."""
    net = timm.create_model("test_resnet", num_classes=3)
    scores = [kind(1) for kind in (np.float64, np.float16, np.int32, np.uint8, np.bool_, np.str_)]
    torch.save({"model": net.state_dict(), "best": scores}, tmp_path / "here.pt")
    own = np.float64(0).__reduce__()[0].__module__.encode()
    with (
        zipfile.ZipFile(tmp_path / "here.pt") as here,
        zipfile.ZipFile(tmp_path / "there.pt", "w") as there,
    ):
        for name in here.namelist():
            content = here.read(name)
            if name.endswith("data.pkl"):
                assert own in content
                content = content.replace(own, module)
            there.writestr(name, content)
    loaded = classifier("test_resnet", ModelOptions(tmp_path / "there.pt"))
    assert_close(loaded.model.state_dict(), net.state_dict())
