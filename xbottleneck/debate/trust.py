"""When a debate should not be believed, and how to say so."""

from collections.abc import Mapping
from typing import Any

LEAST_AGREEMENT = 0.8
_FEWEST_CHECKED = 20


def doubt_about_surrogate(agreement: float, size: int) -> str | None:
    if agreement >= LEAST_AGREEMENT:
        return None
    return (
        f"The judge agrees with the model on only {agreement:.0%} of {size:,} held-out "
        "images, too rarely for its debates to be trusted. Fit it on more images."
    )


def doubts(validation: Mapping[str, Any]) -> list[str]:
    """What the held-out images of a `fit` leave in doubt."""
    size = validation.get("size", 0)
    if not size:
        return ["No image was held out, so nothing shows that the judge follows the model."]
    found = [doubt_about_surrogate(validation["surrogate_agreement"], size)]
    own, chance = validation["faithfulness"], validation["random_faithfulness"]
    if size >= _FEWEST_CHECKED and own <= chance and own < LEAST_AGREEMENT:
        found.append(
            "On held-out images these players' verdicts were no more faithful than random players'."
        )
    return [doubt for doubt in found if doubt]


def is_reliable(validation: Mapping[str, Any]) -> bool:
    return validation.get("surrogate_agreement", 0) >= LEAST_AGREEMENT
