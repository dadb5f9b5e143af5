"""Only for loading: the judge of pattern debates that were saved before there were regions.

Every place joins its nearest pattern, however dissimilar, and carries an equal share of the head's
bias. This reproduces the verdicts from that time. An argument keeps its pattern's name only if most
of its weight lies on places that match the pattern.
"""

from typing import Any

from torch import Tensor

from xbottleneck.debate.judge import Hand, Judge
from xbottleneck.debate.pattern_judge import PatternJudge
from xbottleneck.models.evidence import Evidence


class NearestJudge(PatternJudge):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        del self.subject, self.chance_cosine

    def config(self) -> dict[str, Any]:
        return super().config() | {"shortcuts": None}

    agrees = Judge.agrees

    def _share(
        self,
        found: Evidence,
        logits: Tensor,
        sides: Tensor,
        unit_features: Tensor,
        terms: Tensor,
        grid: tuple[int, int],
    ) -> Hand:
        if found.gradient is not None:
            terms = terms - self.usual[sides].diff() / terms.shape[1]
        nearest, _, is_near = self._likeness(sides, unit_features)
        hand = self._hand(sides, nearest, terms, grid)
        matched = (hand.maps.flatten(2) * is_near.repeat_interleave(self.kinds, 1)).sum(2)
        return hand._replace(peaks=hand.peaks.where(2 * matched >= hand.amounts, -1))
