"""The patterns that tell two classes apart, and those behind the mistakes between them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import quote
from xbottleneck.base.seeding import sample
from xbottleneck.patterns.album import ImageSource
from xbottleneck.patterns.findings import shares_of
from xbottleneck.patterns.places import CellReader
from xbottleneck.patterns.results import Contrast, Reason

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

_IMAGES = 24


def contrast(audit: Audit, image_source: ImageSource, first: int, second: int) -> Contrast:
    names, record = (audit.classes[first], audit.classes[second]), audit.record
    if audit.many_labels or first == second:
        raise UsageError("A contrast needs two different classes that exclude each other.")
    if not (audit[first] or audit[second]):
        raise UsageError(f"Neither {quote(names[0])} nor {quote(names[1])} was audited.")
    reader = CellReader(audit.classifier, image_source.inputs, _IMAGES, audit.dictionary.mean)

    def reasons(rows: Tensor, target: int, rival: int) -> list[Reason]:
        rows = sample(rows[torch.isin(rows, image_source.inputs.available())], _IMAGES, 0)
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
