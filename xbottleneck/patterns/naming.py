"""Guessing a name for each pattern, from its crops."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.language.embeddings import Embedder
from xbottleneck.patterns.results import Pattern

# In standard deviations of a crop's scores over the phrases: what the best phrase must reach on
# average, and on all crops but one.
_STANDS_OUT, _AGREES = 2.35, 1.2
# A phrase that suits every crop says little of any one, so most of its mean score is taken off.
# Taking all of it would let phrases from another field win, such as "a blue head" for a cell.
_USUAL = 0.7
# With fewer patterns than this, their mean is no fair measure of a phrase's usual score.
_ENOUGH = 12


def guess_names(patterns: Sequence[Pattern], phrases: Sequence[str], embedder: Embedder) -> None:
    """Set each pattern's ``guess``, or leave it None."""
    examples = [example for pattern in patterns for example in pattern.examples]
    stamps = [hashlib.sha256(example.image.tobytes()).digest() for example in examples]
    crops = embedder.images(lambda at: examples[at].image, stamps)
    scores = crops @ embedder.texts([f"a photo of {phrase}" for phrase in phrases]).T
    counts = [len(pattern.examples) for pattern in patterns]
    for pattern, best in zip(patterns, best_phrases(scores, counts), strict=True):
        pattern.guess = None if best is None else phrases[best]


def best_phrases(scores: Tensor, counts: list[int]) -> list[int | None]:
    """From crops×phrases scores, and how many of the crops each pattern has."""
    lead = scores - _USUAL * scores.mean(0) * min(len(counts) / _ENOUGH, 1)
    lead = functional.layer_norm(lead, lead.shape[1:], eps=1e-12)
    # Among a few phrases, none can be many deviations above the rest.
    room = min((scores.shape[1] - 1) ** 0.5 / 4, 1) if scores.shape[1] > 1 else torch.inf
    found: list[int | None] = []
    for own in lead.split(counts):
        mean, best = own.mean(0).max(0)
        agreeing = int((own[:, best] >= _AGREES * room).sum())
        is_sure = mean >= _STANDS_OUT * room and agreeing >= max(len(own) - 1, 2)
        found.append(int(best) if is_sure else None)
    return found
