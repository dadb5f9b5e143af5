"""Read concepts from a table's columns, and resolve what empty cells and -1 mean."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from xbottleneck.base.errors import DataError, UsageError, check_choice, warn
from xbottleneck.base.text import as_number, as_truth, key, quote, quote_all
from xbottleneck.data.schema import NO_YES, Concept, Concepts, ConceptsLike, check_slot_count
from xbottleneck.data.tables.nested import Numbers, holds_objects, refuse_objects
from xbottleneck.data.tables.roles import why_bookkeeping
from xbottleneck.data.tables.table import ABSENT, Column, Table, one_typo_apart
from xbottleneck.models.task import spellings

Meaning: TypeAlias = str | Mapping[str, str] | None

_TICKS = frozenset({"x", "×", "✓", "✔", "✔\ufe0f", "√", "☑", "✅", "+", "*", "present"})
_CHOICES = {"blank": ("no", "unknown"), "minus_one": ("no", "yes", "unknown", "value")}

_MOST_GUESSED_VALUES = 50
_MOST_GRADES = 12
_MOST_FRACTIONAL_GRADES = 6
_MOST_NAMED_VALUES = 1000
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4}")
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|ref!|value!|name\?|num!|null!)")

# Each concept column, with its concept if the user gave it. A column of lists may have several.
Wanted = dict[Column, list[Concept]]


@dataclass(frozen=True)
class Meanings:
    """The user's meanings for ambiguous cells. None means that the user gave none.

    Attributes:
        blank, minus_one: One meaning for all columns, or a dict of them by column.
        zeros: The class of a row that has 0 in the column of every class, or "unknown".
    """

    blank: Meaning = None
    minus_one: Meaning = None
    zeros: str | None = None

    def check(self, table: Table) -> None:
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            for meaning in given.values() if isinstance(given, Mapping) else [given or choices[0]]:
                check_choice(name, meaning, choices)
            for column in given if isinstance(given, Mapping) else ():
                table.column(column)

    def of_blank(self, column: Column) -> str | None:
        return _for_column(self.blank, column)

    def of_minus_one(self, column: Column) -> str | None:
        meaning = _for_column(self.minus_one, column)
        return None if meaning in ("no", "yes") and not column.is_yes_no else meaning

    def is_ticks(self, column: Column) -> bool:
        """Whether every cell of a column is empty or holds the same tick mark."""
        marks = set(map(key, column.known))
        if len(marks) != 1 or "" not in column.texts or column.is_yes_no:
            return False
        is_named = isinstance(self.blank, Mapping) and self.of_blank(column) == "no"
        return is_named or marks <= _TICKS | {key(column.name)}

    def applied(self, column: Column, yes_no: bool = True) -> Column:
        """The column, with the user's meanings written into its cells.

        Args:
            yes_no: False to leave marks and empty cells alone.
        """
        if yes_no and self.is_ticks(column):
            column = column.rewritten(dict.fromkeys(column.known, "1"))
        minus_ones, meaning = _minus_ones(column), self.of_minus_one(column)
        spelt = {as_truth(text): text for text in column.known if text not in minus_ones}
        words = {"no": spelt.get(0, "0"), "yes": spelt.get(1, "1"), "unknown": ABSENT}
        changes = dict.fromkeys(minus_ones, words[meaning]) if meaning in words else {}
        if yes_no and column.is_yes_no and self.of_blank(column) == "no":
            # Beside a -1 that is still unexplained, a 0 would read as a third value.
            changes[""] = (
                minus_ones[0] if minus_ones and not (meaning or 0 in spelt) else words["no"]
            )
        return column.rewritten(changes) if changes else column

    def ask_about_blanks(self, table: Table, columns: Sequence[Column]) -> None:
        def is_only_yes(column: Column) -> bool:
            return set(map(as_truth, self.applied(column).known)) == {1}

        ticked = [c for c in columns if "" in c.texts and not self.of_blank(c) and is_only_yes(c)]
        if ticked:
            raise DataError(
                f"{table.name}: every cell of {quote_all(c.name for c in ticked)} is "
                f"{quote(next(iter(ticked[0].known)))} or empty. An empty cell could mean no, or "
                'unknown; if unknown, a model only ever sees yes. Say which with blank="no" or '
                'blank="unknown".'
            )

    def ask_about_minus_one(
        self, table: Table, columns: Sequence[Column], listed: Collection[Column] = ()
    ) -> None:
        """Raise if -1 is ambiguous. It means no only if the table has no other way to say no.

        Args:
            listed: Columns whose values the user has listed, which settles them.
        """
        unsettled = [c for c in columns if not self.of_minus_one(c) and _minus_ones(c)]
        others = [c for c in table.columns if c.is_yes_no and c not in listed] if unsettled else []
        mixed = next((c for c in others if _says_no_otherwise(c) and _minus_ones(c)), None)
        for column in unsettled:
            start = table.cell(column, _minus_ones(column)[0])
            if not column.is_yes_no:
                if all((as_number(text) or 0) >= -1 for text in column.known):
                    raise DataError(
                        f"{start} among other values, so it could mean unknown, or be a value "
                        'itself. Say which with minus_one="unknown" or minus_one="value".'
                    )
            elif mixed is not None or _says_no_otherwise(column):
                beside = column if _says_no_otherwise(column) or not mixed else mixed
                where = "" if beside is column else f", as {quote(beside.name)} has"
                raise DataError(
                    f"{start}{where} beside 0, so it could mean no, or unknown. Say which with "
                    'minus_one="unknown" or minus_one="no"; "yes" and "value" are possible too.'
                )
        signed = [column.name for column in unsettled if column.is_yes_no]
        # A single column that has both was refused above.
        if signed and any(c.is_yes_no and _says_no_otherwise(c) for c in columns):
            raise DataError(
                f"{table.name} has -1 in {quote_all(signed)}, but other columns have 0 or a "
                'word for "no", so it could mean unknown. Say which with minus_one="no" or '
                'minus_one="unknown".'
            )


@dataclass(frozen=True)
class TableSpec:
    """The arguments of `load_images` that describe a table.

    Attributes:
        classes: The class names, if they are known.
        value: A long table's column of answers; "" if it has none.
        is_sparse: Whether few cells may be filled, as in corrections. A column with a single value
            is then accepted.
    """

    image: str | None = None
    label: str | Sequence[str] | None = None
    many_labels: bool | None = None
    concepts: ConceptsLike | None = None
    group: str | None = None
    meanings: Meanings = field(default_factory=Meanings)
    classes: Sequence[str] = ()
    attribute: str | None = None
    value: str | None = None
    is_sparse: bool = False


def _for_column(given: Meaning, column: Column) -> str | None:
    if not isinstance(given, Mapping):
        return given
    names = (key(column.name), key(column.name.rpartition("::")[0]))
    return next((meaning for name, meaning in given.items() if key(name) in names), None)


def _minus_ones(column: Column) -> list[str]:
    return [text for text in column.known if "1" in text and as_number(text) == -1]


def _says_no_otherwise(column: Column) -> bool:
    return any(as_truth(text) != 1 and as_number(text) != -1 for text in column.known)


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
        columns = group if group and not table.find(item) else [table.column(item)]
        wanted |= {column: [] for column in columns}
    return wanted


def likely_columns(
    free: Sequence[Column], meanings: Meanings, per_class: bool
) -> tuple[Wanted, dict[Column, str]]:
    """The columns that look like concepts, and why each of the others does not."""
    check_slot_count(len(free))
    reasons = {c: why for c in free if (why := _why_not_concept(c, meanings, per_class))}
    return {column: [] for column in free if column not in reasons}, reasons


def _lists_words(column: Column, most: int) -> bool:
    names = column.item_names if column.holds_lists else []
    return len(names) <= most and any(as_number(name) is None for name in names)


def _why_not_concept(column: Column, meanings: Meanings, per_class: bool) -> str | None:
    """Why a column that the user did not ask for is left out; None if it looks like a concept."""
    words = set(map(key, column.known))
    if holds_objects(column):
        return "it holds JSON that is not one object in each cell"
    if not column.named:
        return "it has no name"
    if not words:
        return "it is empty"
    if reason := why_bookkeeping(column):
        return reason
    if (vectors := Numbers.of(column)) is not None:
        return None if vectors.is_binary else "it holds lists of numbers other than 0 and 1"
    is_marked = meanings.is_ticks(column) or _lists_words(column, _MOST_GUESSED_VALUES)
    if is_marked or _mostly_yes_no(column):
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
        # A few 2s among 0s and 1s are a grade; a word or an 11 is a typo.
        return any(as_number(text) not in range(2, 10) for text in others) and len(others) < 4
    return any(one_typo_apart(key(t), w) for t in others for w in words - {key(t)} if len(w) > 1)


def read_concepts(table: Table, wanted: Wanted, meanings: Meanings, ask: bool) -> ConceptColumns:
    """Read the wanted columns as concepts.

    A table of yes/no columns alone gives binary concepts. Beside categorical columns, a yes/no
    column is categorical too, with the values "no" and "yes". Its spelling (0/1, true/false, ...)
    makes no difference.

    Args:
        ask: Whether to refuse a column of only ticks and blanks. False for sparse corrections.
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
        read = column if column in listed else meanings.applied(column, yes_no=not is_words)
        columns.append(read)
        concepts.append(concept or _guess(table, read, as_values))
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
    """The column itself; or, if its cells are lists, a column for each of their items."""
    if given and key(given[0].name) == key(column.name):
        return [(column, concept) for concept in given]
    refuse_objects(table, column)
    if (numbers := Numbers.of(column)) is not None:
        parts = replace(table, columns=numbers.columns(table))
        if given:
            return [(parts.column(concept.name), concept) for concept in given]
        return [(one, Concept(one.name)) for one in parts.columns]
    if given:
        items = [concept.name.rpartition("::")[2] for concept in given]
        return list(zip(column.item_columns(items), given, strict=True))
    if not _lists_words(column, _MOST_NAMED_VALUES):
        return [(column, None)]
    if "" in column.texts and not meanings.of_blank(column):
        warn(
            f"{table.name}: column {quote(column.name)} holds lists, and its empty cells are read "
            'as unknown. If they mean none of them, pass blank="no".'
        )
    return [(one, None) for one in column.item_columns(column.item_names)]


