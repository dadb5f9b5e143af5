"""Naming one cause where cues overlap.

A greyscale image has a grey background and a grey border too, so one shortcut gives several
findings. One cue explains another if the other's push all but vanishes once the swapped image and
its control are made alike in the first cue. The narrowest cue that explains a finding is its cause.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from xbottleneck.base.seeding import seeded
from xbottleneck.swaps.cue import PATTERN, SPOT
from xbottleneck.swaps.experiment import Experiment, Pairs, Test
from xbottleneck.swaps.findings import Finding
from xbottleneck.swaps.spot import SpotFinder

# From the narrowest to the widest. A user's own cue comes before them all.
_ORDER = ("saturation", "sharpness", "tone", "grain", SPOT, PATTERN, "border", "background")
# A cue explains another if it leaves less than this share of the other's push, on this many pairs.
_MOST_LEFT, _PAIRS = 1 / 3, 24
# Its own push must also be at least this share of the other's, or all of it for another class.
_LEAST_STRENGTH = 1 / 2


class Tested(NamedTuple):
    finding: Finding
    test: Test


def _width(one: Tested) -> int:
    return _ORDER.index(one.finding.cue) if one.finding.cue in _ORDER else -1


class Causes:
    """Sets each finding's ``cause``."""

    def __init__(self, experiment: Experiment, spots: SpotFinder) -> None:
        self._experiment, self._spots = experiment, spots
        self._pushes: dict[tuple[Finding, Finding], float] = {}

    def name(self, tested: Sequence[Tested]) -> None:
        shown = [one for one in tested if one.finding.is_shortcut or one.finding.is_question]
        shown.sort(key=lambda one: (_width(one), -one.finding.extra_flips))
        # A class's patterns are parts of one cue, for which the strongest stands.
        firsts = {one.finding.key: one for one in reversed(shown)}
        ranked = [one for one in shown if firsts[one.finding.key] is one]
        causes: list[Tested] = []
        for one in ranked:
            if cause := next((own for own in causes if self._explains(own, one)), None):
                one.finding.cause = cause.finding.cue
                continue
            # A narrow cue may be only a part of this one, as a tone is of a background.
            for part in causes:
                if part.finding.cue != SPOT and self._explains(one, part):
                    part.finding.cause = one.finding.cue
            causes = [own for own in causes if own.finding.cause is None] + [one]
        # Each finding names the end of its chain of causes.
        left = {one.finding.cue for one in causes}
        wider = {f.cue: f.cause for f, _ in ranked if f.cause and f.cue not in left}
        for finding, _ in shown:
            cue = firsts[finding.key].finding.cause
            for _ in wider:
                cue = wider.get(cue or "", cue)
            finding.cause = cue if cue in left else None

    def _explains(self, held: Tested, one: Tested) -> bool:
        """The held cue may be that of the hosts' own class, which a swap would take from them.

        Grey hosts cannot be given colour, for instance, but their new backgrounds can be greyed.
        """
        is_own = held.test.class_index == one.test.class_index
        source = held if is_own and held.finding.cue == PATTERN else one
        pairs = source.test.pairs.only(slice(_PAIRS))
        if not is_own and held.test.class_index not in pairs.origins.tolist():
            return False
        if held.finding.cue == one.finding.cue != SPOT:
            return False
        # A much weaker cue is only a part of this one, though holding it may damage the rest.
        if self._push(held, held) < (_LEAST_STRENGTH if is_own else 1) * self._push(one, one):
            return False
        if is_own:
            other = self._on(held.test, pairs)
        else:
            other = held.test.only(torch.arange(len(pairs.hosts)) % len(held.test.pairs.hosts))
            other = replace(other, pairs=pairs.with_donors(other.pairs.donors))
        push = self._push(one, source)
        return push > 0 and self._moved(self._on(one.test, pairs), other) < _MOST_LEFT * push

    def _push(self, one: Tested, source: Tested) -> float:
        """A cue's push with nothing held, on the pairs of the test ``source``."""
        if (name := (one.finding, source.finding)) not in self._pushes:
            pairs = source.test.pairs.only(slice(_PAIRS))
            self._pushes[name] = self._moved(self._on(one.test, pairs), None)
        return self._pushes[name]

    def _moved(self, test: Test, held: Test | None) -> float:
        """How far a swap moves the margin beyond its control, if both then get the held cue."""
        pixels, pairs = self._experiment.pixels, test.pairs

        def margins(donors: Tensor) -> Tensor:
            images = test.swapped(pixels, donors)
            images = held.swapped(pixels, held.pairs.donors, images) if held else images
            return pairs.margins(self._experiment.task, pixels.score(images))

        with seeded(self._experiment.seed):  # a user's cue may draw at random
            return float(torch.mean(margins(pairs.donors) - margins(pairs.controls)))

    def _on(self, test: Test, pairs: Pairs) -> Test:
        if test.cue.name == SPOT:
            return self._spots.test_on(pairs, cast(int, test.class_index))
        return replace(test.only(slice(_PAIRS)), pairs=pairs)
