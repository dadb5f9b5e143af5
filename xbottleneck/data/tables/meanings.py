"""What an empty cell and -1 mean: as the user says, or as the whole table shows, or a question."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xbottleneck.base.checks import check_choice
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import as_number, as_truth, key, quote, quote_all
from xbottleneck.data.tables.table import ABSENT, Column, Table

Meaning: TypeAlias = str | Mapping[str, str] | None

_TICKS = frozenset({"x", "×", "✓", "✔", "✔\ufe0f", "√", "☑", "✅", "+", "*", "present"})
_CHOICES = {"blank": ("no", "unknown"), "minus_one": ("no", "yes", "unknown", "value")}


@dataclass(frozen=True)
class Meanings:
    """Each is one meaning for all columns, a dict of them by column, or None if nothing is said."""

    blank: Meaning = None
    minus_one: Meaning = None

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
        """Whether its cells are either empty or one mark."""
        marks = set(map(key, column.known))
        if len(marks) != 1 or "" not in column.texts or column.is_yes_no:
            return False
        is_named = isinstance(self.blank, Mapping) and self.of_blank(column) == "no"
        return is_named or marks <= _TICKS | {key(column.name)}

    def applied(self, column: Column, yes_no: bool = True) -> Column:
        """The column with what the user has said written into its cells.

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
        """-1 means no only in a table that never puts it beside another way of saying no.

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
        if (
            len(columns) > 1
            and signed
            and any(c.is_yes_no and _says_no_otherwise(c) for c in columns)
        ):
            raise DataError(
                f"{table.name} has -1 in {quote_all(signed)}, but other columns have 0 or a "
                'word for "no", so it could mean unknown. Say which with minus_one="no" or '
                'minus_one="unknown".'
            )


def _for_column(given: Meaning, column: Column) -> str | None:
    if not isinstance(given, Mapping):
        return given
    names = (key(column.name), key(column.name.rpartition("::")[0]))
    return next((meaning for name, meaning in given.items() if key(name) in names), None)


def _minus_ones(column: Column) -> list[str]:
    return [text for text in column.known if "1" in text and as_number(text) == -1]


def _says_no_otherwise(column: Column) -> bool:
    return any(as_truth(text) != 1 and as_number(text) != -1 for text in column.known)
