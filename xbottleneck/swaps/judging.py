"""The statistical test that turns the flips of a swap test into a finding.

There are two bounds. A model relies on a cue if the extra flips are significantly over the
threshold. It shows no sign of that if they are significantly under twice the threshold. With enough
images, one of the two always holds.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from xbottleneck.base.statistics import Estimate, Paired, effective_size, ratio, share_bounds
from xbottleneck.swaps.findings import FRAGILE, NO_SIGN, RELIES, UNCLEAR, Finding

# A model relies on a cue if its flip rate exceeds the control's by significantly more than this.
THRESHOLD = 0.1
# This bounds two errors. One is that an audit finds any shortcut when no cue is over the threshold.
# The other is that a test shows no sign when its cue is at twice the threshold or more.
ERROR_RATE = 0.05
# The normal quantile for 80% power, in standard errors.
_POWER_QUANTILE = 0.84
# The multiples of the sample size that are tried for `Finding.shortfall`.
_FACTORS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class Rule(NamedTuple):
    """The threshold, and the rates of false alarms and of false passes allowed at one look."""

    threshold: float
    accusing: float
    passing: float

    def accuses(self, extra: Paired) -> bool:
        return extra.bounds(self.accusing)[0] > self.threshold

    def passes(self, extra: Paired) -> bool:
        return extra.bounds(self.passing)[1] < 2 * self.threshold


def judge(
    cue: str,
    class_name: str | None,
    flips: Tensor,
    control_flips: Tensor,
    moves: tuple[Tensor, Tensor] | None,
    units: Sequence[Tensor],
    has_fixed_donors: bool,
    rule: Rule,
) -> Finding:
    """The finding for the swaps that have been made so far.

    Args:
        moves: `Outcomes.moves` and `Outcomes.gaps`, or None for a cue with no donor.
        units: The patient, or else the row, of each host, donor and control in the whole test.
        has_fixed_donors: Whether the donors are themselves under test, as a pattern's regions
            are. A pass then need not generalise to other donors, but a shortcut must.
    """
    count = len(flips)
    hosts, donors, controls = (one[:count] for one in units)
    extra = Paired.of(flips, control_flips, hosts, donors, controls)
    cleared = Paired.of(flips, control_flips, hosts, controls) if has_fixed_donors else extra

    def verdict(factor: float = 1) -> str:
        if rule.accuses(extra._replace(size=factor * extra.size)):
            return FRAGILE if moves is None else RELIES
        return NO_SIGN if rule.passes(cleared._replace(size=factor * cleared.size)) else UNCLEAR

    shortfall = None
    if (answer := verdict()) == UNCLEAR:
        shortfall = next((one for one in _FACTORS if verdict(one) != UNCLEAR), None)
    most = min(len(one.unique()) for one in units[:2])
    return Finding(
        cue,
        class_name,
        answer,
        _rate(flips, hosts, donors),
        None if moves is None else _rate(control_flips, hosts, controls),
        Estimate(extra.gained - extra.lost, extra.bounds()[0], cleared.bounds()[1], count),
        None if moves is None else ratio(*moves, hosts, donors),
        count,
        _visible(rule, most, float(control_flips.double().mean())),
        shortfall=shortfall,
        lost_flips=extra.lost,
    )


def _rate(hits: Tensor, *units: Tensor) -> Estimate:
    share = float(hits.double().mean())
    return Estimate(share, *share_bounds(share, effective_size(hits, *units)), len(hits))


def _visible(rule: Rule, size: int, control: float) -> float:
    """The smallest rate of extra flips that is detected with 80% power, using every host."""

    def is_seen(points: int) -> bool:
        # At worst, the control flips other images than the cue flips.
        effect = points / 100
        lost = min(control, (1 - effect) / 2)
        usual = effect - _POWER_QUANTILE * math.sqrt((effect + 2 * lost - effect**2) / size)
        return rule.accuses(Paired(max(usual + lost, 0), lost, size))

    return bisect.bisect(range(100), False, key=is_seen) / 100
