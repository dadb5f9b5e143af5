"""From the flips of a swap test to its finding.

There are two bounds. A model relies on a cue if the extra flips are significantly over the
threshold, and shows no sign of it if they are significantly under twice the threshold. With enough
images one of the two always holds.
"""

import bisect
import math
from typing import NamedTuple

from torch import Tensor

from xbottleneck.base.statistics import Estimate, Paired, effective_size, ratio, share_bounds
from xbottleneck.swaps.findings import FRAGILE, NO_SIGN, RELIES, UNCLEAR, Finding

# A cue counts if it flips significantly over this share of images more than its control does.
THRESHOLD = 0.1
# The most chance that an audit finds any shortcut, when no cue is over the threshold; and that a
# test shows no sign, when its cue is at twice the threshold or more.
ERROR_RATE = 0.05
# In standard errors: four samples in five show an effect that is at most this far under the truth.
_USUAL_SHORTFALL = 0.84
_FACTORS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class Units(NamedTuple):
    """For each swap that a test may make: the patient, or else the row, of its three images.

    Attributes:
        has_fixed_donors: Whether the donors are the very thing that is tested, as a pattern's
            regions are. They then need no others to be cleared, though they do to be accused.
    """

    hosts: Tensor
    donors: Tensor
    controls: Tensor
    has_fixed_donors: bool = False


class Rule(NamedTuple):
    """A threshold, and the chance of a false accusation and of a false pass that one look takes."""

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
    units: Units,
    rule: Rule,
) -> Finding:
    """``moves`` are the `Outcomes.moves` and `gaps`, or None for a change that has no donor."""
    count = len(flips)
    hosts, donors, controls = (one[:count] for one in units[:3])
    extra = cleared = Paired.of(flips, control_flips, hosts, donors, controls)
    if units.has_fixed_donors:
        cleared = Paired.of(flips, control_flips, hosts, controls)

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
    )


def _rate(hits: Tensor, *units: Tensor) -> Estimate:
    share = float(hits.double().mean())
    return Estimate(share, *share_bounds(share, effective_size(hits, *units)), len(hits))


def _visible(rule: Rule, size: int, control: float) -> float:
    """The least extra flips that are accused four times in five, if all hosts are used."""

    def is_seen(points: int) -> bool:
        # At worst, the control flips other images than the cue does.
        effect = points / 100
        lost = min(control, (1 - effect) / 2)
        usual = effect - _USUAL_SHORTFALL * math.sqrt((effect + 2 * lost - effect**2) / size)
        return rule.accuses(Paired(max(usual + lost, 0), lost, size))

    return bisect.bisect(range(100), False, key=is_seen) / 100
