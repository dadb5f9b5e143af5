"""Measures in which a shortcut tends to differ from a real part of the subject."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.patterns.cells import Cells

_LEAST_OTHERS = 8
# With too few other images, a pattern counts as neither shared with them nor new.
_UNKNOWN_NOVELTY = 0.3
# In the model's normalised input, where 1 is about a quarter of the range of brightness.
_LEAST_CAST = 0.15


class Clues(NamedTuple):
    """Of one pattern. Higher is more suspicious.

    Attributes:
        copies: The mean cosine between its best examples.
        edge: How far out it lies, from 0 at the centre of the image to 1 at the edge.
        apart: 1 less its cosine with the class's other evidence, if it has any to speak of.
        novel: 1 less its cosine with the nearest places in other classes' images.
        cast: How much it has a background colour that other classes' images lack, from 0 to 1.
    """

    copies: float
    edge: float
    apart: float
    novel: float
    cast: float


def measure_clues(
    sample: Cells, own: Tensor, rest: Tensor, best: Tensor, others: Cells, grid: tuple[int, int]
) -> Clues:
    """From a class's sample of N images.

    Args:
        own: N×places: the evidence that the pattern takes, and
        rest: that which the class's other patterns take.
        best: The looks of its best examples.
        others: The places of images of other classes.
    """
    down, across = ((2 * (torch.arange(side) + 0.5) / side - 1).abs() for side in grid)
    outward = torch.maximum(down[:, None], across).flatten()
    weights, count = own / own.sum(), len(best)
    centre, remainder = (
        functional.normalize(part.flatten() @ sample.unit_features.flatten(0, 1), dim=0)
        for part in (own, rest)
    )
    has_others = len(others.rows) >= _LEAST_OTHERS
    nearest = (others.unit_features @ centre).amax(1)
    return Clues(
        copies=float(((best @ best.T).sum() - count) / max(count * (count - 1), 1)),
        edge=float(weights.sum(0) @ outward),
        apart=1 - float(centre @ remainder) if rest.sum() > 0.2 * own.sum() else 0.0,
        novel=1 - float(nearest.quantile(0.95)) if has_others else _UNKNOWN_NOVELTY,
        cast=_cast(sample.colours, weights, others.colours, outward > 0.7) if has_others else 0.0,
    )


def _cast(colours: Tensor, weights: Tensor, others: Tensor, is_border: Tensor) -> float:
    """The share of the class's images whose border has a colour of its own, times the pattern's."""
    if not is_border.any():
        return 0.0
    ours, theirs = (one[:, is_border].median(1).values for one in (colours, others))
    spread = torch.atleast_2d(others[:, is_border].flatten(0, 1).T.cov())
    spread = spread + (1e-3 * spread.trace() + 1e-9) * torch.eye(len(spread))
    # Fisher's direction, in which brightness counts for little, since it varies anyway.
    ours_usual, theirs_usual = ours.median(0).values, theirs.median(0).values
    if (ours_usual - theirs_usual).norm() < _LEAST_CAST:
        return 0.0
    direction = torch.linalg.solve(spread, ours_usual - theirs_usual)
    halfway = (ours_usual + theirs_usual) @ direction / 2
    limit = torch.maximum((theirs @ direction).quantile(0.9), halfway)
    images = (ours @ direction > limit).float().mean()
    return float(images * (weights * (colours @ direction > limit)).sum())
