"""Checkpoints as people save them, and the options that say how a model is run."""

import argparse
import copy
import html
import json
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from users import NAMES, TRANSFORM, our_logits, own_logits, trained_on

import xbottleneck as xb
from xbottleneck.cli.classifiers import ModelOptions, classifier
from xbottleneck.models.classifier import FrozenClassifier

QUICK = ("--no-names", "--no-effects", "--no-debate", "--images", 2)
SAID = ("--input-size", 32, "--resize", "squash", "--interpolation", "bilinear")
SAID += ("--mean", 0, "--std", "1,1,1")
CODE = """
from PIL import ImageOps
from users import TRANSFORM

def make():
    return TRANSFORM

def stretched(image):
    return TRANSFORM(ImageOps.autocontrast(image))
"""


@pytest.fixture
def here(net, tmp_path, monkeypatch):
    torch.save(net.state_dict(), tmp_path / "best.pt")
    (tmp_path / "my_steps.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_steps", None)


@pytest.fixture
def evaluated(here, run, folder):
    def evaluated(*more):
        code, out, err = run(
            "evaluate", "test_resnet", folder, "--checkpoint", "best.pt", "--json", *more
        )
        return json.loads(out) if code == 0 else err

    return evaluated


def test_the_readmes_command(here, run, net, folder):
    code, out, _ = run(
        "audit", "test_resnet", folder, "--checkpoint", "best.pt", *QUICK, "--details"
    )
    audit = xb.load("audit/audit")
    assert_close(our_logits(audit, folder), own_logits(net, folder), atol=1e-4, rtol=0)
    line = str(audit.setup)
    assert line.startswith("Preprocessing: weights best.pt (declared); size 32×32 (found)")
    assert code == 0 and line in out.splitlines()
    assert line in html.unescape((here / "audit/report.html").read_text())


def test_preprocessing_is_printed_only_if_it_was_assumed(here, run, folder):
    command = ("evaluate", "test_resnet", folder, "--checkpoint", "best.pt", "--no-check")
    assumed = " ".join(run(*command)[1].split())
    assert "assumed settings: size 160×160" in assumed and "the check was turned off" in assumed
    (here / "names.txt").write_text("\n".join(NAMES))
    command += (*SAID, "--classes", "names.txt")
    assert "32×32" not in "".join(run(*command)[1:])
    assert "size 32×32 (declared)" in run(*command, "--details")[1]


@pytest.mark.parametrize("name", ["TRANSFORM", "make"])
def test_a_transform_or_a_function_that_makes_one(name, evaluated):
    setup = evaluated("--transform", f"my_steps.py:{name}")["setup"]
    assert setup["resize"] == {"value": "by Compose", "origin": "declared"}


def test_a_transform_that_is_code_is_asked_for_again(here, run, folder):
    own, image = ("--transform", "my_steps.py:stretched"), folder / "cyst/0.png"
    given = ("test_resnet", folder, "--checkpoint", "best.pt", *own, "--no-check")
    code, _, err = run("debate", *given, "--no-names", "--out", "debate")
    assert code == 0 and "will need it again" in err
    for command in ("explain", "debate"):
        code, _, err = run(command, "debate", image)
        assert code == 1 and '"stretched"' in err and "--transform FILE.py:NAME" in err
        assert (
            "resize by stretched (declared)" in run(command, "debate", image, *own, "--details")[2]
        )
    assert "other pixels" in run("explain", "debate", image, "--transform", "my_steps.py:make")[2]


@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("compare", ("--explainer", "gradcam", "--metric", "deletion", "--images", 2)),
        ("report", ("--images", 2)),
        ("evaluate", ()),
        ("fit", ("--plain", "--epochs", 1, "--out", "model")),
    ],
)
def test_every_command_takes_the_options(command, more, here, run, folder):
    start = (folder, "--backbone", "test_resnet") if command == "fit" else ("test_resnet", folder)
    code, out, _ = run(command, *start, "--checkpoint", "best.pt", *SAID, *more, "--json")
    record = json.loads(out)
    setup = record["setups"]["test_resnet"] if command == "compare" else record["setup"]
    assert code == 0 and setup["statistics"]["value"] == {"mean": [0] * 3, "std": [1] * 3}
    assert {setup[part]["origin"] for part in ("size", "resize", "statistics")} == {"declared"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("--mean", "half"), "one number, or R,G,B"),
        (("--resize", "stretch"), "squash"),
        (("--transform", "my_steps.py"), "FILE.py:NAME"),
        (("--transform", "my_steps.py:nothing"), "nothing"),
        (("--transform", "my_steps.py:make", "--mean", 0.5), "--mean cannot be set too"),
        (("--transform", "my_steps.py:make", "--input-size", 64), "gives 32×32"),
        (("--weights", "ema"), "only one set"),
    ],
)
def test_bad_options(given, message, evaluated):
    assert message in evaluated(*given)


@pytest.mark.parametrize(
    ("command", "given"),
    [
        ("audit", ("--classes", "names.txt")),
        ("report", ("--input-size", 64)),
        ("compare", ("--mean", 0)),
        ("evaluate", ("--classes", "names.txt")),
    ],
)
def test_a_saved_model_refuses_what_it_would_ignore(command, given, here, run, net, folder):
    xb.save(xb.wrap_classifier(net, input_size=32), "saved")
    code, _, err = run(command, "saved", folder, *given)
    assert code == 1 and f"{given[0]} cannot be used here: saved is a saved model" in err


