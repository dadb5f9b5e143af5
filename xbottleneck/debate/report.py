"""A debate's part of a report."""

from typing import Any

from xbottleneck.base.text import percent, signed
from xbottleneck.debate import display
from xbottleneck.debate.explain import explain_image
from xbottleneck.debate.metrics import BY_ROUND, FITTED_ON, NO_WARNING, class_labels
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.debate.results import Debate
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.section import ReportRequest, Section, map_uri, picture_uri

_MOST_MEASURED, _CROP_SIDE = 1000, 128
_ROWS = {
    "faithfulness": "The arguments alone give the model's answer",
    "completeness": "The arguments alone give the labelled class",
    "contested": "The debate is close",
    "mistakes_flagged": "A mistake has a close debate",
    "mistakes_flagged_by_softmax": (
        "Mistakes caught by flagging the same number of least confident images"
    ),
}


class DebateSection(Section):
    package, priority = __package__, 1

    def __init__(self, request: ReportRequest, debater: DebateNetwork) -> None:
        super().__init__(request)
        self._debater, scores = debater, self.measure(debater, _MOST_MEASURED)
        self.warnings = [n for n in self.warnings if n not in _about_the_debate(scores)]
        self.warnings += display.doubts(debater.validation)
        if debater is request.model:
            self.show_accuracy(scores)
        self.payload = {"examples": {}, "debateAudit": debater.surrogate.shortcuts.audit}
        self._labels = class_labels(debater, request.data)
        self.overview = {
            "debate_notes": _about_the_debate(scores),
            "sway": [signed(one["sway"]) for one in (scores, scores.controls)],
            "debate_size": scores.size,
            "is_debate_separate": not debater.classifier.has_weights_of(request.classifier),
            "debate_rows": [
                (words, percent(scores[name]), percent(scores.controls.get(name)))
                for name, words in _ROWS.items()
                if name in scores
            ],
        }

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        labels = [None if label < 0 else label for label in self._labels[rows].tolist()]
        debates = (
            explain_image(self._debater, item, None, self.request.seed, True, label=label)
            for item, label in zip(items, labels, strict=True)
        )
        return [{"debate": _debate(debate, self.payload["examples"])} for debate in debates]


def _about_the_debate(scores: Evaluation) -> list[str]:
    """These are about the debate as a tool, and are no reason to doubt the model."""
    return [note for note in scores.notes if note.startswith((BY_ROUND, NO_WARNING, FITTED_ON))]


def _debate(debate: Debate, examples: dict[int, list[str]]) -> dict[str, Any]:
    steps = display.steps(debate)
    for argument in (step.argument for step in steps if step.argument.feature not in examples):
        if argument.examples:
            examples[argument.feature] = [picture_uri(crop) for crop in argument.examples]
    return {
        "question": display.headline(debate),
        "claims": display.claims(debate),
        "sides": [debate.class_name, debate.rival_name],
        "isContested": debate.contested,
        "reason": display.reason(debate),
        "start": round(debate.head_start, 3),
        "balance": f"{display.balance(debate)} {display.key(debate)}",
        "doubt": None if debate.trusted else debate.notes[0],
        "arguments": [
            {
                "title": step.title,
                "push": round(step.push, 3),
                "total": round(step.total, 3),
                "feature": step.argument.feature if step.argument.examples else None,
                "code": step.argument.code,
                "confirmed": step.argument.confirmed,
                "test": step.test,
                "remark": step.remark,
                "crop": picture_uri(step.argument.crop, _CROP_SIDE),
                "map": map_uri(step.argument.map, 48),
            }
            for step in steps
        ],
    }
