"""From the classes that a user names to the indices of the scores to explain."""

from typing import Any

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import as_truth, key, quote, suggest
from xbottleneck.saliency.gradients import at_once


def choose_targets(
    score: FrozenClassifier, x: Tensor, target: Any, rival: Any
) -> tuple[Tensor, Tensor | None]:
    """B targets, by default the highest scores other than the rivals'; and B rivals, or None."""
    with torch.no_grad():
        scores = torch.cat([score(part) for part in x.split(2 * at_once(x))])
    if not scores.isfinite().all():
        raise DataError("The model's output is NaN or infinite. Check the input.")
    rivals = None if rival is None else _indices("rival", rival, score, scores)
    if rivals is not None:
        scores = scores.scatter(1, rivals[:, None], -torch.inf)
    elif target is None and score.concept is not None and score.concept.is_yes_no:
        target = "yes"
    targets = scores.argmax(1) if target is None else _indices("target", target, score, scores)
    if rivals is not None and (targets == rivals).any():
        (name,) = names_of(score, rivals[targets == rivals][:1])
        raise UsageError(f"{quote(name)} is both the target and the rival. They must differ.")
    return targets, rivals


def names_of(score: FrozenClassifier, indices: Tensor) -> list[str]:
    return [score.names[at] if score.names else str(at) for at in indices.tolist()]


def _indices(role: str, given: Any, score: FrozenClassifier, scores: Tensor) -> Tensor:
    size, count = scores.shape
    if score.concept is not None and score.concept.is_yes_no and not hasattr(given, "tolist"):
        given = next((n for n in score.names if as_truth(n) == as_truth(str(given))), given)
    listed = given.tolist() if hasattr(given, "tolist") else given
    listed = listed if isinstance(listed, list | tuple | range) else [listed] * size
    if len(listed) != size:
        raise UsageError(f"There are {len(listed)} {role}s for {size} inputs.")
    places = {key(name): index for index, name in enumerate(score.names)}
    indices = [places.get(key(one)) if isinstance(one, str) else one for one in listed]
    for one, index in zip(listed, indices, strict=True):
        if not isinstance(index, int) or not 0 <= index < count:
            raise UsageError(
                f"There is no {role} {quote(one)}; they run from 0 to {count - 1:,}."
                f"{suggest(one, score.names) if isinstance(one, str) else ''}"
            )
    return torch.tensor(indices, dtype=torch.long, device=scores.device)
