"""Decide which columns of a table hold the images, the classes and the splits."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import key, quote, quote_all
from xbottleneck.data.finder import ImageFinder, has_image_suffix
from xbottleneck.data.splits import SPLITS, require_split, split_named
from xbottleneck.data.tables.nested import Numbers
from xbottleneck.data.tables.table import Column, Table

IMAGE_WORDS = frozenset(
    {"image", "img", "file", "filename", "path", "filepath", "photo", "picture"}
)
LABEL_NAMES = frozenset({"label", "labels", "class", "class name", "classname", "label name"})
OTHER_LABEL_NAMES = frozenset(
    {"target", "category", "species", "diagnosis", "y", "class id", "label id", "class label"}
)
CLASS_WORDS = frozenset({"label", "class", "target", "category", "species", "diagnosis", "dx"})
# The two columns of a long table, and those that are about one of its answers.
ATTRIBUTE = re.compile(r"(attribute|attr|concept|variable|feature|property|question)( name| id)?")
VALUE = re.compile(r"(attribute |concept )?value|answer|(is )?present")
# What else a long table's answers are called. Such a column can have other meanings too.
SCORE = re.compile(rf"{VALUE.pattern}|conf(idence)?|score|rating|prob(ability)?")
ABOUT_ANSWER = re.compile(r"(certainty|confidence|time|timestamp|row)( id)?|id|index")
ANNOTATOR = re.compile(r"(annotator|rater|reader|labell?er|worker|observer|expert)( ?id| name)?")

_SUBJECT = r"(patient|subject|lesion|person|participant|case|study|slide|video|specimen)"
_BOOKKEEPING = re.compile(
    r"(.+ )?(id|uuid|uid|index|idx|url|k?fold|notes?|comments?|remarks?|annotator|rater|date)"
    rf"|(is )?(train(ing)?|test(ing)?|val(id|idation)?)|is (train|test|val).*|partition|subset"
    rf"|(label|class) (no|num|number|code|int|encoded)|{_SUBJECT} ?(id|no|number)|k?fold ?\d+"
)
_GEOMETRY = re.compile(
    r"(.+ )?([xy] ?(min|max|center|centre|\d)?|(min|max|center|centre) ?[xy]|c[xy])"
    r"|(.+ )?(w|h|width|height)"
    r"|(.+ )?(b?box|(pixel)?spacing|resolution|mpp|thickness)( .+)?"
)
_BOX = re.compile(r"(.+ )?([xy] ?(min|center|centre|1)|min ?[xy]|cx|x|left)|(.+ )?b?box( .+)?")

_SAMPLE = 200


def is_usual_heading(text: str) -> bool:
    first, _, rest = key(text).partition(" ")
    is_image = first in IMAGE_WORDS and rest in ("", "name", "id", "path", "file")
    return is_image or key(text) in LABEL_NAMES


def sounds_like_images(column: Column) -> bool:
    words = set(key(column.name).split()) - {"name", "id"}
    return bool(words) and words <= IMAGE_WORDS


def names_subjects(column: Column) -> bool:
    """Whether a column identifies a patient or the like. A yes/no column "lesion" does not."""
    if ANNOTATOR.fullmatch(column.words) or set(column.words.split()) & CLASS_WORDS:
        return False
    if re.fullmatch(rf".+ u?id|{_SUBJECT} ?(id|no|number)", column.words):
        return True
    is_numbered = not column.is_yes_no and all(re.search(r"\d", text) for text in column.known)
    return is_numbered and bool(re.fullmatch(_SUBJECT, column.words))


def names_a_case(name: str) -> bool:
    """Whether a column of ids is that of a patient, a lesion or the like."""
    return bool(re.search(_SUBJECT, key(name)))


def is_box(column: Column) -> bool:
    """Whether a column is named like a bounding box or one of its coordinates."""
    return bool(_BOX.fullmatch(column.words))


def why_bookkeeping(column: Column) -> str | None:
    if "::" in column.name:
        return None
    is_about_rows = _BOOKKEEPING.fullmatch(column.words) or ANNOTATOR.fullmatch(column.words)
    if is_about_rows or names_subjects(column):
        return "its name suggests bookkeeping"
    is_fractional = column.is_numeric and any(re.search(r"[.,]", key(t)) for t in column.known)
    if is_fractional and _GEOMETRY.fullmatch(column.words):
        return "it seems to hold positions or sizes"
    return None


@dataclass(frozen=True)
class Roles:
    """A table's columns, by what they are for.

    Attributes:
        images: The column to find images by, then any others of files. Empty for a row per class.
        labels: The class column, or a column for each label.
        twins: Columns that duplicate the class under another name.
        free: Columns with no role yet, which may be concepts.
    """

    images: list[Column]
    labels: list[Column]
    twins: list[Column]
    split: Column | None
    free: list[Column]

    def is_metadata(self, column: Column) -> bool:
        """Whether a column says more than the image's file, class and split."""
        is_class = column in self.twins and _names_the_class(column, self.labels[0])
        return not is_class and column not in (*self.images, *self.labels, self.split)


