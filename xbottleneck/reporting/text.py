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
    "steerability": "told another class's concepts, it names that class",
    "steerability_ceiling": "the same, from those concepts alone",
    "cas": "concept alignment; random is with shuffled labels",
    "concept_accuracy": "mean over concepts",
    "concept_f1": "macro-F1, mean over concepts",
    "concept_auc": "ROC AUC, mean over concepts",
    "surrogate_agreement": "all features give the classifier's class",
    "faithfulness": "the verdict is the classifier's class",
    "random_faithfulness": "the same, with random players",
    "faithfulness_against_greedy": "the same, against the greedy opponent",
    "completeness": "the verdict is the true class",
    "consensus": "both claim the classifier's class",
    "contested": "the opponent does not concede",
    "rival_match": "and then claims the classifier's second choice",
    "error_when_contested": "the classifier is wrong, where contested",
    "error_when_agreed": "the classifier is wrong, where conceded",
    "strong_rounds": "rounds that the proponent wins",
    "pro_advantage": "the proponent's utility over a random one's",
    "con_advantage": "the opponent's utility over a random one's",
    "split_ratio": "the proponent's share of the codes used",
    "code_overlap": "of the codes used, those that both used",
    "codebook_use": "entries that any feature falls on",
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
    lines += summary.suggestions(explanation)
    return "\n".join(lines + summary.remarks(explanation)).rstrip()


def _metric_table(evaluation: Evaluation) -> str:
    spans = {n: f"{low:.3f} to {high:.3f}" for n, (low, high) in evaluation.intervals.items()}
    controls = {name: f"{value:.4f}" for name, value in evaluation.controls.items()}
    extras = {t: cells for t, cells in (("95% interval", spans), ("random", controls)) if cells}
    rows = [["", "", *extras, ""]] if extras else []
    for name, value in evaluation.items():
        beside = [cells.get(name, "") for cells in extras.values()]
        rows.append([printable(name), f"{value:.4f}", *beside, _MEANINGS.get(name, "")])
    return table_text(rows, range(1, len(extras) + 2))


def evaluation_text(evaluation: Evaluation) -> str:
    blocks = [
        f"On the {evaluation.split} split ({evaluation.size:,} inputs):",
        _metric_table(evaluation),
        *map(printable, evaluation.notes),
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
