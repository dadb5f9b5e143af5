"""Matching, sorting, quoting and formatting the names and numbers that users give."""

import difflib
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any

from tabulate import tabulate

_YES = frozenset({"yes", "y", "true", "t", "wahr", "vrai", "verdadero"})
_NO = frozenset({"no", "n", "false", "f", "falsch", "faux", "falso"})
_UNKNOWN = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})
_NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?) ?(%?)", re.ASCII)
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b\u200e\u200f"))
# Python gives the bytes of a file name that is not UTF-8 as lone surrogates.
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
_ABSOLUTE_PATH = re.compile(
    r"""(?<![^\s"'(=])(?:[A-Za-z]:|~)?[/\\](?:[^/\\"\n]*[/\\])+(?:[^/\\"\n]*?\.\w+|[^\s"')]*)"""
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def legible(name: str) -> str:
    """Make a file name safe to write as text, even if it is stored in Latin-1."""
    return name.translate(_LATIN_1)


def without_paths(message: str) -> str:
    """Remove absolute paths from a message that goes into a file for others to read."""
    return _ABSOLUTE_PATH.sub("…", message)


def tidy(text: object) -> str:
    """Normalise the whitespace and Unicode form of text, for display."""
    whole = unicodedata.normalize("NFC", legible(str(text)))
    return " ".join(whole.translate(_INVISIBLE).split())


def key(text: object) -> str:
    """Normalise a name for matching, ignoring case, spacing and underscores."""
    folded = tidy(unicodedata.normalize("NFKC", str(text))).casefold().replace("−", "-")
    # Spreadsheets write the whole number 3 as 3.0 in a column that has an empty cell.
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", folded):
        return whole[1]
    return " ".join(folded.replace("_", " ").split()) or folded


def natural_order(text: str) -> tuple[list[tuple[int, int, str]], str]:
    """A sort key under which "class 2" comes before "class 10"."""
    parts = re.split(r"([0-9]{1,18})", key(text))
    return [(0, int(p), "") if i % 2 else (1, 0, p) for i, p in enumerate(parts)], key(text)


def is_unknown(text: str) -> bool:
    return key(text) in _UNKNOWN


def as_number(text: str) -> float | None:
    """Parse a number with a decimal point or comma, or a percent sign. Otherwise return None."""
    match = _NUMBER.fullmatch(key(text))
    if match is None:
        return None
    return float(match[1].replace(",", ".")) / (100 if match[2] else 1)


def as_truth(text: str) -> float | None:
    """Parse a yes, a no or a probability as a value from 0 to 1. Otherwise return None."""
    word = key(text)
    if word in _YES or word in _NO:
        return float(word in _YES)
    number = as_number(text)
    if number == -1:
        return 0.0
    return number if number is not None and 0 <= number <= 1 else None


def printable(text: object) -> str:
    """Escape control characters, so that the text cannot control a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plain(name: str) -> str:
    """Make a name readable: ``breast_color::grey`` becomes ``breast color: grey``."""
    return name.replace("::", ": ").replace("_", " ")


def quote(text: object) -> str:
    shown = printable(text)
    return f'"{shown[:117]}..."' if len(shown) > 120 else f'"{shown}"'


def quote_all(names: Iterable[object], most: int = 12) -> str:
    """Format names as ``"a", "b" and "c"``, cut short when there are many."""
    quoted = [quote(name) for name in names]
    if len(quoted) > most:
        return f"{', '.join(quoted[:most])} and {len(quoted) - most:,} more"
    return joined(quoted) or "none"


def joined(words: Sequence[str]) -> str:
    """Format words as ``a, b and c``."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def suggest(wrong: object, known: Sequence[str]) -> str:
    """Return `` Did you mean "x"?`` for the nearest known name, or nothing if none is near."""
    by_key = {key(name): name for name in known}
    near = difflib.get_close_matches(key(wrong), by_key, n=1, cutoff=0.5)
    return f" Did you mean {quote(by_key[near[0]])}?" if near else ""


def repeated(names: Iterable[str]) -> str | None:
    """Return the first name that matches an earlier one, or None."""
    seen: set[str] = set()
    for name in names:
        if key(name) in seen:
            return name
        seen.add(key(name))
    return None


def distinct(names: Sequence[str]) -> list[str]:
    """Append the index to duplicate names. ImageNet has two classes called "crane"."""
    uses = Counter(map(key, names))
    return [f"{name} ({at})" if uses[key(name)] > 1 else name for at, name in enumerate(names)]


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "()"


def table_text(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Format rows as aligned columns. ``right`` holds the indices of right-aligned columns."""
    sides = ["right" if at in right else "left" for at in range(len(rows[0]) if rows else 0)]
    as_given: dict[str, Any] = {"disable_numparse": True, "preserve_whitespace": True}
    return textwrap.indent(tabulate(rows, tablefmt="plain", colalign=sides, **as_given), "  ")


def and_more(rest: int, noun: str = "") -> str:
    """Return a last line that counts a table's omitted rows, or nothing if there are none."""
    return f"\n  ... and {rest:,} more {noun}".rstrip() if rest > 0 else ""


def percent(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.1f}%"


def signed(value: float) -> str:
    """Format with a sign and two decimals, never as "-0.00". The minus is ASCII, for Windows."""
    return f"{value:+z.2f}"
