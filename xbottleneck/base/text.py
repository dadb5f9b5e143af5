"""Tables and rates as plain text."""

from collections.abc import Container, Sequence

from rich.cells import cell_len


def table_text(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Rows in aligned columns; ``right`` holds the columns of numbers."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [pads[i] + cell if i in right else cell + pads[i] for i, cell in enumerate(row)]
        lines.append(("  " + "  ".join(cells)).rstrip())
    return "\n".join(lines)


def percent(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.1f}%"


def signed(value: float) -> str:
    """With two decimals and a true minus sign, and never "−0.00"."""
    return f"{value:+z.2f}".replace("-", "−")
