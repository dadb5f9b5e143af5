"""Tables whose cells or columns could be read in two ways. Each has a planted truth."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")

N = 48
ROWS = np.arange(N)
NAMES = [f"{row:04}.png" for row in ROWS]
CLASSES = ROWS % 3
PETS = np.array(["cat", "dog", "hen"])[CLASSES]
TRUTH = np.random.default_rng(0).integers(0, 2, (N, 3))
PARTS = ["beak", "tail", "wing"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The brightest channel of each image is its class."""
    root = tmp_path_factory.mktemp("images")
    for row, name in enumerate(NAMES):
        pixels = np.random.default_rng(row).integers(0, 100, (8, 8, 3), np.uint8)
        pixels[..., CLASSES[row]] += 150
        Image.fromarray(pixels).save(root / name)
    return root


def frame(**columns):
    return pd.DataFrame({"image": NAMES, "label": PETS, **columns})


def refuses(pattern):
    return pytest.raises(xb.DataError, match=pattern)


def names(data):
    return [data.classes[label] if label >= 0 else None for label in data.labels]


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, str, lambda v: str(np.array(v, float)), tuple, repr]
)
def test_a_vector_in_a_cell_is_a_concept_for_each_position(folder, form):
    truth = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]])[CLASSES]
    vectors = pd.Series([form(one) for one in truth.tolist()], dtype=object)
    table = frame(label=CLASSES, attribute_label=vectors, certainty=(truth + 2).tolist())
    data = xb.load_images(folder, table)
    assert data.classes == ["0", "1", "2"] and data.concept_values.tolist() == truth.tolist()
    for concepts in (["attribute_label"], data.concepts):
        again = xb.load_images(folder, table, concepts=concepts)
        assert again.concept_values.tolist() == truth.tolist()


def test_other_vectors_are_read_only_when_named_or_are_refused(folder):
    soft = (TRUTH / 2 + 0.25).tolist()
    assert not xb.load_images(folder, frame(box=soft)).concepts
    assert xb.load_images(folder, frame(a=soft), concepts=["a"]).concept_values.tolist() == soft
    with refuses('a vector that has "[23]" in it'):
        xb.load_images(folder, frame(a=(TRUTH + 2).tolist()), concepts=["a"])
    with refuses('row 1.*has "unseen" in it'):
        xb.load_images(folder, frame(a=["unseen", *TRUTH[1:].tolist()]), concepts=["a"])
    with refuses("row 48.*does not have the usual length of 3"):
        xb.load_images(folder, frame(a=[*TRUTH[1:].tolist(), [1, 1]]), concepts=["a"])


def test_a_vector_of_labels(folder):
    table = frame(label=np.eye(3, dtype=int)[CLASSES].tolist())
    with refuses("many_labels=True or many_labels=False"):
        xb.load_images(folder, table)
    data = xb.load_images(folder, table, many_labels=False, classes=["cat", "dog", "hen"])
    assert names(data) == list(PETS)
    data = xb.load_images(folder, frame(label=TRUTH.tolist()), many_labels=True)
    assert data.labels.tolist() == TRUTH.tolist()
    ids = [np.flatnonzero(row).tolist() for row in TRUTH]
    data = xb.load_images(folder, frame(label=ids), many_labels=True)
    assert data.labels.tolist() == TRUTH.tolist()


@pytest.mark.parametrize("form", [dict, json.dumps, str])
def test_a_json_object_in_a_cell_is_a_column_for_each_key(folder, form):
    cells = [form(dict(zip(PARTS, row, strict=True))) for row in (TRUTH == 1).tolist()]
    data = xb.load_images(folder, frame(seen=cells))
    assert data.concepts.names == [f"seen::{part}" for part in PARTS]
    assert data.concept_values.tolist() == TRUTH.tolist()
    with refuses("row 2.*one whole object"):
        xb.load_images(folder, frame(seen=["beak", *cells[1:]]), concepts=["seen"])


def test_a_pickle_is_named_and_not_opened(folder, tmp_path):
    (tmp_path / "train.dat").write_bytes(pickle.dumps(frame().to_dict("records")))
    with refuses("is a pickle"):
        xb.load_images(folder, tmp_path / "train.dat")


def long_table(attribute, value):
    wide = pd.DataFrame(TRUTH, columns=PARTS).assign(image=NAMES)
    return wide.melt("image", var_name=attribute, value_name=value)


@pytest.mark.parametrize("value", ["Confidence", "score", "verified"])
def test_a_long_table_of_labels_is_asked_about(folder, value):
    table = long_table("LabelName", value).assign(Source=np.resize(["a", "b", "c", "d", "e"], 144))
    said = {"label": "LabelName", "many_labels": True}
    for concepts in (None, []):
        with refuses(f'value="{value}"'):
            xb.load_images(folder, table, **said, concepts=concepts)
    data = xb.load_images(folder, table, **said, value=value)
    assert data.classes == PARTS and data.labels.tolist() == TRUTH.tolist() and not data.concepts
    assert (xb.load_images(folder, table, **said, value="").labels == 1).all()
    for blank, expected in ((None, -1), ("no", 0)):
        data = xb.load_images(folder, table[:-1], **said, value=value, blank=blank)
        assert data.labels[-1, -1] == expected


