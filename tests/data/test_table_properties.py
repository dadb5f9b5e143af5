"""Properties of table reading: however a generated table is saved, it gives the generated truth."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import xbottleneck as xb
from xbottleneck.data.alignment import align, match_labels

# A generated column may be constant, or match the class. Those warnings are tested elsewhere.
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")

N = 20
FILES = [f"{row:03}.png" for row in range(N)]
# No two are one keystroke apart, and all can be written in Windows-1252.
WORDS = ["café", "dark blue", "007", "none", "Größe", "hen's egg", 'the "big" one']
YES_AND_NO = [("1", "0"), ("yes", "no"), ("TRUE", "FALSE"), ("Y", "N"), ("1.0", "0.0"), ("1", "-1")]
UNKNOWN = ["", "NA", "?", "N/A", "null"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for name in FILES:
        Image.new("L", (2, 2)).save(root / name)
    return root


class Layout(NamedTuple):
    """One way to save a table."""

    yes_and_no: tuple[str, str]
    unknown: str
    delimiter: str
    encoding: str
    line_ending: str
    title: str
    has_index: bool
    shuffle_seed: int

    def write(self, folder, columns):
        """``columns`` holds text, True, False, and None for unknown."""
        words = {True: self.yes_and_no[0], False: self.yes_and_no[1], None: self.unknown}
        cells = {name: [words.get(cell, cell) for cell in own] for name, own in columns.items()}
        table = pd.DataFrame(cells).sample(frac=1, random_state=self.shuffle_seed)
        table = table.sample(frac=1, axis=1, random_state=self.shuffle_seed)
        text = self.title + table.to_csv(
            sep=self.delimiter, index=self.has_index, lineterminator="\n"
        )
        (folder / "t.csv").write_bytes(text.replace("\n", self.line_ending).encode(self.encoding))
        return folder / "t.csv"

    def load(self, folder, columns, **options):
        return xb.load_images(folder, self.write(folder, columns), verify=False, **options)


layouts = st.builds(
    Layout,
    yes_and_no=st.sampled_from(YES_AND_NO),
    unknown=st.sampled_from(UNKNOWN),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "My labels\n\n"]),
    has_index=st.booleans(),
    shuffle_seed=st.integers(0, 999),
)


@st.composite
def cells(draw, values):
    """A cell for each image. Every value occurs, so that the table shows what the values are."""
    count, choices = N - len(values), [*values, None]
    rest = draw(st.lists(st.sampled_from(choices), min_size=count, max_size=count))
    return draw(st.permutations([*values, *rest]))


names = st.lists(st.sampled_from(WORDS), min_size=2, max_size=4, unique=True)
flags = cells([True, False])
truths = st.fixed_dictionaries(
    {"label": names.flatmap(cells), "spotted": flags, "tail": flags},
    optional={"colour": names.flatmap(cells)},
)


def by_file(data):
    return np.argsort([path.name for path in data.paths]).tolist()


def named(labels, classes):
    return [classes[label] if label >= 0 else None for label in labels]


def read_back(data):
    """The data in the form of the truth. A concept is decoded by hand, from its slots' names."""
    columns = {"label": named(data.labels[by_file(data)], data.classes)}
    for concept in data.concepts:
        block = data.concept_values[by_file(data), data.concepts.span(concept.name)].numpy()
        block = block if concept.values else np.c_[1 - block, block]
        values = [{"no": False, "yes": True}.get(value, value) for value in concept.choices]
        assert all(np.isnan(row).all() or row.sum() == row.max() == 1 for row in block)
        columns[concept.name] = named(np.where(block[:, 0] >= 0, block.argmax(1), -1), values)
    return columns


@given(truths, layouts)
def test_any_layout_gives_the_truth(folder, truth, layout):
    assert read_back(layout.load(folder, {"image": FILES, **truth})) == truth


@given(truths, layouts)
def test_a_long_table_gives_the_truth(folder, truth, layout):
    wide = pd.DataFrame({"image": FILES, **truth}, dtype=object)
    long = wide.melt(["image", "label"], var_name="attribute")
    assert read_back(layout.load(folder, long.to_dict("list"))) == truth


@given(truths, layouts, layouts)
def test_the_layout_changes_no_order_and_no_split(folder, truth, first, second):
    one, other = (layout.load(folder, {"image": FILES, **truth}) for layout in (first, second))
    assert one.classes == other.classes and set(one.concepts) == set(other.concepts)
    for split, rows in one.splits.items():
        assert {one.paths[row] for row in rows} == {other.paths[row] for row in other.rows(split)}


@given(st.dictionaries(st.sampled_from(WORDS), flags, min_size=2, max_size=3), layouts)
def test_multi_label_columns_give_the_truth(folder, truth, layout):
    data = layout.load(folder, {"image": FILES, **truth}, label=list(truth), many_labels=True)
    columns = (named(own, [False, True]) for own in data.labels[by_file(data)].T)
    assert dict(zip(data.classes, columns, strict=True)) == truth


@given(truths, layouts, st.data())
def test_a_damaged_table_is_read_or_refused_but_never_crashes(folder, truth, layout, data):
    content = (file := layout.write(folder, {"image": FILES, **truth})).read_bytes()
    start = data.draw(st.integers(0, len(content)))
    lost, added = data.draw(st.sampled_from([0, 1, 9, 9999])), data.draw(st.binary(max_size=3))
    file.write_bytes(content[:start] + added + content[start + lost :])
    with suppress(xb.DataError):
        assert set(xb.load_images(folder, file, verify=False).paths) <= set(folder.glob("*.png"))


@given(names.flatmap(cells), st.permutations(WORDS))
def test_labels_keep_their_names_in_any_models_order(labels, classes):
    data = xb.load_tensors(np.zeros((N, 1)), labels)
    assert named(align(data, xb.Concepts(), classes).labels, classes) == labels
    # A model that lacks some of the classes keeps the labels of the others.
    matched, _ = match_labels(data, classes[:5], data.task)
    assert named(matched, classes) == [one if one in classes[:5] else None for one in labels]
