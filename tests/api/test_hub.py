"""Sharing, against a folder that stands in for the Hub."""

import huggingface_hub
import pytest
import torch
from private import contents, pictures_in

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def test_a_model_comes_back_as_it_went(hub, trained, shapes_data, run):
    trained.classes[0] = "<script>|x"
    assert xb.push_to_hub(trained, "lab/shapes") == "stand-in/lab/shapes"
    loaded, image = xb.load("hf-hub:lab/shapes@v1"), shapes_data.paths[0]
    assert torch.equal(loaded.predict(image).logits, trained.predict(image).logits)
    assert (hub / "lab/shapes/.private").exists() and (hub / "downloads/lab/shapes/v1").exists()
    assert r"\<script\>\|x" in (hub / "lab/shapes/README.md").read_text()
    assert run("explain", "hf-hub:lab/shapes", image)[0] == 0


def test_the_card_holds_the_measured_figures(hub, trained, shapes_data):
    xb.push_to_hub(trained, "lab/shapes", shapes_data, private=False)
    card = huggingface_hub.ModelCard.load(hub / "lab/shapes/README.md")
    assert card.data.library_name == "xbottleneck"
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in card.text.splitlines()]
    for name, value in xb.evaluate(trained, shapes_data).items():
        assert [name, f"{value:.4f}"] in rows


@pytest.mark.parametrize("kind", ["audit", "debate"])
def test_crops_go_up_only_when_asked_for(hub, debater, planted, kind):
    quick = {"cues": ["border"], "names": False, "effects": False, "split": "val"}
    model = debater if kind == "debate" else xb.audit(debater, planted, **quick)
    for options, has_crops in (({}, False), ({"examples": 2}, True)):
        xb.push_to_hub(model, "lab/model", **options)
        sent = b"".join(contents(hub / "lab/model").values())
        assert any(pictures_in(sent)) == (b"Crops of training images" in sent) == has_crops
        loaded = xb.load("hf-hub:lab/model")
        shown = loaded.patterns if kind == "audit" else loaded.explain(planted.inputs[0]).arguments
        assert max(len(one.examples) for one in shown) == 2 * has_crops


def test_a_private_model_does_not_go_into_a_public_repository(hub, trained):
    xb.push_to_hub(trained, "lab/shapes", private=False)
    before, trained.classes[0] = contents(hub / "lab/shapes"), "secret"
    with pytest.raises(xb.StorageError, match="exists and is public"):
        xb.push_to_hub(trained, "lab/shapes", overwrite=True)
    assert contents(hub / "lab/shapes") == before


@pytest.mark.parametrize("there", ["config.json", "pytorch_model.bin", "README.md", "a debate"])
def test_what_is_in_a_repository_is_not_replaced(hub, trained, debater, there):
    xb.push_to_hub(debater if there == "a debate" else trained, "lab/shapes")
    if there == "pytorch_model.bin":
        (hub / "lab/shapes/config.json").unlink()
    if there != "a debate":
        (hub / "lab/shapes" / there).write_text("{}")
    before = contents(hub / "lab/shapes")
    with pytest.raises(xb.StorageError, match=r"^lab/shapes.*overwrite=True"):
        xb.push_to_hub(trained, "lab/shapes")
    assert contents(hub / "lab/shapes") == before
    xb.push_to_hub(trained, "lab/shapes", overwrite=True)
    assert xb.load("hf-hub:lab/shapes").concepts == trained.concepts


def test_a_repository_that_is_not_there(hub):
    with pytest.raises(xb.StorageError, match="Could not download hf-hub:lab/nothing"):
        xb.load("hf-hub:lab/nothing")
