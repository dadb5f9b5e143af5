"""One small table, saved in many ways. Each must give the same data, or name the cause."""

import math

import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.data.tables import formats

NAN = math.nan
TEXT = """image,label,granule type,spotted
007/a.jpg,007,nil,yes
007/b.JPG,007,none,no
café/c.jpg,café,nil,
café/d.jpg,café,,yes
"""
EXPECTED = torch.tensor([[1, 0, 0, 1], [0, 1, 1, 0], [1, 0, NAN, NAN], [NAN, NAN, 0, 1]])
ROWS = [line.split(",") for line in TEXT.splitlines()]


@pytest.fixture
def folder(tmp_path):
    for shade, row in enumerate(ROWS[1:]):
        (tmp_path / "images" / row[1]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (60 * shade, 0, 0)).save(tmp_path / "images" / row[0], "JPEG")
    return tmp_path / "images"


def load(folder, content, **options):
    file = folder.parent / "labels.csv"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return xb.load_images(folder, file, **options)


def lines(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(TEXT.splitlines()))


def assert_expected(data):
    assert data.classes == ["007", "café"] and data.labels.tolist() == [0, 0, 1, 1]
    assert [path.name for path in data.paths] == ["a.jpg", "b.JPG", "c.jpg", "d.jpg"]
    slots = [slot.lower() for slot in data.concepts.slots]
    assert slots == ["granule type=nil", "granule type=none", "spotted=no", "spotted=yes"]
    assert_close(data.concept_values, EXPECTED, equal_nan=True)


def spelt(yes, no):
    return TEXT.replace(",yes", f",{yes}").replace(",no\n", f",{no}\n")


