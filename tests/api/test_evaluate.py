import json
import math
import re

import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import confusion_matrix
from torch import nn
from toys import vector_data, vector_model, vectors

import xbottleneck as xb
from xbottleneck.base.statistics import rate
from xbottleneck.evaluation.confusion import Confusion

NAN = math.nan


def transparent():
    """Its inputs are its concept logits, and its class is whether "a" is present."""
    concepts = {"a": None, "b": ["x", "y", "z"]}
    model = xb.wrap_with_bottleneck(nn.Identity(), concepts, "fuzzy", classes=["off", "on"])
    model(torch.zeros(1, 4))
    weights = {
        "scorer.weight": torch.eye(4),
        "scorer.bias": torch.zeros(4),
        "predictor.weight": torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]]),
        "predictor.bias": torch.tensor([0.5, 0]),
    }
    model.head.load_state_dict(weights)
    return model


def test_every_score_by_hand():
    model = transparent()
    x = [[2.0, 1, 0, 0], [-1, 2, 0, 0], [1, 0, 1.5, 0], [-2, 0, 0, 1], [-3, 3, 0, 0], [9, 0, 9, 0]]
    truth = [[1, 1, 0, 0], [0.9, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1], [NAN] * 4, [0.5] + [NAN] * 3]
    data = xb.load_tensors(
        x, [1, 1, 0, 0, 1, -1], truth, concept_names=model.concepts, split="test"
    )
    result = xb.evaluate(model, data)
    assert result["accuracy"] == pytest.approx(2 / 5)
    assert result["majority_accuracy"] == pytest.approx(3 / 5)
    assert result["intervened_accuracy"] == pytest.approx(4 / 5)
    assert result.per_concept["concept_accuracy"] == {"a": 1 / 2, "b": 3 / 4}
    assert result.per_concept["concept_f1"] == pytest.approx(
        {"a": 1 / 2, "b": (2 / 3 + 2 / 3 + 1) / 3}
    )
    assert result.per_concept["concept_auc"] == pytest.approx(
        {"a": 3 / 4, "b": (2 / 3 + 1 / 2 + 1) / 3}
    )
    assert result["concept_accuracy"] == 5 / 8
    need_training = {"plain_accuracy", "bottleneck_cost", "concept_ceiling", "steerability_ceiling"}
    assert set(result.skipped) == need_training
    assert "because the data has no train split" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["per_concept"]["concept_accuracy"]["b"] == 0.75


def test_an_incomplete_bottleneck_shows_its_cost_and_ceiling():
    model = xb.wrap_with_bottleneck(nn.Identity(), ["spotted"], "boolean")
    data = vector_data(600)
    xb.fit(model, data, epochs=10, learning_rate=0.03)
    with pytest.warns(xb.XBottleneckWarning, match="do not determine the class"):
        result = xb.evaluate(model, data)
    assert result["steerability"] == pytest.approx(1 / 3, abs=0.1)
    # Spots alone leave three colours to guess between.
    assert result["concept_ceiling"] == pytest.approx(1 / 3, abs=0.08)
    assert result["plain_accuracy"] > 0.97
    assert result["bottleneck_cost"] == pytest.approx(2 / 3, abs=0.08)


def test_the_ceiling_is_not_limited_to_linear_rules():
    x, _, concepts = vectors()
    data = xb.load_tensors(x, concepts[:, 3] != concepts[:, 4], concepts[:, 3:])
    model = xb.wrap_with_cem(nn.Identity(), 2)
    xb.fit(model, data, epochs=1)
    assert xb.evaluate(model, data, "concept_ceiling") == {"concept_ceiling": 1}


def test_a_plain_classifier_has_no_concept_metrics():
    model, data = xb.wrap_classifier(nn.Identity()), vector_data()
    xb.fit(model, data, epochs=15, learning_rate=0.03)
    result = xb.evaluate(model, data)
    assert list(result) == ["accuracy", "majority_accuracy"] and result["accuracy"] > 0.95
    with pytest.raises(xb.NotApplicable, match='"concept_f1".*no concepts'):
        xb.evaluate(model, data, ["concept_f1"])
    with pytest.raises(xb.XBottleneckError, match='Did you mean "accuracy"'):
        xb.evaluate(model, data, ["acuracy"])


