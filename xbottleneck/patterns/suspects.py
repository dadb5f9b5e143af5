"""Ranking patterns by how much they look like shortcuts. No clue proves one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from xbottleneck.patterns.clues import Clues
from xbottleneck.patterns.naming import ARTEFACT, BACKGROUND, VOCABULARY
from xbottleneck.patterns.results import Pattern

MOST_SUSPECTS = 10
# A minor clue is not enough by itself.
_LEAST_SUSPICION = 0.5
_LEAST_SHARE = 0.08
_LEAST_NOVEL = 0.05
# The clues of a mark that is spread out; and what each further suspect of a class keeps.
_SPREAD, _REPEAT = ("edge", "cast"), 0.8
_UNCONFIRMED = "; but hiding it alone does not confirm that the model needs it"


class _Sign(NamedTuple):
    """A clue begins to count at ``low``, and counts its full weight from ``high``."""

    low: float
    high: float
    weight: float
    reason: str


_SIGNS = {
    "copies": _Sign(0.7, 0.88, 1.5, "it looks almost the same in every image, as a stamp would"),
    "edge": _Sign(0.6, 0.8, 1.0, "it lies near the edge"),
    "apart": _Sign(0.5, 0.9, 0.5, "it is unlike the rest of the class's evidence"),
    "novel": _Sign(0.45, 0.75, 0.5, "other classes' images have nothing like it"),
    "cast": _Sign(0.3, 0.7, 2.0, "it has a background colour that other classes' images lack"),
}
_NAMED = {ARTEFACT: (1.0, "an artefact"), BACKGROUND: (0.5, "background")}


def rank_suspects(patterns: Sequence[Pattern], clues: Sequence[Clues]) -> None:
    """Set every pattern's ``suspicion``, and the ``suspect`` of the few highest."""
    # Where every pattern looks alike in every image, as in drawings, that says nothing.
    usual = torch.tensor([one.copies for one in clues] or [0.0]).quantile(0.25)
    allowance = max(float(usual) - _SIGNS["copies"].low, 0)
    by_class: dict[str, dict[Pattern, Clues]] = defaultdict(dict)
    for pattern, own in zip(patterns, clues, strict=True):
        # Nor does a likeness that other classes share, as a transformer's idle tokens do.
        copies = 0.0 if own.novel < _LEAST_NOVEL else own.copies - allowance
        by_class[pattern.class_name][pattern] = own._replace(copies=copies)
    reasons: dict[Pattern, str] = {}
    for members in by_class.values():
        reasons |= _judge_class(members)
    for pattern in sorted(patterns, key=lambda pattern: -pattern.suspicion)[:MOST_SUSPECTS]:
        if pattern.suspicion > _LEAST_SUSPICION:
            pattern.suspect = reasons[pattern] + _UNCONFIRMED * _is_unconfirmed(pattern)


def _is_unconfirmed(pattern: Pattern) -> bool:
    return pattern.effect is not None and pattern.effect <= max(pattern.random_effect or 0, 0)


def _judge_class(members: Mapping[Pattern, Clues]) -> dict[Pattern, str]:
    """Set the ``suspicion`` of one class's patterns, and give the reason for each."""
    levels = {
        pattern: {name: _ramp(getattr(own, name), s.low, s.high) for name, s in _SIGNS.items()}
        for pattern, own in members.items()
    }
    # A tint or a frame splits into several small patterns. Hiding one of them changes little, since
    # the rest remain, so their shares count together.
    together = {
        name: _by_share(sum(pattern.share * own[name] for pattern, own in levels.items()))
        for name in _SPREAD
    }
    reasons = {}
    for pattern, own in levels.items():
        reliance = _reliance(pattern)
        signs = {
            sign.reason: sign.weight * own[name] * max(reliance, together.get(name, 0))
            for name, sign in _SIGNS.items()
        }
        if named := _NAMED.get(VOCABULARY.get(pattern.guess or "", "")):
            signs[f"its guessed name is {named[1]}"] = named[0] * reliance
        pattern.suspicion = sum(signs.values())
        strongest = sorted(signs, key=lambda reason: -signs[reason])[:2]
        reasons[pattern] = ", and ".join(
            reason for reason in strongest if signs[reason] >= 0.3 * signs[strongest[0]]
        )
    # A class's first suspect already leads the reader to its others.
    for before, pattern in enumerate(sorted(members, key=lambda pattern: -pattern.suspicion)):
        pattern.suspicion *= _REPEAT**before
    return reasons


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)


def _by_share(share: float) -> float:
    return _ramp(share, _LEAST_SHARE / 2, 0.3)


def _reliance(pattern: Pattern) -> float:
    """From 0 to 1. The gradient under-credits a mark in a transformer, so the effect counts too."""
    by_share = _by_share(pattern.share)
    if pattern.effect is None or pattern.random_effect is None:
        return by_share
    excess = pattern.effect - max(pattern.random_effect, 0)
    return max(by_share * (0.4 + 0.6 * _ramp(pattern.effect, 0, 0.5)), _ramp(excess, 0, 1))
