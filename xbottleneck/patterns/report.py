"""An audit's part of a report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from xbottleneck.data.inputs import as_batch
from xbottleneck.evaluation.section import AccuracySection, ReportRequest, picture_uri
from xbottleneck.patterns import display
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.results import Pattern
from xbottleneck.patterns.search import shares_of

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

# The file of marks that the page writes, and `Audit` reads.
MARKS_FORMAT, MARKS_VERSION = "xbottleneck-patterns", 1
# These keep the page small. A suspect is always shown, with all of its crops.
_MOST_PATTERNS, _CROPS, _CROP_SIDE = 400, 4, 104
_POINTED_OUT, _MOST_MEASURED = 3, 2000


class AuditSection(AccuracySection):
    package, priority = __package__, 3

    def __init__(self, request: ReportRequest, audit: Audit) -> None:
        super().__init__(request, audit.network, _MOST_MEASURED)
        self._audit = audit
        self.warnings += audit.notes
        self._reader = CellReader(audit.classifier, request.data.inputs, 0, audit.dictionary.mean)
        suspects, confusions = audit.suspects, audit.confusions
        ranked = [(rank, p) for own in audit.by_class.values() for rank, p in enumerate(own)]
        largest = [pattern for _, pattern in sorted(ranked, key=lambda pair: pair[0])]
        behind = [pair.behind for pair in confusions if pair.behind]
        shown = list(dict.fromkeys(suspects + behind + largest))[:_MOST_PATTERNS]
        self.pointers = [
            (
                f"{p.class_name} may rest on a shortcut: {p.title}, {p.share:.0%} of its evidence.",
                f"#pattern-{p.id}",
            )
            for p in suspects[:_POINTED_OUT]
        ] + [(display.confusion(pair), "#confusions") for pair in confusions[:1]]
        if audit.is_of(request.data):
            each = [audit.images_with(pattern)[:4] for pattern in suspects]
            self.wanted = [[row for rows in zip(*each, strict=False) for row in rows]]
            self.wanted.append([row for pair in confusions for row in pair.rows[:3]])
        self.overview |= {
            "audit_remarks": display.remarks(audit),
            "suspect_count": len(suspects),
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
