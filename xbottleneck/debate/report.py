"""A debate's section of a report."""

from typing import Any

from xbottleneck.base.text import percent, signed
from xbottleneck.debate import metrics
from xbottleneck.debate.explain import DebateExplainer
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.debate.results import Debate, transcript_of
from xbottleneck.evaluation.section import ReportRequest, Section, map_uri, picture_uri

_MOST_MEASURED, _CROP_SIDE = 1000, 128
# Notes that start like this are about the debate itself, and are no reason to doubt the model.
_OWN_NOTES = (metrics.BY_ROUND, metrics.NO_WARNING, metrics.FITTED_ON)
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
        self._explainer = DebateExplainer(debater, seed=request.seed)
        scores = self.measure(debater, _MOST_MEASURED)
        self.warnings = [note for note in self.warnings if not note.startswith(_OWN_NOTES)]
        self.warnings += metrics.validation_warnings(debater.validation)
        if debater is request.model:
            self.show_accuracy(scores)
        self.payload = {"examples": {}, "debateAudit": debater.surrogate.shortcuts.audit}
        self._labels = metrics.class_labels(debater, request.data)
        self.overview = {
            "debate_notes": [note for note in scores.notes if note.startswith(_OWN_NOTES)],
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
        debates = map(self._explainer.one, items, labels)
        return [{"debate": _debate(debate, self.payload["examples"])} for debate in debates]


def _debate(debate: Debate, examples: dict[int, list[str]]) -> dict[str, Any]:
    words = transcript_of(debate)
    for argument in (step.argument for step in words.steps):
        if argument.feature not in examples and argument.examples:
            examples[argument.feature] = [picture_uri(crop) for crop in argument.examples]
    return {
        "question": words.question(),
        "claims": words.claims(),
        "sides": [debate.class_name, debate.rival_name],
        "isContested": debate.contested,
        "reason": words.reason(),
        "start": round(debate.head_start, 3),
        "balance": f"{words.balance()} {words.legend()}",
        "doubt": None if debate.trusted else debate.notes[0],
        "arguments": [
            {
                "title": step.argument.title,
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
            for step in words.steps
        ],
    }
