"""What `evaluate` hands back."""

from typing import Any

from xbottleneck.backbone.setup import Setup
from xbottleneck.base.names import printable
from xbottleneck.base.text import table_text
from xbottleneck.evaluation.confusion import Confusion, LabelCounts
from xbottleneck.evaluation.image_history import describe_history


class Evaluation(dict[str, float]):
    """A dict of metric name to value. Rates are fractions.

    Attributes:
        per_concept: For each metric that is a mean over concepts, its value by concept name.
        per_label: Likewise, for each metric that is a mean over many labels.
        confusion: If accuracy was measured, a `Confusion`; or with many labels, `LabelCounts`.
        controls: What a metric is by chance: with random players, or with shuffled labels.
        intervals: The 95% interval of each metric that has one.
        descriptions: What each metric measures, in its own words.
        notes: What to know before believing these.
        skipped: For each default metric that does not apply, the reason.
        mistakes: If accuracy was measured, the positions within the split that it got wrong.
        setup: How the model was run.
        split: The split that was measured.
        size: How many of its inputs were.
        image_history: How many of those were ``unseen``, of ``unknown`` history, and ``seen``.
    """

    def __init__(self, split: str = "test", size: int = 0) -> None:
        super().__init__()
        self.split, self.size = split, size
        self.per_concept: dict[str, dict[str, float]] = {}
        self.per_label: dict[str, dict[str, float]] = {}
        self.confusion: Confusion | LabelCounts | None = None
        self.controls: dict[str, float] = {}
        self.intervals: dict[str, tuple[float, float]] = {}
        self.descriptions: dict[str, str] = {}
        self.notes: list[str] = []
        self.mistakes: list[int] = []
        self.skipped: dict[str, str] = {}
        self.setup: Setup | None = None
        self.image_history = {"unseen": 0, "unknown": size, "seen": 0}

    @property
    def heading(self) -> str:
        history = describe_history(self.image_history)
        return f"On the {self.split} split ({self.size:,} inputs, {history})"

    def to_dict(self) -> dict[str, Any]:
        """The metrics and the attributes together, ready for JSON."""
        parts = {"confusion": self.confusion, "setup": self.setup}
        return {**self, **vars(self), **{n: part and part.to_dict() for n, part in parts.items()}}

    def __str__(self) -> str:
        return _text(self)


def _metric_table(evaluation: Evaluation) -> str:
    spans = {n: f"{low:.3f} to {high:.3f}" for n, (low, high) in evaluation.intervals.items()}
    controls = {name: f"{value:.4f}" for name, value in evaluation.controls.items()}
    extras = {t: cells for t, cells in (("95% interval", spans), ("random", controls)) if cells}
    rows = [["", "", *extras, ""]] if extras else []
    for name, value in evaluation.items():
        beside = [cells.get(name, "") for cells in extras.values()]
        meaning = printable(evaluation.descriptions.get(name, ""))
        rows.append([printable(name), f"{value:.4f}", *beside, meaning])
    return table_text(rows, range(1, len(extras) + 2))


def _breakdown(title: str, each: dict[str, dict[str, float]]) -> str:
    rows = [[title, *map(printable, each)]]
    for name in dict.fromkeys(name for values in each.values() for name in values):
        cells = [f"{values[name]:.4f}" if name in values else "" for values in each.values()]
        rows.append([printable(name), *cells])
    return table_text(rows, range(1, len(each) + 1))


def _text(evaluation: Evaluation) -> str:
    blocks = [
        f"{evaluation.heading}:",
        _metric_table(evaluation),
        *map(printable, evaluation.notes),
        *([str(evaluation.setup)] if evaluation.setup else []),
    ]
    if evaluation.confusion is not None:
        blocks.append(str(evaluation.confusion))
    for title, each in (("label", evaluation.per_label), ("concept", evaluation.per_concept)):
        blocks += [_breakdown(title, each)] if each else []
    for reason in dict.fromkeys(evaluation.skipped.values()):
        names_skipped = ", ".join(n for n, why in evaluation.skipped.items() if why == reason)
        blocks.append(printable(f"Not measured, because {reason}: {names_skipped}."))
    return "\n\n".join(blocks)
