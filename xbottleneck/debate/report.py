"""A debate's section of a report."""

from typing import Any, cast

from PIL import Image

from xbottleneck.base.text import percent, signed
from xbottleneck.debate import metrics
from xbottleneck.debate.drawing import verdict_map
from xbottleneck.debate.explain import DebateExplainer
from xbottleneck.debate.network import DebateNetwork
from xbottleneck.debate.results import Debate, transcript_of
from xbottleneck.debate.rules import ROLES
from xbottleneck.debate.transcript import faithfulness_notes
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.section import ReportRequest, Section, picture_uri

_MOST_MEASURED, _CROP_SIDE, _MAP_SIDE = 1000, 128, 320
# Notes that start like this are about the debate itself, and are no reason to doubt the model.
_OWN_NOTES = (metrics.BY_ROUND, metrics.NO_WARNING, metrics.FITTED_ON)
_ROWS = {
    "faithfulness": "The arguments alone give the model's prediction",
    "completeness": "The arguments alone give the true class",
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
        judge, self._labels = debater.surrogate, metrics.class_labels(debater, request.data)
        self.payload = {"examples": {}, "precedents": {}, "debateAudit": judge.shortcuts.audit}
        self.overview = {
            "is_debate_separate": not debater.classifier.has_weights_of(request.classifier),
            "debate_notes": faithfulness_notes(debater.validation),
        }
        # A judge that measures its weights was checked when it was fitted, and is slow to check.
        names = ["accuracy"] if judge.is_measured else None
        is_labelled = (self._labels[request.data.rows(request.split)] >= 0).any()
        if names is None or (debater is request.model and is_labelled):
            scores = self.measure(debater, _MOST_MEASURED, names)
            self.overview |= {} if names else _statistics(scores)
            if debater is request.model:
                self.show_accuracy(scores)
        self.warnings = [note for note in self.warnings if not note.startswith(_OWN_NOTES)]
        self.warnings += metrics.validation_warnings(debater.validation) + judge.caveats()
        self.warnings = list(dict.fromkeys(self.warnings))

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        labels = [None if label < 0 else label for label in self._labels[rows].tolist()]
        debates = map(self._explainer.one, items, labels)
        return [{"debate": self._case(debate)} for debate in debates]

    def _case(self, debate: Debate) -> dict[str, Any]:
        """Each example and each precedent is stored once, whichever images show it."""
        words, judge = transcript_of(debate), self._explainer.debater.surrogate
        examples, precedents = self.payload["examples"], self.payload["precedents"]
        for argument in (step.argument for step in words.steps):
            if (key := judge.example_key(argument.feature)) not in examples and argument.examples:
                examples[key] = [picture_uri(crop) for crop in argument.examples]
        cited = [one for one in debate.precedents if one.image is not None]
        for one in cited:
            precedents[one.row] = precedents.get(one.row) or picture_uri(
                cast(Image.Image, one.image)
            )
        picture, labels = verdict_map(words, debate.image)
        return {
            "claims": words.claims(),
            "sides": [debate.class_name, debate.rival_name],
            "isContested": debate.contested or (debate.doubt or 0) > 0.5,
            "reason": words.reason(),
            "warning": words.warning(),
            "map": picture_uri(picture, _MAP_SIDE),
            "labels": labels,
            "precedents": [[one.row for one in cited if one.player == role] for role in ROLES],
            "start": round(debate.head_start, 3),
            "balance": f"{words.balance()} {words.legend()}",
            "doubt": None if debate.trusted else debate.notes[0],
            "arguments": [
                {
                    "title": step.argument.title,
                    "push": round(step.push, 3),
                    "total": round(step.total, 3),
                    "feature": judge.example_key(step.argument.feature)
                    if step.argument.examples
                    else None,
                    "code": step.argument.code,
                    "pattern": judge.pattern_of(step.argument.code),
                    "confirmed": step.argument.confirmed,
                    "test": step.test,
                    "remark": step.remark,
                    "crop": picture_uri(step.argument.crop, _CROP_SIDE),
                }
                for step in words.steps
            ],
        }


def _statistics(scores: Evaluation) -> dict[str, Any]:
    return {
        "debate_notes": [note for note in scores.notes if note.startswith(_OWN_NOTES)],
        "sway": [signed(one["sway"]) for one in (scores, scores.controls)],
        "debate_size": scores.size,
        "debate_rows": [
            (words, percent(scores[name]), percent(scores.controls.get(name)))
            for name, words in _ROWS.items()
            if name in scores
        ],
    }
