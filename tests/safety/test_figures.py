"""A figure is of this model and these images. A warning must not be what passes these."""

import dataclasses
import json
import re
import shutil

import marked
import pytest
import timm
import torch
from scipy import stats

import xbottleneck as xb
from xbottleneck.evaluation.confusion import Confusion
from xbottleneck.swaps.augmentation import Swaps
from xbottleneck.swaps.experiment import Experiment

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def write(data, folder):
    for row, label in enumerate(data.labels):
        (folder / data.classes[label]).mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(folder / data.classes[label] / f"{row}.png")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(marked.pictures(240, 0), tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def net():
    return marked.declared(marked.trained_net(marked.pictures(240, 0)))


@pytest.fixture(scope="module")
def audit(net, folder):
    return xb.audit(net, folder, names=False, effects=False)


@pytest.fixture(scope="module")
def fitted(folder):
    """Its training images are known, and it is wrong on some others, whose labels are shuffled."""
    torch.manual_seed(0)
    model = xb.wrap_classifier(marked.declared(marked.Net()))
    xb.fit(model, folder, finetune=True, epochs=12, learning_rate=0.02, augment=False, cache=False)
    return model


def overview(model, data, tmp_path, **options):
    page = xb.report(model, data, tmp_path / "a.html", images=1, baselines=[], **options)
    text = re.search(r'<section id="overview-page">.*?</section>', page.read_text(), re.S)[0]
    return " ".join(re.sub("<.*?>", " ", text).split())


def accuracy(model, data, rows):
    with torch.no_grad():
        logits = model(data.inputs.batch(rows.tolist(), model.backbone.preprocessing))
    names = zip(logits.argmax(1), data.labels[rows], strict=True)
    return sum(model.classes[a] == data.classes[b] for a, b in names) / len(rows)


def test_a_debates_own_split_is_not_the_models_history(audit, folder, tmp_path):
    debater = xb.wrap_with_debate(audit, surrogate="patterns")  # its metrics are on the page
    xb.fit(debater, folder)
    text = overview(audit, folder, tmp_path, debate=debater, split="all")
    assert (
        "model was trained on" not in text
        and "240 images, all possibly in the training set" in text
    )
    assert "The debate itself was fitted on 168 of these 240" in text


def test_unseen_images_come_first(fitted, folder, tmp_path):
    data = xb.load_images(folder)
    unseen = torch.cat([data.rows("val"), data.rows("test")])
    labels = data.labels.clone()
    labels[unseen[::4]] = (labels[unseen[::4]] + 1) % 3
    data = dataclasses.replace(data, labels=labels)
    right, flattered = (accuracy(fitted, data, rows) for rows in (unseen, data.rows("all")))
    assert right < flattered - 0.1

    scores = xb.evaluate(fitted, data, split="all")
    assert next(iter(scores.items())) == ("held_out_accuracy", pytest.approx(right))
    assert scores.image_history == {"unseen": 72, "unknown": 0, "seen": 168}
    audit = xb.audit(fitted, data, cues=["border"], names=False, effects=False)
    loaded = xb.load(xb.save(audit, tmp_path / "audit"), backbone=marked.Net())
    for one in (audit, loaded):
        assert one.held_out_accuracy == pytest.approx(right)
        assert str(one).index(f"{right:.1%} on the 72") < str(one).index(f"{flattered:.1%} with")
        text = overview(one, data, tmp_path, split="all")
        assert (
            f"{right:.1%} of images are classified correctly. Measured on 72 images, all unseen."
            in text
        )
        assert text.index(f"{right:.1%}") < text.index(f"{flattered:.1%}")


def test_a_split_that_moved_is_scored_without_the_training_images(fitted, folder):
    first, moved = (xb.load_images(folder, seed=seed) for seed in (0, 1))
    rows = moved.rows("test")
    unseen = rows[~torch.isin(rows, first.rows("train"))]
    labels = moved.labels.clone()
    labels[unseen[-1]] = (labels[unseen[-1]] + 1) % 3
    moved = dataclasses.replace(moved, labels=labels)
    scores = xb.evaluate(fitted, moved)
    assert scores.size == len(unseen) < len(rows) and "all unseen" in str(scores)
    assert scores["accuracy"] == pytest.approx(accuracy(fitted, moved, unseen))
    assert unseen[-1] in rows[scores.mistakes]


def test_another_models_results_are_refused(audit, net, folder, tmp_path):
    other, debater = marked.declared(marked.Net(), check=False), xb.wrap_with_debate(audit)
    xb.fit(debater, folder)
    for given in ({"audit": audit}, {"debate": debater}):
        with pytest.raises(xb.UsageError, match="is of another model"):
            overview(other, folder, tmp_path, **given)
        assert "Can I trust" in overview(net, folder, tmp_path, **given)
    with pytest.raises(xb.UsageError, match="other preprocessing"):
        overview(xb.declare(net, input_size=64), folder, tmp_path, audit=audit)
    with pytest.raises(xb.UsageError, match="is of another model"):
        overview(audit.remove(0), folder, tmp_path, audit=audit)


def test_an_audit_beside_other_data_is_measured_afresh(audit, tmp_path):
    lured = xb.load_images(write(marked.pictures(240, 1, lambda *_: True), tmp_path / "new"))
    right = accuracy(audit.network, lured, lured.rows("all"))
    assert right < 0.6 < 0.95 < audit.accuracy
    text = overview(audit, lured, tmp_path, split="all")
    assert f"{right:.1%} of images" in text and f"{audit.accuracy:.1%}" not in text


def test_a_model_at_chance_is_called_that(net, folder, tmp_path):
    untrained = marked.declared(marked.Net(), check=False)
    assert "no better than guessing" in overview(untrained, folder, tmp_path)
    assert "Only with care: it was not tested for shortcuts" in overview(net, folder, tmp_path)
    few = xb.load_images(write(marked.pictures(3, 0), tmp_path / "few"))
    few = dataclasses.replace(few, splits={"test": torch.arange(2)})
    assert "too few" in overview(net, few, tmp_path)


def test_the_distance_from_chance_is_pearsons_for_two_classes_without_one_lucky_hit():
    truth, given = torch.rand(2, 200).lt(0.2).long()
    given[:40] = truth[:40]
    confusion = Confusion.of(given, truth, ["a", "b"])
    unlucky = confusion.matrix - torch.tensor([[1, -1], [-1, 1]])
    theirs = stats.chi2_contingency(unlucky, correction=False).statistic
    assert confusion.beyond_chance() == pytest.approx(theirs**0.5)
    assert Confusion.of(0 * given, truth, ["a", "b"]).beyond_chance() == 0


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ({"red": "red", "green": "green"}, 'none of the model\'s class "blue"'),
        ({"red": "red", "green": "green", "blue": "navy"}, 'none of the model\'s class "blue"'),
        ({"red": "a", "green": "c", "blue": "b"}, "named or ordered otherwise"),
        ({"red": "red", "green": "blue", "blue": "green"}, "named or ordered otherwise"),
    ],
)
def test_a_repair_loses_no_class(audit, folder, moves, message, tmp_path):
    for old, new in moves.items():
        shutil.copytree(folder / old, tmp_path / new)
    if "navy" not in moves.values():  # those images keep the model's own decisions
        with pytest.raises(xb.DataError, match=message):
            audit.remove(audit.suspects[0], tmp_path, finetune="none" in message)
    if "none" in message:
        repaired, data = (
            audit.remove(audit.suspects[0], tmp_path),
            marked.pictures(90, 1),
        )
        assert "Accuracy, only 2 of 3 classes" in str(repaired)
        assert accuracy(repaired, data, (data.labels == 2).nonzero()[:, 0]) > 0.9
    elif "a" in moves.values():
        with pytest.raises(xb.DataError, match=message):
            xb.evaluate(audit, tmp_path)