def _guess(table: Table, column: Column, as_values: bool) -> Concept:
    for text in column.known:
        if _SPREADSHEET_ERROR.fullmatch(key(text)):
            raise DataError(f"{table.cell(column, text)}, a spreadsheet error. Fix or empty it.")
    if not as_values and (_mostly_yes_no(column) or not column.known):
        return Concept(column.name)
    values = spellings(column.known)
    if not 2 <= len(values) <= _MOST_NAMED_VALUES:
        raise DataError(
            f"{table.name}: column {quote(column.name)} has {len(values):,} different values; a "
            f"concept needs from 2 to {_MOST_NAMED_VALUES:,}. Leave it out, or list its values: "
            f"concepts={{{quote(column.name)}: [...]}}."
        )
    if holds_measurements(column):
        raise DataError(
            f"{table.name}: column {quote(column.name)} holds continuous measurements, or means of "
            f"grades: it has {len(values):,} different numbers outside 0 to 1. Round or bin them, "
            "or scale them to a soft label from 0 to 1. Or list the grades, as in "
            f"concepts={{{quote(column.name)}: [1, 2, 3, 4, 5]}}; a mean is then shared between "
            "the two grades next to it."
        )
    listing = f"concepts={{{quote(column.name)}: [...], ...}} in xb.load_images"
    table.refuse_typos(column, cure=f"list the values: {listing}")
    odd = [text for text in column.known if as_truth(text) is None and as_number(text) is None]
    if odd and {0, 1} <= set(map(as_truth, column.known)):
        warn(
            f"{table.cell(column, odd[0])} beside yes and no, so that is a value of its own. "
            "If it means unknown, list it in unknown=[...]."
        )
    return Concept(column.name, tuple(values.values()))


