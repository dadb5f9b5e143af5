"""Concepts that are read from the background: the audit names them, and ignore= fixes them."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.concepts import ignoring
from xbottleneck.data.inputs import ImageArrays

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
QUIET = {"progress": False, "cache": False}


def birds(count, seed, foot=0, agreement=1.0):
    """Red and crested show on the bird. Webbed shows in the water, and in any foot."""
    random = np.random.default_rng(seed)
    red, crested, webbed = (values := random.integers(0, 2, (3, count)))
    on_water = webbed ^ (random.random(count) > agreement)
    pixels = random.normal(100, 4, (count, 32, 32, 3))
    pixels[..., 2] += 70 * on_water[:, None, None]
    pixels[:, 8:24, 8:24] = random.normal(100, 4, (count, 16, 16, 3))
    pixels[:, 12:20, 8:24, 0] += 80 * red[:, None, None]
    pixels[:, 8:12, 8:24, 1] += 80 * crested[:, None, None]
    pixels[:, 20:24, 8:24] -= (foot * webbed + random.normal(0, foot / 4, count))[
        :, None, None, None
    ]
    data = xb.load_tensors(
        torch.zeros(count, 1),
        2 * red + crested,
        values.T,
        concept_names=["red", "crested", "webbed"],
    )
    boxes = torch.tensor([8.0, 8, 24, 24]).expand(count, 4)
    return dataclasses.replace(
        data, inputs=ImageArrays(pixels.clip(0, 255).astype(np.uint8)), boxes=boxes
    )


def backbone():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 48, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return xb.declare(nn.Sequential(*layers), input_size=32, preprocessing={"crop_pct": 1.0})


def fitted(data, **settings):
    model = xb.wrap_with_cem(backbone(), data.concepts)
    xb.fit(model, data, **({"epochs": 12} | QUIET | settings))
    return model


def audited(model, data, **options):
    return xb.audit(
        model, data, cues="background", subject="boxes", names=False, **QUIET, **options
    )


@pytest.fixture(scope="module")
def planted():
    model = fitted(data := birds(400, 0))
    return model, data, audited(model, data)


def test_the_audit_names_the_concept_that_is_read_from_the_background(planted, tmp_path):
    model, data, audit = planted
    assert audit.follows == {"webbed": ["background"]} and not audit.shortcuts
    verdicts = {one.concept: one.verdict for one in audit.concept_findings}
    assert verdicts == {"red": "no sign", "crested": "no sign", "webbed": "relies"}
    webbed = audit.concept_findings[2]
    assert webbed.flips > 0.9 and webbed.control_flips < 0.1 and 0.7 < webbed.share < 1.3
    assert "Concepts that follow a cue: webbed (background)." in str(audit)
    assert xb.load(xb.save(audit, tmp_path / "a"), backbone=backbone()).follows == audit.follows
    assert audited(model, data, allow="background").follows == {}


def test_it_needs_no_concept_labels(planted):
    model, data, _ = planted
    bare = dataclasses.replace(data, concepts=xb.Concepts(), concept_values=torch.empty(400, 0))
    assert audited(model, bare).follows == {"webbed": ["background"]}


def test_explanations_and_the_page_mark_it(planted, tmp_path):
    model, data, audit = planted
    model = copy.deepcopy(model)
    assert "follows" not in str(model.explain(data.inputs[0]))
    page = xb.report(model, data, tmp_path / "r.html", audit=audit, images=2, baselines=[], **QUIET)
    assert page.read_text().count("follows the background") == 1
    model.mark(audit)
    explanation = model.explain(data.inputs[0])
    assert [one.follows for one in explanation] == [[], [], ["background"]]
    assert "follows the background" in str(explanation)
    xb.fit(model, data, epochs=1, **QUIET)
    assert not model.explain(data.inputs[0])["webbed"].follows
    with pytest.raises(xb.UsageError, match="another model"):
        model.mark(audit)


@pytest.mark.parametrize("finetune", [False, True])
def test_ignoring_the_background_reads_the_foot(finetune):
    data, against = birds(300, 0, foot=60), birds(200, 1, foot=60, agreement=0)
    how = (
        {"finetune": True, "learning_rate": 0.02, "backbone_learning_rate": 0.01, "epochs": 40}
        if finetune
        else {}
    )
    usual = fitted(data, **how)
    fixed = fitted(data, **how, ignore=["background"], subject="boxes")
    before, after = (
        xb.evaluate(one, against, "concept_accuracy", split="all", **QUIET).per_concept[
            "concept_accuracy"
        ]
        for one in (usual, fixed)
    )
    assert before["webbed"] < 0.5 and min(after.values()) > 0.9
    assert audited(fixed, data).follows == {} and fixed.validation["ignored"] == ["background"]


def test_a_plain_head_ignores_a_cue_and_its_swaps_are_cached(tmp_path, monkeypatch):
    data, against = (
        dataclasses.replace(one, labels=one.concept_values[:, 2].long(), classes=["land", "water"])
        for one in (birds(300, 0, foot=60), birds(200, 1, foot=60, agreement=0))
    )
    first, second, usual = (xb.wrap_classifier(backbone()) for _ in range(3))
    xb.fit(usual, data, epochs=12, **QUIET)
    xb.fit(first, data, epochs=12, ignore="border", cache=tmp_path, progress=False)
    monkeypatch.delattr(ignoring.Ignoring, "swapped")
    xb.fit(second, data, epochs=12, ignore="border", cache=tmp_path, progress=False)
    before, after, again = (
        xb.evaluate(one, against, "accuracy", split="all", **QUIET)["accuracy"]
        for one in (usual, first, second)
    )
    assert after == again > before + 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": "background", "subject": None}, "must know the subject"),
        ({"ignore": "backgrund"}, 'Did you mean "background"'),
        ({"ignore": ["pattern"]}, "use remove"),
    ],
)
def test_what_cannot_be_ignored_is_refused(settings, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        fitted(birds(40, 0), **settings)