def assign_roles(
    table: Table,
    finder: ImageFinder,
    image: str | None,
    label: str | Sequence[str] | None,
    taken: Collection[Column],
) -> Roles:
    """Find each role's column. ``taken`` are the columns that the user has given another role."""
    labels = list(map(table.column, [label] if isinstance(label, str) else label or ()))
    if both := [column.name for column in labels if column in taken]:
        raise UsageError(f"{quote(both[0])} cannot be both the label and a concept or group.")
    images = _image_columns(table, finder, image)
    free = [c for c in table.columns if c not in images and c not in taken and c not in labels]
    split = _split_column(table, free)
    free = [column for column in free if column is not split]
    folders = {key(name) for name in finder.classes_of(finder.files) if name}
    if label is None:
        is_the_rest = len(free) == 1 and len(folders) < 2 and not taken
        labels = _label_column(table, free, folders) or (free if is_the_rest else [])
    free = [column for column in free if column not in labels]
    twins = [c for c in free if len(labels) == 1 and _is_twin(c, labels[0], bool(images))]
    return Roles(images, labels, twins, split, [c for c in free if c not in twins])


def _sample(column: Column) -> list[str]:
    texts = list(column.known)
    return texts[:: max(1, len(texts) // _SAMPLE)]


def _mostly(flags: Sequence[object]) -> bool:
    return sum(map(bool, flags)) > len(flags) / 2


def _image_columns(table: Table, finder: ImageFinder, chosen: str | None) -> list[Column]:
    with_suffix = [c for c in table.columns if _mostly([has_image_suffix(t) for t in _sample(c)])]
    if chosen is not None:
        return list(dict.fromkeys([table.column(chosen), *with_suffix]))
    if any(has_image_suffix(name) for name in table.names):
        raise DataError(
            f"{table.name} starts with an image's name, so it has no header. "
            "Add a first row that names the columns."
        )
    candidates = with_suffix or [
        c
        for c in table.columns
        if (c.named or not c.is_numeric)
        and (len(c.known) > len(table) / 2 or sounds_like_images(c))
    ]
    found = [c for c in candidates if _mostly([finder.find(text) for text in _sample(c)])]
    if not found:
        padded = [c for c in candidates if _mostly([finder.padded(text) for text in _sample(c)])]
        return with_suffix or [*filter(sounds_like_images, candidates), *padded][:1]
    # Of two columns for the same files, the one with folders in it is the less ambiguous.
    found.sort(key=lambda column: -sum(map(len, _sample(column))) / len(_sample(column)))
    if not _agree(found, finder):
        preferred = list(filter(sounds_like_images, found))
        if not preferred or not _agree(preferred, finder):
            raise DataError(
                f"{table.name}: the columns {quote_all(c.name for c in found)} name different "
                "images. Choose one with image=."
            )
        found = preferred
    return list(dict.fromkeys(found + with_suffix))


def _agree(columns: Sequence[Column], finder: ImageFinder) -> bool:
    rows = range(0, len(columns[0].codes), max(1, len(columns[0].codes) // _SAMPLE))
    matches = ([set(finder.find(c.texts[c.codes[row]])) for c in columns] for row in rows)
    return len(columns) == 1 or all(set.intersection(*files) for files in matches if all(files))


def _label_column(table: Table, free: Sequence[Column], folders: set[str]) -> list[Column]:
    usual = [c for c in free if key(c.name) in LABEL_NAMES]
    other = [c for c in free if key(c.name) in OTHER_LABEL_NAMES]
    as_folders = [
        c
        for c in free
        if len(folders) > 1
        and len(folders & set(map(key, c.known))) > max(len(folders), len(c.known)) / 2
        and (c.named or not c.is_numeric)
    ]
    candidates = usual or [c for c in other if c in as_folders] or as_folders or other
    if not all(one_to_one(candidates[0].ids, column.ids) for column in candidates[1:]):
        raise DataError(
            f"{table.name}: each of {quote_all(c.name for c in candidates)} could be the class. "
            "Choose one with label=."
        )
    return sorted(candidates, key=lambda column: column.is_numeric)[:1]


def one_to_one(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two columns of ids, where both are known, divide the rows in the same way."""
    known = (first >= 0) & (second >= 0)
    pairs = np.unique(first[known] * (second.max() + 1) + second[known])
    counts = {len(np.unique(ids[ids >= 0])) for ids in (first, second)}
    return counts == {len(pairs)}


def _names_the_class(column: Column, label: Column) -> bool:
    words = set(column.words.split())
    fillers = {"name", "text", "code", "id", "idx", "y", "classname"}
    return bool(words & CLASS_WORDS) or words <= {*label.words.split(), *fillers}


def _is_twin(column: Column, label: Column, per_image: bool) -> bool:
    """Whether a column duplicates the class. As a concept, it would leak the label."""
    count = label.ids.max() + 1
    if column.ids.max() + 1 != count or not count or not one_to_one(label.ids, column.ids):
        return False
    # Each class has its own attributes, whatever their column is called.
    if (numbers := Numbers.of(column)) is not None:
        return numbers.is_one_hot and _names_the_class(column, label)
    if column.holds_lists and not label.holds_lists and "," not in "".join(column.known):
        return False
    if _names_the_class(column, label):
        return True
    return per_image and 3 <= count <= len(label.ids) / 2 and column.is_numeric != label.is_numeric


def _split_column(table: Table, free: Sequence[Column]) -> Column | None:
    found = [
        column
        for column in free
        if key(column.name) == "split"
        or (
            len(column.known) <= _SAMPLE
            and sum(n for text, n in column.known.items() if split_named(text)) > len(table) / 2
        )
    ]
    if len(found) > 1 and table.splits is None:
        raise DataError(
            f"{table.name}: both {quote(found[0].name)} and {quote(found[1].name)} look like the "
            "split. Remove one."
        )
    return found[0] if found else None


def read_splits(table: Table, column: Column) -> np.ndarray:
    """Each row's split. 0, 1 and 2 are train, val and test, as in CelebA and Waterbirds."""
    numbers = set(map(key, column.texts))
    if numbers == {"0", "1", "2"}:
        return np.array([SPLITS[int(key(text))] for text in column.texts])[column.codes]
    if column.known and column.is_numeric:
        raise DataError(
            f"{table.name}: column {quote(column.name)} has {quote_all(sorted(numbers))}, and data "
            'sets differ in which number is which split. Write "train", "val" and "test"; or, '
            "if they are folds, rename the column."
        )
    names = [split_named(t) or require_split(t, table.cell(column, t)) for t in column.texts]
    return np.array(names)[column.codes]
