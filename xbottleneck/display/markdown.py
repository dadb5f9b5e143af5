"""Tables as Markdown and as CSV, escaped so that a user's names stay plain text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from xbottleneck.base.text import printable


@dataclass(frozen=True)
class MarkdownTable:
    """Cells of text under a title, with the header first."""

    title: str
    rows: list[list[str]]


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*|<>\[\]&$~]|\b_|_\b", r"\\\g<0>", printable(text))


def tables_markdown(tables: Sequence[MarkdownTable]) -> str:
    blocks = []
    for table in tables:
        header, *rows = (list(map(_escaped, row)) for row in table.rows)
        text = tabulate(rows, header, "github", disable_numparse=True)
        blocks += [f"## {_escaped(table.title)}", text]
    return "\n\n".join(blocks)


def records_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Records as CSV, without lists and dicts. Text that looks like a formula is escaped."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    rows = [{n: cell(v) for n, v in r.items() if not isinstance(v, list | dict)} for r in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: 0 for r in rows for name in r}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
