"""A comparison of explainers, as plain text."""

from typing import Any

from xbottleneck.names import printable
from xbottleneck.reporting.text import table_text
from xbottleneck.results.comparisons import Comparison

_BETTER = {True: "higher wins", False: "lower wins", None: ""}
# So that a table fits a terminal.
_COLUMNS = 4


def _cell(line: dict[str, Any] | None, value: str, low: str, high: str, sign: str) -> str:
    if line is None or value not in line:
        return ""
    digits = 0 if abs(line[value]) >= 100 else 2 if abs(line[value]) >= 1 else 3
    text, reach = f"{line[value]:{sign}.{digits}f}", (line[high] - line[low]) / 2
    mark = "*" if sign and (line[low] > 0 or line[high] < 0) else " " * len(sign)
    return f"{text} ±{reach:.{digits}f}{mark}" if line["size"] > 1 else text


def comparison_text(result: Comparison) -> str:
    lines = {(one["model"], one["explainer"], one.get("metric")): one for one in result.records()}
    metrics = [name for name in result.metrics if any(key[2] == name for key in lines)]

    def table(*columns: str) -> str:
        starts = range(0, max(len(metrics), 1), _COLUMNS)
        return "\n\n".join(part(metrics[at : at + _COLUMNS], columns) for at in starts)

    def part(metrics: list[str], columns: tuple[str, ...]) -> str:
        rows = [["model", "explainer", *map(printable, metrics)]]
        rows.append(["", "", *(_BETTER[result.metrics[name]] for name in metrics)])
        for row in result.rows:
            cells = [_cell(lines.get((row.model, row.explainer, m)), *columns) for m in metrics]
            if any(cells) or (row.failure and columns[0] == "mean"):
                name = printable(row.explainer) + " (failed)" * bool(row.failure)
                rows.append([printable(row.model), name, *cells])
        return table_text(rows, range(2, len(rows[0])))

    blocks = [
        f"Means over {len(result.images):,} images, ± half of a 95% bootstrap interval:",
        table("mean", "low", "high", ""),
    ]
    if any("difference" in line for line in lines.values()):
        blocks.append(
            f"Less {printable(result.reference)} on the same model, image by image; "
            "* where the interval excludes zero:"
        )
        blocks.append(table("difference", "difference_low", "difference_high", "+"))
    said = [
        printable(f"{row.explainer} on {row.model}: {note}")
        for row in result.rows
        for note in filter(None, [row.failure, *row.notes])
    ]
    return "\n\n".join(blocks + ["\n".join(said)] * bool(said))
