"""Known data sets, from small files in their official layouts."""

import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image

import xbottleneck as xb


def write_mnist(folder, zipped):
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", 100), ("t10k", 20)):
        digits = np.arange(count, dtype=np.uint8) % 10
        files = {
            "images-idx3": struct.pack(">4i", 2051, count, 28, 28) + digits.repeat(784).tobytes(),
            "labels-idx1": struct.pack(">2i", 2049, count) + digits.tobytes(),
        }
        for name, content in files.items():
            file = folder / f"{part}-{name}-ubyte{'.gz' * zipped}"
            file.write_bytes(gzip.compress(content) if zipped else content)


@pytest.mark.parametrize(("inside", "zipped"), [(".", True), ("MNIST/raw", False)])
def test_mnist(tmp_path, inside, zipped):
    write_mnist(tmp_path / inside, zipped)
    data = xb.datasets.mnist(tmp_path)
    assert [len(rows) for rows in data.splits.values()] == [90, 10, 20]
    assert data.rows("test").tolist() == list(range(100, 120))
    assert data.inputs[107].getpixel((3, 3)) == data.labels[107] == 7


def test_mnist_cut_short_or_missing(tmp_path):
    with pytest.raises(xb.DataError, match="no train-images.*torchvision"):
        xb.datasets.mnist(tmp_path)
    write_mnist(tmp_path, zipped=False)
    file = tmp_path / "t10k-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(xb.DataError, match="t10k-images-idx3-ubyte is cut short"):
        xb.datasets.mnist(tmp_path)


def test_the_planted_patch_is_in_its_box_and_has_its_class_colour():
    data = xb.datasets.planted(50)
    colours = [(0, 0, 0), (0, 255, 0), (255, 0, 255), (255, 255, 255)]
    for row, label in enumerate(data.labels.tolist()):
        if data.classes[label] == "no patch":
            assert data.boxes[row].isnan().all()
        else:
            patch = data.inputs[row].crop(data.boxes[row].int().tolist())
            assert patch.getcolors() == [(144, colours[label])]


@pytest.fixture
def birds(tmp_path):
    """Two species of four photos, of which the last is for testing."""
    root = tmp_path / "CUB_200_2011"
    (root / "attributes").mkdir(parents=True)
    names = [f"00{1 + row // 4}.Bird/{row}.jpg" for row in range(8)]
    for name in names:
        (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (20, 20)).save(root / "images" / name)
    listed = {
        "images.txt": names,
        "classes.txt": ["001.Bird", "002.Bird"],
        "image_class_labels.txt": [1] * 4 + [2] * 4,
        "train_test_split.txt": [1, 1, 1, 0] * 2,
        "bounding_boxes.txt": ["1.0 2.0 10.0 5.0"] * 8,
        "../attributes.txt": [f"has_part{id // 12}::value{id}" for id in range(1, 313)],
    }
    for name, values in listed.items():
        (root / name).write_text("".join(f"{id} {v}\r\n" for id, v in enumerate(values, 1)))
    (root / "attributes/class_attribute_labels_continuous.txt").write_text(
        "".join(f"0 {share} {'0 ' * 310}\n" for share in (49.9, 50))
    )
    return root


def test_cub_from_percentages(birds):
    data = xb.datasets.cub(birds.parent)
    assert len(data.concepts) == 112 and data.concepts.names[0] == "part0::value2"
    assert data.concept_values[:, 0].tolist() == [0] * 4 + [1] * 4
    assert data.rows("test").tolist() == [3, 7] and data.boxes[0].tolist() == [1, 2, 11, 7]


def test_waterbirds_has_cubs_species_and_its_own_split(birds):
    cub, folder = xb.datasets.cub(birds), birds / "images"
    names = [path.relative_to(folder).as_posix() for path in cub.paths]
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    lines += [f"{at + 1},{names[at]},{at // 4},{at % 3},{at % 2},/o/a.jpg" for at in (7, 0, 2, 5)]
    (folder / "metadata.csv").write_text("\n".join(lines))
    data, rows = xb.datasets.waterbirds(folder, birds), [7, 0, 2, 5]
    for name in ("labels", "concept_values", "boxes"):
        assert torch.equal(getattr(data, name), getattr(cub, name)[rows])
    assert [data.rows(name).tolist() for name in ("train", "val", "test")] == [[1], [0], [2, 3]]
    (folder / "metadata.csv").write_text("\n".join([*lines, f"2,{names[1]},0,0,1,/o/a.jpg"]))
    background = xb.datasets.waterbirds(folder, birds).columns["background"]
    assert list(background) == ["usual"] * 4 + ["unusual"]
    (folder / "metadata.csv").write_text("\n".join([*lines, "2,dodo/a.jpg,0,0,1,/o/a.jpg"]))
    with pytest.raises(xb.DataError, match="line 6: its species is not in"):
        xb.datasets.waterbirds(folder, birds)


