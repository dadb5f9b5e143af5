import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import xbottleneck as xb
from xbottleneck.data.images import open_image
from xbottleneck.data.splits import stratified


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (40, 40, 3), np.uint8)
        Image.fromarray(pixels).save(folder / name)


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (4, 4), 100), "png", (100, 100, 100)),
        (Image.new("1", (4, 4), 1), "png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), "red").convert("P"), "gif", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 255)), "png", (0, 0, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "jpg", (255, 0, 0)),
        (Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), "png", (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "tif", (51, 51, 51)),
    ],
)
def test_each_mode_is_read_as_it_looks(tmp_path, image, suffix, colour):
    image.save(tmp_path / f"a.{suffix}")
    assert open_image(tmp_path / f"a.{suffix}").convert("RGB").getpixel((0, 0)) == colour


def test_exif_rotation(tmp_path):
    image, exif = Image.new("L", (4, 2)), Image.Exif()
    image.putpixel((0, 0), 255)
    exif[0x0112] = 6  # a quarter turn clockwise
    image.save(tmp_path / "a.png", exif=exif)
    upright = open_image(tmp_path / "a.png")
    assert upright.size == (2, 4) and upright.getpixel((1, 0)) == 255


def test_too_many_pixels(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    with pytest.raises(xb.DataError, match="a.png: it is over the limit of 80,000,000 pixels"):
        xb.load_images(tmp_path)


def test_class_folders_pass_over_litter(tmp_path):
    write(tmp_path, "10/a.JPG", "2/deep/b.png", "NA/c.png", ".trash/d.png", "__MACOSX/2/e.png")
    for litter in ("2/.DS_Store", "2/._b.png", "2/notes.txt"):
        (tmp_path / litter).write_text("not an image")
    (tmp_path / "2" / "loop").symlink_to(tmp_path)
    data = xb.load_images(tmp_path)
    assert data.classes == ["2", "10", "NA"] and data.labels.tolist() == [1, 0, 2]


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, "bus/1.png", "train/1.png")
    assert xb.load_images(tmp_path).classes == ["bus", "train"]


def test_a_stray_image_beside_split_folders_is_left_out(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/dog/1.png", "why.png")
    with pytest.warns(xb.XBottleneckWarning, match="why.png.*left out"):
        assert len(xb.load_images(tmp_path)) == 2


def test_a_missing_file_is_not_replaced_by_a_namesake(tmp_path):
    write(tmp_path, "cat/1.png", "2.png")
    table = pd.DataFrame({"image": ["cat/1.png", "cat/2.png"], "label": ["a", "b"]})
    with pytest.raises(xb.DataError, match='"cat/2.png", which is not under'):
        xb.load_images(tmp_path, table)


@pytest.mark.parametrize("outer", ["", "archive/pets"])
def test_split_folders(tmp_path, outer):
    write(
        tmp_path / outer, "train/cat/1.png", "train/dog/1.png", "Valid/dog/1.png", "test/cat/1.png"
    )
    data = xb.load_images(tmp_path)
    found = {split: data.labels[rows].tolist() for split, rows in data.splits.items()}
    assert found == {"train": [0, 1], "val": [1], "test": [0]}


def test_missing_and_broken_images_are_listed_together(tmp_path):
    write(tmp_path, "good.jpg", "cut.jpg", "cut.png")
    for name in ("cut.jpg", "cut.png"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-300])
    (tmp_path / "empty.jpg").touch()
    names = ["good.jpg", "cut.jpg", "cut.png", "empty.jpg", "gone.jpg"]
    with pytest.raises(xb.DataError, match="4 images are missing or broken") as caught:
        xb.load_images(tmp_path, pd.DataFrame({"image": names, "label": list("ababa")}))
    assert [name in str(caught.value) for name in names] == [False, True, True, True, True]


def test_an_image_in_two_splits_is_reported(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/dog/2.png", "test/dog/3.png")
    shutil.copy(tmp_path / "train/cat/1.png", tmp_path / "test/dog/4.png")
    with pytest.warns(
        xb.XBottleneckWarning, match=r"4.png is in test, and a copy, .*1.png, is in train"
    ):
        xb.load_images(tmp_path)


def test_the_split_is_seeded_and_ignores_row_order(shapes_folder):
    frame = pd.read_csv(shapes_folder / "labels.csv")

    def test_files(table, seed=0):
        data = xb.load_images(shapes_folder, table, seed=seed)
        return {data.paths[row] for row in data.rows("test")}

    assert test_files(frame) == test_files(frame[::-1]) != test_files(frame, seed=1)


@pytest.mark.parametrize("seed", range(10))
def test_splits_are_stratified_and_keep_copies_together(seed):
    generator = np.random.default_rng(seed)
    originals = np.repeat(np.arange(6), [1, 2, 3, 10, 50, 100])
    identities = np.concatenate([np.arange(166), generator.integers(0, 166, 30)])
    names = stratified(originals[identities], seed, identities.tolist())
    assert (names == names[identities]).all()
    assert set(originals[names[:166] == "train"]) == set(range(6))
    assert [(names[66:166] == split).sum() for split in ("train", "val", "test")] == [70, 10, 20]


@pytest.mark.parametrize(("name", "message"), [("nowhere", "does not exist"), (".", "no images")])
def test_bad_folders(tmp_path, name, message):
    with pytest.raises(xb.DataError, match=message):
        xb.load_images(tmp_path / name)


def test_shapes_are_what_their_labels_say():
    data = xb.datasets.shapes(90)
    for row in range(90):
        slots = dict(zip(data.concepts.slots, data.concept_values[row].tolist(), strict=True))
        colour, shape = data.classes[data.labels[row]].split()
        assert slots[f"colour={colour}"] == slots[f"shape={shape}"] == 1
        pixels = np.asarray(data.inputs[row]).astype(int)
        red, green, blue = pixels[np.ptp(pixels, axis=2) > 100].mean(0)
        assert colour == ("blue" if blue > red else "yellow" if green > 128 else "red")
    assert np.array_equal(data.inputs[5], xb.datasets.shapes(90).inputs[5])
