"""Tables and rates as plain text."""

import textwrap
from collections.abc import Container, Sequence
from typing import Any

from tabulate import tabulate


def table_text(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Rows in aligned columns; ``right`` holds the columns of numbers."""
    sides = ["right" if at in right else "left" for at in range(len(rows[0]) if rows else 0)]
    as_given: dict[str, Any] = {"disable_numparse": True, "preserve_whitespace": True}
    return textwrap.indent(tabulate(rows, tablefmt="plain", colalign=sides, **as_given), "  ")


def percent(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.1f}%"


def signed(value: float) -> str:
    """With two decimals and a true minus sign, and never "−0.00"."""
    return f"{value:+z.2f}".replace("-", "−")
