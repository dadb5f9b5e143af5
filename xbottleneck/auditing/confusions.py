"""The classes that a model confuses, and the patterns that tell them apart."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xbottleneck.auditing.results import ConfusedPair, Contrast, Reason
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote
from xbottleneck.data.inputs import Inputs
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.pattern import Pattern
from xbottleneck.patterns.search import shares_of

if TYPE_CHECKING:
    from xbottleneck.auditing.audit import Audit

_MOST_CONFUSIONS = 5


def confusions(audit: Audit) -> list[ConfusedPair]:
    record, rows = audit.record, audit.record.mistakes()
    if not len(rows):
        return []
    found: list[ConfusedPair] = []
    pairs = torch.stack([record.labels[rows], record.decisions[rows]], 1)
    distinct, counts = pairs.unique(dim=0, return_counts=True)
    for pair in distinct[counts.argsort(descending=True, stable=True)]:
        (true, given), own = pair.tolist(), rows[(pairs == pair).all(1)]
        if len(found) == _MOST_CONFUSIONS:
            break
        if audit[true] or audit[given]:
            names, behind = (audit.classes[true], audit.classes[given]), _behind(audit, given, own)
            rate = len(own) / int((record.labels[record.rows] == true).sum())
            found.append(ConfusedPair(*names, len(own), rate, own.tolist(), behind))
    return found


def _behind(audit: Audit, class_index: int, rows: Tensor) -> Pattern | None:
    def amount(pattern: Pattern) -> float:
        rows_with_pattern, amounts = audit.record.with_pattern(pattern.id)
        return float(amounts[torch.isin(rows_with_pattern, rows)].sum())

    best = max(audit[class_index], key=amount, default=None)
    return best if best and amount(best) else None


def contrast(audit: Audit, inputs: Inputs, first: int, second: int, images: int = 24) -> Contrast:
    """From so many ``images`` of each class, and as many of its mistakes."""
    names, record = (audit.classes[first], audit.classes[second]), audit.record
    if audit.task.many_labels or first == second:
        raise UsageError("A contrast needs two different classes that exclude each other.")
    if not (audit[first] or audit[second]):
        raise UsageError(f"Neither {quote(names[0])} nor {quote(names[1])} was audited.")
    reader = CellReader(audit.classifier, inputs, images, audit.dictionary.mean)

    def reasons(rows: Tensor, target: int, rival: int) -> list[Reason]:
        rows = sample(rows[torch.isin(rows, inputs.available())], images, 0)
        if not len(rows):
            return []
        ids, weights = shares_of(reader.read_all(rows, target, rival), audit.dictionary, target)
        means = weights.sum(1).mean(0) / (1 + audit.classifier.has_one_logit)
        found = [Reason(audit.patterns[at], float(w)) for at, w in zip(ids, means, strict=True)]
        return sorted((one for one in found if one.weight > 0), key=lambda one: -one.weight)

    result = Contrast(names, {}, {}, {})
    for name, own, other in ((names[0], first, second), (names[1], second, first)):
        rows = record.rows[record.classes[record.rows] == own]
        wrong = rows[record.decisions[rows] == other]
        result.telling[name] = reasons(rows[record.decisions[rows] == own], own, other)
        result.mistakes[name], result.behind[name] = wrong.tolist(), reasons(wrong, other, own)
    return result
