import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import marked
import pytest
import timm
import torch
from models.holders import tiny_held
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from toys import KINDS, pixel_net, same_weights, vector_data, vector_model, vectors

import xbottleneck as xb

FIXTURES = Path(__file__).parents[1] / "fixtures"
MEANT = {"config_sha256": "edited"}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes | MEANT))


@pytest.fixture
def saved(trained, tmp_path):
    return xb.save(trained, tmp_path / "model")


def test_format_1_opens_whole():
    model = xb.load(FIXTURES / "format-1" / "model")
    expected = json.loads((FIXTURES / "format-1" / "expected.json").read_text())
    explanation = model.explain(FIXTURES / "format-1" / "image.png", expected["intervene"])
    assert model.classes == expected["classes"] and list(model.concepts.slots) == expected["slots"]
    assert explanation.logits.tolist() == pytest.approx(expected["logits"], abs=1e-3)
    assert explanation.contributions == pytest.approx(expected["contributions"], abs=1e-3)
    assert explanation.validation_accuracy == expected["validation_accuracy"]


OTHER_PROCESS = """
import socket, sys
def refuse(*arguments, **options):
    raise SystemExit("the network was used")
socket.socket.connect = socket.getaddrinfo = refuse
import xbottleneck as xb
from safetensors.torch import save_file
save_file(vars(xb.load(sys.argv[1]).predict(sys.argv[2], {"colour": "red"})), sys.argv[3])
"""


def test_another_process_with_no_network_gives_identical_output(
    trained, saved, shapes_data, tmp_path
):
    image, out = shapes_data.paths[0], tmp_path / "out.safetensors"
    subprocess.run([sys.executable, "-c", OTHER_PROCESS, saved, image, out], check=True)
    assert_close(load_file(out), vars(trained.predict(image, {"colour": "red"})), atol=0, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_head_on_a_plain_module(kind, tmp_path):
    model, x = vector_model(kind, predictor=[4]), vectors(4)[0]
    xb.fit(model, vector_data(), epochs=1)
    with pytest.warns(xb.XBottleneckWarning, match="will need backbone="):
        xb.save(model, tmp_path / "model")
    with pytest.raises(xb.StorageError, match="backbone=model"):
        xb.load(tmp_path / "model")
    loaded = xb.load(tmp_path / "model", backbone=nn.Identity())
    assert loaded.explain(x[0], {"idle": 1}).to_dict() == model.explain(x[0], {"idle": 1}).to_dict()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {"in_chans": 1, "global_pool": "max", "num_classes": 0}),
        ("test_resnet", {"output_stride": 16}),
        (
            "test_vit",
            {"img_size": (32, 64), "patch_size": 8, "reg_tokens": 2, "global_pool": "avg"},
        ),
    ],
)
def test_constructor_arguments_are_recovered(name, arguments, tmp_path):
    model = xb.wrap_classifier(timm.create_model(name, **arguments), classes=["é", "007"])
    loaded = xb.load(xb.save(model, tmp_path / "model"))
    x = torch.randn(2, *model.backbone.input_shape)
    assert torch.equal(loaded(x), model(x)) and loaded.classes == ["é", "007"]
    assert isinstance(loaded, xb.Classifier) and not loaded.is_trained
    assert loaded.backbone.preprocessing == model.backbone.preprocessing


def test_an_argument_that_leaves_no_trace_in_the_weights_is_caught(tmp_path):
    model = xb.wrap_with_cem(pixel_net(act_layer=nn.SiLU), 2, predictor=nn.Linear)
    with pytest.warns(xb.XBottleneckWarning, match="will need (backbone|predictor)=") as caught:
        folder = xb.save(model, tmp_path / "model")
    assert len(caught) == 2
    net, x = pixel_net(act_layer=nn.SiLU), torch.randn(1, 3, 32, 32)
    assert torch.equal(xb.load(folder, backbone=net, predictor=nn.Linear)(x), model(x))
    assert not same_weights(net, model.backbone.net)
    with pytest.raises(xb.StorageError, match="predictor="):
        xb.load(folder, backbone=net)
    with pytest.raises(xb.StorageError, match="computes other features"):
        xb.load(folder, backbone=pixel_net(), predictor=nn.Linear)
    with pytest.raises(xb.StorageError, match="the weight backbone"):
        xb.load(folder, backbone=timm.create_model("test_convnext"), predictor=nn.Linear)


