"""From words to a trained model, through the labelling page."""

import pytest
from tiny_siglip import write_siglip

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def test_label_reload_download_and_train(run, visit, download, shapes_folder, tmp_path):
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
        press(
            "y", "u", *(["Enter", *["ArrowLeft"] * 5, "Enter"] if number < 4 else ["n"]), "2", "n"
        )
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
    status, _, error = run(
        "fit",
        *data,
        "--corrections",
        file,
        *small,
        "--place",
        "middle=colour",
        "-o",
        tmp_path / "m",
    )
    assert status == 0, error
    assert str(xb.load(tmp_path / "m").checks["colour"]) == "too few to tell (2 images)"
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
