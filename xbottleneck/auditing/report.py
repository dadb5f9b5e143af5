"""An audit's part of a report."""

from typing import Any

import pandas as pd
import torch

from xbottleneck.auditing import display, marks
from xbottleneck.auditing.contents import AuditContents
from xbottleneck.auditing.verdict import CANNOT_TELL, PASS, SHORTCUT
from xbottleneck.base.statistics import rate
from xbottleneck.base.text import joined, percent, printable
from xbottleneck.confounds.groups import Answers, Groups
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import picture_of
from xbottleneck.evaluation.classifier import RecordedClassifier
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.section import (
    AccuracySection,
    Advice,
    Headline,
    Level,
    ReportRequest,
    picture_uri,
)
from xbottleneck.models.task import UNKNOWN_CLASS
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.pattern import Pattern, by_rank
from xbottleneck.patterns.search import shares_of
from xbottleneck.repair.judging import one_source
from xbottleneck.swaps import display as cues
from xbottleneck.swaps.findings import NO_SIGN, UNCLEAR, Finding, causes_of

# These keep the page small. A suspect is always shown, with all of its crops.
_MOST_PATTERNS, _CROPS, _CROP_SIDE, _PHOTO_SIDE = 400, 4, 104, 160
_MOST_MEASURED, _MOST_FINDINGS, _MOST_IN_THE_TABLE = 2000, 12, 200
_MOST_PHOTOS, _MOST_COPIES, _TELLING = 8, 4, 2


