"""The settings of a debate: one class for each kind of judge."""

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

RECIPES = ("default", "published")
_PHASES = ("imitation", "supportive", "contrastive")


@dataclass(frozen=True)
class Recipe:
    """The settings that every debate has. The docstring of `wrap_with_debate` describes them."""

    name: str
    surrogate: str
    features: int | None = None
    codebook_size: int | None = None
    threshold: float | None = None
    committed: bool = True
    imitation_epochs: int = 2
    supportive_epochs: int = 0
    contrastive_epochs: int = 8
    examples: int = 3

    def __post_init__(self) -> None:
        for name in (*(f"{phase}_epochs" for phase in _PHASES), "examples"):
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
        return {name: epochs for name in _PHASES if (epochs := getattr(self, f"{name}_epochs"))}


@dataclass(frozen=True)
class PatternRecipe(Recipe):
    """The quick judge, which splits the classifier's own evidence among patterns."""

    distance: str = "cosine"
    names: bool = False
    subject: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f'With surrogate="{self.surrogate}", distance', self.distance, ("cosine",))


@dataclass(frozen=True)
class RegionRecipe(PatternRecipe):
    """The default judge, which weighs regions by replacing them."""

    donors: int = 6
    precedents: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("donors", self.donors, 2)
        if self.precedents is not None:
            check_count("precedents", self.precedents, 0)


@dataclass(frozen=True)
class DistilledRecipe(Recipe):
    """The paper's recipe. The judge is a small network, distilled from the classifier."""

    distance: str = "euclidean"
    hessian_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("distance", self.distance, ("euclidean", "cosine"))
        check_number("hessian_weight", self.hessian_weight)


def recipe_type(surrogate: str) -> type[Recipe]:
    return {"regions": RegionRecipe, "patterns": PatternRecipe}.get(surrogate, DistilledRecipe)


def choose_recipe(name: str, options: Mapping[str, Any]) -> Recipe:
    """The settings for the ``recipe`` and the options that `wrap_with_debate` was given."""
    is_published = check_choice("recipe", name, RECIPES) == "published"
    chosen = {"surrogate": "free" if is_published else "regions", **options}
    surrogate = check_choice("surrogate", chosen["surrogate"], ("regions", "patterns", "free"))
    advice = "For another judge, change surrogate or recipe. Training settings go to xb.fit."
    check_options(
        f'a debate with surrogate="{surrogate}"', recipe_type(surrogate), chosen, 1, advice
    )
    if is_published:
        # The paper gives no lengths. After a long supportive phase, the opponent goes on helping.
        chosen = {"imitation_epochs": 0, "supportive_epochs": 2, "contrastive_epochs": 30} | chosen
        if surrogate == "free":
            chosen.setdefault("hessian_weight", 0.1)
    return recipe_type(surrogate)(name, **chosen)
