"""The second test of a cue, for a split in which the cue does not follow the class.

There a class's donors carry the cue no more often than the controls do, so the first test shows
nothing. But images of the hosts' own classes then carry it too. Those that push a few hosts hardest
are tried on fresh hosts. They hold no true evidence for the class that they push towards.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from xbottleneck.base.seeding import seeded
from xbottleneck.swaps.experiment import LEAST_DONORS, PROBES, Experiment, Test
from xbottleneck.swaps.findings import Finding

# The chance that any of these tests raises a false alarm.
ERROR_RATE = 0.01
# Up to this many images are ranked, and one in three of them becomes a donor.
_RANKED, _ONE_IN = 72, 3
_MOST_HOSTS = 128


def with_second_tests(
    experiment: Experiment, findings: Sequence[Finding], tests: Sequence[Test]
) -> list[tuple[Finding, Test]]:
    """Each finding with its test. A second test takes the first's place if it shows reliance.

    It is made only if the control often flips a host that the class's own donor does not flip.
    """
    tested = list(zip(findings, tests, strict=True))
    again = {
        at: _with_chosen_donors(experiment, test)
        for at, (one, test) in enumerate(tested)
        if test.can_accuse and test.regions is None and test.class_index is not None
        if one.lost_flips >= experiment.threshold and not (one.is_shown or one.allowed)
        if len(test.pairs.hosts) >= _ONE_IN * LEAST_DONORS + PROBES
    }
    seconds = experiment.run(list(again.values()), False, ERROR_RATE)
    for (at, test), one in zip(again.items(), seconds, strict=True):
        if one.is_shown:
            tested[at] = replace(one, has_chosen_donors=True, share=None), test
    return tested


def _with_chosen_donors(experiment: Experiment, test: Test) -> Test:
    """Neither the donors nor the hosts that ranked them are among the new test's hosts."""
    rest = test.pairs.only(slice(PROBES, None))
    ranked = rest.only(slice(_RANKED))
    candidates, probes = (
        replace(test, pairs=ranked.with_donors(ranked.hosts)),
        test.pairs.only(slice(PROBES)),
    )
    with seeded(experiment.seed):  # a user's cue may draw at random
        pushes = candidates.pushes(experiment.pixels, experiment.task, probes)
    donors = ranked.hosts[pushes.argsort(descending=True, stable=True)[: len(pushes) // _ONE_IN]]
    fresh = rest.only(~torch.isin(rest.hosts, donors)).only(slice(_MOST_HOSTS))
    return replace(test, pairs=fresh.with_donors(donors))
