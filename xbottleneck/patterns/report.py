"""An audit's part of a report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from xbottleneck.cues import display as cues
from xbottleneck.cues.findings import NO_SIGN, Finding
from xbottleneck.data.inputs import as_batch, picture_of
from xbottleneck.evaluation.section import AccuracySection, ReportRequest, picture_uri
from xbottleneck.patterns import display
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.results import Pattern, by_rank
from xbottleneck.patterns.search import shares_of

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

# The file of marks that the page writes, and `Audit` reads.
MARKS_FORMAT, MARKS_VERSION = "xbottleneck-patterns", 1
# These keep the page small. A suspect is always shown, with all of its crops.
_MOST_PATTERNS, _CROPS, _CROP_SIDE = 400, 4, 104
_POINTED_OUT, _MOST_MEASURED = 3, 2000
_MOST_FINDINGS, _MOST_IN_THE_TABLE, _MOST_MISTAKES = 8, 200, 8


class AuditSection(AccuracySection):
    package, priority = __package__, 3

    def __init__(self, request: ReportRequest, audit: Audit) -> None:
        super().__init__(request, audit.network, _MOST_MEASURED)
        self._audit = audit
        self.warnings += audit.notes
        self._reader = CellReader(audit.classifier, request.data.inputs, 0, audit.dictionary.mean)
        suspects, confusions = audit.suspects, audit.confusions
        largest = by_rank(audit.patterns)
        behind = [pair.behind for pair in confusions if pair.behind]
        shown = list(dict.fromkeys(suspects + behind + largest))[:_MOST_PATTERNS]
        findings, worst = cues.worth_showing(audit.findings), audit.groups.worst
        firsts = cues.one_of_each_first([f for f in audit.shortcuts if not f.pattern])[
            :_POINTED_OUT
        ]
        self.pointers = [(one.sentence, "#findings") for one in firsts]
        self.pointers += [
            (f"{p.title} is suspect: {p.suspect}.", f"#pattern-{p.id}") for p in suspects[:1]
        ]
        concepts = display.unsound_concepts(audit)
        self.pointers += [(concepts[0], "#findings")] if audit.follows else []
        self.pointers += [(line, "#findings") for line in display.weak_group(audit)]
        self.pointers += [(display.confusion(pair), "#confusions") for pair in confusions[:1]]
        self.warnings += audit.results.untested + audit.data.summary()
        mistakes = []
        if audit.is_of(request.data):
            each = [audit.images_with(pattern)[:4] for pattern in suspects]
            self.wanted = [[row for rows in zip(*each, strict=False) for row in rows]]
            self.wanted.append([row for pair in confusions for row in pair.rows[:3]])
            rows, inputs = worst.mistakes[:_MOST_MISTAKES] if worst else [], request.data.inputs
            mistakes = [picture_uri(picture_of(audit.backbone, inputs[row]), 160) for row in rows]
        pictured = cues.one_of_each_first([one for one in findings if one.verdict != NO_SIGN])
        self.overview |= {
            "audit_remarks": display.remarks(audit),
            "suspect_count": len(suspects),
            "audit_verdict": cues.verdict(audit.findings),
            "concept_verdict": concepts,
            "shortcut_cues": cues.cue_names(audit.shortcuts),
            "is_tested": any(one.has_control for one in audit.findings),
            "findings": [(one, _swaps(one)) for one in pictured[:_MOST_FINDINGS]],
            "finding_rows": cues.finding_rows(findings[:_MOST_IN_THE_TABLE]),
            "finding_key": f"{cues.KEY} {cues.OVERLAP}",
            "picture_key": cues.PICTURE_KEY,
            "untested": audit.results.untested,
            "subject_masks": list(map(picture_uri, audit.results.masks)),
            "worst_group": worst,
            "group_rows": audit.groups.table(),
            "group_mistakes": mistakes,
            "data_summary": audit.data.summary(),
            "confusions": [(display.confusion(pair), pair.behind) for pair in confusions],
            "patterns_left_out": len(audit.patterns) - len(shown),
        }
        self.payload = {
            "audit": {"format": MARKS_FORMAT, "version": MARKS_VERSION, "audit": audit.identity},
            "patterns": list(map(_pattern, sorted(shown, key=lambda pattern: -pattern.share))),
            "suspects": [pattern.id for pattern in suspects],
        }

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        """The patterns of each image's own answer that it has."""
        audit, cases = self._audit, []
        cells, scores = self._reader.read(torch.tensor(rows), as_batch(items, audit.backbone))
        for at, class_index in enumerate(scores.argmax(1).tolist()):
            ids, weights = shares_of(cells.only(slice(at, at + 1)), audit.dictionary, class_index)
            amounts = zip(ids.tolist(), weights[0].sum(0), strict=True)
            has = [i for i, own in amounts if own >= 0.9 * audit.record.with_pattern(i)[1].min()]
            cases.append({"patterns": has})
        return cases


def _swaps(finding: Finding) -> list[list[tuple[str, str, str]]]:
    """For each picture of each swap: its caption, its address, and the model's answer."""
    return [
        [
            (caption, picture_uri(one.image), repr(one))
            for caption, one in cues.captioned(finding, swap)
        ]
        for swap in finding.examples[:2]
    ]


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