@pytest.mark.parametrize("given", ["split", "clean test", "whole", "none"])
def test_a_repair_is_measured_on_images_that_it_did_not_learn_from(
    audit, folder, given, monkeypatch, tmp_path
):
    data, taught, checked = xb.load_images(folder), [], []
    between, compare = Swaps.between, Experiment.compare
    monkeypatch.setattr(Swaps, "between", lambda s, *rows: taught.extend(rows) or between(s, *rows))
    monkeypatch.setattr(
        Experiment, "compare", lambda e, t, *a: checked.extend(t.pairs[:3]) or compare(e, t, *a)
    )
    whole = dataclasses.replace(data, splits={"train": data.rows("all")})
    is_clean = torch.tensor([int(path.stem) % 10 == 0 for path in data.paths])
    splits = {"train": whole.rows("all")[~is_clean], "test": whole.rows("all")[is_clean]}
    each = {"split": data, "clean test": dataclasses.replace(data, splits=splits), "whole": whole}
    repaired = audit.remove(audit.suspects[0], each.get(given))
    loaded = xb.load(xb.save(repaired, tmp_path / "repaired"), backbone=marked.Net())
    taught, checked = torch.cat(taught), torch.cat(checked)
    is_remembered = torch.isin(data.inputs.content_ids(range(240)), loaded.seen)
    assert is_remembered[taught].all() and not is_remembered[checked].any()
    assert repaired.changes[0].before > 0.8 > repaired.changes[0].after
    again = xb.audit(loaded, data, cues=["border"], names=False, effects=False)
    seen = int(is_remembered.sum())
    assert json.loads(json.dumps(again.to_dict()))["image_history"]["seen"] == seen
    assert xb.evaluate(loaded, data, split="all").image_history["unknown"] == 240 - seen


@pytest.mark.parametrize(("outputs", "history"), [(3, "unknown"), (1000, "unseen")])
def test_a_network_that_had_these_classes_may_have_seen_the_test_images(folder, outputs, history):
    net = xb.declare(timm.create_model("test_resnet", num_classes=outputs), check=False)
    model = xb.wrap_classifier(net, input_size=32)
    xb.fit(model, folder, epochs=1, cache=False)
    scores = xb.evaluate(model, folder, "accuracy", cache=False)
    assert scores.image_history[history] == scores.size
