"""Ranking patterns by how much they look like shortcuts. No clue proves one."""

from collections.abc import Sequence

import torch

from xbottleneck.patterns.clues import Clues
from xbottleneck.patterns.results import Pattern
from xbottleneck.patterns.vocabulary import ARTEFACT, BACKGROUND, VOCABULARY

MOST_SUSPECTS = 10
# A minor clue is not enough by itself.
_LEAST_SUSPICION = 0.5
_LEAST_SHARE = 0.08
# For each clue: the value at which it begins to count, that at which it counts in full, its
# weight, and the reason that it gives.
_SIGNS = {
    "copies": (0.7, 0.88, 1.5, "it looks almost the same in every image, as a stamp would"),
    "edge": (0.6, 0.8, 1.0, "it lies near the edge"),
    "apart": (0.5, 0.9, 0.5, "it is unlike the rest of the class's evidence"),
    "novel": (0.45, 0.75, 0.5, "other classes' images have nothing like it"),
    "cast": (0.3, 0.7, 2.0, "it has a background colour that other classes' images lack"),
}
_NAMED = {ARTEFACT: (1.0, "an artefact"), BACKGROUND: (0.5, "background")}


def rank_suspects(patterns: Sequence[Pattern], clues: Sequence[Clues]) -> None:
    """Set every pattern's ``suspicion``, and the ``suspect`` of the few highest."""
    reasons = {}
    # Where every pattern looks alike in every image, as in drawings, that says nothing.
    usual = torch.tensor([one.copies for one in clues] or [0.0]).quantile(0.25)
    allowance = max(float(usual) - _SIGNS["copies"][0], 0)
    for pattern, own in zip(patterns, clues, strict=True):
        own = own._replace(copies=own.copies - allowance)
        signs = {
            reason: weight * _ramp(getattr(own, name), low, high)
            for name, (low, high, weight, reason) in _SIGNS.items()
        }
        if named := _NAMED.get(VOCABULARY.get(pattern.guess or "", "")):
            signs[f"its guessed name is {named[1]}"] = named[0]
        pattern.suspicion = _reliance(pattern) * sum(signs.values())
        strongest = sorted(signs, key=lambda reason: -signs[reason])[:2]
        reasons[pattern] = [r for r in strongest if signs[r] >= 0.3 * signs[strongest[0]]]
    for pattern in sorted(patterns, key=lambda pattern: -pattern.suspicion)[:MOST_SUSPECTS]:
        if pattern.suspicion > _LEAST_SUSPICION:
            pattern.suspect = ", and ".join(reasons[pattern])


def _ramp(value: float, low: float, high: float) -> float:
    return float(torch.tensor((value - low) / (high - low)).clamp(0, 1))


def _reliance(pattern: Pattern) -> float:
    """From 0 to 1. The gradient under-credits a mark in a transformer, so the effect counts too."""
    by_share = _ramp(pattern.share, _LEAST_SHARE / 2, 0.3)
    if pattern.effect is None or pattern.random_effect is None:
        return by_share
    excess = pattern.effect - max(pattern.random_effect, 0)
    return max(by_share * (0.4 + 0.6 * _ramp(pattern.effect, 0, 0.5)), _ramp(excess, 0, 1))
