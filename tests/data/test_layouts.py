"""Folders, tables and data sets as other tools write them."""

import json
import struct
import zlib

import datasets
import numpy as np
import pandas as pd
import pytest
import tifffile
from marked import declared, pictures, trained_net
from PIL import Image
from torchvision.datasets import ImageFolder
from users import quick_audit

import xbottleneck as xb
from xbottleneck.auditing.marks import FORMAT
from xbottleneck.cli.options import lines


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / name)
    return folder


def labels_of(data):
    return [data.classes[at] for at in data.labels]


class OwnOrder(ImageFolder):
    def find_classes(self, directory):
        return ["cat", "dog", "wolf"], {"cat": 1, "dog": 0, "wolf": 0}


@pytest.mark.parametrize("transform", [None, Image.Image.copy])
def test_an_image_folder_with_its_own_indices(transform, tmp_path):
    write(tmp_path, "cat/1.png", "dog/1.png", "wolf/1.png")
    data = xb.as_data(OwnOrder(tmp_path, transform))
    assert data.classes == ["dog or wolf", "cat"] and data.labels.tolist() == [1, 0, 0]

    late = ImageFolder(tmp_path, transform)
    late.class_to_idx = {"cat": 2, "dog": 1, "wolf": 0}  # which changes none of its labels
    assert labels_of(xb.as_data(late)) == ["cat", "dog", "wolf"]


def test_tuples_of_synonyms(tmp_path):
    images = ImageFolder(write(tmp_path, "n01/1.png", "n02/1.png"))
    images.classes = [("tench", "Tinca tinca"), ("goldfish",)]
    assert xb.as_data(images).classes == ["tench", "goldfish"]


@pytest.mark.parametrize(("change", "names"), [(0, ["cat", "dog"]), (1, ["0", "1"])])
def test_a_hugging_face_transform_that_remaps_labels(change, names):
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"])
    )
    images = [Image.new("RGB", (4, 4), (at, 0, 0)) for at in range(3)]
    own = datasets.Dataset.from_dict({"image": images, "label": [0, 0, 1]}, features)
    own.set_transform(lambda batch: batch | {"label": [at ^ change for at in batch["label"]]})
    data = xb.as_data(own)
    assert data.classes == names and data.labels.tolist() == [row["label"] for row in own]


def test_a_data_sets_pictures_are_not_turned_again(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "cat").mkdir()
    Image.new("RGBA", (8, 4), (9, 9, 9, 0)).save(tmp_path / "cat/1.png", exif=exif)
    for images in (ImageFolder(tmp_path), ImageFolder(tmp_path, Image.Image.copy)):
        assert np.array_equal(xb.as_data(images).inputs[0], images[0][0])


