"""Corrections: whether they steer, which to ask for, and what they do to accuracy."""

import dataclasses
import itertools
import json

import pytest
import torch
from torch import nn
from toys import CLASSES, CONCEPTS, KINDS, same_weights, vector_data, vector_model, vectors

import xbottleneck as xb
from xbottleneck.concepts.loss import AllowedClasses

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def leaky():
    """The input gives the class away by itself, so a model has no need to heed its concepts."""
    x, labels, concepts = vectors(600)
    x = torch.cat([x, 3 * torch.eye(6)[labels].repeat(1, 4)], 1)
    return xb.load_tensors(x, labels, concepts, concept_names=CONCEPTS, classes=CLASSES)


def fitted(data, kind="cem", **settings):
    model = xb.wrap_with_bottleneck(nn.Identity(), data.concepts, kind)
    xb.fit(model, data, **({"epochs": 25} | QUIET | settings))
    return model


def test_the_default_steers_and_the_published_recipe_is_told_that_it_does_not(leaky):
    ours = xb.evaluate(fitted(leaky), leaky)
    assert ours["steerability"] > 0.98 and ours["steerability_ceiling"] == ours["accuracy"] == 1
    assert not ours.notes
    published = fitted(leaky, recipe="published")
    with pytest.warns(xb.XBottleneckWarning, match="the input outweighs a correction"):
        theirs = xb.evaluate(published, leaky)
    assert theirs["steerability"] < 0.6 and "Steerability is low" in str(theirs)
    assert "Corrections may not decide" in str(published.explain(leaky.inputs[0]))


def test_a_loop_of_ones_own_steers_too(leaky):
    model = xb.wrap_with_cem(nn.Identity(), leaky.concepts, classes=leaky.classes)
    model(leaky.inputs[0][None])
    loss, optimizer = xb.ConceptLoss(model.train()), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        for batch in torch.utils.data.DataLoader(leaky.dataset(model), 32, shuffle=True):
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
    assert xb.evaluate(model, leaky, "steerability")["steerability"] > 0.95


def test_swapping_costs_nothing_where_concepts_do_not_give_the_class():
    data = xb.datasets.dot()
    net = nn.Sequential(nn.Linear(4, 128), nn.LeakyReLU(), nn.Linear(128, 128), nn.LeakyReLU())
    model = xb.wrap_with_cem(net, data.concepts)
    xb.fit(model, data, finetune=True, **QUIET)
    with pytest.warns(xb.XBottleneckWarning, match="do not determine the class"):
        result = xb.evaluate(model, data)
    assert result["accuracy"] > 0.96


def test_concepts_allow_the_classes_that_they_occur_with():
    labels = torch.arange(300) % 3
    allowed = AllowedClasses(1, 1, 4, from_batches=True)
    allowed.learn((labels == 2).float()[:, None], labels)
    weights = allowed(torch.tensor([[0.0], [1.0]]), torch.tensor([-1, -1]))[:, 0].exp()
    assert weights.round().tolist() == [[1, 1, 0, 0], [0, 0, 1, 0]]


def planted_model(weights):
    """Concept logits are the inputs. The second class's lead is a weighted sum, less 1."""
    names = [f"c{index}" for index in range(len(weights))]
    model = xb.wrap_with_bottleneck(nn.Identity(), names, "fuzzy", classes=["no", "yes"])
    model(torch.zeros(1, len(names)))
    model.head.scorer.weight.data, model.head.scorer.bias.data = torch.eye(3), torch.zeros(3)
    model.head.predictor.weight.data = torch.tensor([[0.0] * len(names), weights])
    model.head.predictor.bias.data = torch.tensor([0.0, -1.0])
    return model


