"""Concepts from words, with an annotator whose skill is known."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_siglip import write_siglip
from torch import nn
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.data.schema import SlotLayout
from xbottleneck.labelling.calibration import calibrated
from xbottleneck.labelling.checks import check_concepts
from xbottleneck.labelling.choosing import most_typical

WORDS = {"colour": ["blue", "red", "yellow"], "hollow": None}


@pytest.fixture
def half_right(shapes_data):
    """An annotator that knows the colours, and guesses at all else."""
    colours = shapes_data.concept_values[:, shapes_data.concepts.span("colour")]
    position = {shapes_data.inputs.stamp(row): row for row in range(len(shapes_data))}

    def annotator(query):
        rows = [position[query.images.stamp(row)] for row in range(len(query.images))]
        noise = torch.randn(len(rows), len(query.concepts.slots), generator=torch.manual_seed(1))
        if "colour" in query.concepts:
            noise[:, query.concepts.span("colour")] += 6 * colours[rows]
        return SlotLayout(query.concepts).probabilities(noise)

    with xb.register("annotators", "half", lambda: annotator):
        yield "half"


def labelled_only(data, rows):
    values = torch.full_like(data.concept_values, torch.nan)
    values[rows] = data.concept_values[rows]
    return dataclasses.replace(data, concept_values=values)


def fitted(data, **options):
    model = xb.wrap_with_cem(options.pop("net", None) or pixel_net(), data.concepts, **options)
    xb.fit(model, data, epochs=options.get("epochs", 8))
    return model


@pytest.mark.filterwarnings("ignore:Steerability")
def test_model_labels_are_never_scored_as_truth(shapes_folder, half_right, tmp_path):
    data = xb.annotate(shapes_folder, WORDS, annotator=half_right)
    assert "100.0% model-labelled" in repr(data) and data.person_values.isnan().all()
    model = xb.load(xb.save(fitted(data, input_size=64), tmp_path / "model"))
    scores = xb.evaluate(model, data)
    assert not {"concept_accuracy", "concept_f1", "concept_auc", "intervened_accuracy"} & set(
        scores
    )
    assert scores["word_accuracy"] > scores["meaningless_accuracy"]
    text = str(model.explain(data.paths[0]))
    assert "model-labelled, not checked" in text and "No person has checked" in text


def test_a_persons_labels_win_and_check_the_words(shapes_data, half_right, tmp_path):
    rows = torch.cat([shapes_data.rows("val"), torch.arange(40)])
    partial, table = labelled_only(shapes_data, rows), tmp_path / "words.csv"
    with pytest.warns(xb.XBottleneckWarning, match='failed the check.*"hollow"'):
        data = xb.annotate(partial, WORDS, annotator=half_right, out=table)
    assert torch.equal(data.concept_values[rows], shapes_data.concept_values[rows])
    assert xb.check_words(data)["colour"].verdict == "passed"
    again = xb.load_images(data.paths[0].parents[1], table)
    assert again.concepts == data.concepts and again.splits.keys() == data.splits.keys()
    torch.testing.assert_close(
        again.concept_values, data.concept_values, atol=1e-4, rtol=0, equal_nan=True
    )
    assert torch.equal(again.model_labels.used, data.model_labels.used)
    with pytest.raises(xb.StorageError, match="would be lost"):
        xb.annotate(data.paths[0].parents[1], WORDS, annotator=half_right, out=table)
    model = fitted(again, input_size=64)
    assert model.checks["colour"].images == len(data.rows("val"))
    assert "A person checked 2 of 2 concepts" in str(model.explain(data.paths[0]))


def test_an_edited_cell_is_a_persons_label(shapes_folder, half_right, tmp_path):
    xb.annotate(shapes_folder, WORDS, annotator=half_right, out=tmp_path / "t.csv")
    table = pd.read_csv(tmp_path / "t.csv", dtype=str)
    table.loc[5, "hollow"] = "Yes"
    table.to_csv(tmp_path / "t.csv", index=False, sep=";")
    given = xb.load_images(shapes_folder, tmp_path / "t.csv").person_values
    assert given[5, 3] == 1 and (~given.isnan()).sum() == 1


def test_the_real_loading_code_and_its_cache(shapes_folder, tmp_path, monkeypatch):
    folder = write_siglip(tmp_path / "siglip")
    first = xb.annotate(
        shapes_folder, WORDS, annotator=folder, phrases={"hollow": ["a dot", "red"]}
    )
    assert torch.allclose(first.concept_values[:, :3].sum(1), torch.ones(90))
    monkeypatch.setattr(type(first.inputs), "__getitem__", None)
    assert xb.annotate(first, ["a ruler"], annotator=folder).concepts.names[-1] == "a ruler"
    xb.testing.check_annotator("siglip", model=folder)
    with pytest.raises(xb.testing.ConformanceError, match="one for each image and slot"):
        xb.testing.check_annotator(lambda: lambda query: torch.zeros(1, 1))


def test_checks_by_hand():
    concepts = xb.Concepts(["good", "bad", "rare", "skipped"])
    truth = torch.tensor([[row % 2, row % 2, row == 0, np.nan] for row in range(40)])
    said = torch.stack(
        [truth[:, 0], (torch.arange(40) // 2 % 2).float(), truth[:, 2], truth[:, 0]], 1
    )
    checks = check_concepts(concepts, said, truth, torch.arange(len(said)))
    assert [one.verdict for one in checks.values()] == [
        "passed",
        "failed",
        "too few to tell",
        "not checked",
    ]
    assert (checks["good"].auc, checks["bad"].auc) == (1, 0.5)


def test_a_few_labels_fix_words_that_say_nothing():
    features = torch.randn(4, 16).repeat(50, 1) + 0.2 * torch.randn(200, 16)
    truth, guessed = (torch.arange(200) % 4 == 0).float()[:, None], torch.rand(200, 1)
    rows = most_typical(features, torch.zeros(200, dtype=torch.bool), 4, 0)
    assert sorted(rows % 4) == [0, 1, 2, 3]
    given = truth.where(torch.arange(200)[:, None] < 12, torch.nan)
    fixed = calibrated(SlotLayout(xb.Concepts(1)), given, guessed, features, torch.ones(200).bool())
    assert torch.equal(fixed.round(), truth)


@pytest.fixture(scope="module")
def classifier(shapes_data):
    net = xb.wrap_classifier(pixel_net(), input_size=64)
    xb.fit(net, shapes_data, epochs=30, cache=False)
    return net


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize("source", ["wrapped", "timm", "one output"])
def test_a_mimic_needs_no_class_labels(shapes_data, classifier, source, tmp_path):
    net = copy.deepcopy(classifier)
    x = shapes_data.inputs.batch(range(90), net.backbone.preprocessing)
    if source != "wrapped":
        features, net = net.backbone(x), net.backbone.net
        count = 4 if source == "timm" else 1
        net.reset_classifier(count)
        net.fc.weight.data = torch.pca_lowrank(features, count)[2].T * 20 / features.std(0).norm()
        net.fc.bias.data = -net.fc.weight.data @ features.mean(0)
        net = xb.declare(net if count > 1 else nn.Sequential(net, nn.Sigmoid()), input_size=64)
    bare = dataclasses.replace(shapes_data, labels=torch.full((90,), -1), classes=[])
    model = xb.wrap_with_cem(net, bare.concepts, mimic=True)
    xb.fit(model, bare)
    theirs = (net(x)[:, 0] > 0.5).long() if source == "one output" else net(x).argmax(1)
    same = theirs == model(x).argmax(1)
    scores = xb.evaluate(model, bare, split="all")
    assert scores["agreement"] == pytest.approx(same.float().mean()) and scores["agreement"] > 0.75
    assert 0 <= scores["unexplained"] <= 1 and scores["effect_agreement"] > 0
    loaded = xb.load(xb.save(model, tmp_path / "m"), backbone=model.backbone.net)
    row = int(same.float().argmin())
    explanation = loaded.explain(x[row], maps=False)
    assert (
        explanation.agrees == same[row] and explanation.original_name == model.classes[theirs[row]]
    )
    assert ("Your classifier disagrees" in str(explanation)) != explanation.agrees
