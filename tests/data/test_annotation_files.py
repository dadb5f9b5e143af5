"""Tables as real data sets have them. Each is read correctly, or refused with its cause."""

import json
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image
from toys import pixel_net

import xbottleneck as xb

N = 60
ROWS = np.arange(N)
NAMES = [f"{row:04}.png" for row in ROWS]
PETS = np.array(["cat", "dog", "hen"])[ROWS % 3]


def draw(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (number % 256, number // 256, 7)).save(path, "PNG")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for row, name in enumerate(NAMES):
        draw(root / name, row)
    return root


def frame(**columns):
    cycled = {name: np.resize(np.array(cells, object), N) for name, cells in columns.items()}
    return pd.DataFrame({"image": NAMES, "label": PETS, **cycled})


def first(data, concept, count=4):
    return data.concept_values[:count, data.concepts.span(concept)][:, -1].nan_to_num(-9).tolist()


def warns(pattern):
    return pytest.warns(xb.XBottleneckWarning, match=pattern)


def refuses(pattern):
    return pytest.raises(xb.DataError, match=pattern)


@pytest.mark.parametrize("tick", ["1", "x"])
def test_ticks_and_blanks_are_asked_about(folder, tick):
    table = frame(spotted=[tick, ""])
    with refuses('"spotted".*blank="no"'):
        xb.load_images(folder, table)
    assert first(xb.load_images(folder, table, blank="no"), "spotted") == [1, 0, 1, 0]
    with warns('Only one value of "spotted"'):
        assert first(xb.load_images(folder, table, blank="unknown"), "spotted") == [1, -9, 1, -9]


def test_a_concept_with_one_value_gets_no_score(folder):
    with warns("Only one value"):
        data = xb.load_images(folder, frame(ticked=[1, ""], real=[0, 1]), blank="unknown")
    model = xb.wrap_with_cem(pixel_net(), data.concepts, input_size=32)
    xb.fit(model, data, epochs=1)
    scores = xb.evaluate(model, data, ["concept_f1", "concept_accuracy", "concept_auc"])
    assert all(list(each) == ["real"] for each in scores.per_concept.values())
    assert '"ticked"' in scores.notes[0]
    assert "ticked" not in model.validation["concept_accuracy"]


def test_minus_one_is_judged_across_the_table(folder):
    table = frame(a=[1, 0, -1, 0], b=[1, -1])
    with refuses('column "b".*as "a" has beside 0'):
        xb.load_images(folder, table, concepts=["b"])
    assert first(xb.load_images(folder, table, minus_one="no"), "b") == [1, 0, 1, 0]
    mixed = xb.load_images(folder, table, minus_one={"a": "unknown", "b": "no"})
    assert first(mixed, "a") == [1, 0, -9, 0]


@pytest.mark.parametrize("cells", [[0, 1, 2, 3, -1], ["red", "blue", "green", "red", -1]])
def test_minus_one_among_values(folder, cells):
    with refuses('minus_one="unknown" or minus_one="value"'):
        xb.load_images(folder, frame(grade=cells))
    data = xb.load_images(folder, frame(grade=cells), minus_one="unknown")
    assert "-1" not in data.concepts["grade"].values and data.concept_values[4].isnan().all()
    assert "-1" in xb.load_images(folder, frame(grade=cells), minus_one="value").concepts[0].values


def test_lists_become_a_yes_or_no_for_each_item(folder):
    data = xb.load_images(folder, frame(finding=["a;b", "b;a", "a", "c"]))
    assert data.concepts.names == ["finding::a", "finding::b", "finding::c"]
    assert data.concept_values[:4].tolist() == [[1, 1, 0], [1, 1, 0], [1, 0, 0], [0, 0, 1]]


def test_the_class_in_words_names_the_classes(folder):
    data = xb.load_images(folder, frame(label=[0, 1, 2], label_text=["zebra", "ant", "moth"]))
    assert data.classes == ["zebra", "ant", "moth"] and not data.concepts
    assert data.labels[:3].tolist() == [0, 1, 2]
    with warns('"code" match the classes one to one'):
        xb.load_images(folder, frame(code=["p", "q", "r"]), concepts=["code"])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("kfold", [0, 1, 2, 3, 4]),
        ("PatientID", [1, 2]),
        ("train", [0, 1]),
        ("xmin", [0.1, 0.25]),
        ("PixelSpacing", [0.139, 0.143]),
    ],
)
def test_bookkeeping_is_no_concept(folder, name, cells):
    with warns(f'not taken as concepts: "{name}"'):
        assert not xb.load_images(folder, frame(**{name: cells})).concepts


def test_rows_with_no_class_are_counted_and_sodium_can_be_kept(folder):
    table = frame(label=["Na", "K", "Ca"])
    with warns("20 of 60 images.*have no label.*unknown="):
        assert xb.load_images(folder, table).classes == ["Ca", "K"]
    assert xb.load_images(folder, table, unknown=[]).classes == ["Ca", "K", "Na"]
    assert xb.load_images(folder, frame(a=[0, 1]).drop(columns="label"), label=[]).classes == []


