"""Deciding whether a column is a concept, of which kind, and what its cells say."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.names import as_number, as_truth, key, quote
from xbottleneck.data.classes import spellings
from xbottleneck.data.schema import NO_YES, Concept, Concepts, ConceptsLike, check_slot_count
from xbottleneck.data.tables import lists
from xbottleneck.data.tables.headings import why_bookkeeping
from xbottleneck.data.tables.meanings import Meanings
from xbottleneck.data.tables.slips import find_slip, one_slip_apart
from xbottleneck.data.tables.table import Column, Table

_MOST_GUESSED_VALUES = 50
_MOST_GRADES = 12
_MOST_NAMED_VALUES = 1000
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4}")
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|ref!|value!|name\?|num!|null!)")

# Each concept column, with its concept if the user gave it. A column of lists may have several.
Wanted = dict[Column, list[Concept]]


@dataclass(frozen=True)
class ConceptColumns:
    """The concepts, their values as N×k, and the column that each was read from."""

    concepts: Concepts
    values: np.ndarray
    columns: list[Column]


def named_columns(table: Table, concepts: ConceptsLike) -> Wanted:
    if isinstance(concepts, int):
        raise UsageError(f"concepts must name columns of the table; got {concepts!r}.")
    items = Concepts(concepts) if isinstance(concepts, Mapping) else concepts
    wanted: Wanted = {}
    for item in [items] if isinstance(items, str) else items:
        if isinstance(item, Concept):
            column = table.find(item.name) or table.find(item.name.rpartition("::")[0])
            # A table for evaluation need not label all of a model's own concepts.
            if column or not isinstance(concepts, Concepts):
                wanted.setdefault(column or table.column(item.name), []).append(item)
            continue
        group = [c for c in table.columns if key(c.name).startswith(f"{key(item)}::")]
        wanted |= {
            c: [] for c in (group if group and not table.find(item) else [table.column(item)])
        }
    return wanted


def likely_columns(
    free: Sequence[Column], meanings: Meanings, per_class: bool
) -> tuple[Wanted, dict[Column, str]]:
    """The columns that look like concepts, and why each of the others does not."""
    check_slot_count(len(free))
    reasons: dict[Column, str] = {}
    for column in free:
        is_marked = meanings.is_ticks(column) or _lists_words(column, _MOST_GUESSED_VALUES)
        if column.named and is_marked:
            reason = why_bookkeeping(column)
        else:
            reason = _why_not_concept(column, per_class)
        reasons |= {column: reason} if reason else {}
    return {column: [] for column in free if column not in reasons}, reasons


def _lists_words(column: Column, most: int) -> bool:
    names = lists.item_names(column) if lists.holds_lists(column) else []
    return len(names) <= most and not lists.are_numbers(names)


def _why_not_concept(column: Column, per_class: bool) -> str | None:
    """Why a column that the user did not ask for is left out; None if it looks like a concept."""
    words = set(map(key, column.known))
    if not column.named:
        return "it has no name"
    if not words:
        return "it is empty"
    if reason := why_bookkeeping(column):
        return reason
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


def read_concepts(table: Table, wanted: Wanted, meanings: Meanings, ask: bool) -> ConceptColumns:
    """A table of yes/no columns alone gives binary concepts.

    Beside categorical columns, a yes/no column is one more categorical concept, with the values
    "no" and "yes". Either way its spelling (0/1, true/false, ...) makes no difference.

    Args:
        ask: False where few cells may be filled, as in corrections, so that one value is no sign.
    """
    given = {
        c: concept for pair in wanted.items() for c, concept in _unlisted(table, *pair, meanings)
    }
    listed = {c for c, concept in given.items() if concept and _has_minus_one(concept)}
    meanings.ask_about_blanks(table, [c for c in wanted if ask and c in given])
    meanings.ask_about_minus_one(table, [c for c in given if c not in listed], listed)
    columns, concepts = [], []
    for column, concept in given.items():
        as_values = meanings.of_minus_one(column) == "value" and -1 in map(as_number, column.known)
        is_words = concept is not None and not concept.is_yes_no
        columns.append(
            column if column in listed else meanings.applied(column, yes_no=not is_words)
        )
        concepts.append(concept or _guess(table, columns[-1], as_values))
    guessed = [at for at, concept in enumerate(given.values()) if concept is None]
    if any(concepts[at].values for at in guessed):
        for at in guessed:
            if not concepts[at].values and "::" not in concepts[at].name:
                concepts[at] = Concept(concepts[at].name, NO_YES)
    schema = Concepts(concepts)
    blocks = [_encode(table, *pair) for pair in zip(columns, schema, strict=True)]
    values = np.hstack([np.empty((len(table), 0), dtype=np.float32), *blocks])
    return ConceptColumns(schema, values, columns)


def _has_minus_one(concept: Concept) -> bool:
    return -1 in map(as_number, concept.values or ())


def _unlisted(
    table: Table, column: Column, given: list[Concept], meanings: Meanings
) -> list[tuple[Column, Concept | None]]:
    """The column itself; or, if its cells are lists, a yes/no column for each thing in them."""
    if given and key(given[0].name) == key(column.name):
        return [(column, concept) for concept in given]
    if given:
        items = [concept.name.rpartition("::")[2] for concept in given]
        return list(zip(lists.item_columns(column, items), given, strict=True))
    if not _lists_words(column, _MOST_NAMED_VALUES):
        return [(column, None)]
    if "" in column.texts and not meanings.of_blank(column):
        warn(
            f"{table.name}: column {quote(column.name)} holds lists, and its empty cells are read "
            'as unknown. If they mean none of them, pass blank="no".'
        )
    return [(one, None) for one in lists.item_columns(column, lists.item_names(column))]


def _guess(table: Table, column: Column, as_values: bool) -> Concept:
    for text in column.known:
        if _SPREADSHEET_ERROR.fullmatch(key(text)):
            raise DataError(f"{table.cell(column, text)}, a spreadsheet error. Mend or empty it.")
    if not as_values and (_mostly_yes_no(column) or not column.known):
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
            "If it means unknown, list it in unknown=[...]."
        )
    return Concept(column.name, tuple(values.values()))


def _encode(table: Table, column: Column, concept: Concept) -> np.ndarray:
    """The column as rows of slot values, NaN where unknown."""
    encoded = []
    for text in column.texts:
        slots = concept.encode(text)
        if slots is None and text in column.known:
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
