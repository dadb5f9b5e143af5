"""From the audit's command to a repaired model, through its page."""

import json

import marked
import pytest
import torch

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
NAME = "</script><b>\u202estamp</b>"


def model():
    return marked.declared(marked.trained_net(marked.pictures(150, 0)))


@pytest.fixture
def folder(tmp_path):
    data = marked.pictures(150, 0)
    for row, label in enumerate(data.labels):
        (tmp_path / "images" / data.classes[label]).mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(tmp_path / "images" / data.classes[label] / f"{row}.png")
    return tmp_path / "images"


def test_mark_a_pattern_download_and_remove_it(run, visit, download, folder, tmp_path):
    own, out = f"{__file__}:model", tmp_path / "audit"
    status, text, error = run("audit", own, folder, "--no-names", "--images", 12, "-o", out)
    assert status == 0 and text.startswith("Shortcut found"), error
    page = visit(out / "report.html")
    assert page.inner_text("#trust strong").startswith("Not yet")
    page.locator("#trust a").first.click()
    page.wait_for_selector(".finding img")
    proof = page.locator(".finding").first
    assert text.splitlines()[1] in proof.inner_text() and proof.locator("img").count() == 8
    page.go_back()
    page.locator("#trust a", has_text="is suspect").click()
    card = page.locator("#suspects .pattern").first
    card.get_by_label("Your name for it").fill(NAME)
    card.get_by_label("Irrelevant").check()
    page.reload()
    assert "<b>stamp</b>" in card.locator("h4").inner_text() and not page.locator("main b").count()
    marks = download(page, "#download-marks")
    card.get_by_role("link").click()
    page.wait_for_selector("#tiles a")
    assert all("red" in tile for tile in page.locator("#tiles li").all_inner_texts())
    page.locator("#tiles a").first.click()
    assert "red rather than" in page.inner_text("#verdict") and "stamp" in page.inner_text(
        "#has-patterns"
    )

    command = "remove", out, folder, "--marks", marks, "--backbone", own, "-o", tmp_path / "new"
    status, text, error = run(*command)
    assert status == 0 and "\\u202estamp" in text, error
    x = marked.batch(marked.pictures(30, 1, lambda *_: True))
    repaired = xb.load(tmp_path / "new", backbone=marked.Net())
    assert (repaired(x).argmax(1) == torch.arange(30) % 3).float().mean() > 0.8
    marks.write_text(json.dumps(json.loads(marks.read_text()) | {"audit": "another"}))
    assert "about another audit" in run(*command)[2]


def test_no_labels_a_debate_alone_and_names_that_stay_text(visit, folder, tmp_path):
    data = xb.load_images(folder / "red")
    audit = xb.audit(model(), data, names=False)
    audit.patterns[0].name = NAME
    debater = xb.wrap_with_debate(audit)
    xb.fit(debater, data)
    for shown in (debater, audit):
        page = visit(xb.report(shown, data, tmp_path / "a.html", images=2, baselines=[]))
        assert page.locator(".value").count() == 0 and not page.locator("main b").count()
        page.goto(f"{page.url}#image-0")
        page.wait_for_selector("#large img")
        assert "<b>" in page.inner_text("#arguments" if shown is debater else "#has-patterns")
