"""The swap test for a concept model's concepts. It reuses the swaps of the classes' tests.

Each host image was given the cues of two other images. The host counts for a concept if exactly one
of those two has a different value of the concept. The one with the host's value is the control.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from xbottleneck.base.statistics import corrected
from xbottleneck.data.schema import Concepts, SlotLayout
from xbottleneck.swaps.cue import CheckedCue
from xbottleneck.swaps.experiment import LEAST_DONORS, Experiment, Outcomes, Pairs, Test
from xbottleneck.swaps.findings import Finding
from xbottleneck.swaps.judging import ERROR_RATE

# The classes' tests stop early where they find nothing, so swaps are added up to this number.
_LEAST_HOSTS = 192


def _swaps(experiment: Experiment, cue: CheckedCue, rows: Tensor) -> tuple[Pairs, Tensor]:
    """All swaps of one cue, with N×2×k concept logits. No host comes twice."""
    own = [(test.pairs, logits) for test, logits in experiment.seen if test.cue is cue]
    used = torch.cat([rows[:0], *(pairs.hosts for pairs, _ in own)])
    (fresh,) = (~torch.isin(rows, used)).nonzero(as_tuple=True)
    if len(at := fresh[: max(_LEAST_HOSTS - len(used.unique()), 0)]):
        hosts = rows[at]
        pairs = Pairs(hosts, rows.roll(1)[at], rows.roll(2)[at], hosts, hosts)
        own.append((pairs, experiment.others(Test(cue, None, pairs))))
    pairs = Pairs(*map(torch.cat, zip(*(pairs for pairs, _ in own), strict=True)))
    first = torch.tensor([*{host: at for at, host in enumerate(pairs.hosts.tolist())}.values()])
    return pairs.only(first), torch.cat([logits for _, logits in own])[first]


def concept_findings(
    experiment: Experiment,
    cues: list[CheckedCue],
    rows: Tensor,
    concepts: Concepts,
    labelled: Tensor,
    read: Callable[[Tensor], Tensor],
) -> list[Finding]:
    """A finding for each cue and concept that has enough swaps.

    Args:
        rows: The audited rows, shuffled.
        labelled: The concepts' values in every row of the data. Predictions fill any gaps.
        read: Maps rows to their concept logits.
    """
    layout, findings = SlotLayout(concepts), []
    swaps = [_swaps(experiment, cue, rows) for cue in cues]
    met = torch.cat([rows[:1], *(part for pairs, _ in swaps for part in pairs[:3])]).unique()
    usual, known = layout.log_grid(read(met)), layout.indices(labelled[met])
    values = known.where(known >= 0, usual.argmax(2))
    tails = corrected(ERROR_RATE, len(concepts), len(cues)), ERROR_RATE
    for cue, (pairs, logits) in zip(cues, swaps, strict=True):
        hosts = torch.searchsorted(met, pairs.hosts)
        givers = torch.searchsorted(met, torch.stack([pairs.donors, pairs.controls], 1))
        after = layout.log_grid(logits.flatten(0, 1)).unflatten(0, (-1, 2))
        for index, concept in enumerate(concepts):
            differs = values[givers, index] != values[hosts, index, None]
            at, side = (differs & ~differs.flip(1)).nonzero().T
            if len(at) < LEAST_DONORS:
                continue
            host, donor = hosts[at], givers[at, side]
            own = Pairs(met[host], met[donor], met[host], values[donor, index], values[host, index])
            readings = after[at, side], after[at, 1 - side], usual[host], usual[donor]
            outcomes = _outcomes(own, torch.stack(readings)[:, :, index])
            findings.append(experiment.judged(Test(cue, None, own), outcomes, *tails))
            findings[-1].concept = concept.name
    return findings


def _outcomes(pairs: Pairs, readings: Tensor) -> Outcomes:
    """``readings`` has 4×N×values log-probabilities: swapped hosts, controls, hosts and donors."""
    rows = torch.arange(len(pairs.hosts))
    swapped, control, host, donor = (
        readings[:, rows, pairs.targets] - readings[:, rows, pairs.origins]
    )
    flips, control_flips = readings[:2].argmax(2) == pairs.targets
    is_steady = (readings[1:3].argmax(2) == pairs.origins).all(0)
    return Outcomes(flips, control_flips, is_steady, swapped - control, donor - host, rows)
