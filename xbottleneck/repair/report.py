"""A repair's part of a report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xbottleneck.evaluation.section import AccuracySection, Advice, Level, ReportRequest
from xbottleneck.repair.verdict import CANNOT_TELL, MENDED, NO_BETTER, PARTLY

if TYPE_CHECKING:
    from xbottleneck.repair.model import Repaired

_MOST_MEASURED, _MOST_PICTURED = 600, 4
_ADVICE = {
    PARTLY: Advice(Level.CARE, "the repair worked only in part"),
    CANNOT_TELL: Advice(Level.UNKNOWN, "real images do not confirm that the repair worked"),
    NO_BETTER: Advice(Level.STOP, "the repair did not help"),
}


class RepairSection(AccuracySection):
    package, priority = __package__, 4
    # A repair tests only the classes that it changed.
    unaudited = "the new model still needs an audit of its own"

    def __init__(self, request: ReportRequest, repaired: Repaired) -> None:
        super().__init__(request, repaired, _MOST_MEASURED)
        if repaired.verdict == MENDED:
            self.unaudited = f"the repair worked, but {self.unaudited}"
        elif repaired.changes:
            self.advice.append(_ADVICE[repaired.verdict])
        else:
            self.advice.append(Advice(Level.UNKNOWN, "the repair had nothing to remove"))
        pictured = [one for one in repaired.retests if one.before.examples]
        pictured.sort(key=lambda one: -one.before.extra_flips)
        self.overview |= {"repaired": repaired, "retests": pictured[:_MOST_PICTURED]}
        self.overview["recheck"] = request.commands["recheck"].plain
