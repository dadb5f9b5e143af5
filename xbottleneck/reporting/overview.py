"""A report's overview, in words for a reader who does not know the library."""

from typing import Any, NamedTuple

from xbottleneck.reporting.summary import percent
from xbottleneck.results.analyses import Curves
from xbottleneck.results.comparisons import Comparison
from xbottleneck.results.measures import Evaluation
from xbottleneck.results.reports import Findings

_WEAKEST = 5
_ORDERS = {"expected_change": "in the suggested order", "random": "in random order"}
_DEBATE_ROWS = {
    "faithfulness": "The arguments alone give the model's answer",
    "completeness": "The arguments alone give the labelled class",
    "contested": "The opponent does not concede",
    "error_when_contested": "The model is wrong, when the opponent does not concede",
    "error_when_agreed": "The model is wrong, when the opponent concedes",
}
_METHODS = {
    "gradcam": "Grad-CAM",
    "deeplift": "DeepLIFT",
    "deepshap": "DeepSHAP",
    "gradientshap": "GradientSHAP",
    "integrated_gradients": "Integrated Gradients",
    "lime": "LIME",
    "random": "A random map",
}


class Figure(NamedTuple):
    value: str
    title: str
    remark: str


def method_title(label: str) -> str:
    name, space, options = label.partition(" ")
    return _METHODS.get(name, name) + space + options


def overview(findings: Findings) -> dict[str, Any]:
    scores, debate = findings.scores or Evaluation(), findings.debate_scores or Evaluation()
    each = scores.per_concept
    weakest = sorted(each.get("concept_f1", {}).items(), key=lambda pair: pair[1])[:_WEAKEST]
    return {
        "figures": _figures(scores or debate),
        "weakest": [
            (name, percent(each["concept_accuracy"].get(name)), percent(f1)) for name, f1 in weakest
        ],
        "curve": findings.curves and _curve(findings.curves),
        "agreement": percent(debate.get("surrogate_agreement")),
        "debate_rows": [
            (words, percent(debate[name]), percent(debate.controls.get(name)))
            for name, words in _DEBATE_ROWS.items()
            if name in debate
        ],
        "map_rows": findings.comparison and _map_rows(findings.comparison),
    }


def _figures(scores: Evaluation) -> list[Figure]:
    def beside(name: str, words: str) -> str:
        return words.format(percent(scores[name])) if name in scores else ""

    figures = []
    if "accuracy" in scores:
        remark = beside("majority_accuracy", "Always naming the commonest class would get {}.")
        figures.append(Figure(percent(scores["accuracy"]), "of images get the right class", remark))
    if "bottleneck_cost" in scores:
        cost = 100 * scores["bottleneck_cost"]
        title = f"{'lost' if cost > 0 else 'gained'} by deciding through concepts"
        remark = beside("plain_accuracy", "A model that skips the concepts gets {}.")
        figures.append(Figure(f"{abs(cost):.1f} points", title, remark))
    if "intervened_accuracy" in scores:
        remark = beside("concept_ceiling", "The true concepts alone, with no image, get {}.")
        value = percent(scores["intervened_accuracy"])
        figures.append(Figure(value, "are right once every concept is corrected", remark))
    if "steerability" in scores:
        remark = "This is steerability: told the concepts of another class, it names that class."
        remark += beside("steerability_ceiling", " The concepts alone give {}.")
        value = percent(scores["steerability"])
        figures.append(Figure(value, "of the time it follows you over the image", remark))
    return figures


def _curve(curves: Curves) -> dict[str, Any]:
    """Coordinates run from 0 to 100, left to right and top to bottom."""
    steps = len(curves.curves[0].accuracy) - 1
    low = min(int(10 * min(min(curve.accuracy) for curve in curves.curves)), 9) * 10
    lines = [
        {
            "name": _ORDERS[curve.policy],
            "points": " ".join(
                f"{100 * at / steps:.2f},{100 * (100 - 100 * value) / (100 - low):.2f}"
                for at, value in enumerate(curve.accuracy)
            ),
            "ends": [percent(curve.accuracy[at]) for at in (0, 1, -1)],
        }
        for curve in curves.curves
    ]
    ticks = [f"{value:g}%" for value in (100, (100 + low) / 2, low)]
    return {"lines": lines, "ticks": ticks, "steps": steps, "size": curves.size}


def _map_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    rows = []
    for row in comparison.rows:
        means = [row.summary(metric) for metric in ("deletion", "insertion")]
        gap = comparison.difference(row.explainer, "random", "deletion")
        verdict = "Yes" if gap and gap.high < 0 else "Not clearly"
        cells = [percent(mean.mean) if mean else "" for mean in means]
        rows.append((method_title(row.explainer), *cells, verdict * (row.explainer != "random")))
    return rows