def test_twelve_bits_keep_their_depth_and_one_scale(tmp_path):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(ramp).save(tmp_path / "a.png")
    Image.fromarray(ramp // 8).save(tmp_path / "b.tif")
    for options, top in (({}, 4095), ({"verify": False}, 4095), ({"bit_depth": 14}, 16383)):
        data = xb.load_images(tmp_path, **options)
        for row, values in enumerate((ramp, ramp // 8)):
            assert np.allclose(np.asarray(data.inputs[row]) / 255, values / top, atol=1e-6)


def write_png_48(path, values):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize(
    "save",
    [
        lambda folder, values: write_png_48(folder / "a.png", values),
        lambda folder, values: tifffile.imwrite(folder / "a.tif", values),
        lambda folder, values: tifffile.imwrite(folder / "a.tif", values, compression="zlib"),
    ],
)
def test_twelve_bit_colour(save, tmp_path):
    values = np.random.default_rng(0).integers(0, 4096, (8, 9, 3), np.uint16)
    save(tmp_path, values)
    assert np.array_equal(xb.load_images(tmp_path).inputs[0], values // 16)


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/{}.png", "masks/{}.png"), ("{}.png", "{}_mask.png"), ("{}.png", "lung masks/{}.png")],
)
def test_masks_are_not_images_of_the_class(image, mask, tmp_path):
    names = [
        f"{kind}/{own.format(at)}" for kind in "ab" for at in range(3) for own in (image, mask)
    ]
    data = xb.load_images(write(tmp_path, *names))
    assert data.paths == [tmp_path / name for name in names[::2]]
    assert labels_of(data) == list("aaabbb") and "6 masks" in str(data)


def test_a_class_may_be_called_mask(tmp_path):
    data = xb.load_images(write(tmp_path, "mask/1.png", "no mask/1.png", "mask/with_mask_2.png"))
    assert len(data) == 3 and data.classes == ["mask", "no mask"]


@pytest.mark.parametrize("second", ["0, 1", "1, 1"])
def test_roboflows_export(second, tmp_path):
    for split in ("train", "valid"):
        write(tmp_path, f"{split}/a.jpg", f"{split}/b.jpg")
        (tmp_path / split / "_classes.csv").write_text(
            f"filename, cat, dog\na.jpg, 1, 0\nb.jpg, {second}\n"
        )
    data = xb.load_images(tmp_path)
    assert data.classes == ["cat", "dog"]
    assert [data.paths[row].parent.name for row in data.rows("val")] == ["valid"] * 2
    assert data.labels.tolist() == ([0, 1] if second == "0, 1" else [[1, 0], [1, 1]]) * 2


@pytest.mark.parametrize(("name", "image"), [("_classes", "Filename"), ("metadata", "File_Name")])
def test_an_export_that_a_spreadsheet_saved_again(name, image, tmp_path):
    write(tmp_path, "a.jpg", "b.jpg")
    rows = "cat;dog\na.jpg;0;1\nb.jpg;1;0" if name == "_classes" else "label\na.jpg;dog\nb.jpg;cat"
    (tmp_path / f"{name}.csv").write_text(f"My pets\n\n{image};{rows}\n", "utf-16")
    assert xb.load_images(tmp_path).labels.tolist() == [1, 0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_hugging_faces_metadata(suffix, tmp_path):
    for split, labels in (("train", ["dog", "cat"]), ("test", ["cat", "dog"])):
        write(tmp_path, f"{split}/a.png", f"{split}/b.png")
        frame, file = (
            pd.DataFrame({"file_name": ["a.png", "b.png"], "label": labels}),
            f"metadata.{suffix}",
        )
        text = (
            frame.to_csv(index=False)
            if suffix == "csv"
            else frame.to_json(orient="records", lines=True)
        )
        (tmp_path / split / file).write_text(text)
    data = xb.load_images(tmp_path)
    theirs = datasets.load_dataset(
        "imagefolder", data_dir=str(tmp_path), cache_dir=str(tmp_path / ".cache")
    )
    for split in ("train", "test"):
        assert [labels_of(data)[row] for row in data.rows(split)] == list(theirs[split]["label"])


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize("column", ["patient_id", "PatientID", "lesion_id", "patient"])
def test_a_patient_stays_in_one_split(column, tmp_path):
    names = [f"{at}.png" for at in range(60)]
    table = pd.DataFrame(
        {"image": names, "label": list("ab") * 30, column: [f"p{at % 20}" for at in range(60)]}
    )

    def most_splits(**options):
        data = xb.load_images(write(tmp_path, *names), table, **options)
        owners = {int(row): name for name, rows in data.splits.items() for row in rows}
        return pd.Series(owners).sort_index().groupby(table[column]).nunique().max()

    assert most_splits() == 1 and most_splits(group="") > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_list_of_two_letters(encoding, tmp_path):
    (tmp_path / "names.txt").write_bytes("é\nè\n".encode(encoding))
    assert lines(tmp_path / "names.txt") == ["é", "è"]


def test_a_json_table_with_a_repeated_image(tmp_path):
    (write(tmp_path, "a.png", "b.png") / "t.json").write_text(
        '{"a.png": "cat", "b.png": "dog", "a.png": "dog"}'
    )
    with pytest.raises(xb.DataError, match='has "a.png" twice'):
        xb.load_images(tmp_path, "t.json")


def test_a_stray_full_stop_in_a_place(tmp_path):
    points = pd.DataFrame({"image": "a.png", "place": ["beak", "beak", "beak."], "x": 3, "y": 4})
    with pytest.raises(xb.DataError, match='row 3.*"beak.". Did you mean "beak"'):
        xb.load_images(write(tmp_path, "a.png"), points=points)


def test_a_mark_that_is_text(tmp_path):
    data = pictures(30, 0)
    audit = quick_audit(declared(trained_net(data), check=False), data)
    head = {"format": FORMAT, "version": 1, "audit": audit.identity}
    content = head | {"patterns": [{"id": 0, "name": None, "irrelevant": "false"}]}
    (tmp_path / "patterns.json").write_text(json.dumps(content))
    with pytest.raises(xb.DataError, match='pattern "0" has "irrelevant": "false"'):
        audit.remove(tmp_path / "patterns.json")


def test_deep_images_reach_the_labelling_page(tmp_path):
    for at in range(12):
        Image.fromarray(np.full((40, 40), 300 * at, np.uint16)).save(tmp_path / f"{at}.png")
    page = xb.label(tmp_path, tmp_path / "label.html", concepts=["dark"], images=2, check=1)
    assert page.read_text().count("data:image/jpeg") == 3
