"""Each of these would give a wrong result, so a warning is not enough."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from toys import pixel_net, vector_data, vector_model

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def test_more_training_without_a_class():
    data, model, partial = vector_data(), vector_model(), vector_model()
    rows = data.rows("train")
    without = dataclasses.replace(data, splits={"train": rows[data.labels[rows] != 0]})
    xb.fit(model, data, epochs=1)
    with pytest.raises(xb.DataError, match='has "plain red", so more training'):
        xb.fit(model, without, epochs=1)
    for _ in range(2):  # it has nothing to lose
        assert len(xb.fit(partial, without, epochs=1)) == 1


def test_sheets_that_are_parts_of_one_table(shapes_folder, tmp_path):
    table = pd.read_csv(shapes_folder / "labels.csv")
    for other in (table[60:], pd.DataFrame({"column": ["large"], "meaning": ["over half"]})):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
            table[:60].to_excel(book, sheet_name="first", index=False)
            other.to_excel(book, sheet_name="second", index=False)
        if "image" in other:
            with pytest.raises(xb.DataError, match='sheets "first" and "second"'):
                xb.load_images(shapes_folder, tmp_path / "t.xlsx")
    assert len(xb.load_images(shapes_folder, tmp_path / "t.xlsx")) == 60


def test_minus_one_where_another_column_has_zero(shapes_folder):
    table = pd.read_csv(shapes_folder / "labels.csv").replace({"large": {0: -1}})
    with pytest.raises(xb.DataError, match='-1 in "large".*minus_one='):
        xb.load_images(shapes_folder, table)
    values = xb.load_images(shapes_folder, table, minus_one="unknown").concept_values
    assert values.isnan().any(1).tolist() == (table.large == -1).tolist()


def test_classes_of_minus_one_and_one():
    with pytest.raises(xb.DataError, match="-1 means unknown"):
        xb.as_data(torch.utils.data.TensorDataset(torch.randn(8, 3), torch.tensor([-1, 1] * 4)))


def test_one_deep_image_of_unknown_range(tmp_path):
    Image.fromarray(np.full((32, 32), 3000, np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(xb.DataError, match="bit_depth="):
        xb.attribute(pixel_net(), tmp_path / "a.png", "random")
    shown = xb.attribute(xb.declare(pixel_net(), bit_depth=12), tmp_path / "a.png", "random")
    assert shown.images[0].getpixel((0, 0))[0] == round(255 * 3000 / 4095)


def test_a_debates_map_for_another_class_counts_the_patch_against_it(debater, planted):
    row = int((planted.labels == 1).nonzero()[0])
    left, top, right, bottom = planted.boxes[row].int()
    own, other = xb.attribute(debater, [planted.inputs[row]] * 2, "debate", target=[1, 2]).maps
    assert own[top:bottom, left:right].mean() > 0 > other[top:bottom, left:right].mean()