class AuditSection(AccuracySection):
    package, priority = __package__, 3

    def __init__(self, request: ReportRequest, audit: AuditContents) -> None:
        self._audit, self._has_images = audit, audit.is_of(request.data)
        super().__init__(request, audit.network, _MOST_MEASURED)
        self._reader = CellReader(audit.classifier, request.data.inputs, 0, audit.dictionary.mean)
        self.is_test = any(one.has_control for one in audit.findings)
        self.ruling = _ruling(audit)
        self.advice += [self.ruling, *_advice(audit)]
        self.warnings += audit.notes
        suspects, findings = audit.suspects, cues.worth_showing(audit.findings)
        if self._has_images:
            each = [audit.images_with(pattern)[:4] for pattern in suspects]
            self.wanted = [[row for rows in zip(*each, strict=False) for row in rows]]
            self.wanted.append([row for pair in audit.confusions for row in pair.rows[:3]])
            self._lead_with_held_out()
        pairs = self._confused_pairs()
        telling = [one for pair in pairs for side in pair for one in side["patterns"]]
        shown = list(dict.fromkeys(suspects + telling + by_rank(audit.patterns)))[:_MOST_PATTERNS]
        pictured = cues.one_of_each_first([one for one in findings if one.verdict != NO_SIGN])
        tests = [one for one in findings if one.has_control and not one.allowed]
        proofs = audit.ruling.shortcuts
        # Every shortcut can be marked, however many there are.
        listed = findings[: max(_MOST_IN_THE_TABLE, len(audit.shortcuts + audit.questions))]
        self.overview |= {
            "audit": audit,
            "audit_remarks": display.remarks(audit),
            "audit_verdict": display.verdict(audit),
            "doubts": audit.ruling.doubts if audit.verdict == CANNOT_TELL else [],
            "concept_verdict": display.unsound_concepts(audit),
            "proof": next(iter(proofs or audit.questions or sorted(tests, key=_doubt)), None),
            "findings": pictured[:_MOST_FINDINGS],
            "listed": listed,
            "finding_rows": cues.finding_rows(listed),
            "finding_key": cues.KEY,
            "verdict_words": cues.verdict_words,
            "meanings": cues.MEANINGS,
            "carriers": self._carriers(),
            "copies": self._copies(),
            "worst": self._worst(),
            "confused_pairs": pairs,
            "commands": request.commands,
            "patterns_left_out": len(audit.patterns) - len(shown),
        }
        self.payload = {
            "audit": {"format": marks.FORMAT, "version": marks.VERSION, "audit": audit.identity},
            "patterns": list(map(_pattern, sorted(shown, key=lambda pattern: -pattern.share))),
            "fine": audit.results.fine,
            "suspects": [pattern.id for pattern in suspects],
            "shortcuts": [
                one.pattern.id if one.pattern else [one.cue, one.class_name]
                for one in audit.shortcuts + audit.questions
            ],
        }

    def measure(self, model: Any, most: int | None = None, metrics: Any = None) -> Evaluation:
        record, rows = self._audit.record, self.request.data.rows(self.request.split)
        if self._has_images and torch.isin(rows, record.rows).all():
            model = RecordedClassifier(model, record.decisions)
        return super().measure(model, most, metrics)

    def _lead_with_held_out(self) -> None:
        """Show the held-out accuracy first, since the audit includes the training split."""
        record, figures = self._audit.record, self.overview.get("figures")
        rows = record.held_out
        is_known = record.labels[rows] != UNKNOWN_CLASS
        if figures and is_known.any() and self.request.split == "all":
            is_right, units = record.decisions[rows] == record.labels[rows], self.request.data.units
            right = rate(is_right, is_known, units[rows])
            remark = f"95% CI {right.span}."
            images = f"Measured on {len(rows):,} held-out images."
            # Leaving out only what is known to have been trained on would flatter it as much.
            rest = figures[1:] if self._audit.image_history.is_mixed else figures
            self.overview["figures"] = [
                Headline(percent(right), figures[0].title, remark, images),
                *rest,
            ]

    def _photos(self, rows: list[int]) -> list[str]:
        inputs, backbone = self.request.data.inputs, self._audit.backbone
        shown = rows[:_MOST_PHOTOS] if self._has_images else []
        return [picture_uri(picture_of(backbone, inputs[row]), _PHOTO_SIDE) for row in shown]

    def _carriers(self) -> dict[Finding, list[str]]:
        return {one: self._photos(one.rows) for one in self._audit.shortcuts if one.rows}

    def _copies(self) -> list[list[tuple[str, str, str | None]]]:
        """Some duplicates that are in two splits or have two labels, with each split and label."""
        faulty = [one for one in self._audit.data.copies if one.is_leak or one.is_conflict]
        groups = []
        for one in faulty[:_MOST_COPIES] if self._has_images else []:
            kinds = dict(zip(zip(one.splits, one.labels, strict=True), one.rows, strict=True))
            photos = self._photos(list(kinds.values())[:2])
            groups.append([(uri, *kind) for uri, kind in zip(photos, kinds, strict=False)])
        return groups

    def _worst(self) -> dict[str, Any] | None:
        """The worst group and its mistakes. Without groups, it is the worst class."""
        audit, record = self._audit, self._audit.record
        if (group := audit.groups.worst) is None:
            whole = {"": pd.Categorical([""] * len(record.labels))}
            rows = torch.arange(len(record.labels))
            units = self.request.data.units if self._has_images else rows
            answers = Answers(record.labels, record.decisions, units, audit.classes)
            group = Groups.of(whole, answers, record.rows, record.held_out).worst
        if group is None or not group.mistakes:
            return None
        captions = (
            "missed" if audit.task.many_labels else f"predicted as {audit.classes[decision]}"
            for decision in record.decisions[group.mistakes]
        )
        photos = zip(self._photos(group.mistakes), captions, strict=False)
        return {"group": group, "photos": list(photos)}

    def _confused_pairs(self) -> list[list[dict[str, Any]]]:
        """For both classes of each confused pair, the distinguishing patterns and the mistakes."""
        audit, pairs = self._audit, {}
        for pair in audit.confusions if self._has_images and audit.patterns else []:
            if frozenset(pair[:2]) not in pairs:
                first, second = map(audit.classes.index, pair[:2])
                found = audit.contrast_in(self.request.data.inputs, first, second, _MOST_PHOTOS)
                pairs[frozenset(pair[:2])] = [
                    {
                        "name": name,
                        "other": other,
                        "patterns": [one.pattern for one in found.telling[name][:_TELLING]],
                        "mistakes": len(found.mistakes[name]),
                        "photos": self._photos(found.mistakes[name][:_CROPS]),
                    }
                    for name, other in (found.classes, found.classes[::-1])
                ]
        return list(pairs.values())

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        """For each image, the patterns of its predicted class that it has."""
        audit, cases = self._audit, []
        if not audit.patterns:
            return super().cases(rows, items)
        cells, scores = self._reader.read(torch.tensor(rows), as_batch(items, audit.backbone))
        for at, class_index in enumerate(scores.argmax(1).tolist()):
            ids, weights = shares_of(cells.only(slice(at, at + 1)), audit.dictionary, class_index)
            amounts = zip(ids.tolist(), weights[0].sum(0), strict=True)
            has = [i for i, own in amounts if own >= 0.9 * audit.record.with_pattern(i)[1].min()]
            cases.append({"patterns": has})
        return cases


