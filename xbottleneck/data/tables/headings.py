"""What a column's name suggests. Every word that is taken as a hint is here."""

import re

from xbottleneck.base.names import key
from xbottleneck.data.tables.table import Column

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


def is_usual_heading(text: str) -> bool:
    first, _, rest = key(text).partition(" ")
    is_image = first in IMAGE_WORDS and rest in ("", "name", "id", "path", "file")
    return is_image or key(text) in LABEL_NAMES


def sounds_like_images(column: Column) -> bool:
    words = set(key(column.name).split()) - {"name", "id"}
    return bool(words) and words <= IMAGE_WORDS


def names_subjects(column: Column) -> bool:
    """Whether it says whom or what each image is of. "lesion" with yes and no does not."""
    if ANNOTATOR.fullmatch(column.words) or set(column.words.split()) & CLASS_WORDS:
        return False
    if re.fullmatch(rf".+ u?id|{_SUBJECT} ?(id|no|number)", column.words):
        return True
    is_numbered = not column.is_yes_no and all(re.search(r"\d", text) for text in column.known)
    return is_numbered and bool(re.fullmatch(_SUBJECT, column.words))


def names_a_case(name: str) -> bool:
    """Whether a column of ids is that of a patient, a lesion or the like."""
    return bool(re.search(_SUBJECT, key(name)))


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
