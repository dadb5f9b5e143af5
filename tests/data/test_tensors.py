import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms

import xbottleneck as xb
from xbottleneck.data.alignment import align

NAN = math.nan
X = np.zeros((3, 2))


def test_names_unknowns_and_splits():
    data = xb.load_tensors(
        X,
        ["dog", None, "cat"],
        [[1, NAN], [0, NAN], [0.3, 0.7]],
        concept_names={"size": ["big", "small"]},
        split={"train": [0, 2], "test": torch.tensor([False, True, False])},
    )
    assert data.classes == ["cat", "dog"] and data.labels.tolist() == [1, -1, 0]
    assert_close(
        data.concept_values, torch.tensor([[1, 0], [NAN, NAN], [0.3, 0.7]]), equal_nan=True
    )
    assert data.rows("test").tolist() == [1]
    with pytest.raises(xb.DataError, match='no split "val"'):
        data.rows("val")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": [[0, 1], [NAN, 0]]}, "inputs, row 1"),
        ({"inputs": np.zeros((2, 3, 8, 8), np.int64)}, "Convert them to uint8"),
        ({"inputs": ["a.jpg"]}, "array of numbers"),
        ({"labels": [0, 1]}, "shape 3"),
        ({"labels": [0, 1.5, 1]}, "row 1: 1.5 is not a class index"),
        ({"labels": [0, 1, 2], "classes": 2}, "row 2.*2 classes"),
        ({"labels": ["cat", "dgo", "cat"], "classes": ["cat", "dog"]}, 'Did you mean "dog"'),
        ({"concepts": [[0], [-1], [1]]}, "row 1.*from 0 to 1"),
        ({"concepts": X, "concept_names": ["a", "b", "c"]}, "2 columns, but concept_names needs 3"),
        ({"concepts": X, "concept_names": {"a": ["x", "y"]}}, "sum to 0"),
        ({"split": ["train", "tset", "val"]}, 'Did you mean "test"'),
        ({"split": {"train": [0, 1], "test": [1]}}, "row 1 is in both"),
        ({"split": {"train": [7]}}, "does not fit"),
    ],
)
def test_bad_tensors(arguments, message):
    with pytest.raises(xb.DataError, match=message):
        xb.load_tensors(**{"inputs": X, **arguments})


def test_alignment_is_by_name_not_position():
    names = {"Size": ["small", "big"], "furry": None, "spare": None}
    values = [[1, 0, 0.25, 0], [0, 1, NAN, 0], [0, 1, 1, 0]]
    data = xb.load_tensors(X, [0, 1, -1], values, concept_names=names, classes=["dog", "cat"])
    wanted = xb.Concepts({"furry": ["yes", "no"], "size": ["big", "huge", "small"], "other": None})
    aligned = align(data, wanted, ["ant", "Cat", "Dog"])
    assert aligned.labels.tolist() == [2, 1, -1]
    expected = [[0.25, 0.75, 0, 0, 1, NAN], [NAN, NAN, 1, 0, 0, NAN], [1, 0, 1, 0, 0, NAN]]
    assert_close(aligned.concept_values, torch.tensor(expected), equal_nan=True)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_bytes_get_the_models_own_transform(axes):
    images = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    model = xb.wrap_classifier(net, input_size=8, preprocessing=steps)
    data = xb.load_tensors(images.transpose(axes), np.arange(12, dtype=np.uint8)[:, None] % 2)
    ours = torch.stack([x for x, _, _ in data.dataset(model, "all")])
    assert_close(ours, torch.stack([steps(Image.fromarray(image)) for image in images]))


def test_grey_bytes_are_pictures_and_unclear_ones_are_refused():
    grey = np.arange(3 * 8 * 6, dtype=np.uint8).reshape(3, 8, 6)
    for given in (grey, grey[:, None], grey[..., None]):
        assert np.array_equal(xb.load_tensors(given).inputs[1], grey[1])
    for shape in ((2, 3, 8, 3), (2, 8, 8, 5)):
        with pytest.raises(xb.DataError, match="which axis has the channels"):
            xb.load_tensors(np.zeros(shape, np.uint8))


def test_a_slip_in_a_label_is_no_class():
    inputs, labels = np.zeros((11, 2)), ["circle", "square"] * 5 + ["cirlce"]
    with pytest.raises(xb.DataError, match='row 10: it is "cirlce". Did you mean "circle"'):
        xb.load_tensors(inputs, labels)
    assert xb.load_tensors(inputs, labels, classes=["circle", "square", "cirlce"]).labels[10] == 2


def test_the_cause_is_named_where_data_does_not_fit_a_model():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    x, labels = torch.randn(10, 3, 8, 8), ["cat", "dog"] * 5
    with pytest.raises(xb.UsageError, match="channels seem to come last"):
        xb.evaluate(net, xb.load_tensors(x.permute(0, 2, 3, 1), labels), cache=False)
    with pytest.raises(xb.DataError, match="has 3 outputs.* 2 classes"):
        xb.evaluate(net, xb.load_tensors(x, labels), cache=False)