@pytest.mark.parametrize(
    "stored",
    [
        {"classes": NAMES},
        {"class_to_idx": {"cyst": 2, "Tumour": 0, "benign": 1}},
        {"meta": {"id2label": {"2": "cyst", "0": "Tumour", "1": "benign"}}},
        {"args": argparse.Namespace(class_names=NAMES)},
    ],
)
def test_a_checkpoint_that_stores_its_class_names(stored, net, evaluated):
    torch.save({"model": net.state_dict(), **stored}, "best.pt")
    result = evaluated(*SAID, "--no-check")
    assert result["setup"]["classes"] == {"value": NAMES, "origin": "stored"}
    assert result["accuracy"] > 0.9


@pytest.mark.parametrize("key", ["model_state_dict", "net", "weights"])
def test_the_files_one_set_of_weights_loads(key, net, here):
    optimizer = torch.optim.Adam(copy.deepcopy(net).parameters()).state_dict()
    optimizer["state"] = {0: {"exp_avg": torch.ones(3)}}
    more = {"optimizer_state_dict": optimizer, "loss": torch.tensor(0.1), "best": np.float64(0.9)}
    torch.save({"epoch": 3, key: net.state_dict(), **more}, "best.pt")
    loaded = classifier("test_resnet", ModelOptions(here / "best.pt"))
    assert_close(loaded.model.state_dict(), net.state_dict())


def test_a_model_beside_its_average(net, evaluated):
    poor = net.state_dict() | {"fc.weight": torch.zeros_like(net.fc.weight)}
    torch.save({"model_ema": poor, "model": net.state_dict()}, "best.pt")
    result = evaluated(*SAID)
    assert result["accuracy"] > 0.9 and 'weights "model" in best.pt' in result["setup"]["text"]
    chosen = evaluated(*SAID, "--weights", "model_ema", "--no-check")
    assert chosen["accuracy"] == pytest.approx(1 / 3)
    assert 'with the weights "model" in best.pt' in evaluated(*SAID, "--weights", "model_ema")
    assert '"model" and "model_ema"' in evaluated("--weights", "average")

    torch.save({"model": poor, "model_ema": net.state_dict()}, "best.pt")
    result = evaluated(*SAID)
    assert result["accuracy"] > 0.9 and '"model_ema" in best.pt (found)' in result["setup"]["text"]


@pytest.mark.parametrize(
    "name", ["torchvision:shufflenet_v2_x0_5", "torchvision.models:squeezenet1_1"]
)
def test_a_torchvision_model_by_name(name, here):
    theirs = torchvision.models.get_model(name.partition(":")[2], num_classes=3).eval()
    torch.save(theirs.state_dict(), "best.pt")
    x = torch.randn(1, 3, 64, 64)
    assert torch.equal(classifier(name, ModelOptions(here / "best.pt"))(x), theirs(x))


def test_a_transformers_size_is_in_its_checkpoint(here):
    torch.save(timm.create_model("test_vit", img_size=64, num_classes=3).state_dict(), "best.pt")
    setup = FrozenClassifier.copying(classifier("test_vit", ModelOptions(here / "best.pt"))).setup(
        False
    )
    assert (setup.values["size"], setup.origins["size"]) == ([64, 64], "stored")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda net: torch.jit.trace(net, torch.ones(2, 3, 32, 32))]
)
def test_torchscript(make, here, run, net, folder):
    make(net).save("scripted.pt")
    code, out, _ = run("evaluate", "scripted.pt", folder, *SAID, "--split", "all", "--json")
    assert code == 0 and json.loads(out)["accuracy"] > 0.9
    scripted, x = torch.jit.load("scripted.pt"), torch.randn(1, 3, 32, 32)
    ours, theirs = (
        xb.attribute(one, x, "integrated_gradients", steps=256).maps for one in (scripted, net)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    for needs_hooks in (
        lambda: xb.attribute(scripted, x, "gradcam"),
        lambda: xb.attribute(scripted, x, "deeplift"),
        lambda: xb.attribute(scripted, x, "libragrad"),
        lambda: xb.wrap_with_debate(scripted),
    ):
        with pytest.raises(xb.XBottleneckError, match="TorchScript"):
            needs_hooks()
    audit = xb.audit(xb.declare(scripted, check=False), folder, cues=["tone", "pattern"])
    assert not audit.patterns and {one.cue for one in audit.findings} == {"tone"}


class Logged(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).softmax(1).log()


def test_a_head_that_ends_in_log_softmax(folder):
    transform = torchvision.transforms.Compose(
        [torchvision.transforms.Resize((64, 64)), *TRANSFORM.transforms[1:]]
    )
    net = trained_on(folder, transform, steps=20)

    def measured(model):
        declared = xb.declare(model, preprocessing=transform)
        audit = xb.audit(declared, folder, cues="pattern", names=False, patterns=2)
        return [one.effect for one in audit.patterns], our_logits(audit.remove(0, folder), folder)

    bare_effects, bare_logits = measured(net)
    for ending in (nn.Sequential(net, nn.LogSoftmax(1)), Logged(net)):
        effects, logits = measured(ending)
        assert effects == pytest.approx(bare_effects, abs=1e-3)
        assert_close(logits, bare_logits, atol=1e-2, rtol=0)
