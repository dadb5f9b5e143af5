"""The ways to name a model in a command."""

import json
import sys

import pytest
import torch
import transformers
from torch import nn
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.cli.classifiers import ModelOptions, classifier

OWN = """
import timm
from torch import nn

def make():
    return nn.Sequential(timm.create_model("test_resnet", num_classes=5), nn.Linear(5, 3))

def broken():
    raise KeyError("no such run")
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_models", None)


@pytest.mark.parametrize("name", ["my_models:make", "{}/my_models.py:make"])
def test_a_function_of_ones_own_with_its_checkpoint(own, name):
    trained = classifier(name.format(own)).eval()
    torch.save({"state_dict": trained.state_dict(prefix="model.")}, "last.ckpt")
    x = torch.randn(1, 3, 32, 32)
    assert torch.equal(
        classifier(name.format(own), ModelOptions(own / "last.ckpt")).eval()(x), trained(x)
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("my_models:broken", "no such run"), ("my_models:mak", "mak"), ("os:getcwd", "got str")],
)
def test_a_function_that_gives_no_model(own, name, message):
    with pytest.raises(xb.UsageError, match=message):
        classifier(name)


def test_fit_and_explain_through_ones_own_module(own, run, shapes_folder, shapes_data):
    quick = ("--plain", "--epochs", 1, "--input-size", 32, "--out", "model")
    code, _, err = run("fit", shapes_folder, "--backbone", "my_models:make", *quick)
    assert code == 0 and "--backbone MODULE:FUNCTION" in err
    code, _, err = run("evaluate", "model", shapes_folder)
    assert code == 1 and "--backbone MODULE:FUNCTION" in err
    code, out, _ = run("evaluate", "model", shapes_folder, "--backbone", "my_models:make", "--json")
    assert code == 0 and "accuracy" in json.loads(out)


def test_fit_starts_from_a_checkpoint(run, shapes_folder, tmp_path):
    net, file = pixel_net(), tmp_path / "last.ckpt"
    torch.save(net.state_dict(prefix="model.") | {"criterion.weight": torch.ones(4)}, file)
    given = ("--backbone", "test_resnet", "--checkpoint", file, "--out", tmp_path / "model")
    assert run("fit", shapes_folder, "--plain", "--epochs", 1, "--input-size", 32, *given)[0] == 0
    assert torch.equal(xb.load(tmp_path / "model").backbone.net.fc.weight, net.fc.weight)


@pytest.mark.parametrize("prefix", ["", "module.", "model."])
def test_a_wrappers_prefix_is_taken_off_a_checkpoint(tmp_path, prefix):
    net, x = pixel_net().eval(), torch.randn(2, 3, 64, 64)
    torch.save({"epoch": 3, "state_dict": net.state_dict(prefix=prefix)}, tmp_path / "last.pth.tar")
    loaded = classifier("test_resnet", ModelOptions(tmp_path / "last.pth.tar"))
    assert torch.equal(loaded.eval()(x), net(x))


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_weights_with_no_place_are_refused_by_name(tmp_path, prefix):
    weights = pixel_net().state_dict(prefix=prefix) | nn.Linear(4, 2).state_dict(prefix="extra.")
    torch.save(weights, tmp_path / "last.ckpt")
    with pytest.raises(xb.StorageError, match='"extra.weight".*MODULE:FUNCTION'):
        classifier("test_resnet", ModelOptions(tmp_path / "last.ckpt"))


def test_a_folder_that_transformers_saved(tmp_path):
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1])
    net = transformers.ResNetForImageClassification(config).eval()
    net.save_pretrained(tmp_path)
    x = torch.randn(1, 3, 32, 32)
    assert torch.equal(classifier(str(tmp_path))(x).logits, net(x).logits)