def test_several_peoples_rows_become_soft_labels(folder):
    table = pd.concat([frame(spotted=[1, 1, 0, 0]), frame(spotted=[1, 0, "", 0])])
    with warns("120 rows for 60 images"):
        data = xb.load_images(folder, table)
    assert len(data) == N and first(data, "spotted") == [1, 0.5, 0, 0]


def test_a_long_table_is_pivoted(folder):
    wide = frame(spotted=[0, 1], size=["s", "m", "l", "m"])
    long = wide.melt(["image", "label"], var_name="attribute")
    ours, expected = xb.load_images(folder, long), xb.load_images(folder, wide)
    assert ours.concepts == expected.concepts
    assert torch.equal(ours.concept_values, expected.concept_values)


def test_a_column_for_each_class(folder):
    table = frame(cat=[1, 0, 0], dog=[0, 1, 0], hen=[0, 0, 1]).drop(columns="label")
    with refuses("0/1 column, list them all"):
        xb.load_images(folder, table)
    data = xb.load_images(folder, table, label=["cat", "dog", "hen"])
    assert [data.classes[label] for label in data.labels] == list(PETS)


@pytest.mark.parametrize("layout", ["records", "lines", "by name"])
def test_json(folder, tmp_path, layout):
    table = frame(spotted=[True, False])
    texts = {
        "records": table.to_json(orient="records", indent=1),
        "lines": table.to_json(orient="records", lines=True),
        "by name": table.set_index("image").to_json(orient="index"),
    }
    (tmp_path / "t.json").write_text(texts[layout])
    data = xb.load_images(folder, tmp_path / "t.json")
    assert first(data, "spotted") == [1, 0, 1, 0] and data.classes == ["cat", "dog", "hen"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<?xml version="1.0"?>\n<images/>', "is XML"),
        (json.dumps({"images": [], "annotations": []}), "COCO"),
        ('[{"image": "0001.png"', "not valid JSON"),
        ("image,label,wing,\n,,red,blue\n0001.png,a,1,0\n0002.png,b,0,1\n", "second row of the"),
        ("id,label\n1,a\n2,b\n3,a\n", "leading zeros"),
    ],
)
def test_the_real_cause_is_named(folder, tmp_path, text, cause):
    (tmp_path / "t.txt").write_text(text)
    with refuses(cause):
        xb.load_images(folder, tmp_path / "t.txt")


