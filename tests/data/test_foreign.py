"""torch and Hugging Face data sets, as users build them."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils import data as td
from torchvision import transforms
from torchvision.datasets import ImageFolder

import xbottleneck as xb
from xbottleneck.data.as_data import as_data
from xbottleneck.models.task import MultiLabel

NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
OWN_GENERATOR = np.random.default_rng(0)
X, Y = torch.arange(-30.0, 30).view(20, 3), torch.arange(20) % 2


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))


@pytest.fixture
def pets(tmp_path):
    for seed, name in enumerate(["train/ant", "train/cat", "train/dog", "val/cat", "val/dog"] * 2):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        picture(seed).save(tmp_path / name / f"{seed}.png")
    return tmp_path


def names(data):
    return [data.classes[label] for label in data.labels]


def stacked(data):
    return torch.stack([data.inputs[row] for row in range(len(data))])


def test_image_folders_are_matched_by_class_name(pets):
    sets = {"validation": ImageFolder(pets / "val"), "train": ImageFolder(pets / "train")}
    data = as_data(sets)
    assert names(data) == [path.parent.name for path in data.paths]
    assert data.rows("val").tolist() == [6, 7, 8, 9]
    both = as_data(td.Subset(td.ConcatDataset(sets.values()), [0, 3, 4]))
    assert names(both) == ["cat", "dog", "ant"] == [path.parent.name for path in both.paths]


def test_a_transform_is_kept_and_changes_the_stamps(pets):
    folder = ImageFolder(pets / "train", NORMALISED)
    data = as_data(folder, "test")
    assert_close(stacked(data), torch.stack([x for x, _ in folder]))
    assert list(data.splits) == ["test"] and data.classes == ["ant", "cat", "dog"]
    folder.transform = lambda image: -NORMALISED(image)
    assert as_data(folder).inputs.stamp(0) != data.inputs.stamp(0)
    with pytest.raises(xb.DataError, match="Row 0 .* not what it was"):
        data.inputs[0]


class Photos(td.Dataset):
    """A home-made data set, which may do more to a picture than its ``steps`` do."""

    def __init__(self, steps, before=None, after=lambda x: x):
        self.before, self.steps, self.after = before, steps, after

    def __len__(self):
        return 10

    def __getitem__(self, row):
        image = picture(row) if self.before is None else self.before(picture(row))
        return {"image": self.after(self.steps(image)), "label": row % 2}


def test_the_transform_is_known_only_where_it_gives_the_items_tensors(pets):
    train, val = (ImageFolder(pets / split, NORMALISED) for split in ("train", "val"))
    joined = td.DataLoader(td.Subset(td.ConcatDataset([train, val]), [0, 7]))
    for given in (train, {"train": train, "val": val}, joined, Photos(NORMALISED)):
        assert as_data(given).inputs.transform is NORMALISED
    assert train.transform is NORMALISED
    other = ImageFolder(pets / "val", lambda image: 2 * NORMALISED(image))
    for given in (
        {"train": train, "val": other},
        Photos(NORMALISED, after=torch.neg),
        Photos(NORMALISED, before=transforms.CenterCrop(4)),
        td.DataLoader(train, collate_fn=lambda items: [-td.default_collate(items)[0]]),
        td.TensorDataset(X, Y),
        ImageFolder(pets / "train"),
    ):
        assert as_data(given).inputs.transform is None


def test_splits_of_one_data_set_open_its_database_once():
    opened = []

    class Stored(Photos):
        database = None

        def __getitem__(self, row):
            if self.database is None:
                self.database = "open"
                opened.append(row)
            return super().__getitem__(row)

    whole = Stored(NORMALISED)
    data = as_data({"train": td.Subset(whole, range(6)), "test": td.Subset(whole, range(6, 10))})
    assert len(opened) == 1 and data.inputs.transform is NORMALISED and whole.database is None


def test_remapped_labels_do_not_keep_the_folders_names(pets):
    data = as_data(ImageFolder(pets / "train", target_transform=lambda y: int(y == 0)))
    assert names(data) == list("110000")


@pytest.mark.parametrize(
    "step",
    [
        transforms.RandomCrop(6),
        transforms.RandomHorizontalFlip(0.01),
        lambda image: image.rotate(OWN_GENERATOR.uniform(0, 360)),
    ],
)
def test_a_random_transform_is_refused(pets, step):
    folder = ImageFolder(pets / "train", transforms.Compose([step, NORMALISED]))
    before = torch.get_rng_state()
    with pytest.raises(xb.DataError, match="transform is random.*finetune=True, augment="):
        as_data(folder)
    assert torch.equal(before, torch.get_rng_state())
    drawn = list(folder)
    assert torch.equal(stacked(as_data(drawn)), torch.stack([x for x, _ in drawn]))


def test_a_transform_may_draw_numbers_that_change_nothing(pets):
    """As Albumentations does for each step, even one that is always taken."""
    always = transforms.RandomApply([NORMALISED], p=1)
    data = as_data(ImageFolder(pets / "train", always))
    assert torch.equal(data.inputs[0], NORMALISED(picture(0)))


def test_a_stream_may_be_shuffled_but_not_distorted():
    class Stream(td.IterableDataset):
        def __init__(self, noise):
            self.noise = noise

        def __iter__(self):
            return ((X[at] + self.noise * torch.rand(3), Y[at]) for at in torch.randperm(20))

    assert len(as_data(Stream(0))) == 20
    with pytest.raises(xb.DataError, match="transform is random"):
        as_data(Stream(1))


CONCEPTS = torch.stack([X[:, 0] > 0, Y == 1, X[:, 0] > 9], 1).long()


@pytest.mark.parametrize("labels", [Y, Y[:, None], torch.stack([Y, X[:, 0] > -9], 1)])
def test_concepts_before_the_label_are_asked_about(labels):
    items = td.TensorDataset(X, CONCEPTS, labels)
    with pytest.raises(xb.DataError, match=r'order=\["input", "concepts", "label"\]'):
        as_data(items)
    data = as_data(items, order=["input", "concepts", "label"])
    assert torch.equal(data.labels, labels.squeeze(-1))
    assert torch.equal(data.concept_values, CONCEPTS.float())


def test_a_tuple_with_one_reading_needs_no_order():
    for third in (torch.arange(20), torch.rand(20, 2)):  # a row's number, and soft concepts
        assert torch.equal(as_data(td.TensorDataset(X, CONCEPTS, third)).labels, CONCEPTS)
    data = as_data(td.TensorDataset(X, Y[:, None], CONCEPTS))
    assert torch.equal(data.labels, Y) and torch.equal(data.concept_values, CONCEPTS.float())


def test_an_order_can_leave_parts_out():
    with pytest.raises(xb.DataError, match=r'order=\["input", "concepts"\]'):
        as_data(td.TensorDataset(X, CONCEPTS), concepts=["a", "b", "c"])
    data = as_data(td.TensorDataset(Y, CONCEPTS, X, Y), order=["label", None, "input", "concepts"])
    assert torch.equal(stacked(data), X) and torch.equal(data.labels, Y)
    assert torch.equal(data.concept_values, Y[:, None].float())
    for order in (["input", "label"], ["input", "label", "label"], ["image", "label", None]):
        with pytest.raises(xb.XBottleneckError, match="order names"):
            as_data(td.TensorDataset(X, Y, Y), order=order)


def test_tensors_that_are_not_normalised(pets):
    with pytest.warns(xb.XBottleneckWarning, match="from 0 to 1, so they seem not to be normal"):
        as_data(ImageFolder(pets / "train", transforms.ToTensor()))
    data = as_data(ImageFolder(pets / "train", transforms.PILToTensor()))
    assert np.array_equal(data.inputs[0], picture(0)) and data.inputs.tensor_shape is None


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 7, "shuffle": True, "drop_last": True}, list(range(20))),
        ({"sampler": td.SubsetRandomSampler([9, 2, 5])}, [2, 5, 9]),
        ({"sampler": td.WeightedRandomSampler([1, 9, 0, 1] + [0] * 16, 2)}, [0, 1, 3]),
        ({"batch_sampler": [[4, 3], [8]]}, [3, 4, 8]),
    ],
)
def test_a_loader_gives_each_of_its_rows_once(options, rows):
    data = as_data(td.DataLoader(td.TensorDataset(X, Y), **options), "all")
    assert torch.equal(stacked(data), X[rows]) and torch.equal(data.labels, Y[rows])
    assert len(data.rows("test")) == len(rows)


def test_a_stream_and_a_loaders_own_collate():
    class Stream(td.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    def collate(items):
        x, y = td.default_collate(items)
        return {"pixel_values": 2 * x, "labels": y}

    for source in (Stream(), td.TensorDataset(X, Y)):
        data = as_data(td.DataLoader(source, batch_size=3, collate_fn=collate))
        assert torch.equal(stacked(data), 2 * X) and torch.equal(data.labels, Y)
        assert [len(rows) for rows in data.splits.values()] == [14, 2, 4]


def test_many_labels_concepts_and_an_unlabelled_split():
    labels, concepts = torch.stack([Y, torch.ones(20)], 1), (X[:, :2] > 0).float()
    sets = {"train": td.TensorDataset(X, labels, concepts), "test": td.TensorDataset(X + 0.5)}
    data = as_data(sets, concepts=["big", "bigger"])
    assert data.task == MultiLabel() and data.concepts.names == ["big", "bigger"]
    assert torch.equal(data.labels[:20], labels.long()) and (data.labels[20:] == -1).all()
    assert torch.equal(data.concept_values[:20], concepts)
    assert data.concept_values[20:].isnan().all()


def test_one_input_in_two_splits_is_reported():
    whole = td.TensorDataset(X, Y)
    with pytest.warns(xb.XBottleneckWarning, match=r"two splits \(1 in all\)"):
        as_data({"train": td.Subset(whole, range(11)), "test": td.Subset(whole, range(10, 20))})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X, "Got Tensor"),
        (None, "Got NoneType"),
        ([], "no rows"),
        ({"tset": [X[0]]}, 'Did you mean "test"'),
        ([X[0], X[0, :2]], "Input 1 .* tensor of 2, but the first is a tensor of 3"),
        ([X[0] / 0], "NaN or infinity"),
        ([{"a": X[0], "b": 1}], "image="),
        (td.Subset(td.TensorDataset(X), [20]), "Row 20 of the TensorDataset .* IndexError"),
    ],
)
def test_refused_with_the_cause(given, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        as_data(given)


@pytest.fixture
def hub_set():
    datasets = pytest.importorskip("datasets")
    features = {
        "photo": datasets.Image(),
        "label": datasets.ClassLabel(names=["dog", "cat"]),
        "tags": datasets.Sequence(datasets.ClassLabel(names=["wet", "old", "big"])),
        "furry": datasets.Value("bool"),
    }
    columns = [[picture(n) for n in range(3)], [1, 0, -1], [[0, 2], [], [1]], [True, False, None]]
    return datasets.Dataset.from_dict(
        dict(zip(features, columns, strict=True)), datasets.Features(features)
    )


def test_hugging_face(hub_set):
    from datasets import DatasetDict

    splits = DatasetDict(train=hub_set.select([0, 1]), validation=hub_set.select([2]))
    data = as_data(splits, concepts=["furry"])
    assert data.classes == ["dog", "cat"] and data.labels.tolist() == [1, 0, -1]
    assert data.rows("val").tolist() == [2] and np.array_equal(data.inputs[2], picture(2))
    assert data.concept_values[:2].tolist() == [[1], [0]] and data.concept_values[2].isnan()
    many = as_data(hub_set.to_iterable_dataset(), label="tags")
    assert many.classes == ["wet", "old", "big"]
    assert many.labels.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_hugging_face_with_a_transform(hub_set):
    def prepare(batch):
        return {"pixel_values": list(map(NORMALISED, batch["photo"])), "labels": batch["label"]}

    data = as_data(hub_set.with_transform(prepare))
    assert data.classes == ["dog", "cat"] and torch.equal(data.inputs[1], NORMALISED(picture(1)))


def test_hugging_faces_library_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert len(as_data(td.TensorDataset(X, Y))) == 20