def _doubt(finding: Finding) -> tuple[bool, bool, float]:
    """A sort key that puts unclear tests first, and whole cues before patterns."""
    return finding.verdict != UNCLEAR, finding.pattern is not None, -finding.extra_flips


def _ruling(audit: AuditContents) -> Advice:
    answer, shortcuts, doubts, _ = audit.ruling
    if answer == SHORTCUT:
        causes = causes_of(shortcuts, audit.questions)
        what = cues.cause_names(causes)
        # The page pictures the first shortcut, since an unmarked spot is only a question.
        if all(one.is_question for one in causes):
            what += f" in {cues.cause_names(shortcuts[:1])}"
        reason = f"it relies on {what}, which is a spurious correlation (shortcut)"
        return Advice(Level.STOP, reason, "#findings")
    if answer == PASS:
        is_alone = audit.results.older is None
        reason = "no shortcut was found" if is_alone else "no shortcut is new or larger"
        return Advice(Level.PASS, reason, "#findings")
    return Advice(Level.UNKNOWN, doubts[0].reason, "#findings")


def _advice(audit: AuditContents) -> list[Advice]:
    weak = audit.results.weak_groups
    advice = [Advice(Level.CARE, f"it does poorly on {group}", "#worst") for group in weak[:1]]
    if audit.suspects and not audit.findings:
        reason = "some of the patterns that it relies on may be shortcuts"
        advice.append(Advice(Level.STOP, reason, "#patterns"))
    if reason := one_source(audit.data):
        advice.append(Advice(Level.CARE, reason, "#data"))
    if audit.follows:
        named = printable(joined(list(audit.follows)[:3])) + " and more" * (len(audit.follows) > 3)
        advice.append(
            Advice(Level.CARE, f"it predicts {named} from an irrelevant cue", "#findings")
        )
    if leaks := sum(len(one.rows) for one in audit.data.copies if one.is_leak):
        # A few copies cannot move a score by a point.
        level = Level.CARE if leaks > 0.01 * len(audit.record.labels) else Level.NOTE
        reason = f"{leaks:,} images have a copy in another split, which inflates the scores"
        advice.append(Advice(level, reason, "#data"))
    for pair in audit.confusions[:1]:
        reason = f"its most common mistake is {pair.true_class} predicted as {pair.predicted_class}"
        advice.append(Advice(Level.NOTE, reason, "#confusions"))
    return advice


def _pattern(pattern: Pattern) -> dict[str, Any]:
    examples = pattern.examples if pattern.suspect else pattern.examples[:_CROPS]
    return {
        "id": pattern.id,
        "className": pattern.class_name,
        "title": pattern.title,
        "facts": display.facts(pattern),
        "suspect": pattern.suspect,
        "crops": [picture_uri(example.image, _CROP_SIDE) for example in examples],
    }