def test_an_untrained_head_refuses():
    with pytest.raises(xb.UsageError, match="untrained"):
        xb.evaluate(vector_model(), vector_data())


def test_a_table_with_fewer_classes_and_values_is_matched_by_name(trained, shapes_folder):
    frame = pd.read_csv(shapes_folder / "labels.csv").query("colour != 'blue'")
    part = xb.load_images(shapes_folder, {"test": frame[frame.columns[::-1]]})
    predicted = trained.predict(part.paths)
    classes = [trained.classes[index] for index in predicted.logits.argmax(1)]
    colours = [["blue", "red", "yellow"][index] for index in predicted.concepts[:, 3:6].argmax(1)]
    result = xb.evaluate(trained, part, ["accuracy", "concept_accuracy"], split="all")
    assert "was trained on" in result.notes[0]
    assert result["accuracy"] == pytest.approx((frame.label == classes).mean())
    assert result.per_concept["concept_accuracy"]["colour"] == pytest.approx(
        (frame.colour == colours).mean()
    )


def test_a_value_that_the_model_does_not_know_is_placed(trained, shapes_folder, tmp_path):
    frame = pd.read_csv(shapes_folder / "labels.csv")
    frame.loc[12, "colour"] = "purple"
    frame.to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(
        xb.DataError, match='new.csv, row 14: column "colour" has "purple"; the model knows "blue"'
    ):
        xb.evaluate(trained, xb.load_images(shapes_folder, tmp_path / "new.csv"))


def test_the_confusion_matrix_and_the_interval_match_scikit_learn_and_scipy():
    model, data = xb.wrap_classifier(nn.Identity()), vector_data(noise=0.6)
    xb.fit(model, data, epochs=3, learning_rate=0.03)
    result, rows = xb.evaluate(model, data), data.rows("test")
    predicted = model(data.inputs.tensor[rows]).argmax(1)
    expected = confusion_matrix(data.labels[rows], predicted)
    record = json.loads(json.dumps(result.to_dict()))
    assert result.confusion.matrix.tolist() == record["confusion"]["matrix"] == expected.tolist()
    assert re.search(f"\n  {data.classes[1]} +{' +'.join(map(str, expected[1]))}\n", str(result))
    peer = stats.binomtest(expected.trace(), len(rows)).proportion_ci(method="exact")
    assert record["intervals"]["accuracy"] == pytest.approx(list(peer))
    assert type(result["accuracy"]) is float and "confusion" not in result


def test_a_large_confusion_matrix_is_told_by_its_worst_pairs():
    labels, names = torch.arange(300).repeat(4), [f"c{at}" for at in range(300)]
    predicted = labels.clone()
    predicted[[7, 307, 607]], predicted[9], labels[11] = 8, 2, -1
    confusion = Confusion.of(predicted, labels, names)
    assert confusion.mistakes == [("c7", "c8", 3), ("c9", "c2", 1)]
    assert re.search(r"c7 +c8 +3 of 4\n +c9 +c2 +1 of 4$", str(confusion))
    record = confusion.to_dict()
    assert record["matrix"] is None and sum(pair["count"] for pair in record["pairs"]) == 1199


def test_labels_that_go_wrong_together_do_not_narrow_the_interval():
    hits = torch.rand(2000, 6) < 0.8
    one, copies, apart = rate(hits[:, 0]), rate(hits[:, :1].expand(-1, 6)), rate(hits)
    assert (copies.low, copies.high) == pytest.approx((one.low, one.high))
    assert apart.high - apart.low == pytest.approx(2 * 1.96 * math.sqrt(0.16 / 12000), rel=0.1)
    assert rate(torch.ones(20, 6, dtype=torch.bool)).low == rate(torch.ones(20) > 0).low