@pytest.mark.filterwarnings("ignore::xbottleneck.base.errors.IncompleteSaveWarning")
def test_in_half_precision_only_rounding_may_change_the_features(tmp_path):
    class Scaled(nn.Linear):
        def __init__(self, factor, rounds=False):
            super().__init__(8, 8, dtype=torch.float16)
            self.factor, self.rounds = factor, rounds

        def forward(self, x):
            features = super().forward(x) * self.factor
            return features + 128 - 128 if self.rounds else features

    model = xb.wrap_classifier(Scaled(1), classes=["a", "b"])
    model(torch.zeros(2, 8, dtype=torch.float16))
    folder = xb.save(model, tmp_path / "model")
    assert xb.load(folder, backbone=Scaled(1, rounds=True))
    with pytest.raises(xb.StorageError, match="computes other features"):
        xb.load(folder, backbone=Scaled(1.1))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_or_missing_files(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-20])
    with pytest.raises(xb.StorageError, match=f"{name} is truncated or damaged"):
        xb.load(saved)
    (saved / name).unlink()
    with pytest.raises(xb.StorageError, match=name):
        xb.load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "version 99.*Upgrade"),
        ({"format": "other"}, "not from xbottleneck"),
        ({"classes": ["one", "two"]}, "the weight concept_rates is .1, 9, 4, 3. in the file"),
        ({"concepts": None}, "cannot be rebuilt"),
        (
            {"head": {"kind": "novel", "package": "xb-novel", "predictor": None}},
            'package "xb-novel"',
        ),
        ({"backbone": {"architecture": "local-dir:.", "arguments": {}}}, "no architecture"),
        (
            {"backbone": {"architecture": "test_resnet", "arguments": {"checkpoint_path": "x"}}},
            "not an argument",
        ),
    ],
)
def test_configs_that_cannot_be_used(saved, changes, message):
    edit_config(saved, **changes)
    with pytest.raises(xb.XBottleneckError, match=message):
        xb.load(saved)


