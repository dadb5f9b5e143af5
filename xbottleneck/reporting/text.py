"""Results as plain text."""

from collections.abc import Container, Sequence

from rich.cells import cell_len

from xbottleneck.names import printable
from xbottleneck.reporting import summary
from xbottleneck.results import Evaluation, Explanation

_MOST_CONCEPTS = 20
_MEANINGS = {
    "accuracy": "class predicted rightly",
    "majority_accuracy": "always naming the commonest class",
    "plain_accuracy": "a plain linear head on the same features",
    "bottleneck_cost": "plain_accuracy less accuracy",
    "intervened_accuracy": "with every concept corrected",
    "concept_ceiling": "a predictor that sees true concepts alone",
    "concept_accuracy": "mean over concepts",
    "concept_f1": "macro-F1, mean over concepts",
    "concept_auc": "ROC AUC, mean over concepts",
}


def table_text(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Rows in aligned columns; ``right`` holds the columns of numbers."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [pads[i] + cell if i in right else cell + pads[i] for i, cell in enumerate(row)]
        lines.append(("  " + "  ".join(cells)).rstrip())
    return "\n".join(lines)


def explanation_text(explanation: Explanation) -> str:
    lines = [f"Prediction: {summary.headline(explanation)}"]
    if before := summary.before_correction(explanation):
        lines.append(before)
    if explanation.concepts:
        rows = summary.concept_rows(explanation, _MOST_CONCEPTS)
        lines += ["", table_text(rows, right={2, 3, 4}), ""]
    return "\n".join(lines + summary.remarks(explanation)).rstrip()


def evaluation_text(evaluation: Evaluation) -> str:
    rows = [[printable(n), f"{value:.4f}", _MEANINGS.get(n, "")] for n, value in evaluation.items()]
    blocks = [
        f"On the {evaluation.split} split ({evaluation.size:,} inputs):",
        table_text(rows, {1}),
    ]
    if each := evaluation.per_concept:
        names = dict.fromkeys(name for values in each.values() for name in values)
        rows = [["concept", *map(printable, each)]]
        for name in names:
            cells = [f"{values[name]:.4f}" if name in values else "" for values in each.values()]
            rows.append([printable(name), *cells])
        blocks.append(table_text(rows, range(1, len(each) + 1)))
    for reason in dict.fromkeys(evaluation.skipped.values()):
        names_skipped = ", ".join(n for n, why in evaluation.skipped.items() if why == reason)
        blocks.append(printable(f"Not measured, because {reason}: {names_skipped}."))
    return "\n\n".join(blocks)