def holds_measurements(column: Column) -> bool:
    """Whether a column is continuous. A few numbers, such as 0, 0.5, 1 and 2, are grades."""
    numbers = {number for number in map(as_number, column.known) if number is not None}
    if len(numbers) <= column.ids.max() / 2:
        return False
    seldom_repeats = len(numbers) > column.known.total() / 2
    if all(number.is_integer() for number in numbers):
        return seldom_repeats and len(numbers) > _MOST_GRADES
    return seldom_repeats or len(numbers) > _MOST_FRACTIONAL_GRADES


def _between_grades(column: Column, concept: Concept) -> dict[str, list[float]]:
    """Each mean of grades as a soft label: 2.25 is three quarters 2 and one quarter 3."""
    grades = [as_number(value) for value in concept.values or ()]
    if not grades or None in grades:
        return {}
    scale = np.array(grades, dtype=float)
    means = {text: mean for text in column.known if (mean := as_number(text)) is not None}
    weights = {text: (1 - abs(scale - mean)).clip(0) for text, mean in means.items()}
    # A stray fraction among whole grades is more likely a mistake than a mean.
    fractions = sum(column.known[text] for text, mean in means.items() if mean % 1)
    if fractions <= column.known.total() / 10 or (scale % 1).any():
        return {}
    return {text: own.tolist() for text, own in weights.items() if np.isclose(own.sum(), 1)}


def _encode(table: Table, column: Column, concept: Concept) -> np.ndarray:
    """The column as rows of slot values, NaN where unknown."""
    encoded, means = [], _between_grades(column, concept)
    for text in column.texts:
        slots = concept.encode(text) or means.get(text)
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