def test_policies_ask_about_what_is_unsure_or_what_matters():
    # c0 is a toss-up that changes nothing, c1 is doubtful and decides, and c2 is certain.
    model, x = planted_model([0.0, 6.0, 0.5]), torch.tensor([0.0, -1.0, 12.0])
    assert model.explain(x, policy="uncertain").next_question == "c1"
    assert planted_model([0.3, 6.0, 0.5]).explain(x, policy="uncertain").next_question == "c0"
    assert model.explain(x).next_question == "c1" and "Check next: c1" in str(model.explain(x))
    assert model.explain(x, {"c0": 1, "c1": 0}).next_question == "c2"
    assert model.explain(x, {"c0": 1, "c1": 1, "c2": 1}).next_question is None
    with pytest.raises(xb.UsageError, match="true answers"):
        model.explain(x, policy="oracle")


def test_the_correction_that_changes_the_class_by_hand():
    model, x = planted_model([0.6, 0.1, 0.7]), torch.full((3,), -20.0)
    found = model.explain(x).counterfactual
    assert (found.corrections, found.class_name) == ({"c2": "yes", "c0": "yes"}, "yes")
    assert model.explain(x, {"c0": 0}).counterfactual is None
    assert json.dumps(model.explain(x).to_dict()["counterfactual"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_no_smaller_correction_exists(kind, seed):
    torch.manual_seed(seed)
    model, x = vector_model(kind), 2 * torch.randn(5)
    model.head.predictor.weight.data.normal_()
    explanation, choices = model.explain(x), [(None, *c.choices) for c in model.concepts]
    every = [
        {name: value for name, value in zip(CONCEPTS, values, strict=True) if value}
        for values in itertools.product(*choices)
    ]
    changing = [
        given
        for given in every
        if given and model.predict(x[None], given).logits.argmax() != explanation.prediction
    ]
    found = explanation.counterfactual
    if changing:
        assert found.corrections in changing and len(found.corrections) == min(map(len, changing))
    else:
        assert found is None


@pytest.fixture(scope="module")
def noisy():
    data = vector_data(900, noise=0.45)
    return data, fitted(data), fitted(data, "fuzzy")


def test_curves_run_from_the_accuracy_to_the_corrected_accuracy(noisy, tmp_path):
    data, cem, _ = noisy
    policies, answers = xb.available("policies"), ["true", "noisy", "wrong"]
    curves = xb.intervention_curves(cem, data, policies=policies, answers=answers, **QUIET)
    ends = xb.evaluate(cem, data, ["accuracy", "intervened_accuracy"])
    after_one = {}
    for policy in policies:
        true, some_wrong, wrong = (curves.accuracy("cem", policy, source) for source in answers)
        assert [true[0], true[3]] == pytest.approx(list(ends.values()))
        assert true[3] > some_wrong[3] > wrong[3] == 0
        after_one[policy] = true[1]
    assert after_one["oracle"] >= after_one["expected_change"] > after_one["random"]
    curves.plot(tmp_path / "curves.png")
    assert "expected_change" in str(curves) and json.dumps(curves.to_dict())


def test_models_get_the_same_questions_and_share_one_pass(noisy, monkeypatch):
    data, cem, fuzzy = noisy
    passes, forward = [], nn.Identity.forward
    monkeypatch.setattr(nn.Identity, "forward", lambda s, x: passes.append(len(x)) or forward(s, x))
    models = {"a": cem, "b": fuzzy, "c": cem}
    curves = xb.intervention_curves(models, data, answers="noisy", repeats=2, **QUIET)
    assert curves.accuracy("a") == curves.accuracy("c") != curves.accuracy("b")
    assert sum(size for size in passes if size > 1) == len(data.rows("test"))


def test_a_second_opinion_is_matched_by_file(trained, shapes_data, shapes_folder, tmp_path):
    lines = (shapes_folder / "labels.csv").read_text().splitlines()
    (tmp_path / "second.csv").write_text("\n".join([lines[0], *lines[:45:-1]]))
    second = xb.load_images(shapes_folder, tmp_path / "second.csv")
    curves = xb.intervention_curves(trained, shapes_data, answers=["true", second], **QUIET)
    assert curves.size == int((shapes_data.rows("test") >= 45).sum())
    assert curves.accuracy(answers="true") == curves.accuracy(answers="second opinion")


def test_a_group_is_one_question():
    names = ["wing::red", "tail", "wing::blue"]
    x = torch.rand(200, 3).round()
    data = xb.load_tensors(x, x[:, 0].long(), x, concept_names=names)
    model = fitted(data, epochs=2)
    lengths = [
        len(xb.intervention_curves(model, data, by=by).accuracy()) for by in ("group", "concept")
    ]
    assert lengths == [3, 4] and model.explain(x[0], {"tail": 1}).next_question == "wing"


def test_the_information_plane_does_not_change_the_training(leaky, tmp_path):
    model = xb.wrap_with_cem(nn.Identity(), leaky.concepts)
    plane = xb.information_plane(model, leaky, epochs=6, every=2, **QUIET)
    assert same_weights(model, fitted(leaky, epochs=6)) and plane.epochs == [1, 3, 5]
    shares = leaky.labels[leaky.rows("test")].bincount() / plane.size
    assert plane.labels[-1] == pytest.approx(float(-(shares * shares.log2()).sum()), abs=0.02)
    assert plane.inputs[-1] >= plane.labels[-1] >= plane.concepts[-1] > 0
    plane.plot(tmp_path / "plane.png")


def test_probes_find_what_embeddings_carry_and_a_hard_bottleneck_drops(tmp_path):
    data, found = vector_data(600), {}
    for kind in ("cem", "boolean"):
        model = xb.wrap_with_bottleneck(nn.Identity(), [data.concepts["colour"]], kind)
        xb.fit(model, data, epochs=15, **QUIET)
        found[kind] = xb.probe_concepts(model, data, **QUIET)
    assert list(found["cem"].accuracy) == ["spotted", "idle"]
    assert found["cem"].accuracy["spotted"] > 0.95 and found["boolean"].accuracy["spotted"] < 0.65
    assert found["boolean"].features["spotted"] > 0.95 and "(mean)" in str(found["cem"])
    found["cem"].plot(tmp_path / "probes.png")


def test_neighbours_and_tsne_follow_the_concept(leaky, tmp_path):
    model = fitted(leaky)
    near = xb.concept_neighbours(model, leaky, "colour", n=3)
    assert near.agreement > 0.95 and near.chance == pytest.approx(1 / 3, abs=0.03)
    assert {values[0] for values in near.values} == set(CONCEPTS["colour"])
    row = int(leaky.rows("test")[7])
    assert xb.concept_neighbours(model, leaky, "idle", leaky.inputs[row]).rows[0, 0] == row

    placed = xb.concept_tsne(model, leaky, "spotted")
    closest = torch.cdist(placed.points, placed.points).fill_diagonal_(1e9).argmin(1)
    assert sum(placed.values[a] == placed.values[b] for a, b in enumerate(closest)) > 0.95 * 120
    for result in (near, placed):
        result.plot(tmp_path / "picture.png")
        assert result.concept in str(result) and json.dumps(result.to_dict())


def test_neighbours_of_an_image_are_pictures(trained, shapes_data, tmp_path):
    near = xb.concept_neighbours(trained, shapes_data, "shape", shapes_data.paths[:2], n=2)
    assert [len(row) for row in near.images] == [3, 3]
    near.plot(tmp_path / "near.png")


@pytest.mark.parametrize("kind", ["cem", "boolean", "hybrid"])
def test_cas_is_a_metric_with_its_floor(kind):
    data = vector_data(300)
    result = xb.evaluate(fitted(data, kind), data, "cas")
    assert result["cas"] > result.controls["cas"] + 0.2 and len(result.per_concept["cas"]) == 5


def test_wrong_uses(noisy):
    data, cem, _ = noisy
    with pytest.raises(xb.PluginError, match='Did you mean "uncertain"'):
        xb.intervention_curves(cem, data, policies="uncertainty")
    with pytest.raises(xb.DataError, match="same rows"):
        xb.intervention_curves(cem, data, answers=vector_data(50))
    with pytest.raises(xb.DataError, match="none is held out"):
        xb.probe_concepts(cem, data)
    one_class = dataclasses.replace(data, labels=data.labels.clamp(max=0))
    with pytest.raises(xb.NotApplicable, match="two classes"):
        xb.evaluate(cem, one_class, "steerability")
