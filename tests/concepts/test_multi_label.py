"""Multi-label models: fitting, metrics, explanations, corrections and files."""

import copy
import json
import math

import onnxruntime
import pytest
import torch
from sklearn.metrics import average_precision_score, multilabel_confusion_matrix
from torch import nn
from toys import CONCEPTS, vector_data, vectors

import xbottleneck as xb
from xbottleneck.concepts.heads import Fuzzy
from xbottleneck.concepts.scaling import Scaler

LABELS = ["red", "spotted and not blue", "green or spotted"]
NAN = math.nan


def label_data(n=500, order=(0, 1, 2), **options):
    x, _, concepts = vectors(n)
    red, green, blue, spotted = concepts[:, :4].bool().T
    labels = torch.stack([red, spotted & ~blue, green | spotted], 1).long()
    labels[::7, 1] = -1
    names = [LABELS[at] for at in order]
    given = {"concept_names": CONCEPTS, "classes": names, "many_labels": True}
    return xb.load_tensors(x, labels[:, order], concepts, **given, **options)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = xb.wrap_with_cem(nn.Identity(), CONCEPTS)
    xb.fit(model, label_data(), epochs=25, learning_rate=0.02, cache=False)
    return model


def transparent():
    """Its inputs are the logits of concepts a and b. Its labels' logits are 4a − 2 and 1 − 4b."""
    model = xb.wrap_with_bottleneck(nn.Identity(), ["a", "b"], "fuzzy", classes=["A", "not B"])
    both = torch.tensor([[1, 1], [0, 0]]).repeat(4, 1)
    data = xb.load_tensors(both.float(), both, both, concept_names=["a", "b"], split="train")
    xb.fit(model, data, epochs=1)
    model.scaler = Scaler(2)
    weights = {"scorer.weight": torch.eye(2), "scorer.bias": torch.zeros(2)}
    weights["predictor.weight"] = torch.tensor([[4.0, 0], [0, -4]])
    model.head.load_state_dict(weights | {"predictor.bias": torch.tensor([-2.0, 1])})
    return model


def test_it_learns_each_label_and_follows_corrections(model):
    result = xb.evaluate(model, label_data())
    assert model.many_labels and model.classes == LABELS and not result.skipped
    for name in ("accuracy", "exact_match", "plain_accuracy", "concept_ceiling", "steerability"):
        assert result[name] > 0.95, name
    assert result["majority_accuracy"] < 0.72 and result["intervened_accuracy"] == 1
    assert xb.evaluate(model, label_data(order=(2, 0, 1)), "accuracy") == {
        "accuracy": result["accuracy"]
    }
    x = torch.tensor([1.0, 0, 0, 0, 0])
    assert model.explain(x).labels == ["red"]
    assert model.explain(x, {"colour": "green", "spotted": "yes"}).labels == LABELS[1:]


def test_every_score_by_hand():
    x = [[5.0, -5], [5, 5], [-5, -5], [-4, 5], [3, 4]]
    labels = [[1, 1], [0, 0], [1, -1], [0, 1], [-1, -1]]
    concepts = [[1, 0], [0, 1], [1, NAN], [0, 1], [NAN, NAN]]
    data = xb.load_tensors(x, labels, concepts, classes=["A", "not B"], split="test")
    with pytest.warns(xb.XBottleneckWarning, match="a label that differs"):
        result = xb.evaluate(transparent(), data)
    assert result["accuracy"] == result["majority_accuracy"] == pytest.approx(4 / 7)
    assert result["exact_match"] == 1 / 4
    assert result["intervened_accuracy"] == pytest.approx(6 / 7)
    assert result.per_label["label_f1"] == pytest.approx({"A": 1 / 2, "not B": 2 / 3})
    assert result.per_label["label_auc"] == pytest.approx({"A": 1.5 / 4, "not B": 1.5 / 2})
    cells = ["true_positives", "false_negatives", "false_positives", "true_negatives"]
    counts = json.loads(json.dumps(result.to_dict()))["confusion"]["counts"]
    assert [[counts[name][cell] for cell in cells] for name in counts] == [[1] * 4, [1, 1, 0, 1]]
    assert "false alarms" in str(result) and "label_auc" not in result.per_concept


def test_a_plain_classifier_scores_as_scikit_learn_does():
    x, _, concepts = vectors(300, noise=0.6)
    labels = torch.cat([concepts[:, 2:], torch.zeros(300, 1)], 1).long()
    data, model = xb.load_tensors(x, labels, many_labels=True), xb.wrap_classifier(nn.Identity())
    with pytest.warns(xb.XBottleneckWarning, match='known to have "3"'):
        xb.fit(model, data, epochs=8, learning_rate=0.03)
    result, rows = xb.evaluate(model, data), data.rows("test")
    logits, truth = model(x[rows]).detach(), labels[rows]
    expected = average_precision_score(truth[:, :3], logits[:, :3])
    assert result["label_average_precision"] == pytest.approx(expected)
    assert 'leave out "3"' in str(result) and 0.7 < expected < 1
    peer = multilabel_confusion_matrix(truth, logits > 0).reshape(4, 4)[:, ::-1]
    assert [list(row.values()) for row in result.confusion.counts.values()] == peer.tolist()


