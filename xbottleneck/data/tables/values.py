"""Deciding whether a column is a concept, of which kind, and what its cells say."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import (
    as_number,
    as_truth,
    is_unknown,
    key,
    one_slip_apart,
    quote,
    quote_all,
)
from xbottleneck.data.classes import spellings
from xbottleneck.data.schema import NO_YES, Concept
from xbottleneck.data.tables.table import Column, Table

_MOST_GUESSED_VALUES = 50
_MOST_GRADES = 12
_MOST_NAMED_VALUES = 1000
_BOOKKEEPING = re.compile(
    r"(.+ )?(id|uuid|index|idx|url|fold|notes?|comments?|remarks?|annotator|rater|date)"
    r"|is (train|test|val).*|partition|subset|(label|class) (no|num|number|code|int|encoded)"
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4}")
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|ref!|value!|name\?|num!|null!)")


def why_not_concept(column: Column, per_class: bool) -> str | None:
    """Why a column that the user did not ask for is left out; None if it looks like a concept."""
    words = set(map(key, column.known))
    if not column.named:
        return "it has no name"
    if not words:
        return "it is empty"
    if "::" not in column.name and _BOOKKEEPING.fullmatch(key(column.name)):
        return "its name suggests bookkeeping"
    if _mostly_yes_no(column):
        return None
    if len(words) == 1:
        return "it has only one value"
    if all(_DATE.match(word) for word in words):
        return "it holds dates"
    numbers = [number for number in map(as_number, words) if number is not None]
    if len(numbers) > len(words) / 2:
        fractional = any(not number.is_integer() for number in numbers)
        if fractional or len(words) > _MOST_GRADES or max(numbers) > 2 * _MOST_GRADES:
            return "it holds numbers outside 0 to 1"
    rows = column.known.total()
    seldom_repeats = not per_class and len(words) > max(rows / 2, 6)
    never_repeats = not per_class and len(words) == rows > 3
    if len(words) > _MOST_GUESSED_VALUES or seldom_repeats or never_repeats:
        return f"it has {len(words):,} different values in {rows:,} rows"
    return None


def _mostly_yes_no(column: Column) -> bool:
    """Whether the column is yes/no or soft labels, give or take cells that are mistakes."""
    truths = {text: as_truth(text) for text in column.known}
    others = [text for text, truth in truths.items() if truth is None]
    words = {key(text) for text in truths}
    if not others:
        return bool(words)
    stray = sum(column.known[text] for text in others)
    if stray > 0.2 * column.known.total():
        return False
    if any(truth not in (None, 0, 1) for truth in truths.values()):
        return True
    if {0, 1} <= set(truths.values()) and stray == 1 and column.known.total() >= 10:
        return True
    numeric = all(as_number(text) is not None for text in truths if text not in others)
    if numeric:
        # A few 2s among 0s and 1s are a grade; a word or an 11 is a slip.
        return any(as_number(text) not in range(2, 10) for text in others) and len(others) < 4
    return any(one_slip_apart(key(t), w) for t in others for w in words - {key(t)} if len(w) > 1)


def guess_concepts(table: Table, columns: Sequence[Column]) -> list[Concept]:
    """A concept for each column.

    A table of yes/no columns alone gives binary concepts. Beside categorical columns, a yes/no
    column is one more categorical concept, with the values "no" and "yes". Either way its
    spelling (0/1, true/false, ...) makes no difference.
    """
    concepts = [_guess(table, column) for column in columns]
    if all(concept.values is None for concept in concepts):
        return concepts
    return [c if c.values or "::" in c.name else Concept(c.name, NO_YES) for c in concepts]


def _guess(table: Table, column: Column) -> Concept:
    for text in column.known:
        if _SPREADSHEET_ERROR.fullmatch(key(text)):
            raise DataError(f"{table.cell(column, text)}, a spreadsheet error. Mend or empty it.")
    if _mostly_yes_no(column) or not column.known:
        numbers = {as_number(text): text for text in column.known}
        if -1 in numbers and any(n is not None and 0 <= n < 1 for n in numbers):
            raise DataError(
                f"{table.cell(column, numbers[-1])} beside values from 0 to 1, so it could mean "
                "no, or unknown. Write 0 for no and leave unknown cells empty, or list the values: "
                f'concepts={{{quote(column.name)}: ["-1", "0", "1"], ...}}.'
            )
        return Concept(column.name)
    values = spellings(column.known)
    if not 2 <= len(values) <= _MOST_NAMED_VALUES:
        raise DataError(
            f"{table.name}: column {quote(column.name)} has {len(values):,} different values; a "
            f"concept needs from 2 to {_MOST_NAMED_VALUES:,}. Leave it out, or list its values: "
            f"concepts={{{quote(column.name)}: [...]}}."
        )
    if slip := find_slip(column):
        raise DataError(
            f"{table.cell(column, slip[0])}. Did you mean {quote(slip[1])}? If both are real, "
            f"list the values: concepts={{{quote(column.name)}: [...], ...}} in xb.load_images."
        )
    odd = [text for text in column.known if as_truth(text) is None and as_number(text) is None]
    if odd and {0, 1} <= set(map(as_truth, column.known)):
        warn(
            f"{table.cell(column, odd[0])} beside yes and no, so that is a value of its own. "
            "If it means unknown, empty those cells."
        )
    return Concept(column.name, tuple(values.values()))


def find_slip(column: Column) -> tuple[str, str] | None:
    """A rare text that is one keystroke from a common one, and the common one."""
    counts: Counter[str] = Counter()
    for text, count in column.known.items():
        counts[key(text)] += count
    rare = [word for word, count in counts.items() if count <= max(2, counts.total() / 500)]
    common = counts.most_common(_MOST_GUESSED_VALUES)
    for word in rare[:1000]:
        for usual, count in common:
            if count >= 4 * counts[word] and _is_slip(word, usual):
                written = {key(text): text for text in column.known}
                return written[word], written[usual]
    return None


def _is_slip(word: str, usual: str) -> bool:
    if re.sub(r"[\s.,;:!*'\"-]", "", word) == re.sub(r"[\s.,;:!*'\"-]", "", usual):
        return not re.search(r"\d|-$", word + " " + usual) and not word.endswith("-")
    # "type a" and "type b", or "grade 1" and "grade 2", differ on purpose.
    differing = [part for part in usual.split() if part not in word.split()]
    spelt_out = all(len(part) > 2 and part.isalpha() for part in "-".join(differing).split("-"))
    return spelt_out and not re.search(r"\d", word) and one_slip_apart(word, usual)


def encode_column(table: Table, column: Column, concept: Concept) -> np.ndarray:
    """The column as rows of slot values, NaN where unknown."""
    encoded = []
    for text in column.texts:
        slots = concept.encode(text)
        if slots is None and not is_unknown(text):
            choices = concept.explain_choices(text)
            if concept.is_yes_no and (usual := _usual_words(column)):
                choices = Concept(concept.name, usual).explain_choices(text)
            raise DataError(f"{table.cell(column, text)}; the concept takes {choices}")
        encoded.append(slots or [np.nan] * len(concept.slots))
    return np.array(encoded, dtype=np.float32)[column.codes]


def _usual_words(column: Column) -> tuple[str, ...] | None:
    """How this column spells no and yes, if it has both."""
    words = {as_truth(text): text for text, _ in reversed(column.known.most_common())}
    return (words[0], words[1]) if 0 in words and 1 in words else None


def describe_left_out(table: Table, reasons: dict[str, str]) -> str:
    listed = "; ".join(f"{quote(name)} ({reason})" for name, reason in list(reasons.items())[:10])
    more = f"; {quote_all(list(reasons)[10:])}" if len(reasons) > 10 else ""
    return (
        f"{table.name}: not taken as concepts: {listed}{more}. "
        "To choose the columns yourself, name them with concepts=."
    )
