"""A comparison of explainers, as plain text."""

from typing import Any

from xbottleneck.base.names import printable
from xbottleneck.base.text import table_text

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


def comparison_text(
    metrics: dict[str, bool | None],
    images: list[int],
    reference: str,
    records: list[dict[str, Any]],
    notes: list[dict[str, Any]],
    setups: dict[str, dict[str, Any]],
) -> str:
    """From the items of `Comparison.to_dict`."""
    lines = {(one["model"], one["explainer"], one.get("metric")): one for one in records}
    measured = [name for name in metrics if any(key[2] == name for key in lines)]

    def table(*columns: str) -> str:
        starts = range(0, max(len(measured), 1), _COLUMNS)
        return "\n\n".join(part(measured[at : at + _COLUMNS], columns) for at in starts)

    def part(names: list[str], columns: tuple[str, ...]) -> str:
        rows = [["model", "explainer", *map(printable, names)]]
        rows.append(["", "", *(_BETTER[metrics[name]] for name in names)])
        for model, explainer in dict.fromkeys(key[:2] for key in lines):
            cells = [_cell(lines.get((model, explainer, name)), *columns) for name in names]
            failed = (model, explainer, None) in lines
            if any(cells) or (failed and columns[0] == "mean"):
                rows.append([printable(model), printable(explainer) + " (failed)" * failed, *cells])
        return table_text(rows, range(2, len(rows[0])))

    blocks = [
        f"Means over {len(images):,} images, ± half of a 95% bootstrap interval:",
        table("mean", "low", "high", ""),
    ]
    if any("difference" in line for line in lines.values()):
        blocks.append(
            f"Less {printable(reference)} on the same model, image by image; "
            "* where the interval excludes zero:"
        )
        blocks.append(table("difference", "difference_low", "difference_high", "+"))
    said = [
        printable(f"{line['explainer']} on {line['model']}: {note}")
        for line in [*records, *notes]
        if (note := line.get("failure") or line.get("note"))
    ]
    said += [f"{printable(model)}. {setup['text']}" for model, setup in setups.items()]
    return "\n\n".join(blocks + ["\n".join(said)] * bool(said))