def test_one_label_is_explained_by_hand(tmp_path):
    model, x = transparent(), torch.tensor([math.log(3), 0.0])
    found, absent = model.explain(x), model.explain(x, label="NOT_B")
    assert (found.class_name, found.present, found.labels) == ("A", True, ["A"])
    assert (absent.class_name, absent.present, absent.labels) == ("not B", False, ["A"])
    assert absent.contributions == pytest.approx({"a": 0, "b": -2}) and absent.bias == 1
    chances = {"A": 1 / (1 + math.exp(-1)), "not B": 1 / (1 + math.e)}
    record = json.loads(json.dumps(absent.to_dict()))
    assert record["probabilities"] == pytest.approx(chances) and record["present"] is False
    assert absent.probability == pytest.approx(chances["not B"])
    assert absent.counterfactual.corrections == {"b": "no"}
    assert found.counterfactual.corrections == {"a": "no"}
    assert found.counterfactual.class_name == "no A"
    assert "It would be absent (probability 11.9%) with a = no" in str(found)
    corrected = model.explain(x, {"b": "no"}, label=1)
    assert "Explaining not B: present (probability 73.1%)" in str(corrected)
    assert "Before the correction: not B: absent (probability 26.9%)" in str(corrected)
    assert absent.plot(tmp_path / "a.png").get_suptitle() == "not B: absent (probability 26.9%)"
    with pytest.raises(xb.UsageError, match='Did you mean "not B"'):
        model.explain(x, label="not C")
    with pytest.raises(xb.UsageError, match="from 0 to 1"):
        model.explain(x, label=-1)


def test_the_question_is_the_one_that_moves_the_labels():
    model, x = transparent(), torch.zeros(2)
    # Concept a moves both logits alike, which a softmax would not see.
    model.head.predictor.weight.data = torch.tensor([[4.0, 1], [4, 0]])
    model.head.predictor.bias.data = torch.tensor([-2.5, -2])
    assert model.explain(x).next_question == "a"


def test_curves_end_at_the_corrected_accuracy_and_the_oracle_leads(model):
    data = label_data()
    data.inputs.tensor.add_(0.4 * torch.randn(len(data), 5))
    result = xb.evaluate(model, data, ["accuracy", "intervened_accuracy"])
    curves = xb.intervention_curves(model, data, policies=["random", "expected_change", "oracle"])
    for curve in curves.curves:
        assert curve.accuracy[::3] == pytest.approx(list(result.values()))
    first = [curve.accuracy[1] for curve in curves.curves]
    assert first[0] < first[1] <= first[2]


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_it_is_saved_and_exported_with_its_task(model, tmp_path):
    loaded = xb.load(xb.save(model, tmp_path / "model"), backbone=nn.Identity())
    x = vectors(4)[0]
    assert loaded.many_labels and loaded.explain(x[0]).to_dict() == model.explain(x[0]).to_dict()
    session = onnxruntime.InferenceSession(xb.export(loaded, tmp_path / "model.onnx"))
    logits = torch.from_numpy(session.run(["logits"], {"input": x.numpy()})[0])
    assert torch.allclose(logits, model(x), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["many_labels"]) is True


def test_a_trained_model_keeps_its_task(model):
    single = xb.wrap_with_cem(nn.Identity(), CONCEPTS)
    xb.fit(single, vector_data(60), epochs=1)
    for verb in (xb.fit, xb.evaluate, xb.intervention_curves):
        with pytest.raises(xb.DataError):
            verb(copy.deepcopy(model), vector_data(60))
    with pytest.raises(xb.DataError, match="made for one class for each input, but the data has"):
        xb.evaluate(single, label_data(60))
    with pytest.raises(xb.UsageError, match="one class for each input"):
        single.explain(torch.zeros(5), label=0)
    with pytest.raises(xb.NotApplicable, match="one class for each input"):
        xb.evaluate(single, vector_data(60), "label_f1")
    x, _, concepts = vectors(60)
    unlabelled = xb.load_tensors(x, None, concepts, concept_names=CONCEPTS, split="test")
    assert xb.evaluate(model, unlabelled)["concept_accuracy"] > 0.95


def test_components_that_were_written_for_one_class_are_not_run(model):
    class Refining(Fuzzy):
        def refine(self, features, labels, concepts):
            raise AssertionError

    def confidence(trial):
        return float(trial.logits.softmax(1).amax(1).mean())

    confidence.default, data = True, label_data(100)
    with xb.register("metrics", "confidence", lambda: confidence):
        assert "many_labels" in xb.evaluate(model, data).skipped["confidence"]
        confidence.many_labels = True
        assert "confidence" in xb.evaluate(model, data)
    with (
        xb.register("policies", "any", lambda: lambda inquiry: inquiry.open.float()),
        pytest.raises(xb.UsageError, match='"any" does not declare'),
    ):
        model.explain(torch.zeros(5), policy="any")
    with (
        xb.register("bottlenecks", "refining", Refining),
        pytest.raises(xb.UsageError, match='"refining" head fits its class layer itself'),
    ):
        xb.fit(xb.wrap_with_bottleneck(nn.Identity(), CONCEPTS, "refining"), data)


def test_the_information_plane_takes_the_mean_over_labels(model):
    model, data = copy.deepcopy(model), label_data(100)
    plane = xb.information_plane(model, data, epochs=1, learning_rate=1e-9)
    rows = data.rows("test")
    code = model.predict(data.inputs.tensor[rows]).embeddings.flatten(1).detach()
    each = [xb.metrics.mutual_information(code, column) for column in data.labels[rows].T]
    assert plane.labels == pytest.approx([sum(each) / 3], abs=1e-3)
