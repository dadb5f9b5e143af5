"""From the audit's command to a repaired model, through its page."""

import dataclasses
import json
import re
import shlex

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


def mark(within, words):
    within.get_by_role("button", name=f"This is {words}").first.click()


def test_mark_findings_and_run_the_commands_on_the_page(
    run, visit, download, folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's mine").mkdir()
    (tmp_path / "it's mine" / "own_net.py").write_text(
        f"import runpy\nmodel = runpy.run_path({__file__!r})['model']\n"
    )
    command = "audit", "it's mine/own_net.py:model", folder, "--subject", "none", "--no-names"
    status, text, error = run(*command, "--images", 12, "--json")
    assert status == 0, error
    shortcuts = json.loads(text)["shortcuts"]
    assert {"border", "pattern"} <= {one["cue"] for one in shortcuts}

    page = visit(tmp_path / "audit" / "report.html")
    page.set_viewport_size({"width": 1366, "height": 625})
    assert page.inner_text("#ruling").startswith("No, do not ship")
    before, after, control, _ = page.locator("#trust figcaption strong").all_inner_texts()
    assert before == control != after == "red"
    assert page.locator("#trust .bar strong").all_inner_texts() == [
        f"{shortcuts[0][name]:.0%}" for name in ("flips", "control_flips")
    ]
    box = page.locator("#trust .proof").bounding_box()
    assert box["y"] + box["height"] < 625 and "logit" not in page.inner_text("#overview-page")
    assert page.locator("#statistics table").is_hidden()

    page.click("nav >> text=Shortcuts")
    mark(page.locator(".finding", has_text="border, for red"), "fine")
    mark(page.locator(".finding", has_text="pattern #"), "a shortcut")
    page.reload()
    assert download(page, "#download-marks").name == "marks.json"
    page.click("nav >> text=Overview")
    page.wait_for_selector("#next-steps code:visible")
    repair, gate = (
        shlex.split(c)[1:] for c in page.locator(".command code:visible").all_inner_texts()
    )
    assert str(tmp_path) not in page.content() and gate[-2:] == ["--allow", "marks.json"]

    status, text, error = run(*repair)
    assert status == 0 and "getting pattern #" in text and "getting the border" not in text, error
    x = marked.batch(marked.pictures(30, 1, lambda *_: True))
    repaired = xb.load("repaired", backbone=marked.Net())
    assert (repaired(x).argmax(1) == torch.arange(30) % 3).float().mean() > 0.8
    shown = visit(tmp_path / "repaired.html")
    # A tone and a spot are partly the subject's colour, so these few images leave their tests open.
    status, text, _ = run(*shlex.split(shown.inner_text(".command code"))[1:], "--images", 1)
    assert status == 4 and text.startswith("Cannot tell: 2 tests of spot and tone are unclear")
    assert shown.is_hidden("#setup p") and "Before the repair" in shown.text_content("#setup")
    assert shown.locator(".retest .after strong").first.inner_text() == "red"
    rows = [" ".join(row.split()) for row in shown.locator(".change").all_text_contents()]
    assert sorted(rows) == sorted(
        f"{what.strip()} ({size} images) before{before:.1%} after{after:.1%}"
        for what, before, after, size in repaired.changes
    )

    status, text, error = run(*gate, "--json")
    left = {one["cue"] for one in json.loads(text)["shortcuts"]}
    assert status == 3 and left == {one["cue"] for one in shortcuts} - {"border"}, error
    page.click("nav >> text=Shortcuts")
    for choice in (
        page.locator("tr", has_text=re.compile("an artefact\\?|side effect|unclear"))
        .get_by_text("This is fine")
        .all()
    ):
        if choice.get_attribute("aria-pressed") == "false":
            choice.click()
    download(page, "#download-marks")
    assert run(*gate)[0] == 0 and "marked as fine" in run(*repair)[1]

    # The gate's own page, in another browser, still knows what was accepted.
    accepted = json.loads((tmp_path / "marks.json").read_text())
    page.evaluate("localStorage.clear()")
    again = json.loads(
        download(visit(tmp_path / "gate" / "report.html"), "#download-marks").read_text()
    )
    for part in ("findings", "patterns"):
        assert sorted(map(str, again[part])) == sorted(map(str, accepted[part])) != []


def test_names_marks_and_filters_on_a_phone_and_in_two_tabs(visit, download, folder, tmp_path):
    data = xb.load_images(folder)
    data.labels[data.rows("all")[:6]] = data.classes.index("green")
    corner = xb.Region(0.75, 0, 1, 0.25, name="<b>'\"corner")
    by = {"<b>site</b>": ["<b>a", "<b>b"] * 75}
    audit = xb.audit(model(), data, cues=[corner, "pattern"], by=by, subject=None, names=False)
    debater = xb.wrap_with_debate(audit, subject=False)
    xb.fit(debater, data)
    path = xb.report(audit, data, tmp_path / "a.html", debate=debater, baselines=[], images=12)
    page, other = visit(path, "#patterns"), visit(path, "#gallery?mistakes=1")
    page.set_viewport_size({"width": 390, "height": 700})
    card, suspect = page.locator("#suspects .pattern").first, audit.suspects[0]
    choice = card.get_by_role("button", name="This is a shortcut")
    card.get_by_label("Your name for it").focus()
    box = choice.bounding_box()
    page.keyboard.type(name := f"{NAME} in the top right corner of the picture")
    assert choice.bounding_box() == box
    page.touchscreen.tap(box["x"] + 10, box["y"] + 10)
    other.wait_for_selector("#download-marks:enabled")
    other.evaluate("location.hash = '#findings'")
    mark(other.locator(".finding", has_text="corner, for red"), "fine")
    page.wait_for_selector("text=Download marks (2)")
    file = download(page, "#download-marks")
    content = json.loads(file.read_text(encoding="utf-8"))
    assert content["patterns"] == [{"id": suspect.id, "name": name, "mark": "shortcut"}]
    assert content["findings"] == [{"cue": corner.name, "class": "red", "mark": "fine"}]
    assert other.locator(".finding h3", has_text="stamp").count() == 1

    assert "blue" in page.inner_text("#confusions") and "green" in page.inner_text("#confusions")
    assert page.locator("#confusions .sides img[alt='A mistake']").count() >= 4
    page.evaluate("location.hash = '#gallery?mistakes=1'")
    page.click("nav >> text=Patterns")
    card.get_by_role("link").click()
    tiles = page.locator("#tiles li")
    page.wait_for_selector("#tiles a")
    assert not page.is_checked("#filter-mistakes") and 0 < tiles.count() < 12
    assert all("suspect pattern" in tile for tile in tiles.all_inner_texts())
    assert "stamp" in page.inner_text("#filter-pattern option:checked")
    page.locator("#tiles a").first.click()
    page.wait_for_selector("#arguments li")
    assert "stamp" in page.inner_text("#has-patterns") and "stamp" in page.inner_text("#debate")
    page.go_back()
    page.click("#clear-filters")
    page.wait_for_selector("text=12 of 12 images")
    for fragment in ("overview", "findings", "patterns"):
        page.evaluate(f"location.hash = '#{fragment}'")
        page.wait_for_selector(f"#{fragment}-page")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.evaluate("location.hash = '#findings'")
    table = page.locator("#findings-page .wide-table").first
    table.wait_for()
    assert table.evaluate("table => (table.scrollLeft = 1000, table.scrollLeft)") > 100
    assert table.locator("td").first.bounding_box()["x"] == table.bounding_box()["x"]
    assert "<b>site</b>" in page.content().replace("&lt;", "<").replace("&gt;", ">")
    assert not page.locator("main b").count()

    file.write_text(json.dumps(content | {"audit": "another"}))
    with pytest.raises(xb.DataError, match="about another audit"):
        audit.remove(file)


def test_a_clean_model_passes_and_leads_with_its_test_split(visit, tmp_path):
    data = marked.pictures(300, 0, lambda *_: False)
    for row, label in enumerate(data.labels):
        own = tmp_path / "images" / ("train" if row < 240 else "test") / data.classes[label]
        own.mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(own / f"{row}.png")
    net, files = marked.declared(marked.trained_net(data)), xb.load_images(tmp_path / "images")
    audit = xb.audit(net, files, cues=["border"], subject=None, names=False)
    page = visit(xb.report(audit, files, tmp_path / "a.html", split="all", baselines=[], images=2))
    assert page.inner_text("#ruling") == "Yes, as far as these tests go: no shortcut was found."
    assert len(set(page.locator("#trust figure:not(.donor) strong").all_inner_texts())) == 1
    right = xb.evaluate(net, files, "accuracy")["accuracy"]
    lead = f"{right:.1%} of images are classified correctly. Measured on 60 held-out images."
    assert lead in page.inner_text("#trust")


def test_no_labels_a_debate_alone_and_names_that_stay_text(visit, folder, tmp_path):
    data = xb.load_images(folder / "red")
    audit = xb.audit(model(), data, names=False)
    audit.patterns[0].name = NAME
    debater = xb.wrap_with_debate(audit)
    xb.fit(debater, data)
    for code in range(48):
        debater.name_region(code, NAME)
    for shown in (debater, audit):
        page = visit(xb.report(shown, data, tmp_path / "a.html", images=2, baselines=[]))
        assert page.locator(".value").count() == 0 and not page.locator("main b").count()
        page.goto(f"{page.url}#image-0")
        page.wait_for_selector("#large img")
        assert "<b>" in page.inner_text("#arguments" if shown is debater else "#has-patterns")


def test_classes_from_different_sources_never_get_a_plain_yes(tmp_path):
    data = marked.pictures(240, 0, lambda *_: False)
    for row, label in enumerate(data.labels.tolist()):
        (tmp_path / "a" / data.classes[label]).mkdir(parents=True, exist_ok=True)
        name = f"{row}.{('png', 'bmp', 'tif')[label]}"
        data.inputs[row].save(tmp_path / "a" / data.classes[label] / name)
    net, files = marked.declared(marked.trained_net(data)), xb.load_images(tmp_path / "a")
    audit = xb.audit(net, files, cues=["border"], subject=None, names=False, effects=False)
    page = xb.report(audit, files, tmp_path / "a.html", baselines=[], images=1).read_text("utf-8")
    assert (
        not audit.shortcuts and 'cannot say:</strong> <a href="#findings">the file format' in page
    )
    options = {"cues": ["border"], "names": False, "effects": False}
    assert xb.audit(net, files, allow="sources", **options).verdict == "pass"


def test_a_repair_states_its_cost_and_gain_and_shows_the_images(visit, tmp_path):
    def has_mark(label, row):
        return row % 2 if row >= 150 else label == 0 and row % 10

    data, test = marked.pictures(330, 0, has_mark), range(150, 330)
    for row in range(153, 190, 6):  # only the mark says that these are red
        data.inputs.pixels[row, 12:] = data.inputs.pixels[row + 1, 12:]
    data = dataclasses.replace(
        data, splits={"train": torch.arange(150), "test": torch.tensor(test)}
    )
    by = {"mark": [bool(has_mark(row % 3, row)) for row in range(330)]}
    quick = {"subject": None, "names": False, "effects": False}
    audit = xb.audit(
        net := marked.declared(model(), check=False), data, cues=["border"], by=by, **quick
    )
    repaired = audit.remove(audit.shortcuts, data)
    page = visit(xb.report(repaired, data, tmp_path / "a.html", images=1, baselines=[]))

    groups = [one for one in repaired.changes if one.what.startswith("Accuracy on")]
    loss, *_, gain = sorted(groups, key=lambda one: one.after - one.before)
    for part, verb, one in (("#cost", "fell", loss), ("#gain", "rose", gain)):
        assert f"{one.what} {verb} from {one.before:.1%} to {one.after:.1%}" in page.inner_text(
            part
        )
    assert page.locator(".change").first.inner_text().startswith(loss.what)
    assert "Overall accuracy rose" in page.inner_text("#overall")
    assert "fall" not in page.inner_text("#overview-page")
    x = marked.batch(data)
    answers = torch.stack([data.labels, net(x).argmax(1), repaired(x).argmax(1)], 1)[test]
    for kind, wrong, right in (("#fixed", 1, 2), ("#broke", 2, 1)):
        possible = [
            "True: {}\nBefore: {}\nAfter: {}".format(*(data.classes[at] for at in one))
            for one in answers
            if one[wrong] != one[0] == one[right]
        ]
        assert f" {len(possible)} of 180 held-out" in page.inner_text(f"{kind} h3")
        assert set() < set(page.locator(f"{kind} figcaption").all_inner_texts()) <= set(possible)