@pytest.mark.parametrize("name", ["timm", "debate"])
def test_any_changed_digit_in_a_released_config_is_named(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-5-90f5c98" / name, tmp_path / "model")
    text = (folder / "config.json").read_text("utf-8")
    digits = [at for at, character in enumerate(text) if character.isdigit()]
    for at in digits[:: 1 + len(digits) // 300]:
        changed = text[:at] + str((int(text[at]) + 1) % 10) + text[at + 1 :]
        (folder / "config.json").write_text(changed, "utf-8")
        with pytest.raises(xb.StorageError, match="config.json"):
            xb.load(folder)


def test_a_config_that_was_only_laid_out_anew_opens(trained, saved):
    config = json.loads((saved / "config.json").read_text("utf-8"))
    text = json.dumps(config, indent="\t").replace("\n", "\r\n")
    (saved / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert same_weights(xb.load(saved), trained) and xb.save(trained, saved)


def test_an_edit_that_is_meant_opens_and_is_kept(trained, saved):
    edit_config(saved, classes=[name.upper() for name in trained.classes])
    assert xb.load(saved).classes == [name.upper() for name in trained.classes]
    with pytest.raises(xb.StorageError, match="was edited"):
        xb.save(trained, saved)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's list of mapped files.")
def test_a_loaded_model_does_not_keep_its_file_mapped(tmp_path):
    """Windows cannot replace a mapped file, so a model could not be saved where it came from."""
    folder = shutil.copytree(FIXTURES / "format-5" / "audit", tmp_path / "audit")
    audit = xb.load(folder, backbone=marked.Net())
    assert audit.patterns and str(folder) not in Path("/proc/self/maps").read_text()


def test_saving_again_keeps_the_users_other_files(saved):
    (saved / "notes.txt").write_text("mine")
    xb.save(xb.wrap_classifier(pixel_net()), saved)
    assert (saved / "notes.txt").read_text() == "mine" and not xb.load(saved).concepts
    assert [entry.name for entry in saved.parent.iterdir()] == ["model"]


def test_other_folders_and_files_are_not_overwritten(trained, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for target, message in (
        (tmp_path, "not a saved model"),
        (tmp_path / "config.json", "is a file"),
    ):
        with pytest.raises(xb.StorageError, match=message):
            xb.save(trained, target)
    assert (tmp_path / "config.json").read_text() == "{}"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize(
    ("step", "call"), [("fsync", 1), ("fsync", 2), ("rename", 1), ("rename", 2)]
)
def test_an_interrupted_save_leaves_the_old_model(trained, saved, monkeypatch, step, call, error):
    real, calls = getattr(os, step), []

    def fail(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, step, fail)
    with pytest.raises((KeyboardInterrupt, xb.StorageError)):
        xb.save(xb.wrap_classifier(pixel_net()), saved)
    assert same_weights(xb.load(saved), trained)
    assert [entry.name for entry in saved.parent.iterdir()] == ["model"]


def test_a_kill_between_the_two_renames_loses_nothing(trained, saved):
    (saved / "notes.txt").write_text("mine")
    saved.rename(saved.with_name(".model.previous"))
    assert same_weights(xb.load(saved), trained)
    xb.save(trained, saved)
    assert (saved / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("recipe", ["default", "published"])
def test_format_2_opens_whole(recipe):
    expected = json.loads((FIXTURES / "format-2" / "expected.json").read_text())[recipe]
    debate = xb.load(FIXTURES / "format-2" / recipe).explain(FIXTURES / "format-1" / "image.png")
    assert debate.logits.tolist() == pytest.approx(expected["logits"], abs=1e-3)
    assert [a.feature for a in debate.arguments] == expected["features"]
    assert [a.weight for a in debate.arguments] == pytest.approx(expected["weights"], abs=0.02)
    assert [len(a.examples) for a in debate.arguments] == expected["examples"]
    assert (list(debate.claims), debate.validation) == (expected["claims"], expected["validation"])


def test_a_debate_with_the_retired_judge_cannot_be_fitted_again(shapes_data):
    with pytest.raises(xb.UsageError, match="still open, but can no longer be fitted"):
        xb.fit(xb.load(FIXTURES / "format-2" / "default"), shapes_data)


def test_format_5_opens_whole():
    folder, x = FIXTURES / "format-5", marked.batch(marked.pictures(60, 0))[:3]
    expected = json.loads((folder / "expected.json").read_text())
    audit, debater = (xb.load(folder / name, backbone=marked.Net()) for name in ("audit", "debate"))
    assert [one.name for one in audit.patterns] == expected["names"]
    assert [one.share for one in audit.patterns] == pytest.approx(expected["shares"])
    assert crop_digests(one.image for one in audit.patterns[0].examples) == expected["crops"]
    games = debater.predict(x)
    assert games.codes.tolist() == expected["codes"]
    assert games.weights.flatten().tolist() == pytest.approx(expected["weights"], abs=1e-3)


def crop_digests(crops):
    return [hashlib.sha256(crop.tobytes()).hexdigest()[:12] for crop in crops]


def test_format_3_as_it_was_released_opens_whole():
    folder, x = FIXTURES / "format-3-bf019f4", marked.batch(marked.pictures(60, 0))[:3]
    expected = json.loads((folder / "expected.json").read_text())
    audit, repaired, debater = (
        xb.load(folder / name, backbone=marked.Net()) for name in ("audit", "repaired", "debate")
    )
    for pattern, old in zip(audit.patterns, expected["patterns"], strict=True):
        assert pattern.name == old["name"] and audit.accuracy == pytest.approx(expected["accuracy"])
        assert [list(example.box) for example in pattern.examples] == old["boxes"]
        assert crop_digests(example.image for example in pattern.examples) == old["crops"]
    telling = audit.contrast("red", "green").telling["red"]
    weights = [one["weight"] for one in expected["contrast"]["telling"]["red"]]
    assert [one.weight for one in telling] == pytest.approx(weights, abs=1e-3)

    assert_close(repaired(x), torch.tensor(expected["repaired"]), atol=1e-3, rtol=0)
    assert repaired.to_dict()["changes"] == expected["changes"]
    for argument, old in zip(debater.explain(x[0]).arguments, expected["arguments"], strict=True):
        assert (argument.name, crop_digests(argument.examples)) == (old["name"], old["crops"])
        assert argument.weight == pytest.approx(old["weight"], abs=1e-3)

    audit.patterns[0].name = None
    assert "#0 white square" in str(audit.remove(folder / "patterns.json"))


def test_format_4_opens_whole():
    folder, image = FIXTURES / "format-4", FIXTURES / "format-1" / "image.png"
    expected = json.loads((folder / "expected.json").read_text())
    sizes = {"dims": (4, 8, 8, 8), "depths": (1, 1, 1, 1), "patch_size": 1}
    net = timm.create_model("test_convnext", num_classes=9, **sizes)
    audit = xb.load(folder / "audit", backbone=net)
    assert str(audit.setup) == expected["setup"].replace("Set-up:", "Preprocessing:")
    assert [list(one.box) for one in audit.patterns[0].examples] == expected["boxes"]
    x = audit.backbone.preprocessing(Image.open(image).convert("RGB"))[None]
    assert audit.network(x)[0].tolist() == pytest.approx(expected["logits"], abs=1e-3)


@pytest.mark.filterwarnings("ignore::xbottleneck.base.errors.IncompleteSaveWarning")
def test_format_3_keeps_its_reading_of_log_probabilities(tmp_path):
    """It took them for logits, which is what declaring them to be logits does today."""
    net = nn.Sequential(pixel_net(), nn.Linear(4, 3), nn.LogSoftmax(1)).eval()
    debater = xb.wrap_with_debate(xb.declare(net, output="logits"), input_size=64)
    file = xb.save(debater, tmp_path / "old") / "config.json"
    config = json.loads(file.read_text())
    del config["origins"], config["decoding"]
    config["declaration"] = {"output": None, "many_labels": None, "legacy": False}
    file.write_text(json.dumps(config | {"format_version": 3} | MEANT))
    x = torch.randn(2, 3, 64, 64)
    assert torch.allclose(xb.load(file.parent, backbone=net)(x), net(x), atol=1e-5)


def test_format_3_opens_whole():
    folder, image = FIXTURES / "format-3", FIXTURES / "format-1" / "image.png"
    expected = json.loads((folder / "expected.json").read_text())
    sizes = {"dims": (4, 8, 8, 8), "depths": (1, 1, 1, 1), "patch_size": 1}
    net = timm.create_model("test_convnext", num_classes=9, **sizes)
    audit, debater, mimic, repaired = (
        xb.load(folder / name, backbone=net) for name in ("audit", "debate", "mimic", "repaired")
    )
    patterns = json.loads(json.dumps(audit.to_dict()["patterns"]))
    assert all(
        old.items() <= new.items() for old, new in zip(expected["audit"], patterns, strict=True)
    )
    assert audit.patterns[0].name == "rim" and len(audit.plot().axes) > 2

    arguments = debater.explain(image).arguments
    assert [a.code for a in arguments] == expected["debate"]["codes"]
    assert [a.weight for a in arguments] == pytest.approx(expected["debate"]["weights"], abs=1e-3)

    logits = mimic.explain(image).logits.tolist()
    assert logits == pytest.approx(expected["mimic"]["logits"], abs=1e-3)
    assert mimic.mimic and mimic.places == expected["mimic"]["places"]

    x = repaired.backbone.preprocessing(Image.open(image).convert("RGB"))[None]
    assert repaired(x)[0].tolist() == pytest.approx(expected["repaired"]["logits"], abs=1e-3)
    assert repaired.to_dict()["changes"] == expected["repaired"]["changes"]


def test_a_held_model_keeps_the_reading_of_format_2(tmp_path):
    folder, image = FIXTURES / "format-2-held", FIXTURES / "format-1" / "image.png"
    expected = json.loads((folder / "expected.json").read_text())
    model = xb.load(folder / "concepts", backbone=tiny_held())
    with pytest.warns(xb.XBottleneckWarning, match="will need backbone="):
        again = xb.load(xb.save(model, tmp_path / "again"), backbone=tiny_held())
    for one in (model, again):
        logits = one.explain(image, maps=False).logits.tolist()
        assert logits == pytest.approx(expected["concepts"]["logits"], abs=1e-4)

    with pytest.warns(xb.XBottleneckWarning, match="misread this model's output or its feature"):
        debate = xb.load(folder / "debate", backbone=tiny_held()).explain(image)
    assert debate.logits.tolist() == pytest.approx(expected["debate"]["logits"], abs=1e-4)
    assert [a.feature for a in debate.arguments] == expected["debate"]["features"]
    assert debate.verdict == expected["debate"]["verdict"]
