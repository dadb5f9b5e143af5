"""The report's page, in a real browser."""

import copy
import csv
import dataclasses
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d, one_hot
from toys import pixel_net, propagating, vector_model

import xbottleneck as xb
from xbottleneck.concepts.inquiry import term_table
from xbottleneck.models.task import MultiLabel

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")

CLASSES = ["</script><img src=x onerror=alert(1)>", '=SUM(1,"2")', "好中球 'é' {{ 7*7 }}"]
CONCEPTS = {
    "=<b>形</b>_x": ["-round", '"a", b', "@ядро"],
    "label": ["'=x", "<!--"],
    "+big": ["no", "yes"],
}
# One head for each way in which a class layer can read a concept.
LINKS = ("cem", "boolean", "fuzzy_logit")
ALPHA = "c => [...c.getContext('2d').getImageData(0, 0, 96, 96).data].filter((_, i) => i % 4 == 3)"
FILES = ["=cmd {}.png", "<i>'a\" &amp; {}.png", "细胞, {}.png"]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A model, its debate and their report, in which every name is awkward."""
    folder, shapes, rows = tmp_path_factory.mktemp("odd"), xb.datasets.shapes(60), []
    for row in range(60):
        shapes.inputs[row].save(folder / FILES[row % 3].format(row))
        shape = int(shapes.labels[row]) % 3
        values = [
            choices[(shape + row * at // 7) % len(choices)]
            for at, choices in enumerate(CONCEPTS.values())
        ]
        rows.append([FILES[row % 3].format(row), CLASSES[shape], *values])
    table = pd.DataFrame(rows, columns=["image", "kind", *CONCEPTS])

    def load(**more):
        return xb.load_images(folder, table, label="kind", concepts=CONCEPTS, **more)

    torch.manual_seed(0)
    data = load()
    model = xb.wrap_with_cem(pixel_net(), data.concepts, input_size=64)
    xb.fit(model, data, epochs=4, cache=False)
    debater = xb.wrap_with_debate(model, players=("greedy", "greedy"), rounds=3, codebook_size=9)
    xb.fit(debater, data, cache=False)
    path = xb.report(debater, data, folder / "report.html", title=CLASSES[0], cache=False)
    return {"folder": folder, "load": load, "model": model, "debater": debater, "path": path}


def shown_image(page, odd):
    return odd["folder"] / page.inner_text("#image-name")


def probabilities(page):
    rows = page.locator("#probabilities li").all()
    return {
        row.locator("span").first.inner_text(): float(row.locator("data").get_attribute("value"))
        for row in rows
    }


def set_concept(page, name, value):
    page.get_by_label(name.replace("_", " "), exact=True).select_option(label=value)


def test_corrections_match_predict_and_outlast_a_reload(visit, odd):
    page, model, given, seen = visit(odd["path"], "#image-2"), odd["model"], {}, []

    def check():
        expected = model.predict(shown_image(page, odd), given).logits.softmax(1)[0].tolist()
        seen.append(probabilities(page))
        assert seen[-1] == pytest.approx(dict(zip(model.classes, expected, strict=True)), abs=1e-4)

    check()
    for name, values in CONCEPTS.items():
        for given[name] in values:
            set_concept(page, name, given[name])
            check()
        assert name.replace("_", " ") not in page.inner_text("#question")
    assert max(abs(one[CLASSES[0]] - seen[0][CLASSES[0]]) for one in seen) > 1e-3
    page.reload()
    check()
    page.click("#reset")
    given.clear()
    check()
    assert page.is_disabled("#download")


@pytest.mark.parametrize(
    ("kind", "many", "propagates"),
    [("cem", False, False), ("cem", True, True), *((k, False, True) for k in LINKS)],
)
def test_reasons_and_propagation_match_python(visit, odd, kind, many, propagates, tmp_path):
    data = dataclasses.replace(data := odd["load"](), splits={"test": torch.arange(2)})
    if many:
        data = dataclasses.replace(data, task=MultiLabel(), labels=one_hot(data.labels))
    options = {"classes": data.classes, "input_size": 64, "many_labels": many}
    model = xb.wrap_with_bottleneck(pixel_net(), data.concepts, kind, **options).eval()
    model.mark_trained(True)
    model = propagating(model) if propagates else model
    page = visit(xb.report(model, data, tmp_path / "a.html", images=1, baselines=[]), "#image-0")
    for given in ({}, {"+big": "yes"}, {"+big": "yes", "=<b>形</b>_x": "@ядро"}):
        for name, value in given.items():
            set_concept(page, name, value)
        label = int(page.input_value("#about")) if many else None
        why = model.explain(shown_image(page, odd), given or None, label=label)
        assert probabilities(page) == pytest.approx(why.probabilities, abs=1e-3)
        effects = page.locator("#reasons .push").all_inner_texts()
        effects = [float(text.replace("−", "-")) for text in effects]
        assert effects == pytest.approx([one.effect for one in why.reasons], abs=0.011)
        assert f"by {why.margin:.2f}" in page.inner_text("#margin")
        rows = page.locator("li.concept").all()
        assert ["inferred" in row.get_attribute("class") for row in rows] == [
            r.inferred for r in why
        ]
        shown = [int(row.get_attribute("data-value")) for row in rows]
        assert shown == [list(one.probabilities).index(one.value) for one in why]


def test_corrections_download_as_text_and_load_back(visit, odd, tmp_path):
    page, (first, second, _), wanted = visit(odd["path"]), CONCEPTS, {}
    for index in range(6):
        page.goto(f"{odd['path'].as_uri()}#image-{index}")
        page.reload()
        name = (first, second)[index % 2]
        wanted[shown_image(page, odd)] = name, CONCEPTS[name][index // 2 % len(CONCEPTS[name])]
        set_concept(page, *wanted[shown_image(page, odd)])
    before = odd["load"]()
    last = before.paths.index(shown_image(page, odd))
    other_class = before.classes[before.labels[last] - 1]
    page.select_option("#true-class", label=other_class)
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(file := tmp_path / "corrections.csv")

    with file.open(encoding="utf-8-sig", newline="") as handle:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(handle) for cell in row)
    alone, merged = xb.load_images(odd["folder"], file), odd["load"](corrections=file)
    assert alone.concepts == before.concepts and alone.paths == list(wanted)
    expected = before.concept_values.clone()
    for row, (path, (name, value)) in enumerate(wanted.items()):
        span, encoded = before.concepts.span(name), before.concepts[name].encode(value)
        assert alone.concept_values[row, span].tolist() == encoded
        assert int((~alone.concept_values[row].isnan()).sum()) == len(encoded)
        expected[before.paths.index(path), span] = torch.tensor(encoded)
    assert torch.equal(merged.concept_values, expected)
    assert (merged.labels != before.labels).nonzero().tolist() == [[last]]
    assert merged.classes[merged.labels[last]] == other_class
    assert torch.equal(merged.rows("test"), before.rows("test"))
    header, _, *rest = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([header, *rest]))
    assert xb.load_images(odd["folder"], file).paths == list(wanted)[1:]


def test_corrections_from_the_first_release_still_load(tmp_path):
    for name in ("a.png", "=b.png"):
        Image.new("RGB", (8, 8), "red" if name == "a.png" else "blue").save(tmp_path / name)
    data = xb.load_images(tmp_path, Path(__file__).parents[1] / "fixtures" / "corrections-1.csv")
    assert [path.name for path in data.paths] == ["a.png", "=b.png"]
    assert [data.classes[label] for label in data.labels] == ["cat", "dog"]
    assert data.concepts["coat"].choices == ("-plain", "spotted", "striped")
    assert data.concept_values.nan_to_num(-1).tolist() == [[1, 0, 0, -1], [-1, -1, -1, 0]]


def test_a_debate_is_followed_to_its_reason(visit, odd):
    page = visit(odd["path"], "#image-0")
    label = page.evaluate("report.cases[0].labelIndex")
    debate = odd["debater"].explain(shown_image(page, odd), label)
    page.set_viewport_size({"width": 1366, "height": 625})
    assert page.locator("#true-class").bounding_box()["y"] < 600
    page.click("[data-to=debate]")
    assert page.locator("#verdict").bounding_box()["y"] < 400
    assert page.locator("#next").bounding_box()["y"] > 0
    claims, totals = page.inner_text("#claims"), page.locator("#arguments .total").all_inner_texts()
    assert debate.class_name in claims and debate.rival_name in claims
    assert f"{debate.margin - debate.remainder:+.2f}: {debate.verdict_name} leads" in totals[-1]
    assert page.inner_text("#verdict") == debate.reason and debate.doubt_basis in page.inner_text(
        "#warning"
    )
    assert page.locator("#precedents img").count() == len(debate.precedents) > 0
    assert page.locator("#verdict-map img").bounding_box()["width"] > 300
    assert page.locator("#baselines canvas").count() == 1
    assert page.locator("#arguments .here").count() == len(totals)


def test_search_correct_and_undo_one_step(visit, odd):
    page = visit(odd["path"], "#image-1")
    set_concept(page, "label", "<!--")
    once = probabilities(page)
    page.fill("#concept-search", "BIG")
    assert page.locator("li.concept:visible").count() == 1
    set_concept(page, "+big", "yes")
    twice = probabilities(page)
    assert "label is <!--; +big is yes" in page.inner_text("#changes")
    page.click("#reset")
    for expected in (twice, once):
        page.click("#undo")
        assert probabilities(page) == expected
    page.fill("#concept-search", "")
    page.select_option("#concept-filter", "corrected")
    assert page.locator("li.concept:visible label").all_inner_texts() == ["label"]
    page.locator(".thumbnail:visible").click()
    assert page.locator("li.concept figure").count() == 1


def test_a_reason_opens_the_map_of_the_value_that_it_names(visit, odd):
    page, model = visit(odd["path"]), odd["model"]
    for index in range(page.evaluate("report.cases.length")):
        page.evaluate(f"location.hash = '#image-{index}'")
        page.wait_for_function(f"openImage === {index}")
        own = model.explain(image := shown_image(page, odd))
        rows = page.locator("li.concept option:first-child").all_inner_texts()
        assert all(f"model: {c.value} (" in row for c, row in zip(own.concepts, rows, strict=True))
        if index % 2:  # a correction changes the value, and so the map
            other = {own.concepts[0].name: own.concepts[0].alternative}
            set_concept(page, *next(iter(other.items())))
            own = model.explain(image, other)
        for reading in own.concepts:
            page.locator("#reasons").get_by_text(reading.name.replace("_", " ")).click()
            row = page.locator("li.concept:has(select:focus)")
            menu = row.locator("option:checked").inner_text().removeprefix("model: ")
            assert menu.split(" (")[0] == reading.value
            reason = page.locator("#reasons li", has_text=reading.name.replace("_", " "))
            assert f" = {reading.value} (" in reason.inner_text()
            assert reason.locator(".tag").count() == row.locator(".tag").count()
            caption = row.locator("figure").inner_text()
            assert f": {reading.value}. Yellow" in caption and "whole subject" in caption
            for part in ("figure", ".thumbnail"):
                alpha = row.locator(f"{part} canvas").evaluate(ALPHA)
                shown = torch.tensor(alpha).view(1, 1, 96, 96).float().square()
                pair = [
                    adaptive_avg_pool2d(m, 8).flatten() for m in (shown, reading.map[None, None])
                ]
                assert torch.stack(pair).corrcoef()[0, 1] > 0.9


def test_the_weak_concepts_are_counted_and_can_be_listed(visit, odd, tmp_path):
    page, data = visit(odd["path"]), odd["load"]()
    f1 = xb.evaluate(odd["model"], data, "concept_f1").per_concept["concept_f1"]
    weak = [name.replace("_", " ") for name in CONCEPTS if f1[name] < 0.7]
    page.click(f"text=predicts {len(weak)} of its 3 concepts poorly")
    page.wait_for_selector("#all-concepts")
    assert page.locator("#all-concepts li:visible strong").all_inner_texts() == weak
    page = visit(odd["path"], "#image-0")
    marked = page.locator("#reasons li:has(.tag) button").all_inner_texts()
    assert sorted(marked) == sorted(weak) != []
    bare = dataclasses.replace(data, concept_values=data.concept_values * torch.nan)
    page = visit(xb.report(odd["model"], bare, tmp_path / "a.html", images=1), "#concepts")
    assert page.locator("#all-concepts .tag", has_text="unscored").count() == 3


def test_corrections_are_carried_into_a_rebuilt_report(visit, odd, download, tmp_path):
    page = visit(odd["path"], "#image-3")
    set_concept(page, "+big", "yes")
    image, data = shown_image(page, odd), odd["load"]()
    options = {"title": CLASSES[0], "baselines": [], "images": 1, "split": "val"}
    rebuilt = visit(xb.report(odd["model"], data, tmp_path / "again.html", **options))
    assert xb.load_images(odd["folder"], download(rebuilt)).paths == [image]


def test_many_labels(visit, odd, download, tmp_path):
    paths = odd["load"]().paths
    table = pd.DataFrame(
        {"image": [path.name for path in paths], "a": [0, 1] * 30, "b": [1, 1, 0] * 20}
    )
    table["c"] = [0, 0, 1, 1] * 15

    def load(**more):
        return xb.load_images(odd["folder"], table, label=["a", "b"], many_labels=True, **more)

    model = xb.wrap_with_cem(pixel_net(), ["c"], input_size=32)
    xb.fit(model, load(), epochs=1)
    page = visit(xb.report(model, load(), tmp_path / "a.html", images=2), "#image-0")
    row = paths.index(shown_image(page, odd))
    page.select_option("#label-0", str(1 - row % 2))
    changed = load(corrections=download(page)).labels != load().labels
    assert changed.nonzero().tolist() == [[row, 0]]


def test_the_overview_the_filters_and_a_phones_width(visit, odd):
    page, data, model = visit(odd["path"]), odd["load"](), odd["model"]
    page.set_viewport_size({"width": 360, "height": 700})
    rows = data.rows("test")
    paths = [data.paths[row] for row in rows]
    predicted, labels = model.predict(paths).logits.argmax(1), data.labels[rows]
    assert page.title() == page.inner_text("h1") == CLASSES[0]
    accuracy = float((predicted == labels).double().mean())
    assert page.locator(".value").first.inner_text() == f"{accuracy:.1%}"
    assert "Steerability is low" in page.inner_text("#overview-page .notice")
    assert all(name.replace("_", " ") in page.inner_text("#overview-page") for name in CONCEPTS)

    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= 360

    assert fits()
    page.click("nav >> text=Images")
    contested = odd["debater"].predict(paths).contested
    for name, passing in (("mistakes", predicted != labels), ("contested", contested)):
        page.check(f"#filter-{name}")
        assert page.locator("#tiles li").count() == passing.sum()
        page.uncheck(f"#filter-{name}")
    page.select_option("#filter-class", label=model.classes[1])
    assert page.locator("#tiles li").count() == ((predicted == 1) | (labels == 1)).sum() and fits()
    page.reload()
    assert page.input_value("#filter-class") == "1"
    page.locator("#tiles a").first.click()
    page.wait_for_selector("li.concept")
    assert fits() and page.locator("main b, main i").count() == 0


def test_the_gallery_keeps_its_filter_focus_and_scroll(visit, odd):
    page = visit(odd["path"], "#gallery")
    page.set_viewport_size({"width": 390, "height": 500})
    page.locator("#tiles a").last.scroll_into_view_if_needed()
    page.evaluate("scrollBy(0, -37)")
    top = page.evaluate("scrollY")
    page.locator("#tiles a").last.dispatch_event("click")
    page.wait_for_selector("#image-page")
    page.go_back()
    page.wait_for_selector("#gallery-page")
    assert page.evaluate("scrollY") == top > 0

    page.check("#filter-mistakes")
    tags = page.locator("#tiles .wrong")
    tags.first.evaluate("tag => tag.append('Black_footed_Albatross'.repeat(2))")
    assert (
        tags.first.bounding_box()["width"] < page.locator("#tiles a").first.bounding_box()["width"]
    )
    names = page.locator("#tiles img").evaluate_all("all => all.map(one => one.alt)")
    page.locator("#tiles a").first.click()
    page.wait_for_selector("#image-page")
    page.reload()
    page.focus("#next")
    for name in names[1:]:
        page.keyboard.press("Enter")
        page.wait_for_function("name => byId('image-name').textContent === name", arg=name)
    assert len(names) > 2 and page.get_attribute("#next", "href") is None


def test_an_unknown_address_shows_a_page(visit, odd):
    page = visit(odd["path"], "#debate")
    for fragment in (
        "answer",
        "image",
        "image-999",
        "image-page",
        "pattern-3",
        "payload",
        "%",
        "A",
    ):
        page.evaluate(f"location.hash = '#{fragment}'; route()")
        assert page.locator("main > section:visible").count() == 1 and page.is_hidden("#image-page")


def test_the_gallery_says_when_it_favours_mistakes(odd, tmp_path):
    some = xb.report(odd["model"], odd["load"](), tmp_path / "a.html", images=2, baselines=[])
    said = ["mistakes are favoured" in one.read_text("utf-8") for one in (some, odd["path"])]
    assert said == [True, False]


def test_on_a_phone_the_photo_stays_in_view_while_a_concept_is_corrected(visit, odd):
    page = visit(odd["path"], "#image-0")
    page.set_viewport_size({"width": 390, "height": 625})
    page.locator("#answer bdi").evaluate("name => name.append('Albatross'.repeat(3))")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.reload()
    for link in page.locator("#reasons button").all():
        link.click()
        photo, menu = (
            page.locator(one).bounding_box() for one in ("#pinned-photo", "select:focus")
        )
        assert 0 <= photo["y"] < photo["y"] + 120 < menu["y"] < 625 - menu["height"]
    assert page.get_attribute("#pinned-photo", "src") == page.get_attribute("#large img", "src")


def test_a_head_that_is_not_linear_says_so_and_still_keeps_corrections(visit, odd, tmp_path):
    data = odd["load"]()
    model = xb.wrap_with_cem(pixel_net(), data.concepts, input_size=32, predictor=[8])
    xb.fit(model, data, epochs=1)
    page = visit(xb.report(model, data, tmp_path / "a.html", images=2, baselines=[]), "#image-0")
    before = probabilities(page)
    set_concept(page, "+big", "yes")
    assert "not linear" in page.inner_text("#not-live") and probabilities(page) == before
    assert page.is_enabled("#download") and page.locator("#baselines, #arguments").count() == 0


def test_the_reader_is_told_of_an_image_in_two_splits_but_not_where_it_lies(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split / "a").mkdir(parents=True)
        Image.new("RGB", (32, 32), "red").save(tmp_path / split / "a" / "x.png")
    page = xb.report(pixel_net(), xb.load_images(tmp_path), tmp_path / "a.html", baselines=[])
    assert "in two splits (1 in all)" in page.read_text() and str(tmp_path) not in page.read_text()


def test_a_plain_timm_model_gets_its_maps_alone(visit, tmp_path):
    data = xb.load_tensors(torch.randn(3, 3, 32, 32), split="test")
    path = xb.report(pixel_net(), data, tmp_path / "a.html", baselines=["deeplift", "centre"])
    page = visit(path, "#image-2")
    assert page.locator("#baselines canvas").count() == 2
    assert page.locator("#reading, #arguments, #download").count() == 0


def test_the_command_and_another_models_debate(run, odd, trained, shapes_folder, tmp_path):
    model, debate = xb.save(trained, tmp_path / "m"), xb.save(odd["debater"], tmp_path / "d")
    command = "report", model, shapes_folder, "--table", "labels.csv", "--images", 2
    assert "is of another model" in run(*command, "--debate", debate, "-o", tmp_path / "a.html")[2]
    assert run("debate", model, shapes_folder, "-o", debate)[0] == 0
    status, text, error = run(*command, "--debate", debate, "--out", tmp_path / "a.html")
    assert (status, text) == (0, f"{tmp_path / 'a.html'}\n"), error
    assert "that it mimics" not in (tmp_path / "a.html").read_text() + odd["path"].read_text()
    assert "is a folder" in run(*command, "--out", tmp_path)[2]


def test_a_head_that_mixes_its_concepts_gets_no_table():
    model = vector_model("fuzzy")
    head, encoding = copy.deepcopy(model.head), model.encode(torch.randn(1, 5))
    assert term_table(head, encoding).shape == (3, 4, 6)
    head.code = lambda *given: model.head.code(*given).softmax(1)
    with pytest.raises(xb.NotApplicable, match="do not add up"):
        term_table(head, encoding)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("nowhere.png,red circle,red", "nowhere.png"),
        ("{path},purple blob,red", 'no class "purple blob"'),
        ("{path},red circle,mauve", "mauve"),
    ],
)
def test_corrections_that_do_not_fit_the_data(row, message, shapes_folder, shapes_data, tmp_path):
    path = shapes_data.paths[0].relative_to(shapes_folder)
    (tmp_path / "c.csv").write_text(f"image,label,colour\n{row.format(path=path)}\n")
    with pytest.raises(xb.DataError, match=message):
        xb.load_images(shapes_folder, "labels.csv", corrections=tmp_path / "c.csv")
