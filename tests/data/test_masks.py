"""Masks as data sets save them. Each form must give the planted object, or a question."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import xbottleneck as xb
from xbottleneck.cli.options import Tables
from xbottleneck.data.masks import mask_files, object_mask

# 0 is the background, 1 the rim and 2 the inside.
REGIONS = np.pad(np.pad(np.full((6, 6), 2), 1, constant_values=1), ((2, 6), (4, 4)))
OBJECT = REGIONS > 0


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def grey(background, rim, inside, dtype=np.uint8):
    return Image.fromarray(np.array([background, rim, inside], dtype)[REGIONS])


def paletted(*indices):
    """With the colours of Pascal VOC."""
    image = grey(*indices)
    image.putpalette([0, 0, 0, *[128, 0, 0] * 254, 224, 224, 192])
    return image


@pytest.fixture(scope="module")
def backbone():
    net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten())
    return xb.wrap_classifier(net, input_size=16, preprocessing={"crop_pct": 1.0}).backbone


@pytest.fixture
def read(tmp_path, backbone):
    """Gives each image's mask, from files by name."""

    def read(masks, images=("a",), **said):
        for name in images:
            save(Image.effect_noise((16, 16), 50), tmp_path / "photos" / f"{name}.jpg")
        for name, mask in masks.items():
            save(mask, tmp_path / "masks" / name)
        data = Tables(**said).load(tmp_path / "photos")
        files = mask_files(data, list(range(len(data))), tmp_path / "masks")
        x = torch.zeros(1, 3, 16, 16)
        return [object_mask(data, r, files.get(r), backbone, x).numpy() for r in range(len(data))]

    return read


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("a.png", grey(0, 255, 255)),
        ("a.png", grey(0, 1, 1)),
        ("a.png", grey(0, 65_535, 65_535, np.uint16)),
        ("a.png", grey(30, 215, 215).convert("RGB")),
        ("a.png", grey(0, 255, 255).convert("1")),
        ("a.png", paletted(0, 7, 7)),
        ("a.png", Image.merge("LA", [grey(255, 255, 255), grey(0, 255, 255)])),
        ("a.jpg", grey(0, 255, 255)),
        ("a.png", Image.fromarray((OBJECT * 153 + np.arange(16) % 3 * 51).astype(np.uint8))),
    ],
)
def test_masks_with_one_reading(read, name, mask):
    assert np.array_equal(read({name: mask})[0], OBJECT)


@pytest.mark.parametrize(
    ("mask", "values", "expected"),
    [
        (grey(2, 3, 1), "1,3", OBJECT),
        (grey(2, 1, 1), "1", OBJECT),
        (paletted(0, 255, 15), "1-20", REGIONS == 2),
        (grey(255, 0, 0), "0", OBJECT),
    ],
)
def test_masks_with_several_readings_are_asked_about(read, mask, values, expected):
    with pytest.raises(xb.DataError, match="values.*mask_values="):
        read({"a.png": mask})
    assert np.array_equal(read({}, mask_values=values)[0], expected)
    with pytest.raises(xb.DataError, match="has any of mask_values"):
        read({}, mask_values="99")


def test_numbered_masks_are_joined(read):
    masks = {"a_mask.png": grey(0, 255, 0), "a_mask_1.png": grey(0, 0, 255)}
    assert np.array_equal(read(masks)[0], OBJECT)
    with pytest.raises(xb.DataError, match="several masks"):
        read({"a_seg.png": grey(0, 255, 255)})


def test_namesakes_get_the_masks_of_their_own_folders(read):
    masks = {"train/cat/1.png": grey(0, 255, 255), "val/cat/1.png": grey(0, 0, 255)}
    found = read(masks, ["train/cat/1", "train/dog/1", "val/cat/1"])
    assert [mask.sum() for mask in found] == [64, 0, 36]