SAME = {
    "plain": TEXT,
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "declared separator": "sep=;\n" + TEXT.replace(",", ";"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.replace(",", "\t").encode("utf-16"),
    "Windows-1252": TEXT.encode("cp1252"),
    "decomposed accents": TEXT.replace("é", "e\u0301"),
    "a stray NUL": TEXT.replace("nil,yes", "n\0il,yes"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "title": "Cell labels\n\n" + TEXT,
    "padded title": "Cell labels,,,\n,,,\n" + TEXT,
    "title with commas": "Cells, second batch, final, really\n" + TEXT,
    "row of group names": "Sample,,Attributes,\n" + TEXT,
    "empty rows": TEXT.replace("\n", "\n,,,\n\n"),
    "repeated header": TEXT.replace("café/c", TEXT.splitlines()[0] + "\ncafé/c"),
    "index column": lines(lambda n, line: f"{n - 1 if n else ''},{line}"),
    "index column saved twice": lines(lambda n, line: f"{n - 1 if n else 'Unnamed: 0'},{line}"),
    "trailing separator": lines(lambda n, line: line + ","),
    "spaces": lines(lambda n, line: " " + line.replace(",", " , ") + " "),
    "quoted": lines(lambda n, line: '"' + line.replace(",", '","') + '"'),
    "case": lines(lambda n, line: line.upper() if n == 0 else line).replace("nil,yes", "NIL,Yes"),
    "0 and 1": spelt(1, 0),
    "-1 and 1": spelt(1, -1),
    "typeset minus": spelt(1, "−1"),
    "true and false": spelt("TRUE", "False"),
    "1.0 and 0.0": spelt("1.0", "0.0"),
    "NA and ?": TEXT.replace("nil,\n", "nil,NA\n").replace(",,", ",?,"),
    "backslashes": TEXT.replace("/", "\\"),
    "bare names": TEXT.replace("007/", "").replace("café/", ""),
    "no suffixes": TEXT.replace(".jpg", "").replace(".JPG", ""),
    "suffix case": TEXT.replace(".JPG", ".jpg"),
    "another machine's paths": lines(
        lambda n, line: f"C:\\Users\\me\\cells\\{line}" if n else line
    ),
    "name and path": lines(
        lambda n, line: f"{line[line.find('/') + 1 :][:5] if n else 'img_name'},{line}"
    ),
    "class number too": lines(lambda n, line: f"{line},{int(n > 2) if n else 'class_id'}"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_same_data(folder, content):
    assert_expected(load(folder, content))


def test_workbook_with_a_title_merged_labels_and_padded_numbers(folder):
    book = openpyxl.Workbook()
    for row in [["Cell labels"], [], *ROWS]:
        book.active.append([cell or None for cell in row])
    book.active.merge_cells("B6:B7")
    for cell in ("B4", "B5"):
        book.active[cell], book.active[cell].number_format = 7, "000"
    book.active["D4"], book.active["D5"] = True, False
    book.save(folder / "labels.xlsx")
    assert_expected(xb.load_images(folder, folder / "labels.xlsx"))

    book.active["D4"] = "=1=1"
    book.save(folder / "labels.xlsx")
    with pytest.raises(xb.DataError, match="row 4: column D has a formula"):
        xb.load_images(folder, folder / "labels.xlsx")


def test_frames_and_parquet(folder):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).assign(spotted=[1, 0, None, 1])
    assert_expected(xb.load_images(folder, frame))
    assert_expected(xb.load_images(folder, frame.set_index("image")))
    frame.to_parquet(folder / "labels.parquet")
    assert_expected(xb.load_images(folder, "labels.parquet"))


def test_tables_by_split_share_one_vocabulary(folder):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0])
    reordered = frame[2:][ROWS[0][::-1]].rename(columns=str.upper)
    data = xb.load_images(folder, {"test": reordered, "train": frame[:1], "validation": frame[1:2]})
    assert_expected(data)
    assert {name: rows.tolist() for name, rows in data.splits.items()} == {
        "train": [0],
        "val": [1],
        "test": [2, 3],
    }


def test_split_column(folder):
    data = load(
        folder, lines(lambda n, line: f"{line},{['set', 'train', 'Test', 'train', 'valid'][n]}")
    )
    assert_expected(data)
    assert data.rows("train").tolist() == [0, 2] and data.rows("test").tolist() == [1]


def test_binary_table_with_soft_labels_and_groups(folder):
    text = (
        "file;class;wing::red;wing::blue\na.jpg;x;0,25;1\nb.JPG;x;1;?\nc.jpg;y;80%;0\nd.jpg;;0;1\n"
    )
    with pytest.warns(xb.XBottleneckWarning, match="1 of 4 images"):
        data = load(folder, text)
    assert data.concepts.groups == {"wing": ["wing::red", "wing::blue"]}
    assert data.labels.tolist() == [0, 0, 1, -1]
    expected = torch.tensor([[0.25, 1], [1, NAN], [0.8, 0], [0, 1]])
    assert_close(data.concept_values, expected, equal_nan=True)


def test_space_separated_with_a_short_header(folder):
    with pytest.warns(xb.XBottleneckWarning, match="classes are the folders"):
        data = load(folder, "4\nBald Young \na.jpg -1  1\nb.JPG  1  1\nc.jpg -1 -1\nd.jpg  1 -1\n")
    assert data.concepts.slots == ["Bald", "Young"] and data.classes == ["007", "café"]
    assert data.concept_values.tolist() == [[0, 1], [1, 1], [0, 0], [1, 0]]


def test_one_row_for_each_class(folder):
    data = load(folder, "animal,furry,swims\nCafé,1,0\nunused,1,1\n007,0,1\n")
    assert data.classes == ["007", "café"]
    assert data.concept_values.tolist() == [[0, 1], [0, 1], [1, 0], [1, 0]]
    with pytest.raises(xb.DataError, match='none for the folder "café". Did you mean "cafe"'):
        load(folder, "class,furry\ncafe,1\n007,0\n")


@pytest.mark.parametrize(
    ("name", "cells"),
    [("remark", "abcd"), ("age", [31, 45, 31, 72]), ("patient_id", [1, 1, 0, 0]), ("site", "xxxx")],
)
def test_other_columns_are_left_out_aloud(folder, name, cells):
    text = lines(lambda n, line: f"{line},{cells[n - 1] if n else name}")
    with pytest.warns(xb.XBottleneckWarning, match=f'not taken as concepts: "{name}"'):
        assert_expected(load(folder, text))
    assert_expected(load(folder, text, concepts=["granule_type", "spotted"]))


def test_a_third_word_beside_yes_and_no_is_pointed_out(folder):
    with pytest.warns(xb.XBottleneckWarning, match='row 4: column "spotted" has "maybe"'):
        data = load(folder, TEXT.replace("nil,\n", "nil,maybe\n"))
    assert data.concepts["spotted"].values == ("maybe", "no", "yes")


def test_listed_values_set_the_order(folder):
    data = load(folder, TEXT, concepts={"spotted": None, "granule type": ["round", "none", "nil"]})
    assert data.concept_values[0].tolist() == [1, 0, 0, 1]


MANY = TEXT + TEXT.partition("\n")[2] * 5
REFUSED = {
    "slip in a yes/no": (
        MANY + "007/a.jpg,007,nil,yse\n",
        r'labels.csv, row 26: column "spotted" has "yse".*"yes"\?',
    ),
    "slip in a value": (
        MANY + "007/a.jpg,007,nill,no\n",
        r'row 26: column "granule type" has "nill".*"nil"\?',
    ),
    "a lone 2": (spelt(1, 0) * 4 + "007/a.jpg,007,nil,2\n", 'row 21: column "spotted" has "2"'),
    "-1 beside 0": (spelt(0, -1), 'row 3: column "spotted" has "-1".*no, or unknown'),
    "spreadsheet error": (TEXT.replace("none", "#REF!"), "row 3.*spreadsheet error"),
    "missing image": (TEXT.replace("007/a", "café/a"), 'row 2: column "image" has "café/a.jpg"'),
    "no image": (TEXT.replace("007/a.jpg", ""), 'row 2: column "image" has "", which names no'),
    "totals": (spelt(1, 0) + "Total,,,2\n", 'row 6: column "image" has "Total".*totals'),
    "long row": (TEXT.replace("none", "no,ne"), "row 3: it has 5 cells"),
    "cut short": (TEXT[:-6], "row 5: it has 2 cells"),
    "open quote": (TEXT.replace("none", '"none'), "row 3.*quotation mark"),
    "two labels": (TEXT + "007/a.jpg,café,nil,no\n", "row 6 labels .* but .*row 2"),
    "same column twice": (TEXT.replace("spotted", "Label"), 'two columns named "Label"'),
    "two class columns": (TEXT.replace("spotted", "class"), "label="),
    "unknown split": (TEXT.replace("spotted", "split"), 'row 2: column "split" has "yes"'),
    "no header": (TEXT.partition("\n")[2], "no header"),
    "header alone": (TEXT.partition("\n")[0], "no rows"),
    "empty": ("", "is empty"),
    "UTF-16 with no mark": (TEXT.encode("utf-16-le"), "UTF-16 with its byte-order mark"),
    "not text": (bytes(range(256)), "not text"),
    "cut workbook": (b"PK\x03\x04abc", "not a valid .xlsx"),
    "old workbook": (b"\xd0\xcf\x11\xe0abc", "old .xls"),
}


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refused_with_the_cause(folder, content, message):
    with pytest.raises(xb.DataError, match=message):
        load(folder, content)


def test_a_misspelt_column_suggests_the_nearest(folder):
    with pytest.raises(xb.DataError, match='no column "spoted". Did you mean "spotted"'):
        load(folder, TEXT, concepts=["spoted"])


def test_namesakes_are_told_apart_by_label_or_refused(folder):
    Image.new("RGB", (8, 8), "blue").save(folder / "café" / "a.jpg")
    bare = SAME["bare names"]
    assert load(folder, bare).paths[0].parent.name == "007"
    with pytest.raises(xb.DataError, match="row 2.*could be"):
        load(folder, bare.replace("007", "bond"))


def test_two_columns_of_different_images_need_a_choice(folder):
    text = "left,right,label\na.jpg,b.JPG,x\nc.jpg,d.jpg,y\n"
    with pytest.raises(xb.DataError, match="image="):
        load(folder, text)
    assert [path.name for path in load(folder, text, image="right").paths] == ["b.JPG", "d.jpg"]


@pytest.mark.parametrize("limit", ["MAX_TABLE_CELLS", "MAX_TABLE_BYTES"])
def test_limits(folder, monkeypatch, limit):
    monkeypatch.setattr(formats, limit, 10)
    with pytest.raises(xb.DataError, match="over the limit of 10"):
        load(folder, TEXT)


@pytest.mark.parametrize("ending", ["\n", "\r"])
def test_utf_8_is_never_taken_for_another_encoding(folder, ending):
    labels = ["淬峨", "other"] * 2
    names = sorted(path.name for path in folder.rglob("*.*"))
    records = (
        f'{{"image": "{name}", "label": "{label}", "spotted": "{answer}"}}'
        for name, label, answer in zip(names, labels, ["no", "no", "yes", "yes"], strict=True)
    )
    assert load(folder, ending.join(records)).classes == ["other", "淬峨"]