def test_a_row_for_each_present_label_or_box_needs_no_word(folder):
    table = long_table("label", "Confidence").query("Confidence == 1")
    boxes = table.assign(XMin=np.linspace(0, 1, len(table)), IsOccluded=np.arange(len(table)) % 2)
    for given in (table, boxes):
        data = xb.load_images(folder, given, many_labels=True)
        rows = [NAMES.index(path.name) for path in data.paths]
        assert data.labels.tolist() == TRUTH[rows].tolist()


@pytest.mark.parametrize(("attribute", "value"), [("attribute", "score"), ("part", "rating")])
def test_a_long_table_of_concepts_is_asked_about(folder, attribute, value):
    table = long_table(attribute, value).assign(label=np.tile(PETS, 3))
    with refuses(f'attribute="{attribute}" and value="{value}"'):
        xb.load_images(folder, table)
    data = xb.load_images(folder, table, attribute=attribute, value=value)
    assert data.concepts.names == PARTS and data.concept_values.tolist() == TRUTH.tolist()
    assert names(data) == list(PETS)


def test_a_model_has_an_output_for_a_column_that_no_image_has(folder):
    columns = {"MEL": CLASSES == 0, "UNK": ROWS < 0, "NV": CLASSES == 1, "BCC": CLASSES == 2}
    table = pd.DataFrame({"image": NAMES, **columns})
    data = xb.load_images(folder, table, label=list(columns))
    for outputs, order in (([0, 3, 1, 2], list(columns)), ([2, 0, 1], ["BCC", "MEL", "NV"])):
        net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(order), False))
        net[2].weight.data = 9 * torch.eye(4, 3)[outputs]
        model = xb.declare(net, input_size=8, preprocessing=transforms.ToTensor())
        assert xb.evaluate(model, data, "accuracy", split="all", cache=False)["accuracy"] == 1


def test_a_row_of_zeros_is_asked_about(folder):
    table = pd.DataFrame({"image": NAMES, "cat": CLASSES == 0, "dog": CLASSES == 1})
    with refuses('row 3 is one of 16 rows with no 1.*zeros="unknown"'):
        xb.load_images(folder, table, label=["cat", "dog"])
    assert names(xb.load_images(folder, table, label=["cat", "dog"], zeros="hen")) == list(PETS)
    data = xb.load_images(folder, table, label=["cat", "dog"], zeros="unknown")
    assert names(data)[:3] == ["cat", "dog", None]


def test_mean_grades_are_refused_or_shared_between_their_grades(folder):
    means = np.random.default_rng(0).integers(1, 6, (N, 4)).mean(1)
    for cells in (means, 20 + ROWS, ["unread", *means[1:]]):
        with refuses("continuous measurements"):
            xb.load_images(folder, frame(margin=cells), concepts=["margin"])
    with refuses("continuous measurements"):
        xb.load_images(folder, frame(label=means))
    data = xb.load_images(folder, frame(margin=means), concepts={"margin": [1, 2, 3, 4, 5]})
    np.testing.assert_allclose(data.concept_values.numpy() @ [1, 2, 3, 4, 5], means)
    assert ((data.concept_values > 0).sum(1) <= 2).all()
    with refuses('has "2.5"; the concept takes'):
        xb.load_images(folder, frame(a=[2.5, *(CLASSES[1:] + 1)]), concepts={"a": [1, 2, 3]})
    dementia = frame(cdr=np.resize([0, 0.5, 1, 2], N))
    assert len(xb.load_images(folder, dementia, concepts=["cdr"]).concepts.slots) == 4


def test_a_slip_in_a_label_is_no_class(folder):
    table = frame(label=["bat", *PETS[1:]])
    with refuses('row 1: column "label" has "bat". Did you mean "cat"'):
        xb.load_images(folder, table)
    listed = ["hen", "dog", "cat", "bat"]
    data = xb.load_images(folder, table, classes=listed, corrections=table)
    assert data.classes == listed and names(data) == list(table["label"])
    with refuses('row 3 has the class "hen", which is not among'):
        xb.load_images(folder, frame(), classes=["cat", "dog"])
    with refuses('Did you mean "dog" for "dgo"'):
        xb.load_images(folder, frame(label=["cat|dgo", *PETS[1:]]), many_labels=True)
    table = long_table("label", "score")
    table.loc[0, "label"] = "baek"
    with refuses('Did you mean "beak"'):
        xb.load_images(folder, table, many_labels=True, value="score")


def test_each_question_names_a_flag_that_settles_it(folder, tmp_path, run):
    (tmp_path / "classes.txt").write_text("cat\ndog\nhen\nbat\n")
    zeros = pd.DataFrame({"image": NAMES, "cat": CLASSES == 0, "dog": CLASSES == 1})
    for table, said, answer in (
        (frame(label=["bat", *PETS[1:]]), [], ["--class-list", tmp_path / "classes.txt"]),
        (zeros, ["--label", "cat", "--label", "dog"], ["--zeros", "hen"]),
        (long_table("label", "score"), ["--many-labels"], ["--value", "score"]),
    ):
        table.to_csv(tmp_path / "t.csv", index=False)
        command = "inspect", folder, "--table", tmp_path / "t.csv", *said
        code, _, error = run(*command)
        assert code != 0 and f"As an option: {answer[0]}" in " ".join(error.split())
        assert run(*command, *answer)[0] == 0
