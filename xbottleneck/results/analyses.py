"""What the analyses of a concept model hand back."""

import os
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from xbottleneck.errors import UsageError
from xbottleneck.names import quote_all

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Shown:
    """Prints as a table, and draws itself."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw it, and write the picture to ``path`` if one is given."""
        from xbottleneck.reporting.analysis_plots import plot_analysis

        return plot_analysis(self, path)

    def __repr__(self) -> str:
        from xbottleneck.reporting.analysis_text import analysis_text

        return analysis_text(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything but pictures, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "images"}
        return {n: v.tolist() if isinstance(v, Tensor) else v for n, v in fields.items()}


@dataclass(frozen=True, repr=False)
class Alignment(_Shown):
    """A concept alignment score. ``float()`` gives `score`.

    Attributes:
        score: The mean over concepts.
        floor: The same, with the labels shuffled.
        per_concept: By name.
        skipped: The concepts that never vary, and so have no score.
        size: How many inputs were used.
    """

    score: float
    floor: float
    per_concept: dict[str, float]
    skipped: list[str]
    mode: str
    size: int
    notes: list[str]

    def __float__(self) -> float:
        return self.score


@dataclass(frozen=True)
class Curve:
    """One model's accuracy after each number of questions, from none."""

    model: str
    policy: str
    answers: str
    accuracy: list[float]


@dataclass(frozen=True, repr=False)
class Curves(_Shown):
    """Accuracy as more and more concepts are corrected.

    Attributes:
        curves: One for each model, policy and kind of answer.
        by: What a question asks about: ``"group"`` or ``"concept"``.
        size: How many inputs were used.
    """

    curves: list[Curve]
    by: str
    size: int

    def accuracy(
        self, model: str | None = None, policy: str | None = None, answers: str | None = None
    ) -> list[float]:
        """The one curve that has these names."""
        wanted = {"model": model, "policy": policy, "answers": answers}
        found = [c for c in self.curves if all(v in (None, vars(c)[n]) for n, v in wanted.items())]
        if len(found) != 1:
            known = quote_all(f"{c.model}, {c.policy}, {c.answers}" for c in self.curves)
            raise UsageError(f"{len(found)} curves have those names. There are {known}.")
        return found[0].accuracy

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, repr=False)
class InformationPlane(_Shown):
    """What a bottleneck knows at each epoch, in bits. Each list has a value for each of `epochs`.

    Attributes:
        epochs: Counted over all stages.
        inputs: About the inputs. It cannot pass log₂ of `size`.
        labels: About the class.
        concepts: About each concept, on average.
        size: How many inputs were used.
    """

    epochs: list[int]
    inputs: list[float]
    labels: list[float]
    concepts: list[float]
    size: int


@dataclass(frozen=True, repr=False)
class Probes(_Shown):
    """How well concepts that a model never saw can be read from it. ``float()`` gives the mean.

    Attributes:
        accuracy: By concept, from the bottleneck.
        floor: Always naming the concept's commonest value.
        features: From the backbone's features, before the bottleneck.
    """

    accuracy: dict[str, float]
    floor: dict[str, float]
    features: dict[str, float]

    def __float__(self) -> float:
        return sum(self.accuracy.values()) / len(self.accuracy)


@dataclass(frozen=True, eq=False, repr=False)
class Neighbours(_Shown):
    """The inputs nearest to some queries, in one concept's representation.

    Attributes:
        rows: Q×n rows of the data, nearest first.
        distances: Q×n.
        values: For each query, the concept's value in it and then in its neighbours; "?" if it is
            unknown.
        agreement: Over the whole split, how often a neighbour shares an input's true value.
        chance: How often any two inputs do.
        images: As `values`; None if the inputs are not images.
    """

    concept: str
    rows: Tensor
    distances: Tensor
    values: list[list[str]]
    agreement: float | None
    chance: float | None
    images: list[list[Image.Image]] | None = field(default=None)


@dataclass(frozen=True, eq=False, repr=False)
class Projection(_Shown):
    """A t-SNE of one concept's representation.

    Attributes:
        rows: N rows of the data.
        points: N×2.
        values: Each one's true value; "?" if it is unknown.
    """

    concept: str
    rows: Tensor
    points: Tensor
    values: list[str]
