import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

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
