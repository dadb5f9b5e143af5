import math

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import xbottleneck as xb
from xbottleneck.data.splits import stratified
from xbottleneck.models.task import MultiLabel, Task

X = np.zeros((3, 2))
NAMES = [f"{row}.png" for row in range(4)]


@pytest.fixture
def folder(tmp_path):
    for shade, name in enumerate(NAMES):
        Image.new("L", (4, 4), shade).save(tmp_path / name)
    return tmp_path


def test_tensors_with_many_labels():
    data = xb.load_tensors(X, pd.DataFrame({"hat": [1, 0, math.nan], "beard": [1, 0, 1]}))
    assert data.task == MultiLabel() and data.classes == ["hat", "beard"]
    assert data.labels.tolist() == [[1, 1], [0, 0], [-1, 1]]


def test_one_hot_rows_are_asked_about():
    labels = [[0, 1], [1, 0], [0, 0]]
    with pytest.raises(xb.DataError, match="many_labels=False or many_labels=True"):
        xb.load_tensors(X, labels)
    one = xb.load_tensors(X, labels, many_labels=False)
    assert one.task == Task() and one.labels.tolist() == [1, 0, -1]
    assert xb.load_tensors(X, labels, many_labels=True).labels.tolist() == labels


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([[1, 1], [0, 0.5], [0, 1]], {}, 'row 1: "1" is 0.5'),
        ([[1, 1], [-1, 1], [1, -1]], {}, "Write 0 where"),
        ([[1, 0], [1, 1], [0, 1]], {"many_labels": False}, "row 1: it has more than one"),
        ([[1, 0], [1, 1], [0, 1]], {"classes": 3}, "2 columns, but classes names 3"),
        ([0, 1, 0], {"many_labels": True}, "shape 3×"),
    ],
)
def test_bad_label_columns(labels, options, message):
    with pytest.raises(xb.DataError, match=message):
        xb.load_tensors(X, labels, **options)


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_a_list_in_a_cell_equals_a_column_for_each(folder):
    listed = pd.DataFrame({"image": NAMES, "label": ["Mass|Nodule", "nodule", "Mass", None]})
    wide = pd.DataFrame({"image": NAMES, "Mass": [1, 0, 1, None], "Nodule": [1, 1, 0, None]})
    for table, label in ((listed, None), (wide, ["Mass", "Nodule"])):
        data = xb.load_images(folder, table, label=label, many_labels=True)
        assert data.task == MultiLabel() and data.classes == ["Mass", "Nodule"]
        assert data.labels.tolist() == [[1, 1], [0, 1], [1, 0], [-1, -1]] and not data.concepts


def test_a_column_for_each_class(folder):
    table = pd.DataFrame({"image": NAMES, "NV": [1, 0, 0, 1], "MEL": [0.0, 1.0, 1.0, 0.0]})
    data = xb.load_images(folder, table, label=["NV", "MEL"])
    assert [data.classes[label] for label in data.labels] == ["NV", "MEL", "MEL", "NV"]
    with pytest.raises(xb.DataError, match='row 2 has the classes "NV" and "MEL".*many_labels=T'):
        xb.load_images(folder, table.assign(NV=[1, 1, 0, 1]), label=["NV", "MEL"])


@pytest.mark.parametrize("seed", range(5))
def test_even_a_rare_label_is_in_every_split(seed):
    labels = (np.random.default_rng(seed).random((500, 4)) < [0.6, 0.3, 0.1, 0]).astype(int)
    labels[:10, 3] = 1
    names = stratified(labels, seed)
    assert [labels[names == split, 3].sum() for split in ("train", "val", "test")] == [7, 1, 2]
    assert abs(labels[names == "test"].sum(0) / labels.sum(0) - 0.2).max() < 0.03
