"""The settings of a debate: ours, and the published ones."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xbottleneck.base.errors import (
    MAX_CODES,
    MAX_FEATURES,
    UsageError,
    check_choice,
    check_count,
    check_number,
    check_options,
)

RETIRED = (
    'Debates with surrogate="evidence" still open, but can no longer be fitted. Wrap the '
    'classifier with the default recipe, or with recipe="published".'
)


@dataclass(frozen=True)
class Recipe:
    """What `wrap_with_debate` builds and `fit` trains. Its docstring describes each field."""

    name: str = "default"
    surrogate: str = "patterns"
    features: int | None = None
    codebook_size: int | None = None
    distance: str = "euclidean"
    hessian_weight: float = 0.0
    threshold: float | None = None
    committed: bool = True
    imitation_epochs: int = 2
    supportive_epochs: int = 0
    contrastive_epochs: int = 8
    examples: int = 3
    names: bool = False
    subject: bool = True

    def __post_init__(self) -> None:
        check_choice("surrogate", self.surrogate, ("patterns", "evidence", "free"))
        check_choice("distance", self.distance, ("euclidean", "cosine"))
        check_number("hessian_weight", self.hessian_weight)
        for name in ("imitation_epochs", "supportive_epochs", "contrastive_epochs", "examples"):
            check_count(name, getattr(self, name), 0)
        if self.threshold is not None:
            check_number("threshold", self.threshold, 0, 1)
        if not isinstance(self.committed, bool):
            raise UsageError(f"committed must be True or False; got {self.committed!r}.")
        for name, most in (("features", MAX_FEATURES), ("codebook_size", MAX_CODES)):
            value = getattr(self, name)
            if value is not None and check_count(name, value) > most:
                raise UsageError(f"{name} must be at most {most:,}; got {value:,}.")

    @property
    def phases(self) -> dict[str, int]:
        """The epochs of each phase of the players' training, in order."""
        names = ("imitation", "supportive", "contrastive")
        return {name: epochs for name in names if (epochs := getattr(self, f"{name}_epochs"))}


_RECIPES = {
    "default": Recipe(),
    "published": Recipe(
        name="published",
        surrogate="free",
        hessian_weight=0.1,
        imitation_epochs=0,
        # The paper gives no lengths. After a long supportive phase, the opponent goes on helping.
        supportive_epochs=2,
        contrastive_epochs=30,
    ),
}


def choose_recipe(name: str, changes: Mapping[str, Any]) -> Recipe:
    base = _RECIPES[check_choice("recipe", name, _RECIPES)]
    check_options("a debate", Recipe, changes, 1, "Training settings go to xb.fit.")
    recipe = dataclasses.replace(base, **changes)
    if recipe.surrogate == "evidence":
        raise UsageError(RETIRED)
    # Patterns are matched by cosine, and have no modulator.
    is_distilled = changes.get("hessian_weight") or changes.get("distance") == "euclidean"
    if is_distilled and recipe.surrogate == "patterns":
        raise UsageError(
            "hessian_weight and distance do not apply to a debate over patterns. They need "
            'recipe="published", or surrogate="free".'
        )
    return recipe
