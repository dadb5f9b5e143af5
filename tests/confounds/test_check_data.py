"""Confounds and copies are planted in a folder, so the right answers are known."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import xbottleneck as xb
from xbottleneck.data.duplicates import near_duplicates, signature
from xbottleneck.data.splits import kept_together

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def photo(seed, size=(96, 96)):
    blocks = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(blocks).resize(size)


def write(folder, change=lambda image, label: image, suffix=lambda label: "png", count=80):
    rows = []
    for row in range(count):
        label, file = "ab"[row % 2], f"{'ab'[row % 2]}/{row}.{suffix(row % 2)}"
        (folder / label).mkdir(parents=True, exist_ok=True)
        change(photo(row), row % 2).save(folder / file)
        rows.append({"image": file, "label": label})
    return pd.DataFrame(rows)


def names(check):
    return {one.name for one in check.confounds}


def test_clean_data_has_nothing(tmp_path):
    write(tmp_path)
    check = xb.check_data(tmp_path)
    assert not (check.confounds or check.duplicates or check.conflicts) and len(check.tested) == 5
    assert "Nothing that was tried predicts" in str(check) and "No image has a near" in str(check)


def tinted(image, label):
    return Image.blend(image, Image.new("RGB", image.size, "red"), 0.4 * label)


def framed(image, label):
    image.paste("black", (0, 0, 96, 12 * label))
    return image


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"change": lambda image, label: image.resize((96 + 8 * label, 96))}, {"image size"}),
        ({"suffix": lambda label: ("png", "jpg")[label]}, {"file format", "JPEG quality"}),
        ({"change": tinted}, {"border", "tone"}),
        ({"change": framed}, {"border"}),
    ],
)
def test_a_planted_confound_is_named(tmp_path, options, wanted):
    write(tmp_path, **options)
    check = xb.check_data(tmp_path)
    first = check.confounds[0]
    assert names(check) == wanted and first.accuracy == 1 and first.chance == 0.5
    assert 0.8 < first.interval[0] < first.interval[1] == 1


def test_a_column_that_follows_the_class_is_named_but_an_id_is_not(tmp_path):
    table, random = write(tmp_path).sort_values("label"), np.random.default_rng(0)
    table["hospital"] = np.where(table.label == "a", "=north", "south")
    table["side"], table["scan_id"] = random.choice(["left", "right"], 80), range(80)
    table["dose"], table["class_name"] = (table.label == "a") + random.random(80), table.label * 2
    with pytest.warns(xb.XBottleneckWarning, match="a model can learn it in place of the class"):
        data = xb.load_images(tmp_path, table, label="label", concepts=["hospital"])
    assert names(xb.check_data(data)) == {"hospital", "dose"}


@pytest.mark.parametrize("count", [160, 1000])
def test_with_a_rare_class_a_perfect_confound_is_found_and_noise_is_not(count):
    random, labels = np.random.default_rng(0), (torch.arange(count) % 20 == 0).long()
    data = xb.load_tensors(torch.randn(count, 1), labels)
    columns = {f"noise {at}": random.normal(size=count) for at in range(3)}
    columns |= {"site": labels.numpy(), "dose": 2 * labels.numpy() + random.random(count)}
    data.columns.update({name: pd.Categorical(own.astype(str)) for name, own in columns.items()})
    check = xb.check_data(data)
    assert names(check) == {"site", "dose"} and all(c.accuracy > 0.95 for c in check.confounds)
    noise = [one for one in check.tested if "noise" in one.name]
    assert len(noise) == 3 and all(one.interval[0] < 0.5 < one.interval[1] for one in noise)


def test_a_perfect_confound_on_a_few_images_is_not_called_nothing(tmp_path):
    write(tmp_path, tinted, count=16)
    assert "too few images have labels to tell: tone (100%)" in str(xb.check_data(tmp_path))


def test_many_images_of_one_patient_are_not_learnt_by_heart(tmp_path):
    patients = iter(range(80))

    def alike(image, label):
        patient = next(patients) % 16
        return Image.blend(image, photo(1000 + patient), 0.7)

    table = write(tmp_path, alike).assign(patient_id=[f"p{row % 16}" for row in range(80)])
    assert names(xb.check_data(xb.load_images(tmp_path, table, group="patient_id"))) == set()


@pytest.fixture
def copied(tmp_path):
    write(tmp_path / "all" / "train", count=20)
    (tmp_path / "all" / "test" / "a").mkdir(parents=True)
    photo(0).resize((70, 70)).save(tmp_path / "all" / "test" / "a" / "=small.jpg", quality=70)
    shutil.copy(
        tmp_path / "all" / "train" / "b" / "1.png", tmp_path / "all" / "train" / "a" / "x.png"
    )
    return tmp_path / "all"


def test_copies_leaks_and_conflicts_have_their_paths(copied, tmp_path, run):
    check = xb.check_data(copied)
    leak = [copied / "test" / "a" / "=small.jpg", copied / "train" / "a" / "0.png"]
    conflict = [copied / "train" / "a" / "x.png", copied / "train" / "b" / "1.png"]
    assert (check.duplicates, check.leaks, check.conflicts) == (
        [leak, conflict],
        [leak],
        [conflict],
    )
    assert xb.check_data(xb.load_images(copied, verify=False)).duplicates == check.duplicates
    status, text, _ = run("inspect", copied, "--csv", tmp_path / "found.csv")
    table = pd.read_csv(tmp_path / "found.csv")
    assert status == 0 and "inflate scores: 1." in text and "=small.jpg (test, a)" in text
    assert table.path.tolist() == [file.relative_to(copied).as_posix() for file in leak + conflict]
    assert table.conflict.tolist() == [False, False, True, True]
    assert json.loads(run("inspect", copied, "--json")[1])["check"]["leaks"] == [
        list(map(str, leak))
    ]
    (tmp_path / "found.csv").write_text("mine")
    with pytest.raises(xb.StorageError, match="not replaced"):
        check.to_csv(tmp_path / "found.csv")


def test_our_split_keeps_near_duplicates_together(tmp_path):
    write(tmp_path, count=40)
    for row in range(40):
        photo(row).resize((64, 64)).save(tmp_path / "ab"[row % 2] / f"{row}-again.jpg")
    for seed in range(3):
        data = xb.load_images(tmp_path, seed=seed)
        check = xb.check_data(data)
        assert len(check.duplicates) == 40 and not check.leaks and len(data.rows("test")) >= 6


def test_moving_copies_leaves_every_class_in_training():
    splits = np.array(["test", "train", "train", "train"], dtype=object)
    moved = kept_together(splits, np.array([0, 0, 1, 2]), np.array([0, 0, 1, 1]))
    assert set(moved) == {"train"}


def test_colour_tells_images_apart_and_blocks_lose_no_pair():
    grey = photo(0).convert("L")
    black = grey.point(lambda _: 0)
    red, blue = Image.merge("RGB", (grey, black, black)), Image.merge("RGB", (black, black, grey))
    assert len(set(near_duplicates([signature(red), signature(blue)]))) == 2
    originals = [photo(seed, (32, 32)) for seed in range(600)]
    lighter = [image.point(lambda value: min(value + 1, 255)) for image in originals]
    found = near_duplicates(list(map(signature, originals + lighter)))
    assert (found[:600] == found[600:]).all() and len(set(found)) == 600


def test_tensors_many_labels_and_vectors():
    x, labels = torch.randn(90, 3, 16, 16), (torch.rand(90, 3) < 0.5).long()
    x[:, :, :2] += 4 * labels[:, 1, None, None, None]
    x[1] = x[0]
    check = xb.check_data(xb.load_tensors(x, labels, classes=["a", "b", "c"], many_labels=True))
    assert check.duplicates == [[0, 1]] and {one.label for one in check.confounds} == {"b"}
    assert xb.check_data(xb.load_tensors(x.flatten(1), labels[:, 0])).duplicates == [[0, 1]]
