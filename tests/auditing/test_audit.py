"""A shortcut is planted, so the audit's right answers are known."""

import dataclasses
import json

import marked
import pytest
import timm
import torch
from tiny_siglip import write_siglip
from torch import nn
from toys import same_weights

import xbottleneck as xb
from xbottleneck.auditing import run as auditing
from xbottleneck.patterns.cells import moved_apart
from xbottleneck.patterns.naming import best_phrases

QUICK = {"names": False, "effects": False}


@pytest.fixture(scope="module")
def data():
    return marked.pictures(240, 0)


@pytest.fixture(scope="module")
def net(data):
    return marked.trained_net(data)


@pytest.fixture(scope="module")
def audit(net, data):
    return xb.audit(marked.declared(net), data, names=False)


def pull(model):
    """The share of green and blue images, given the mark, that are predicted as red."""
    others = marked.pictures(90, 1, lambda label, row: True)
    return float((model(marked.batch(others)[others.labels > 0]).argmax(1) == 0).float().mean())


def is_on_mark(pattern):
    return all(e.box[0] < 43 < e.box[2] and e.box[1] < 5 < e.box[3] for e in pattern.examples)


@pytest.mark.parametrize("seed", range(5))
def test_the_control_hides_as_much_and_none_of_the_pattern(seed):
    masks = torch.zeros(3, 6, 8, dtype=torch.bool)
    masks[0, 2, 3] = masks[1, 1:4, 2:7] = masks[2, :, :5] = True
    moved = moved_apart(masks, seed)
    assert moved.sum((1, 2)).tolist() == [1, 15, 30]
    # Five columns of eight must share two.
    assert (moved & masks).sum((1, 2)).tolist() == [0, 0, 12]


def test_the_mark_is_the_first_suspect(audit, net, data):
    assert pull(net) > 0.8
    first = audit.suspects[0]
    assert first.class_name == "red" and is_on_mark(first) and first.off_subject > 0.5
    having = [row for row in range(240) if row % 3 == 0 and row % 10]
    assert sorted(audit.images_with(first)) == having
    assert first.coverage == pytest.approx(0.9, abs=0.03)
    assert first.effect > 2 * abs(first.random_effect)
    assert len({example.row for example in first.examples}) == 6
    assert min(first.examples[0].image.size) >= 96
    assert [p.share for p in audit["red"]] == sorted((p.share for p in audit[0]), reverse=True)
    assert str(audit).startswith("Shortcut found") and audit.suspects == [first]
    (proof,) = (one for one in audit.shortcuts if one.pattern is first)
    assert proof.flips == pytest.approx(pull(net), abs=0.15) and proof.control_flips < 0.1
    on_subject = [one for one in audit.patterns if one.off_subject < 0.5]
    assert on_subject and not any(one.suspect for one in on_subject)
    assert json.loads(json.dumps(audit.to_dict()))["suspects"][0] == first.id


def test_a_crop_that_only_raises_confidence_is_not_adopted(audit, data):
    assert torch.equal(
        data.inputs.batch(range(240), audit.backbone.preprocessing), marked.batch(data)
    )


def test_a_mark_that_the_model_cannot_see_is_not_reported(data):
    class Blind(marked.Net):
        def forward(self, x):
            return super().forward(x.masked_fill(x.amin(1, keepdim=True) > 2, -0.5))

    net = Blind()
    net.load_state_dict(marked.trained_net(marked.pictures(240, 0, lambda *_: False)).state_dict())
    audit = xb.audit(marked.declared(net), data, names=False)
    assert not audit.suspects and not audit.shortcuts
    assert "cannot show that a model is free of shortcuts" in str(audit)


@pytest.mark.parametrize("has_labels", [True, False])
def test_remove_undoes_the_pull(audit, net, data, has_labels):
    before = {name: weight.clone() for name, weight in net.state_dict().items()}
    repaired = audit.remove(audit.suspects[0], data if has_labels else None)
    assert pull(repaired) < 0.2 and repaired.changes[0].before > 0.8 > repaired.changes[0].after
    assert repaired.changes[0][1:3] == pytest.approx((pull(net), pull(repaired)), abs=0.1)
    assert all(torch.equal(before[name], weight) for name, weight in net.state_dict().items())
    assert isinstance(repaired.model, marked.Net) and "Accuracy, all classes" in str(repaired)
    if has_labels:
        clean = marked.pictures(90, 2, lambda *_: False)
        assert xb.evaluate(repaired, clean, split="all")["accuracy"] > 0.9


def test_audits_and_repairs_save_load_and_export(tmp_path):
    data, few = (
        marked.pictures(90, 0),
        {"names": False, "cues": ["border", "pattern"], "patterns": 3},
    )
    own = xb.wrap_classifier(timm.create_model("test_resnet", output_stride=16), input_size=32)
    xb.fit(own, data, epochs=5)
    x = data.inputs.batch(range(8), own.backbone.preprocessing)
    for number, model in enumerate(
        (own, timm.create_model("test_resnet", num_classes=3, output_stride=16))
    ):
        audit = xb.audit(
            xb.declare(model, input_size=32, check=False) if number else model, data, **few
        )
        audit.patterns[0].name = "<b>mine</b>"
        loaded = xb.load(xb.save(audit, tmp_path / f"audit{number}"))
        assert loaded.to_dict() == audit.to_dict() and str(loaded) == str(audit)
        assert "<b>mine" not in loaded._repr_html_()
        repaired = loaded.remove(loaded.patterns, data).accept()
        again = xb.load(xb.save(repaired, tmp_path / f"repaired{number}"))
        assert torch.equal(again(x), repaired(x)) and str(again) == str(repaired)
        assert not same_weights(repaired.classifier, loaded.classifier)
    assert xb.export(again, tmp_path / "model.onnx").exists()
    assert xb.audit(again, data, effects=False, **few).classes == marked.CLASSES


