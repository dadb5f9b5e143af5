"""Saved models of formats 5 to 7, and the `state_dict` of a wrapper of each."""

import json
from pathlib import Path

import homemade
import marked
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import species

import xbottleneck as xb

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-5-90f5c98"
IMAGE = FOLDER.parent / "format-1" / "image.png"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
NETS = {"timm": homemade.small_convnext, "homemade": homemade.cnn}
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.base.errors.IncompleteSaveWarning")


def check_answers(model, name):
    prediction = model.predict(IMAGE, {"colour": "red"})
    assert prediction.logits[0].tolist() == pytest.approx(EXPECTED[name]["logits"], abs=1e-4)
    assert prediction.concepts[0].tolist() == pytest.approx(EXPECTED[name]["concepts"], abs=1e-4)
    assert "mean nothing" not in str(model.explain(IMAGE, maps=False))


def wrapped(name):
    data = xb.datasets.shapes(20)
    options = {"classes": data.classes, "input_size": 32, "embedding_size": 4}
    return xb.wrap_with_cem(NETS[name](), data.concepts, **options)


@pytest.mark.parametrize("name", NETS)
def test_a_saved_concept_model_gives_the_same_answers(name, tmp_path):
    model = xb.load(FOLDER / name, backbone=NETS[name]())
    check_answers(model, name)
    check_answers(xb.load(xb.save(model, tmp_path / "again"), backbone=NETS[name]()), name)


@pytest.mark.parametrize("name", NETS)
def test_a_state_dict_gives_the_same_answers(name):
    model, again = wrapped(name), wrapped(name)
    model.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    check_answers(model, name)
    again.load_state_dict(model.state_dict())
    check_answers(again, name)


def test_a_debate_on_one_of_two_branches_opens_as_it_was():
    debate = xb.load(FOLDER / "debate", backbone=homemade.TwoBranches()).explain(IMAGE)
    assert debate.logits.tolist() == pytest.approx(EXPECTED["debate"]["logits"], abs=1e-4)
    weights = [argument.weight for argument in debate.arguments]
    assert weights == pytest.approx(EXPECTED["debate"]["weights"], abs=1e-4)


def test_format_6_opens_whole():
    folder = FOLDER.parent / "format-6"
    expected = json.loads((folder / "expected.json").read_text())
    model = xb.wrap_with_cem(homemade.cnn(), xb.datasets.shapes(20).concepts, embedding_size=4)
    model.load_state_dict(load_file(folder / "concepts.safetensors"))
    for one in (model, xb.load(folder / "concepts", backbone=homemade.cnn())):
        logits = one.predict(IMAGE, {"colour": "red"}).logits[0].tolist()
        assert logits == pytest.approx(expected["logits"], abs=1e-4)
        assert one.classes == expected["classes"]
    audit = xb.load(folder / "audit", backbone=marked.Net())
    assert audit.verdict == expected["verdict"]
    assert [list(group[:3]) for group in audit.results.weak_groups] == expected["weak"]


def test_format_7_keeps_its_whitening_and_propagation():
    folder = FOLDER.parent / "format-7"
    expected = json.loads((folder / "expected.json").read_text())
    model = xb.wrap_with_cem(nn.Identity(), species(12).concepts, embedding_size=4).eval()
    model.load_state_dict(load_file(folder / "concepts.safetensors"))
    for one in (model, xb.load(folder / "concepts", backbone=nn.Identity())):
        for name, propagate in (("default", None), ("alone", False)):
            logits = one.predict(
                torch.tensor([expected["x"]]), {"a": 1}, propagate=propagate
            ).logits
            assert logits[0].tolist() == pytest.approx(expected[name], abs=1e-4)
