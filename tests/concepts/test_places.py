"""Concepts that are read in their places, on images whose parts are known."""

import dataclasses

import pytest
import timm
import torch
from parts import PLACES, cell_net, write_parts
from PIL import Image
from toys import vector_data, vector_model

import xbottleneck as xb


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    table, points = write_parts(folder)
    with pytest.warns(xb.XBottleneckWarning, match="match the classes"):
        return xb.load_images(folder, table, points=points)


def fitted(data, kind="cem", net=None, epochs=15, **options):
    model = xb.wrap_with_bottleneck(net or cell_net(), data.concepts, kind, **options)
    xb.fit(model, data, epochs=epochs, cache=False)
    return model


@pytest.fixture(scope="module")
def placed(data):
    return fitted(data, places=PLACES)


@pytest.mark.parametrize("kind", ["cem", "fuzzy", "hybrid"])
def test_parts_that_went_together_in_training_are_told_apart(data, placed, kind):
    own, plain = placed if kind == "cem" else fitted(data, kind, places=PLACES), fitted(data, kind)
    scores = [
        xb.evaluate(one, data, "concept_accuracy")["concept_accuracy"] for one in (own, plain)
    ]
    assert scores[0] >= 0.95 and scores[1] < 0.85


def test_localisation_and_locality_find_the_planted_truth(placed, data):
    scores = xb.evaluate(placed, data, ["localisation", "locality"])
    assert scores["localisation"] > 0.95 and scores.controls["localisation"] < 0.3
    assert scores["locality"] > 10 > 3 > scores.controls["locality"]
    crossed = {"head": ["red tail"], "tail": ["red head"]}
    with pytest.warns(xb.XBottleneckWarning, match="no better than the centre"):
        xb.evaluate(placed, data, ("localisation", {"places": crossed}))


def test_a_hidden_place_is_not_seen(placed, data, tmp_path):
    points = data.points.within(torch.tensor([4]))
    image, (x, y) = data.inputs[4], points.xy[0].long().tolist()
    whole = placed.explain(image)
    assert whole["red head"].seen and whole["red head"].map[y, x] > 0.9
    image.paste((60, 60, 60), (x - 4, y - 4, x + 4, y + 4))
    hidden = placed.explain(image)
    assert not hidden["red head"].seen and hidden["red tail"].seen
    assert "head not seen" in str(hidden) and "guessing" in str(hidden)
    hidden.plot(tmp_path / "why.png")
    assert Image.open(tmp_path / "why.png").width > 1000


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_a_transformer_with_places_saves_exports_and_is_explained(data, tmp_path):
    net = timm.create_model("test_vit", img_size=48)
    model = fitted(data, net=net, epochs=2, places={"head": "red head"}, input_size=48)
    x = data.inputs.batch(range(4), model.backbone.preprocessing)
    loaded = xb.load(xb.save(model, tmp_path / "model"))
    assert loaded.places == {"head": ["red head"]} and torch.equal(loaded(x), model(x))
    assert loaded.predict(x, {"red head": 1}).concepts[:, 0].eq(1).all()
    assert all(heat.max() == 1 for heat in loaded.explain(x[0]).maps.values())
    assert xb.export(model, tmp_path / "model.onnx").exists()
    assert (
        xb.attribute(model, x, "gradcam", relu=False).target.tolist() == model(x).argmax(1).tolist()
    )
    debater = xb.wrap_with_debate(model)
    xb.fit(debater, data)
    assert torch.allclose(debater.predict(x).logits, model(x), atol=1e-4)


def test_wrong_places(data):
    with pytest.raises(xb.DataError, match='point for "haed".*Did you mean "head"'):
        fitted(data, places={"haed": ["red head"]})
    with pytest.raises(xb.DataError, match="needs a few points"):
        fitted(dataclasses.replace(data, points=None), places=PLACES)
    with pytest.raises(xb.UsageError, match="in two places"):
        fitted(data, places={"head": ["red head"], "tail": ["red head"]})


def test_a_question_that_changes_nothing_is_not_asked():
    model = vector_model("fuzzy")
    model.mark_trained(True)
    with torch.no_grad():
        model.head.predictor.weight[:, 3:] = 0
    x = torch.zeros(5)
    assert model.explain(x, policy="uncertain").next_question == "colour"
    assert model.explain(x, {"colour": "red"}, policy="uncertain").next_question is None


def test_leakage_and_impurity_see_what_is_planted():
    data, names = vector_data(1500, noise=0.02), ["leakage", "oracle_impurity"]
    model = vector_model("fuzzy")
    model.mark_trained(True)
    with torch.no_grad():
        model.head.scorer.weight.copy_(8 * torch.eye(5))
        model.head.scorer.bias.fill_(-4)
        model.head.scorer.weight[:3] *= 0.02  # too weak for one colour to shape another's softmax
        clean = xb.evaluate(model, data, names)
        model.head.scorer.weight[4, :4] = torch.tensor([0.0, 1, 2, 3])  # "idle" learns the class
    leaky = xb.evaluate(model, data, names)
    assert leaky["leakage"] > clean["leakage"] + 0.1 and clean.controls["leakage"] < 0.03
    assert leaky["oracle_impurity"] > clean["oracle_impurity"]
    assert clean["oracle_impurity"] < clean.controls["oracle_impurity"]


def test_corrections_decide_on_spoilt_images(placed, data):
    shifts = [("shifted_accuracy", {"shift": shift}) for shift in ("noise", "colour")]
    scores = xb.evaluate(placed, data, shifts, split="val")
    noise, colour = scores
    # The classes are colours, so with those rotated the uncorrected model is at chance or below.
    assert scores[noise] > 0.9 and scores[colour] > 0.9 and scores.controls[colour] <= 0.5