def test_a_formatted_cell_far_down_costs_nothing(folder, tmp_path, monkeypatch):
    frame(spotted=[0, 1]).to_excel(tmp_path / "t.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    book.active["C1048576"].number_format = "0.0"
    book.save(tmp_path / "t.xlsx")
    monkeypatch.setattr("xbottleneck.data.tables.formats.MAX_TABLE_CELLS", 1000)
    assert len(xb.load_images(folder, tmp_path / "t.xlsx")) == N


def test_chexpert(folder):
    table = pd.DataFrame({"Path": NAMES, "Sex": np.resize(["Male", "Female"], N), "Age": 20 + ROWS})
    table["Edema"] = np.resize([1.0, 0.0, -1.0, np.nan], N)
    table["Cardiomegaly"] = np.resize([np.nan, -1.0, 1.0, 1.0, np.nan], N)
    said = {"label": ["Edema", "Cardiomegaly"], "many_labels": True, "concepts": ["Sex"]}
    with refuses("minus_one="):
        xb.load_images(folder, table, **said)
    with refuses('"Cardiomegaly".*blank='):
        xb.load_images(folder, table, **said, minus_one="unknown")
    with warns("have no label"):
        data = xb.load_images(folder, table, **said, blank="no", minus_one="unknown")
    assert data.labels[:4].tolist() == [[1, 0], [0, -1], [-1, 1], [0, 1]]


def test_nih(folder):
    findings = np.resize(["Mass|Nodule", "No Finding", "Nodule", "Hernia|Mass"], N)
    table = pd.DataFrame(
        {"Image Index": NAMES, "Finding Labels": findings, "Patient ID": ROWS // 3}
    )
    said = {"label": "Finding Labels", "group": "Patient ID"}
    with refuses("many_labels=True"):
        xb.load_images(folder, table, **said)
    data = xb.load_images(folder, table, **said, many_labels=True)
    assert data.classes == ["Hernia", "Mass", "No Finding", "Nodule"]
    assert data.labels[:2].tolist() == [[0, 1, 0, 1], [0, 0, 1, 0]]


def test_ham10000_keeps_a_lesion_in_one_split(folder):
    table = pd.DataFrame({"lesion_id": [f"HAM_{row // 3}" for row in ROWS], "dx": PETS[ROWS // 3]})
    table["image_id"], table["sex"] = [n[:-4] for n in NAMES], np.resize(["male", "female"], N)
    with warns('values of "lesion_id" are in more than one split.*group='):
        assert xb.load_images(folder, table, label="dx", concepts=["sex"], group="").notes
    for said in ({"group": "lesion_id"}, {"concepts": ["sex"]}):
        data = xb.load_images(folder, table, label="dx", **said)
        lesions = [set((rows // 3).tolist()) for rows in data.splits.values()]
        assert len(lesions) == 3 and sum(map(len, lesions)) == N // 3


def test_derm7pt(folder):
    table = pd.DataFrame(
        {"case_num": ROWS, "diagnosis": PETS, "clinic": NAMES[::-1], "derm": NAMES}
    )
    table["streaks"] = np.resize(["absent", "regular", "irregular", "absent"], N)
    with refuses("name different images.*image="):
        xb.load_images(folder, table)
    data = xb.load_images(folder, table, image="derm", concepts=["streaks"])
    assert [path.name for path in data.paths] == NAMES and len(data.concepts.slots) == 3


def test_waterbirds(folder):
    table = pd.DataFrame({"img_id": ROWS + 1, "img_filename": NAMES, "y": ROWS % 2})
    table["split"], table["place"] = ROWS % 3, ROWS // 2 % 2
    table["place_filename"] = [f"/o/ocean/{row:08}.jpg" for row in ROWS]
    data = xb.load_images(folder, table, image="img_filename", label="y", concepts=["place"])
    assert [rows[0] for rows in data.splits.values()] == [0, 1, 2]
    assert first(data, "place") == [0, 0, 1, 1]


def test_points(folder):
    points = pd.DataFrame({"image": NAMES[:2], "place": "beak", "x": [2, None], "y": [5, None]})
    data = xb.load_images(folder, frame(), points=points)
    assert data.points.xy.nan_to_num(-9).tolist() == [[2, 5], [-9, -9]]
    with refuses("outside.*8×8"):
        xb.load_images(folder, frame(), points=points.assign(x=[20, None]))
    with refuses("must be in pixels"):
        xb.load_images(folder, frame(), points=points.assign(x=[0.2, None], y=[0.5, None]))


def test_inspect_shows_what_was_read(folder, tmp_path, run):
    frame(spotted=[0, 1, "", 1], kfold=[0, 1])[:50].to_csv(tmp_path / "t.csv", index=False)
    code, out, _ = run(
        "inspect", folder, "--table", tmp_path / "t.csv", "--plot", tmp_path / "p.png"
    )
    assert code == 0 and (tmp_path / "p.png").exists()
    for words in ("left out: its name suggests", "no (13), yes (25)", "10 of the folder's images"):
        assert words in out


def write_randomly(random, file):
    """A random data set in a random layout. Returns each image's class and concepts."""
    yes, no = [("1", "0"), ("yes", "no"), ("TRUE", "FALSE"), ("1", "-1"), ("x", ""), ("1", "")][
        random.integers(6)
    ]
    gap = random.choice(["", "NA", "?", "-1"])
    if gap == no:
        gap = "NA"
    choices = {"spots": ["no", "yes"], "tail": ["no", "yes"]}
    choices["size"] = [["0", "1", "2"], ["red", "dark blue", "none"]][random.integers(2)]
    truth = {name: random.choice(values, N).astype(object) for name, values in choices.items()}
    for values in truth.values():
        values[random.random(N) < random.choice([0, 0.15])] = None
    words = {"yes": yes, "no": no, None: gap}
    cells = {name: [words.get(value, value) for value in values] for name, values in truth.items()}
    table = frame(**cells).sample(frac=1, random_state=random.integers(99))
    if random.random() < 0.25:
        table = table.melt(["image", "label"], var_name="attribute")
    table = table[random.permutation(table.columns)]
    if random.random() < 0.2:
        file.write_text(table.to_json(orient="records"))
    else:
        text = table.to_csv(sep=random.choice(list(",;\t")), index=random.random() < 0.3)
        title = random.choice(["", "My labels\n\n"])
        file.write_bytes((title + text).encode(random.choice(["utf-8", "utf-8-sig", "utf-16"])))
    return truth


def test_random_layouts_read_back_equal_or_are_refused(folder, tmp_path):
    equal = 0
    for seed in range(150):
        truth = write_randomly(np.random.default_rng(seed), tmp_path / "t")
        try:
            with warnings.catch_warnings(action="error", category=xb.XBottleneckWarning):
                data = xb.load_images(folder, tmp_path / "t", verify=False)
        except (xb.DataError, xb.XBottleneckWarning) as question:
            assert "blank=" in str(question) or "minus_one=" in str(question), seed
            continue
        order = np.argsort([path.name for path in data.paths])
        assert [data.classes[label] for label in data.labels[order]] == list(PETS), seed
        for name, values in truth.items():
            expected = [
                [np.nan] * len(data.concepts[name].slots)
                if v is None
                else data.concepts[name].encode(v)
                for v in values
            ]
            got = data.concept_values[order][:, data.concepts.span(name)]
            np.testing.assert_array_equal(got, expected, f"seed {seed}, {name}")
        equal += 1
    assert equal > 60
