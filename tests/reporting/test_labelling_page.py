"""From words to a trained model, through the labelling page."""

import shlex

import pytest
from tiny_siglip import write_siglip

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def test_label_reload_download_and_train(
    run, visit, download, shapes_folder, tmp_path, monkeypatch
):
    (tmp_path / "words.txt").write_text("colour = blue, red, yellow\n<i>hollow</i> | a dot\n")
    words, page_file = tmp_path / "words.csv", tmp_path / "label.html"
    annotator = "--annotator", write_siglip(tmp_path / "siglip")
    assert (
        run("annotate", shapes_folder, "--words", tmp_path / "words.txt", *annotator, "-o", words)[
            0
        ]
        == 0
    )
    data = shapes_folder, "--table", words
    asked = "--place", "middle", "--images", 3, "--check", 2, "-o", page_file
    assert run("label", *data, *asked)[0] == 0

    page, names = visit(page_file), []
    page.set_viewport_size({"width": 390, "height": 700})

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    for number in range(5):
        assert page.inner_text("#image-name").startswith(f"{number + 1} of 5")
        names.append(page.inner_text("#image-name").split(": ")[1])
        press("ArrowDown", "Enter", "Enter", "Enter", "a")
        assert page.locator(".suggested").count() == (2 if number < 3 else 0)
        press("y", "Backspace")
        assert not page.locator("[aria-pressed=true]").count()
        press("y", "u", "ArrowUp", "ArrowUp")
        press(*(["Enter", *["ArrowLeft"] * 5, "Enter"] if number < 4 else ["n"]), "2", "n")
        picture, row = (page.locator(one).bounding_box() for one in ("#large", "li:focus"))
        assert (
            0 <= picture["y"] < picture["y"] + picture["height"] <= row["y"] < 700 - row["height"]
        )
        page = visit(page_file) if number < 4 else page
        page.set_viewport_size({"width": 390, "height": 700})
    assert "5 of 5 images" in page.inner_text("#progress") and not page.locator("main i").count()
    file = download(page)

    labelled = xb.load_images(shapes_folder, words, corrections=file)
    rows = [labelled.paths.index(shapes_folder / name) for name in names]
    assert labelled.person_values[rows].tolist() == [[0, 1, 0, 0]] * 5
    assert int(labelled.model_labels.used.all(1).sum()) == 85
    assert set(rows[:3]) <= set(labelled.rows("train").tolist()) and set(rows[3:]) <= set(
        labelled.rows("val").tolist()
    )
    assert (
        labelled.points.xy[:4].round().tolist() == [[16, 32]] * 4
        and labelled.points.xy[4].isnan().all()
    )
    assert xb.load_images(shapes_folder, corrections=file).concepts == labelled.concepts

    small = "--backbone", "test_resnet", "--no-pretrained", "--input-size", 64, "--epochs", 1
    page.click("#training summary")
    assert "No concept is read at: middle" in page.inner_text("#unused")
    page.select_option("#ties [name=colour]", label="middle")
    _, fit, _, *options = shlex.split(page.inner_text("#command"))
    monkeypatch.chdir(tmp_path)
    status, _, error = run(fit, *data, *options, *small)
    assert status == 0 and not page.inner_text("#unused"), error
    model = xb.load("model")
    assert model.places == {"middle": ["colour"]} and model.finder.queries.any()
    assert str(model.checks["colour"]) == "too few to tell (2 images)"
    assert run("label", *data, "--corrections", file, *asked)[0] == 0
    assert not any(name in page_file.read_text() for name in names)


def test_clicks_start_at_the_first_place_and_reach_another_tab(visit, shapes_folder, tmp_path):
    data = xb.load_images(shapes_folder)
    path = xb.label(data, tmp_path / "a.html", places=["<i>beak", "tail"], images=2)
    page, other = visit(path), visit(path)
    page.dblclick("#large")
    page.click("#places >> text=tail")
    page.click("#large")
    other.wait_for_selector("#large >> text=tail")
    assert other.locator(".dot").all_inner_texts() == ["<i>beak", "tail"]
    page.click("#next")
    page.click("#large")
    assert page.locator(".dot").all_inner_texts() == ["<i>beak"]


def test_no_point_that_was_not_meant(visit, shapes_folder, tmp_path):
    data = xb.load_images(shapes_folder)
    page = visit(xb.label(data, tmp_path / "a.html", places=["beak", "tail"], images=4), "#1.5")

    def click(x):
        page.click("#large", position={"x": x, "y": 50})
        return page.locator(".dot").all_inner_texts()

    page.click("#places >> text=tail")
    click(40)
    first = page.locator(".dot").bounding_box()["x"]
    assert click(90) == ["tail"]
    assert page.locator(".dot").bounding_box()["x"] == pytest.approx(first + 50, abs=2)
    page.click("#undo")
    assert page.locator(".dot").bounding_box()["x"] == first
    page.keyboard.press("u")
    assert not page.locator(".dot").count() and click(60) == ["tail"]
    page.locator(".region").last.click()
    assert click(120) == ["tail", "tail"]

    page.click("#next")
    page.keyboard.press("Enter")
    assert page.inner_text("#image-name").startswith("3 of 4")
    for key in ("ArrowDown", "Enter", "Enter", "ArrowLeft"):  # a cross is left on the picture
        page.keyboard.press(key)
    page.press("#next", "Enter")
    assert page.inner_text("#image-name").startswith("4 of 4")
    assert page.inner_text("#progress").startswith("1 of 4")


def test_fit_ties_clicked_places_to_concepts_by_name(run, visit, download, shapes_folder, tmp_path):
    concepts = {"beak_shape": ["a", "b"], "beaker": ["a", "b"], "upper tail, size": ["a", "b"]}
    places = ["beak", "tail", "upper tail", "size of nothing"]
    data = xb.load_images(shapes_folder)
    page = visit(xb.label(data, tmp_path / "a.html", concepts=concepts, places=places, images=2))
    for row in page.locator("#places li").all()[:3]:
        row.focus()
        page.click("#large")
    for row in page.locator("#concept-groups li").all():
        row.press("1")
    shown = shlex.split(page.text_content("#command"))[5:-2]
    assert shown == ["--place", "beak=beak_shape", "--place", "upper tail=upper tail, size"]
    small = "--backbone", "test_resnet", "--no-pretrained", "--input-size", 64, "--epochs", 1
    fit = "fit", shapes_folder, "--corrections", download(page), *small, "-o", tmp_path / "m"
    for given in ([], shown):
        status, _, error = run(*fit, *given)
        assert status == 0 and 'points for "tail" are not used' in error, error
        tied = {"beak": ["beak_shape"], "upper tail": ["upper tail, size"]}
        assert xb.load(tmp_path / "m").places == tied
