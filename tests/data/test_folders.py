"""Folders with files that cannot be read, and folders that grow."""

import struct
import zlib

import pandas as pd
import pytest
from PIL import Image
from toys import pixel_net

import xbottleneck as xb


@pytest.fixture
def folder(tmp_path):
    add_class(tmp_path / "pets/cat", 0)
    add_class(tmp_path / "pets/dog", 100)
    return tmp_path / "pets"


def add_class(folder, shade):
    folder.mkdir(parents=True)
    for number in range(20):
        Image.new("RGB", (8, 8), (shade, number, 0)).save(folder / f"{number}.png")


@pytest.mark.parametrize("suffix", [".heic", ".dcm"])
def test_unreadable_formats_are_counted(folder, suffix):
    (folder / "hen").mkdir()
    for name in "abc":
        (folder / f"hen/{name}{suffix.upper()}").write_bytes(b"0")
    with pytest.warns(xb.XBottleneckWarning, match=f"3 {suffix} files.*Convert"):
        assert suffix in str(xb.load_images(folder))


def test_a_link_to_itself(folder):
    (folder / "loop").symlink_to("loop")
    with pytest.warns(xb.XBottleneckWarning, match="broken links"):
        assert len(xb.load_images(folder)) == 40


def test_several_pages_and_twelve_bit_colour(folder):
    page = Image.new("L", (8, 8))
    page.save(folder / "cat/stack.tif", save_all=True, append_images=[page])

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(struct.pack(">B3H", 0, 4095, 2000, 100)))
    (folder / "dog/deep.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")
    )
    with pytest.warns(xb.XBottleneckWarning, match="several pages"):
        data = xb.load_images(folder)
    deep = data.inputs[data.paths.index(folder / "dog/deep.png")]
    assert deep.getpixel((0, 0)) == (255, 125, 6)


def test_a_saved_model_says_when_it_is_scored_on_its_training_images(folder, tmp_path):
    data = xb.load_images(folder)
    model = xb.wrap_classifier(pixel_net(), classes=["ant", "cat", "dog"], input_size=32)
    with pytest.warns(xb.XBottleneckWarning, match="will not be learned"):
        xb.fit(model, data, epochs=1)
    model = xb.load(xb.save(model, tmp_path / "model"))
    assert not xb.evaluate(model, data).notes
    add_class(folder / "ant", 200)
    grown = xb.load_images(folder.rename(tmp_path / "moved"))
    trained = {data.paths[row].parts[-2:] for row in data.rows("train")}
    seen = sum(grown.paths[row].parts[-2:] in trained for row in grown.rows("test"))
    scores = xb.evaluate(model, grown)
    assert scores.size == 12 - seen and f"trained on {seen} of this split's 12" in str(scores)


def test_a_log_held_open_survives_a_save(trained, tmp_path):
    folder = xb.save(trained, tmp_path / "model")
    with (folder / "train.log").open("w") as log:
        log.write("before ")
        xb.save(trained, folder)
        log.write("after")
    assert (folder / "train.log").read_text() == "before after"


def test_a_column_that_one_split_spells_otherwise_is_refused(folder):
    files = sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/*.png"))
    table = pd.DataFrame({"image": files, "label": [name.split("/")[0] for name in files]})
    table["colour"] = [("red", "blue")[row // 2 % 2] for row in range(len(files))]
    tables = {"train": table[::2], "test": table[1::2].rename(columns={"colour": "color"})}
    with pytest.raises(xb.DataError, match='"colour", where another split has "color"'):
        xb.load_images(folder, tables)