def test_confusions_name_the_mark(net):
    mixed = marked.pictures(150, 3, lambda label, row: label == 0 or (label == 1 and row % 2))
    audit = xb.audit(marked.declared(net), mixed, cues=[], names=False, effects=False)
    worst = audit.confusions[0]
    assert worst[:2] == ("green", "red") and is_on_mark(worst.behind)
    assert set(worst.rows) <= set(range(1, 150, 6)) and worst.mistakes > 20
    contrast = audit.contrast("green", "red")
    assert contrast.behind["green"][0].pattern is worst.behind
    assert not is_on_mark(contrast.telling["green"][0].pattern)
    assert "are predicted as red, because of" in str(contrast)


def test_no_labels_some_classes_and_one_seed(audit, net, data):
    bare = dataclasses.replace(data, labels=torch.full_like(data.labels, -1), classes=[])
    found = xb.audit(marked.declared(net), bare, classes=["red"], names=False)
    assert list(found.by_class) == ["red"] and is_on_mark(found.suspects[0])
    assert found.accuracy is None and not found.confusions
    assert xb.audit(marked.declared(net), data, names=False).to_dict() == audit.to_dict()
    with pytest.raises(xb.UsageError, match='no class "rde"'):
        audit["rde"]
    with pytest.raises(xb.UsageError, match="no pattern"):
        audit.remove([999])


@pytest.mark.parametrize("outputs", [1, 3])
def test_one_output_and_many_labels(data, outputs):
    truth = nn.functional.one_hot(data.labels)[:, :outputs]

    def loss(logits, _):
        return nn.functional.binary_cross_entropy_with_logits(logits, truth.float())

    net = nn.Sequential(marked.trained_net(data, outputs, loss), nn.Sigmoid())
    names = marked.CLASSES[:outputs]
    task = xb.load_tensors(truth.float(), truth, many_labels=True).task
    labelled = dataclasses.replace(data, labels=truth, classes=names, task=task)
    audit = xb.audit(
        marked.declared(net, classes=names), labelled, cues=["border", "pattern"], **QUICK
    )
    assert is_on_mark(audit["red"][0]) and audit["red"][0] in audit.suspects
    assert ("border", "red") in {one.key for one in audit.shortcuts}
    change = audit.remove(audit["red"][0], labelled).changes[0]
    assert change.before > 0.7 > 0.3 > change.after


def test_a_transformer_with_a_thousand_classes(data):
    net = timm.create_model("test_vit", img_size=48)
    audit = xb.audit(xb.declare(net, input_size=48), data, names=False, split="test")
    assert len(audit.classes) == 1000 and all(0 < p.share <= 1 for p in audit.patterns)
    assert "too few images" in str(audit)


def test_a_name_is_withheld_unless_the_crops_agree():
    scores = 0.01 * torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    scores[:3, 7] += 0.1
    scores[[3, 4, 5], [1, 2, 3]] += 0.1
    assert best_phrases(scores, [3, 3], ["a", "b"]) == [7, None]
    twins = scores[:3].repeat(2, 1)
    assert best_phrases(twins, [3, 3], ["a", "b"]) == [7, 7]
    assert best_phrases(twins, [3, 3], ["a", "a"]) == [None, None]


def test_names_are_marked_as_guesses_and_can_be_set(net, data, tmp_path):
    class Reads:
        """Sees white."""

        def embed_images(self, images):
            return torch.eye(3)[[0 if image.getextrema()[2][1] > 250 else 1 for image in images]]

        def embed_texts(self, texts):
            return torch.eye(3)[: len(texts)]

    model, phrases = marked.declared(net), ["a white square", "a blob", "a hat"]
    first = xb.audit(model, data, cues="pattern", names=phrases, namer=Reads()).suspects[0]
    assert first.title == f"#{first.id} a white square?"
    first.name = "the stamp"
    assert first.title == f"#{first.id} the stamp"
    real = xb.audit(
        model, data, cues=[], names=phrases, namer=write_siglip(tmp_path / "s"), effects=False
    )
    assert {pattern.name for pattern in real.patterns} <= {*phrases, None}


def test_only_what_is_shown_is_named_and_a_debate_names_nothing(net, data, monkeypatch):
    asked = []
    monkeypatch.setattr(auditing, "load_namer", lambda *_: asked.append("loaded") or True)
    monkeypatch.setattr(auditing, "guess_names", lambda patterns, *_: asked.append(patterns))
    xb.fit(xb.wrap_with_debate(xb.declare(net, input_size=96, check=False)), data, epochs=1)
    assert not asked
    audit = xb.audit(marked.declared(net), data, cues="pattern", named=2, effects=False)
    assert len(asked[1]) == 2 and asked[1][0] is audit.suspects[0]
    audit = xb.audit(marked.declared(net), data, cues="pattern", effects=False)
    assert asked[3] == audit.suspects and len(audit.suspects) < len(audit.patterns)
    xb.audit(marked.declared(net), data, cues=[], effects=False)
    assert len(asked) == 4