def test_cub_by_majority_and_by_image(birds):
    # Present and certainty, for attribute 2. Certainty 1 is "not visible".
    votes = ["1 4", "0 1", "0 1", "0 4", "0 3", "0 4", "1 4 0", "1 4"]
    lines = [f"{image} 2 {vote} 3.5\n" for image, vote in enumerate(votes, 1)]
    (birds / "attributes/image_attribute_labels.txt").write_text("".join(lines))
    assert xb.datasets.cub(birds).concept_values[:, 0].tolist() == [1] * 4 + [0] * 4
    each = xb.datasets.cub(birds, attributes=312, per="image").concept_values
    assert each.shape == (8, 312)
    assert torch.equal(each[:, 1].nan_to_num(-1), torch.tensor([1.0, -1, -1, 0, 0, 0, 1, 1]))


def test_cub_names_what_is_missing_or_wrong(birds):
    (birds / "image_class_labels.txt").write_text("".join(f"{id} 3\n" for id in range(1, 9)))
    with pytest.raises(xb.DataError, match="line 1: 3 is not a class's id"):
        xb.datasets.cub(birds)
    (birds / "images.txt").unlink()
    with pytest.raises(xb.DataError, match="no images.txt.*caltech"):
        xb.datasets.cub(birds)


def test_the_toys_follow_their_definitions():
    xor, dot = xb.datasets.xor(), xb.datasets.dot()
    assert [len(rows) for rows in xor.splits.values()] == pytest.approx([2100, 300, 600], abs=1)
    assert torch.equal(xor.labels, (xor.inputs.tensor > 0.5).sum(1) % 2)
    total, difference = dot.inputs.tensor.chunk(2, dim=1)
    assert torch.equal(dot.labels.bool(), total.norm(dim=1) > difference.norm(dim=1))
    assert torch.equal(dot.concept_values[:, 1].bool(), (total - difference).sum(1) < 0)
    for task, expected in (("reference", 0.386), ("paper", 0.5)):  # P(N(0, 12) > 1) is 0.386
        trig = xb.datasets.trig(task=task)
        assert float(trig.labels.float().mean()) == pytest.approx(expected, abs=0.03)
        assert torch.equal(trig.concept_values.bool(), trig.inputs.tensor[:, :6:2] > 0)


FACES = {"Rare": [1] + [-1] * 7, "Even": [1, -1] * 4, "Most": [1] * 6 + [-1] * 2}


@pytest.mark.parametrize("first_cell", [None, "", "image_id"])
def test_celeba(tmp_path, first_cell):
    names = [f"{row:06}.jpg" for row in range(8)]
    (tmp_path / "img_align_celeba").mkdir()
    for name in names:
        Image.new("RGB", (8, 8)).save(tmp_path / "img_align_celeba" / name)
    rows = [list(map(str, row)) for row in zip(names, *FACES.values(), strict=True)]
    if first_cell is None:
        lines = ["8", " ".join(FACES), *map("  ".join, rows)]
    else:
        lines = map(",".join, [[first_cell, *FACES], *rows])
    file = tmp_path / f"list_attr_celeba.{'txt' if first_cell is None else 'csv'}"
    file.write_text("\r\n".join(lines))
    task = {"attributes": 2, "concepts": 1}
    data = xb.datasets.celeba(tmp_path, every=3, **task)
    assert data.concepts.names == ["Even"] and [p.name for p in data.paths] == names[::3]
    assert [data.classes[label] for label in data.labels] == ["11", "01", "10"]

    with pytest.raises(xb.DataError, match="no list_eval_partition.txt.*mmlab"):
        xb.datasets.celeba(tmp_path, split="official", **task)
    parts = "".join(f"{name} {row // 3}\n" for row, name in enumerate(names))
    (tmp_path / "list_eval_partition.txt").write_text(parts)
    official = xb.datasets.celeba(tmp_path, every=1, split="official", **task)
    assert official.rows("test").tolist() == [6, 7]


def test_awa2(tmp_path):
    with pytest.raises(xb.DataError, match="no classes.txt.*AwA2"):
        xb.datasets.awa2(tmp_path)
    (tmp_path / "classes.txt").write_text("     1\tzebra\n     2\tmole\n     3\tpolar+bear\n")
    (tmp_path / "predicates.txt").write_text("     1\tblack\n     2\twhite\n")
    (tmp_path / "predicate-matrix-binary.txt").write_text("1 1\n1 0\n0 1\n")
    for animal in ("zebra", "polar+bear"):
        (tmp_path / "JPEGImages" / animal).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "JPEGImages" / animal / "1.jpg")
    with pytest.warns(xb.XBottleneckWarning, match='"mole"'):
        data = xb.datasets.awa2(tmp_path)
    assert data.classes == ["zebra", "polar bear"]
    assert data.concept_values.tolist() == [[1, 1], [0, 1]]
