"""Audits with no patterns: of a model with no spatial map, and where none is found."""

import dataclasses
import functools
import json

import marked
import numpy as np
import pytest
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.auditing.marks import FORMAT
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.patterns import search

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
SIDE = 24


def pictures(count, seed, is_framed=lambda label, row: label == 0 and row % 10):
    """The colour of the centre is the class. Some images have a white border, which is easier."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = random.normal(90, 4, (count, SIDE, SIDE, 3))
    for row, label in enumerate(labels):
        if is_framed(label, row):
            pixels[row, :2] = pixels[row, -2:] = pixels[row, :, :2] = pixels[row, :, -2:] = 255
        pixels[row, 8:16, 8:16, label] += 60
    data = xb.load_tensors(torch.zeros(count, 1), labels, classes=marked.CLASSES)
    inputs, splits = ImageArrays(pixels.astype(np.uint8)), {"train": torch.arange(count)}
    return dataclasses.replace(data, inputs=inputs, splits=splits)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 32), nn.ReLU(), nn.Linear(32, 3))


def declared(net):
    return xb.declare(net, input_size=SIDE, classes=marked.CLASSES, check=False)


def batch(data):
    preprocessing = xb.wrap_classifier(declared(mlp())).backbone.preprocessing
    return data.inputs.batch(range(len(data)), preprocessing)


def trained(data):
    torch.manual_seed(0)
    net, x = mlp(), batch(data)
    optimizer = torch.optim.Adam(net.parameters(), 0.001)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), data.labels).backward()
        optimizer.step()
    return declared(net.eval())


def pull(model):
    """The share of green and blue images, given the border, that are predicted as red."""
    framed = pictures(90, 1, lambda *_: True)
    return float((model(batch(framed)[framed.labels > 0]).argmax(1) == 0).float().mean())


@functools.cache
def biased():
    return trained(pictures(150, 0, lambda label, _: label == 0))


@pytest.fixture(scope="module")
def data():
    return pictures(150, 0)


@pytest.fixture(scope="module")
def audit(data):
    return xb.audit(biased(), data, subject=None)


@pytest.fixture(scope="module")
def clean(data):
    return xb.audit(trained(pictures(150, 0, lambda _, row: row % 2)), data, subject=None)


def test_the_planted_border_is_found(audit):
    assert pull(biased()) > 0.8 and audit.verdict == "shortcut"
    assert {one.cue for one in audit.findings} == {
        "border",
        "tone",
        "grain",
        "saturation",
        "sharpness",
        "spot",
    }
    (border,) = (one for one in audit.shortcuts if one.key == ("border", "red"))
    assert border.flips > 0.7 and border.control_flips < 0.1
    assert not audit.patterns and audit["red"] == [] and "no spatial map" in audit.notes[0]


def test_a_clean_model_passes_unless_only_patterns_were_asked_for(clean, data):
    assert clean.verdict == "pass" and str(clean).startswith("Pass")
    only = xb.audit(clean, data, cues="pattern")
    assert only.verdict == "cannot tell" and not only.results.untested
    with pytest.raises(xb.UsageError, match="nothing to draw"):
        only.plot()


def check_outputs(audit, data, folder, backbone, why):
    assert why in str(audit).lower() and audit._repr_html_() is None
    assert json.loads(json.dumps(audit.to_dict()))["stability"] == {"seeds": None, "halves": None}
    assert audit.plot(folder / "findings.png").subfigs
    for needs_patterns in (lambda: audit.contrast(0, 1), lambda: audit.plot(which="red")):
        with pytest.raises(xb.UsageError, match="has no patterns"):
            needs_patterns()
    with pytest.raises(xb.UsageError, match="has no patterns"):
        audit.remove([0])
    loaded = xb.load(xb.save(audit, folder / "audit"), backbone=backbone)
    assert loaded.to_dict() == audit.to_dict() and str(loaded) == str(audit)
    assert (loaded.identity, loaded.has_map) == (audit.identity, audit.has_map)
    page = xb.report(loaded, data, folder / "report.html", images=2, split="all")
    assert why in page.read_text("utf-8").lower()
    return loaded


def test_it_prints_plots_saves_and_is_repaired(audit, data, tmp_path):
    loaded = check_outputs(audit, data, tmp_path, mlp(), "no spatial map")
    repaired = loaded.remove(loaded.shortcuts, data)
    assert pull(repaired) < 0.2 < repaired.changes[0].before
    x = batch(data)
    assert audit.swaps(audit.shortcuts)(x).shape == x.shape
    with pytest.raises(xb.UsageError, match="no spatial map"):
        xb.fit(xb.wrap_with_debate(audit), data)


def test_identities_tell_audits_apart(audit, clean, data, tmp_path):
    again, other = (xb.audit(biased(), one, subject=None) for one in (data, pictures(60, 1)))
    assert again.identity == audit.identity not in (clean.identity, other.identity)
    marks = {"format": FORMAT, "version": 2, "audit": clean.identity}
    (tmp_path / "marks.json").write_text(json.dumps(marks | {"patterns": [], "findings": []}))
    with pytest.raises(xb.DataError, match="another audit"):
        audit.remove(tmp_path / "marks.json")


def test_masks_serve_the_background_test_and_a_cue_that_only_needs_a_subject(data):
    class Edge(xb.Cue):
        needs_subject = True

        def swap(self, images, donors):
            return xb.Region(0.1, 0.1, 0.9, 0.9).swap(donors, images)

    for cue in ("background", Edge()):
        audit = xb.audit(biased(), data, cues=cue, subject=[[7, 7, 17, 17]] * 150)
        assert pull(audit.remove(audit.shortcuts)) < 0.2


def test_an_output_that_is_not_finite_is_refused(data):
    class Broken(nn.Sequential):
        def forward(self, x):
            is_framed = x[:, 0, :2].amin((1, 2)) > 2
            return super().forward(x).masked_fill(is_framed[:, None], torch.nan)

    with pytest.raises(xb.DataError, match="NaN"):
        xb.audit(declared(Broken(*mlp())), data, subject=None)


def test_the_command(data, run, tmp_path):
    folder, out = marked.write(data, tmp_path / "images"), tmp_path / "out"
    options = "--cue", "border", "--images", 1, "--fail"
    status, text, error = run("audit", f"{__file__}:biased", folder, "-o", out, *options)
    assert status == 3 and "no spatial map" in text, error
    assert {file.name for file in out.glob("*.*") if file.name[0] != "."} == {
        "findings.png",
        "report.html",
    }
    backbone = "--backbone", f"{__file__}:mlp"
    status, _, error = run("remove", out, folder, *backbone, "-o", tmp_path / "repaired")
    assert status == 0, error
    assert pull(xb.load(tmp_path / "repaired", backbone=mlp())) < 0.2


def test_findings_are_kept_when_no_pattern_is_found(monkeypatch, tmp_path):
    data = marked.pictures(150, 0)
    net = marked.declared(marked.trained_net(data), check=False)
    expected = xb.audit(net, data, cues="border", names=False, effects=False)
    monkeypatch.setattr(search, "cluster_cells", lambda x, *_: (x[0, :0], torch.zeros(0)))
    audit = xb.audit(net, data, cues=["border", "pattern"], subject=None)
    assert audit.verdict == "shortcut" and audit.has_map and not audit.patterns
    assert list(map(repr, audit.findings)) == list(map(repr, expected.findings))
    check_outputs(audit, data, tmp_path, marked.Net(), "no pattern was found")
    assert audit.remove(audit.shortcuts).changes[0].after < 0.2


def test_one_image_gives_no_pattern_and_no_verdict():
    data = marked.pictures(1, 0)
    audit = xb.audit(marked.declared(marked.Net(), check=False), data)
    assert audit.verdict == "cannot tell" and "No pattern was found" in str(audit)
